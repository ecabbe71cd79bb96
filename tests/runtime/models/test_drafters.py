"""DFlash, DFlash2 and DSpark: their tensors, their acceptance, and what is refused."""

import pytest
import torch

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.models.drafters import dflash, dspark
from dspine_runtime.utils.errors import CheckpointError
from dspine_trt import SamplingParams
from tests.runtime.checkpoints.test_checkpoints import put
from tests.support.fakes import drain, run, submit
from tests.support.families import DFLASH, DSPARK, VARIANTS, PlainDrafter, make_variant
from tests.support.kit import (
    ANSWERS,
    CASES,
    END_TOKENS,
    EXPECTED,
    KIT,
    PROMPTS,
    TARGET,
    edited,
    ids,
    kit_engine,
    open_kit,
    record_calls,
    record_drafts,
    unpacked_drafter,
)
from tests.support.streams import like_a_gpu, moved


def close(found, right, atol=1e-3):
    torch.testing.assert_close(found, right.float(), atol=atol, rtol=0)


@pytest.mark.parametrize("case", [0, 1])
@pytest.mark.parametrize("family", ["dflash", "dspark"])
def test_tensors_match_the_authors(family, case, monkeypatch):
    """With every token a candidate, the table's rows along the chain are the whole logits."""
    for module in (dflash, dspark):
        monkeypatch.setattr(module, "top_k", lambda logits, k: torch.arange(272).expand_as(logits).int())
    monkeypatch.setattr(f"dspine_runtime.config.drafters.{family}.CANDIDATES", 272)
    engine = kit_engine(draft=KIT / family)
    drafts = record_drafts(engine)
    run(engine, PROMPTS[case], eos=END_TOKENS)
    for round_ in (0, 1):
        name, (_, transitions, *confidence) = f"{family}.case{case}.round{round_}", (x[0] for x in drafts[round_])
        logits = EXPECTED[f"{name}.logits"]
        chain = torch.arange(len(logits)), torch.tensor([0, *logits.argmax(-1)[:-1]])
        close(transitions[chain], logits)
        if family == "dspark":
            close(confidence[0][chain], EXPECTED[f"{name}.confidence_logits"])


@pytest.mark.parametrize("family", ["dflash", "dspark"])
def test_chains_are_the_authors_round_by_round(family):
    engine = kit_engine(draft=KIT / family)
    chains = record_calls(engine.executor.drafter, "propose")
    assert [run(engine, prompt, eos=END_TOKENS).tokens for prompt in PROMPTS] == ANSWERS
    for chain, right in zip(chains, (round_ for case in CASES for round_ in case["rounds"][family]), strict=True):
        assert chain[0][0, 1:].tolist()[: right["accepted"] + 1] == right["drafted"][: right["accepted"] + 1]

    engine = moved(kit_engine(draft=KIT / family, max_batch_size=5, max_num_tokens=40), like_a_gpu())
    requests = [submit(engine, prompt, eos=END_TOKENS) for prompt in PROMPTS]
    drain(engine)
    accepted = [[round_["accepted"] for round_ in case["rounds"][family]] for case in CASES]
    assert [[round_.accepted for round_ in request.rounds] for request in requests] == accepted


@pytest.mark.parametrize("name", VARIANTS)
def test_every_entry_of_the_table_follows_the_spec(tmp_path, name):
    folder = make_variant(name, tmp_path / "draft")
    engine, plain, aux_hidden_states = kit_engine(draft=folder), PlainDrafter(folder), []
    drafts, update_context = record_drafts(engine), engine.executor.drafter.update_context
    engine.executor.drafter.update_context = lambda state, target_states: (
        aux_hidden_states.append(torch.cat(target_states.aux_hidden_states, 1)) or update_context(state, target_states)
    )
    anchor = run(engine, PROMPTS[0], max_tokens=2).tokens[0]
    candidates, transitions, *confidence = (tensor[0] for tensor in drafts[0])

    hidden, parents, chained, state = (
        plain.hidden(aux_hidden_states[0], anchor),
        [anchor],
        anchor,
        torch.zeros(16).double(),
    )
    assert len(hidden) == len(candidates)
    for step, (h, children) in enumerate(zip(hidden, candidates.tolist())):
        for index, parent in enumerate(parents):
            logits, expected_confidence, _ = plain.step(h, parent, state)
            close(transitions[step, index], logits[children])
            assert (expected_confidence is None) == (not confidence)
            if confidence:
                close(confidence[0][step, index], expected_confidence)
        logits, _, state = plain.step(h, chained, state)
        parents, chained = children, int(logits.argmax())
        assert chained in children


def test_the_embedding_can_be_a_target_layer(tmp_path):
    engine, aux_hidden_states = kit_engine(draft=make_variant("deepspec dflash", tmp_path / "draft")), []
    engine.executor.drafter.update_context = lambda state, target_states: aux_hidden_states.extend(
        target_states.aux_hidden_states
    )
    run(engine, range(9), max_tokens=1)
    assert aux_hidden_states[0].equal(engine.executor.target.embedding[:9])


@pytest.mark.parametrize("name", ["dflash", "dspark", "dflash2", "jetspec", "dspark reduced as speculators"])
def test_trees_beat_chains_and_change_no_token(tmp_path, name):
    folder, sampled, rounds = (
        make_variant(name, tmp_path / "draft"),
        SamplingParams(temperature=1, seed=1, max_tokens=40),
        {},
    )
    with open_kit(speculation="off") as llm:
        right = ids(llm.generate(PROMPTS[0], sampled))
    for speculation in ("chain", "tree", "auto"):
        with open_kit(draft=folder, speculation=speculation) as llm:
            results = llm.generate(PROMPTS)
            assert ([ids(result) for result in results], ids(llm.generate(PROMPTS[0], sampled))) == (ANSWERS, right)
        rounds[speculation] = sum(len(result.speculation.rounds) for result in results)
    assert rounds["tree"] < 0.9 * rounds["chain"]


def test_confidence_moves_the_chances_that_the_planner_sees(tmp_path):
    def first_chance(shift):
        folder = edited(DSPARK, tmp_path / str(shift), weights=lambda w: w["confidence_head.proj.bias"].add_(shift))
        engine = kit_engine(draft=folder, speculation="tree", copy_drafts=False)
        trees = record_calls(engine.executor.drafter, "propose")
        run(engine, PROMPTS[2], max_tokens=2)
        return float(trees[0][2][0, 1:].exp().sum())

    assert first_chance(-16) < 0.8 * first_chance(16)


@pytest.mark.parametrize("name", ["dspark rnn", "dflash2", "dspark reduced"])
def test_they_compile_whole(tmp_path, name):
    folder = make_variant(name, tmp_path / "draft")
    eager, compiled = kit_engine(draft=folder), kit_engine(draft=folder)
    unpacked_drafter(compiled, lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"), folder)
    assert run(compiled, PROMPTS[0], max_tokens=12).rounds == run(eager, PROMPTS[0], max_tokens=12).rounds


def test_absent_target_layer_ids_are_spread_by_the_authors_rule(tmp_path):
    def deepen(config):
        config.update(num_hidden_layers=36, layer_types=None)

    def draft(config):
        config.update(num_hidden_layers=5, num_target_layers=36, layer_types=None, dflash_config={"mask_token_id": 9})

    pair = Checkpoints.open(edited(TARGET, tmp_path / "target", deepen), edited(DFLASH, tmp_path / "draft", draft))
    assert pair.draft.config.target_layer_ids == (1, 9, 17, 25, 33)


@pytest.mark.parametrize("key", ["is_causal", "dflash_config.causal"])
def test_a_causal_block_is_honoured(tmp_path, key):
    """The first positions of a causal block do not depend on how many positions follow."""

    def table(block, causal):
        edit = lambda config: (put(key, causal)(config), config.update(block_size=block))  # noqa: E731
        engine = kit_engine(draft=edited(DFLASH, tmp_path / f"{block}{causal}", edit))
        drafts = record_drafts(engine)
        run(engine, PROMPTS[0], max_tokens=2)
        return drafts[0][1][:, :3]

    assert [table(4, causal).allclose(table(16, causal), atol=1e-3) for causal in (True, False)] == [True, False]


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("dflash", "architectures", ["Eagle3Speculator"]),
        ("dflash", "speculators_config", {"algorithm": "dflash"}),
        ("dflash", "dflash_config.projector_type", "domino"),
        ("dflash", "dflash_config.shift_label", True),
        ("dflash", "dflash_config.output_multiplier", 2),
        ("dflash", "dflash_config.target_layer_ids", [-2, 2]),
        ("dflash", "block_size", 33),
        ("dflash2", "dflash_config.conv_group_size", 5),
        ("dflash2", "dflash_config.selector_top_k", 12),
        ("dflash2", "dflash_config.selector_rank", None),
        ("dspark", "markov_head_type", "lstm"),
        ("dspark", "markov_rank", -1),
        ("dspark", "sample_from_anchor", 0),
        ("dspark", "target_layer_ids", [0, 4]),
    ],
)
def test_a_bad_config_names_its_key(tmp_path, name, path, value):
    folder = edited(make_variant(name, tmp_path / "good"), tmp_path / "bad", put(path, value))
    with pytest.raises(CheckpointError, match=path.rpartition(".")[2]):
        Checkpoints.open(TARGET, folder)
