"""A fine-tune with another vocabulary keeps its base's block drafter."""

import pytest
import torch

from dspine_build.builder import build
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.config.decoder import EMBEDDING, HEAD
from dspine_runtime.utils.errors import CheckpointError
from dspine_trt import SamplingParams
from dspine_trt.train.weights import CODEBOOK
from tests.support.families import make_variant
from tests.support.kit import (
    ACCEPTED,
    ANSWERS,
    DRAFTER,
    J_ANSWER,
    PROMPTS,
    TARGET,
    J,
    as_specforge,
    edited,
    ids,
    open_kit,
    resized,
)


def chains(target, draft):
    with open_kit(target, draft, speculation="chain") as llm:
        results = llm.generate(PROMPTS)
    return [ids(result) for result in results], [result.speculation.accepted for result in results]


@pytest.mark.parametrize("drafter", ["official", "specforge"])
def test_tokens_that_go_unused_leave_every_rounds_acceptance_as_it_was(tmp_path, drafter):
    draft = DRAFTER if drafter == "official" else as_specforge(tmp_path / "draft")
    assert chains(resized(tmp_path / "target", 275), draft) == (ANSWERS, ACCEPTED)


@pytest.mark.parametrize("name", ["dflash", "dspark", "dflash2"])
def test_the_other_families_accept_as_much_too(tmp_path, name):
    draft = make_variant(name, tmp_path / "draft")
    assert chains(resized(tmp_path / "target", 275), draft) == chains(TARGET, draft)


def test_an_added_token_is_drafted_and_drafted_after(tmp_path):
    """The fine-tune writes token 272 wherever its base writes the commonest token of the answer."""
    old = max(set(J_ANSWER), key=J_ANSWER.count)

    def move(weights):
        for name in (EMBEDDING, HEAD):
            weights[name] = torch.cat((weights[name], weights[name][old, None]))
        weights[HEAD][old] = 0

    target = edited(TARGET, tmp_path / "target", lambda config: config.update(vocab_size=273), move)
    with open_kit(target, speculation="chain") as llm:
        result = llm.generate(J, SamplingParams(max_tokens=len(J_ANSWER)))
    assert ids(result) == [272 if token == old else token for token in J_ANSWER]
    assert result.speculation.failed_rounds == 0
    assert len(result.speculation.accepted) <= 1.3 * len(ACCEPTED[0])


def test_a_bundle_keeps_the_drafter(tmp_path):
    build(resized(tmp_path / "target", 275), DRAFTER, tmp_path / "bundle", backend="torch")
    assert chains(tmp_path / "bundle", None) == (ANSWERS, ACCEPTED)


def test_a_vocabulary_that_has_lost_its_padding_keeps_the_drafter(tmp_path):
    def pad(weights):
        weights[CODEBOOK] = torch.cat((weights[CODEBOOK], weights[CODEBOOK][:8]))

    draft = edited(DRAFTER, tmp_path / "draft", lambda config: config.update(vocab_size=280, draft_vocab_size=280), pad)
    assert chains(TARGET, draft) == (ANSWERS, ACCEPTED)


@pytest.mark.parametrize(("vocabulary", "problem"), [(400, "vocab_size is 272, not 400"), (265, "mask_token_id")])
def test_a_vocabulary_that_is_far_off_or_lacks_the_mask_token_is_refused(tmp_path, vocabulary, problem):
    with pytest.raises(CheckpointError, match=problem):
        Checkpoints.open(resized(tmp_path / "target", vocabulary), DRAFTER)
