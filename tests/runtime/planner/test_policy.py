"""`speculation="auto"`, on made-up costs so that no test depends on a clock."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dspine_runtime.core.draft_policy import Load
from dspine_runtime.core.round_shapes import RoundShape, RoundShapes
from dspine_runtime.core.running_request import RunningRequest
from dspine_runtime.core.scheduler_output import StepOutput
from dspine_runtime.planner import policy
from dspine_runtime.planner.cost_model import Costs
from dspine_runtime.planner.policy import NgramRounds, Planner
from dspine_runtime.planner.repetition import MATCH_TOKENS, RepetitionWatcher
from dspine_runtime.spec_decode.drafter import Tree
from dspine_runtime.spec_decode.ngram_drafter import NgramDrafter
from dspine_runtime.spec_decode.tree_builder import Drafting
from dspine_runtime.utils.measurements import measured_once
from dspine_trt import SamplingParams
from tests.support.fakes import DRAFTS, counter, counting, drain, fixed, make_engine, run, submit
from tests.support.kit import (
    ANSWERS,
    DRAFTER,
    END_TOKENS,
    J_ANSWER,
    PROMPTS,
    TARGET,
    J,
    ids,
    kit_engine,
    open_kit,
    record_calls,
    record_drafts,
)
from tests.support.streams import like_a_gpu, moved, shuffled


class Priced:
    """Costs from a formula of (requests, rows, drafting)."""

    def __init__(self, formula):
        self.seconds = lambda requests, rows, drafting, context: formula(requests, np.asarray(rows), drafting)


GPU_LIKE = Priced(lambda requests, rows, drafting: 5 + 0.7 * drafting + 0.025 * np.maximum(rows - 128, 0))
CPU_LIKE = Priced(lambda requests, rows, drafting: 10 + 2 * drafting * requests + 0.6 * rows)


def test_costs_are_recovered_from_a_few_noisy_timings():
    def truth(requests, rows, drafting, context):
        return 5 + 0.025 * max(rows - 128, 0) + drafting * (0.6 + 0.05 * requests) + 5e-5 * context * requests

    shapes, rng = RoundShapes(64, adaptive=True), np.random.default_rng(0)
    sizes = [
        (*shape[:2], shape.nodes > 1, context)
        for n in (1, 8, 32)
        for shape in shapes.for_batch(n)
        for context in (32, 1024)
    ]
    costs = Costs([(*size, truth(*size) * rng.uniform(0.99, 1.01)) for size in sizes])
    for size in [(4, 64, True, 500), (16, 16, False, 2000), (24, 384, True, 100)]:
        assert costs.seconds(*size) == pytest.approx(truth(*size), rel=0.05)


def test_a_measurement_is_made_once_and_a_damaged_cache_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setenv("DSPINE_CACHE", str(tmp_path / "cache"))
    cpu, results = torch.device("cpu"), iter(range(9))
    assert [measured_once("test", key, cpu, lambda: next(results)) for key in "aba"] == [0, 1, 0]
    for path in (tmp_path / "cache").iterdir():
        path.write_text("[]")
    assert measured_once("test", "a", cpu, lambda: next(results)) == 2
    monkeypatch.setenv("DSPINE_CACHE", str(path))  # A file, where a folder should be.
    assert measured_once("test", "a", cpu, lambda: next(results)) == 3


@given(st.integers(0, 2**31), st.booleans())
def test_the_token_budget_goes_to_the_likeliest_nodes_of_any_request(seed, trimmed):
    generator, engine = torch.Generator().manual_seed(seed), make_engine(counter(), counting)
    for opts_in in (True, True, False, True):
        submit(engine, speculation=opts_in)
    engine.step()
    scores = torch.cat((torch.zeros(4, 1), -torch.rand(4, 3, generator=generator).cumsum(1)), 1)
    tree = Tree(*torch.zeros(2, 4, 4, dtype=torch.int32), scores)
    drafts = int(torch.randint(10, (), generator=generator))
    with torch.inference_mode():
        batch = engine.executor.state.gather(torch.arange(1, 5, dtype=torch.int32))
        shape = RoundShape(4, 16 if trimmed else 4 + drafts, 4)
        rows, _ = engine.executor.select(
            tree,
            batch,
            shape,
            np.where(np.arange(1, 13) == drafts, 0.0, 99.0)[: 12 * bool(drafts)] if trimmed else None,
        )
    best = sorted(((float(scores[at, node]), at) for at in (0, 1, 3) for node in (1, 2, 3)), reverse=True)[:drafts]
    assert rows.query_ranges.diff().flatten().tolist() == [
        1 + sum(at == request for _, at in best) for request in range(4)
    ]


def test_the_budget_follows_the_load_and_the_hardware():
    accept_probs = 0.8 / np.arange(1, 64) ** 0.8

    def rows_each(costs, requests, padded):
        chooser = Planner(RoundShapes(64, adaptive=True), costs, padded)
        for _ in range(policy.LEAST_TREES):
            chooser.record(StepOutput([0] * 5, accepted=5, drafted=63, accept_probs=accept_probs))
        return chooser.plan(Load(requests, requests, requests, 100)).shape.num_tokens / requests

    assert [rows_each(GPU_LIKE, requests, padded=True) for requests in (1, 4, 32)] == [64, 32, 4]
    assert 6 < rows_each(CPU_LIKE, 1, padded=False) < 20
    assert rows_each(CPU_LIKE, 64, padded=False) == 1


@pytest.mark.parametrize("execution", [lambda: None, like_a_gpu])
def test_a_drafter_that_goes_wrong_is_paused_and_then_resumed_once_it_is_right_again(execution):
    def script(history):
        return counting(history) if len(history) < 16 or len(history) > 60 else [history[-1]] * 3

    engine = make_engine(counter(), script, costs=CPU_LIKE, execution=execution())
    request = run(engine, max_tokens=200)
    assert request.tokens == [(2 + step) % 32 for step in range(200)]

    drafted, accepted = ([getattr(round_, name) for round_ in request.rounds] for name in ("drafted", "accepted"))
    wrong, paused = accepted.index(0), drafted.index(0)
    assert accepted[wrong - 2] == 3
    assert paused - wrong <= 16
    assert drafted[paused : paused + policy.PAUSES[0]] == [0] * policy.PAUSES[0]
    assert accepted[-10:-1] == [3] * 9


def test_a_drafter_that_is_always_wrong_costs_under_three_percent():
    engine = make_engine(counter(), lambda history: [history[-1]] * 3, costs=CPU_LIKE, max_seq_len=1024)
    rounds = run(engine, max_tokens=1000).rounds
    spent = sum(CPU_LIKE.seconds(1, 1 + round_.drafted, round_.drafted > 0, 0) for round_ in rounds)
    assert spent < 1.03 * len(rounds) * CPU_LIKE.seconds(1, 1, False, 0)


def test_one_unlucky_round_of_a_batch_does_not_pause_a_good_drafter():
    chooser, accept_probs = Planner(RoundShapes(8, adaptive=True), CPU_LIKE, padded=False), 0.8 ** np.arange(1, 8)
    for accepted in [3] * 10 + [0]:
        chooser.plan(Load(4, 4, 4, 100))
        for _ in range(4):
            chooser.record(StepOutput([0], accepted=accepted, drafted=7, accept_probs=accept_probs))
    assert chooser.plan(Load(4, 4, 4, 100)).shape.num_tokens > 4


def drive(chooser, costs, accept_probs, accepted, rounds):
    """Every tree claims `accept_probs`. Returns each round's size, and the speed if none is accepted."""
    rows = []
    for _ in range(rounds):
        rows.append(chooser.plan(Load(1, 1, 1, 100)).shape.num_tokens)
        if rows[-1] > 1:
            chooser.record(StepOutput([0], accepted=accepted, drafted=rows[-1] - 1, accept_probs=accept_probs))
    return rows, rounds * costs.seconds(1, 1, False, 0) / sum(costs.seconds(1, count, count > 1, 0) for count in rows)


@pytest.mark.parametrize("claim", [0.9, 0.3, 0.001], ids=["confident", "modest", "honest"])
def test_a_wrong_drafter_is_dropped_even_where_tokens_are_nearly_free(claim):
    chooser = Planner(RoundShapes(64, adaptive=True), GPU_LIKE, padded=True)
    good = 0.9 / np.arange(1, 64) ** 0.8
    drive(chooser, GPU_LIKE, good, accepted=6, rounds=100)
    rows, speed = drive(chooser, GPU_LIKE, good * claim / 0.9, accepted=0, rounds=400)
    assert rows.index(1) <= (16 if claim != 0.3 else 32)
    assert speed > 0.98

    chooser.note_arrival()
    rows, _ = drive(chooser, GPU_LIKE, good, accepted=6, rounds=100)
    assert rows[policy.PAUSES[1] :] == [64] * (100 - policy.PAUSES[1])


def test_a_hard_stretch_does_not_pause_a_drafter_that_has_been_paying():
    chooser = Planner(RoundShapes(32, adaptive=True), CPU_LIKE, padded=False)
    accept_probs = 0.55 / np.arange(1, 32)
    drive(chooser, CPU_LIKE, accept_probs, accepted=2, rounds=20)
    rows, _ = drive(chooser, CPU_LIKE, accept_probs / 4, accepted=0, rounds=10)
    assert 1 not in rows
    rows, _ = drive(chooser, CPU_LIKE, accept_probs / 4, accepted=0, rounds=20)
    assert 1 in rows


@pytest.mark.parametrize("on_gpu", [False, True], ids=["alone on a CPU", "in whole trees on a GPU"])
def test_ngram_drafts_go_on_while_the_drafter_is_paused(on_gpu):
    """The target counts round and round, so from its second lap it repeats itself. The drafter is always wrong."""
    ngrams = NgramDrafter(Drafting("auto", DRAFTS, copy_drafts=True, calibrate=True), torch.device("cpu"))
    model_rounds = []

    def wrong(history):
        model_rounds.append(len(history))
        return counting(history) if on_gpu and len(history) > 34 else [history[-1]] * DRAFTS

    engine = make_engine(counter(), wrong, costs=CPU_LIKE, execution=like_a_gpu() if on_gpu else None)
    engine.executor.ngram_drafter = ngrams
    planner = engine.scheduler.draft_policy
    planner._ngram_rounds = NgramRounds(DRAFTS + 1, ngram_only=not on_gpu)
    request = run(engine, max_tokens=80)
    assert request.tokens == [(2 + step) % 32 for step in range(80)]
    assert planner._pause is not None
    assert [round_.drafted for round_ in request.rounds[28:32]] == [0] * 4
    assert [round_.accepted for round_ in request.rounds[-8:-1]] == [DRAFTS] * 7
    assert (max(model_rounds) > 34) == on_gpu


@pytest.mark.parametrize("draft", [DRAFTER, TARGET], ids=["block drafter", "language model"])
def test_a_drafter_misses_nothing_in_rounds_of_ngram_drafts(draft):
    options = {"draft": draft, "speculation": "auto", "draft_precision": "full", "prefix_cache_tokens": 0}
    engine = kit_engine(**options)
    planner = engine.scheduler.draft_policy
    planner._drafting_round = lambda load: None
    planner._costs = CPU_LIKE
    planner.note_round_time = lambda seconds: None
    prompt = PROMPTS[0] + ANSWERS[0] + PROMPTS[0]
    request = submit(engine, prompt, max_tokens=200)
    while sum(round_.accepted for round_ in request.rounds) < 20:
        engine.step()
        assert not request.finished

    def next_draft(engine):
        builds = record_calls(engine.executor.drafter.tree_builder, "_score_edges")
        with torch.inference_mode():
            req_indices = torch.tensor([engine.scheduler.running[0].req_index], dtype=torch.int32)
            engine.executor.drafter.propose(engine.executor.state, engine.executor.state.gather(req_indices), 15)
        return builds[-1]

    fresh = kit_engine(**options)
    known = submit(fresh, prompt + request.tokens[:-1], max_tokens=200)
    while not known.tokens:
        fresh.step()
    assert known.tokens == request.tokens[-1:]
    torch.testing.assert_close(next_draft(engine)[1][..., :-1, 1], next_draft(fresh)[1][..., :-1, 1], atol=1e-3, rtol=0)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.lists(st.lists(st.integers(0, 3), max_size=3)))
def test_a_request_is_repeating_when_its_latest_tokens_occurred_before(prompt, rounds):
    request = submit(make_engine(counter()), prompt)
    running, watcher = RunningRequest(request, 1, prompt), RepetitionWatcher()
    for tokens in rounds:
        request.tokens += tokens
        text = prompt + request.tokens
        earlier = [text[start : start + MATCH_TOKENS] for start in range(len(text) - MATCH_TOKENS)]
        assert watcher.is_repeating(running) == (text[-MATCH_TOKENS:] in earlier)


def test_under_load_nothing_is_drafted_and_afterwards_the_drafter_has_missed_nothing():
    costs = Priced(lambda requests, rows, drafting: 1 + 0 * rows + 99 * drafting * (requests > 2))
    options = {"speculation": "auto", "draft_precision": "full"}
    engine, always = moved(kit_engine(**options), None, costs), kit_engine()
    drafts, rows = record_drafts(engine), []
    engine.executor.target.head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    request = submit(engine, PROMPTS[1], eos=END_TOKENS)
    for _ in range(4):
        engine.step()
    for _ in range(3):
        submit(engine, J, max_tokens=9)
    engine.step()

    before, rows[:] = len(drafts), []
    for _ in range(8):
        engine.step()
    assert (len(drafts), rows) == (before, [4] * 8)

    known, right = request.prompt + request.tokens[:-1], record_drafts(always)
    engine.step()
    run(always, known, max_tokens=2)
    torch.testing.assert_close(drafts[before], right[0], atol=1e-3, rtol=0)
    drain(engine)
    assert request.tokens == ANSWERS[1]


def test_choosing_the_best_cut_after_seeing_the_drafts_does_not_bias_the_output():
    """DSpark's example, in which such a search over a ratio-accepted chain would emit (0.85, 0.15)."""
    costs = Priced(lambda requests, rows, drafting: 1 / np.array([1, 1, 0.5, 0.45, 0.01])[rows])
    engine, generator = (
        make_engine(fixed([math.log(0.7), math.log(0.3)]), counting, costs=costs),
        np.random.default_rng(0),
    )

    def propose(state, batch, useful_depth):
        first = int(generator.integers(2))
        accept_probs = torch.tensor([[1, 0.8, 0.8 * (0.9, 1e-9)[first], 1e-10]])
        tokens = torch.tensor([[int(batch.anchors), first, int(generator.integers(2)), 0]], dtype=torch.int32)
        return Tree(tokens, torch.tensor([[0, 0, 1, 2]], dtype=torch.int32), accept_probs.log())

    engine.executor.drafter.propose = propose
    engine.scheduler.draft_policy.record = lambda step_output: (
        None
    )  # With no forecast, every round drafts and then searches.
    requests = [run(engine, max_tokens=250, temperature=1, seed=seed) for seed in range(16)]
    assert {round_.drafted for request in requests for round_ in request.rounds} == {1, 2}
    assert Counter(token for request in requests for token in request.tokens)[0] / 4000 == pytest.approx(0.7, abs=0.025)


@pytest.mark.parametrize("speculation", ["auto", "chain", "tree"])
def test_a_request_can_opt_out(speculation):
    out = SamplingParams(speculation=False)
    with open_kit(speculation=speculation) as llm:
        (plain, drafted), alone = llm.generate([J, J], [out, SamplingParams()]), llm.generate(J, out)
    assert ids(plain) == ids(drafted) == ids(alone) == J_ANSWER
    assert plain.speculation.plain_rounds == alone.speculation.plain_rounds == len(J_ANSWER) - 1
    assert drafted.speculation.accepted[0] > 0


@pytest.mark.parametrize("seed", range(3))
def test_shared_budgets_on_an_async_padded_device_change_no_token(seed):
    sampled = {"temperature": 1.3, "max_tokens": 60, "seed": seed, "presence_penalty": 0.2}
    engines = (
        kit_engine(speculation="off"),
        moved(kit_engine(speculation="auto"), shuffled(seed), GPU_LIKE),
    )
    answers = []
    for engine in engines:
        requests = [submit(engine, prompt, eos=END_TOKENS, **params) for prompt in PROMPTS for params in ({}, sampled)]
        drain(engine)
        answers.append([request.tokens for request in requests])
    assert answers[0] == answers[1]
    assert len({round_.drafted for request in requests for round_ in request.rounds}) > 8
