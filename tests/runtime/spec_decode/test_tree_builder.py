"""What calibration, n-gram drafts and int8 drafting do to acceptance."""

import numpy as np
import pytest
import torch

from dspine_plugins.ngram import MATCH_LENGTHS, NgramMatch
from dspine_runtime.spec_decode.calibration import Calibration
from tests.support.fakes import run
from tests.support.kit import ANSWERS, DRAFTER, END_TOKENS, PROMPTS, edited, ids, kit_engine, open_kit

CPU = torch.device("cpu")


def rounds_needed(**options):
    with open_kit(**{"speculation": "tree", "max_draft_tokens": 63} | options) as llm:
        results = [llm.generate(prompt) for prompt in PROMPTS]
    assert [ids(result) for result in results] == ANSWERS
    return sum(len(result.speculation.rounds) for result in results)


def test_trees_of_63_need_at_most_69_rounds_and_no_more_with_ngrams_and_calibration():
    assert rounds_needed() <= rounds_needed(copy_drafts=False, calibrate=False) <= 69


def test_int8_drafting_costs_under_two_percent():
    assert rounds_needed(speculation="chain", max_draft_tokens=15, draft_precision="int8") <= 102 * 1.02


def test_ngram_drafts_run_deeper_than_the_block_even_with_a_useless_drafter(tmp_path):
    useless = edited(DRAFTER, tmp_path / "draft", weights=lambda w: w["norm.weight"].zero_())
    deepest = []
    for copying in (False, True):
        engine = kit_engine(draft=useless, speculation="tree", max_draft_tokens=63, copy_drafts=copying)
        request = run(engine, PROMPTS[0], max_tokens=300, logit_bias={64: 100})
        deepest.append(max(round_.accepted for round_ in request.rounds))
    assert deepest[0] <= 15 < 40 < deepest[1]


def test_calibration_learns_what_share_of_its_drafts_an_overconfident_drafter_gets_accepted(tmp_path):
    loud = edited(DRAFTER, tmp_path / "draft", weights=lambda w: w["norm.weight"].mul_(4))
    surprise = []
    for calibrate in (False, True):
        engine, step_outputs = kit_engine(draft=loud, speculation="tree", copy_drafts=False, calibrate=calibrate), []
        engine.scheduler.draft_policy.record = step_outputs.append
        for seed in range(18):
            run(engine, PROMPTS[seed % 6], eos=END_TOKENS, temperature=1.5, seed=seed, max_tokens=50)
        late = step_outputs[len(step_outputs) // 2 :]
        surprise.append(
            sum(step_output.accept_probs.sum() for step_output in late)
            / sum(step_output.accepted for step_output in late)
        )
    assert surprise[0] > 1.5
    assert surprise[1] == pytest.approx(1, abs=0.25)


def test_the_learner_recovers_known_weights_and_copy_probabilities():
    torch.manual_seed(0)
    calibration, count = Calibration(depth=1, k=4, ngram_len=1, device=CPU, learns=True), 6000
    truth, features = torch.tensor([[0.9, -0.3, 0.2, 0.6], [-0.5, 0.4, 0.0, -0.8]]), torch.randn(count, 1, 4, 5, 4)
    row = features[:, 0, 0]
    accept_probs = torch.cat((row[:, :4] @ truth[0], row[:, 4:] @ truth[1]), 1).softmax(1)
    tokens, candidates = accept_probs.multinomial(1), torch.arange(4).expand(count, 1, 4)
    expected = torch.rand(count, 1)
    right = torch.rand(count, 1) < 0.6 + 0.4 * expected
    match = NgramMatch(tokens.where(right, 9), None, torch.full((count, 1), 5), expected, None)

    for calibration_features in calibration.collect_features(candidates, features, match, tokens).numpy():
        if update := calibration.learn(calibration_features, 1, sampled=False):
            update()
    np.testing.assert_allclose(calibration.weights[0], truth, atol=0.1)
    assert calibration.copy_probs[0, 0, 5] == pytest.approx(0.6, abs=0.06)
    assert calibration.copy_probs[0, 0, 0] == 0 < 0.9 < calibration.copy_probs[1, 0, MATCH_LENGTHS - 1]
