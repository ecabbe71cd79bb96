"""N-gram drafts for a target that has no drafter."""

import pytest
import torch

from dspine_runtime.core.limits import Limits
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.planner.cost_model import Costs
from dspine_runtime.spec_decode.ngram_drafter import NgramDrafter
from dspine_runtime.spec_decode.tree_builder import Drafting
from dspine_trt import SamplingParams
from tests.support.fakes import counter, planning, run, submit
from tests.support.kit import ANSWERS, PROMPTS, ids, open_kit

COSTS = Costs([(1, tokens, tokens > 1, 32, 10 + 0.1 * (tokens > 1) + 0.5 * tokens) for tokens in (1, 4, 8, 16)])


def counting_engine(costs=None):
    """Its target counts from 0 to 31 again and again, so from the second time on every token can be copied."""
    drafter = NgramDrafter(Drafting("auto", 7, copy_drafts=True, calibrate=True), torch.device("cpu"))
    limits = Limits(max_batch_size=4, max_seq_len=512, max_num_tokens=64, kv_cache_tokens=2048, page_size=4)
    shapes = RoundShapes(8, adaptive=costs is not None)
    return EngineCore(RoundExecutor(counter(), drafter, limits), shapes, draft_policy=planning(costs))


def test_the_chain_is_what_followed_the_longest_match_and_its_scores_fall():
    engine = counting_engine()
    submit(engine, [3, 4, 5, 20, 21, 22, 23, 24, 25, 26, 9, 5, 11, 3, 4])  # The target goes on with 5.
    submit(engine, [1, 2, 3])
    engine.step()
    state = engine.executor.state
    with torch.inference_mode():
        tree = engine.executor.drafter.propose(state, state.gather(torch.tensor([1, 2], dtype=torch.int32)), 15)
    assert tree.tokens[0].tolist() == [5, 20, 21, 22, 23, 24, 25, 26]
    assert tree.parents[0].tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
    assert tree.scores[0, 0] == 0 and (tree.scores[0].diff() < 0).all() and tree.scores[0].isfinite().all()
    assert tree.scores[1].tolist() == [0] + [-torch.inf] * 7


def test_new_text_verifies_no_drafts_and_copied_text_takes_whole_chains():
    request = run(counting_engine(COSTS), [0], max_tokens=200)
    assert request.tokens == [(1 + step) % 32 for step in range(200)]
    assert {round_.drafted for round_ in request.rounds[:30]} == {0}
    assert [round_.accepted for round_ in request.rounds[-6:-1]] == [7] * 5


def test_copy_probabilities_are_learned():
    engine = counting_engine()
    before = engine.executor.drafter.calibration.copy_probs.clone()
    run(engine, [0], max_tokens=300)
    change = engine.executor.drafter.calibration.copy_probs - before
    assert change[0, 2, 40] > 0.02  # Greedy requests went on copying long matches.
    assert not change[1].any()  # No request was sampled.


def test_it_is_the_default_without_a_drafter_and_changes_no_answer():
    sampled = SamplingParams(max_tokens=30, temperature=1, seed=3)
    with open_kit(draft=None) as llm, open_kit(draft=None, copy_drafts=False) as plain:
        assert (llm.setup.backend, llm.setup.speculation) == ("ngram", "auto")
        assert (plain.setup.backend, plain.setup.speculation) == (None, "off")
        params = [SamplingParams(max_tokens=len(answer)) for answer in ANSWERS]
        assert [ids(result) for result in llm.generate(PROMPTS, params)] == ANSWERS
        assert [*map(ids, llm.generate(PROMPTS, sampled))] == [*map(ids, plain.generate(PROMPTS, sampled))]


@pytest.mark.parametrize("option", [{"draft_precision": "int8"}, {"max_draft_tokens": 128}, {"calibrate": "yes"}])
def test_an_option_that_it_cannot_honour_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        open_kit(draft=None, **option)
