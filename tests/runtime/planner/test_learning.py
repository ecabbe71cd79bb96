"""Fitting the costs, and correcting them from served rounds. The times come from formulas, and never from a clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dspine_runtime.core.draft_policy import Load
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.core.scheduler_output import StepOutput
from dspine_runtime.planner.cost_learner import CostLearner
from dspine_runtime.planner.cost_model import Costs, Timing
from dspine_runtime.planner.learning import LearningPlanner
from dspine_runtime.planner.policy import Planner
from tests.support.fakes import run
from tests.support.kit import J, kit_engine

SHAPES = RoundShapes(32, adaptive=True)
ACCEPT_PROBS = 0.8 / np.arange(1, 32) ** 0.9
LOAD = Load(requests=1, speculating=1, batch_size=1, context=200)


def quiet(requests, tokens, drafting):
    return 7 + 3 * drafting * requests + 0.9 * tokens


BUSY = {
    "every launch waits": lambda requests, tokens, drafting: quiet(requests, tokens, drafting) + 300,
    "the drafter waits": lambda requests, tokens, drafting: 3 * quiet(requests, tokens, drafting) + 200 * drafting,
    "arithmetic is slow": lambda requests, tokens, drafting: quiet(requests, tokens, drafting) + 15 * tokens,
}


def timings(seconds):
    sizes = [(shape.requests, shape.num_tokens, shape.nodes > 1) for n in (1, 8, 32) for shape in SHAPES.for_batch(n)]
    return [(*size, context, seconds(*size)) for size in sizes for context in (32, 1024)]


def tokens_a_second(planner, rounds, rng):
    """Serve on a quiet machine, where one round in twenty is interrupted. The result leaves the noise out."""
    tokens = 0
    seconds = 0
    for _ in range(rounds):
        shape = planner.plan(LOAD).shape
        drafted = shape.num_tokens - 1
        accepted = ACCEPT_PROBS[:drafted].sum()
        if shape.nodes > 1:
            planner.record(StepOutput([0], accepted=accepted, drafted=drafted, accept_probs=ACCEPT_PROBS))
        cost = quiet(1, shape.num_tokens, shape.nodes > 1)
        planner.note_round_time(cost * rng.uniform(0.9, 1.1) * (5 if rng.random() < 0.05 else 1))
        tokens += 1 + accepted
        seconds += cost
    return tokens / seconds


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("busy", BUSY)
def test_timings_from_a_busy_machine_are_corrected_within_200_rounds(busy, seed):
    rng = np.random.default_rng(seed)
    best = tokens_a_second(Planner(SHAPES, Costs(timings(quiet)), padded=False), 100, rng)
    assert tokens_a_second(Planner(SHAPES, Costs(timings(BUSY[busy])), padded=False), 100, rng) < 0.9 * best
    planner = LearningPlanner(SHAPES, timings(BUSY[busy]))
    tokens_a_second(planner, 200, rng)
    assert tokens_a_second(planner, 100, rng) > 0.95 * best


def test_guided_rounds_are_never_trials_since_they_are_not_timed():
    planner = LearningPlanner(SHAPES, timings(quiet))
    planner._learner.is_stale = True
    guided = [SimpleNamespace(request=SimpleNamespace(grammar=object()))]
    assert len({planner.plan(LOAD, guided).shape for _ in range(4)}) == 1
    assert len({planner.plan(LOAD).shape for _ in range(4)}) == 4


def test_a_large_batch_is_never_held_up_by_trial_rounds():
    planner = LearningPlanner(SHAPES, timings(quiet))
    load = Load(requests=32, speculating=32, batch_size=32, context=200)
    for _ in range(4):
        planner.record(StepOutput([0], accepted=0, drafted=31, accept_probs=ACCEPT_PROBS / 100))
    for _ in range(64):
        assert planner.plan(load).shape.num_tokens == 32
        planner.note_round_time(10 * quiet(32, 32, drafting=False))


@pytest.mark.filterwarnings("error")
@settings(max_examples=25)
@given(st.integers(0, 2**31))
def test_whatever_the_rounds_take_every_forecast_is_a_positive_time(seed):
    rng = np.random.default_rng(seed)
    learner = CostLearner(timings(quiet))
    for _ in range(12):
        requests = int(rng.choice([1, 2, 32, 256]))
        drafting_share = rng.choice([0, 0.5, 1])
        slowdowns = 10 ** rng.uniform(-2, 3, 2)
        for _ in range(16):
            drafting = bool(rng.random() < drafting_share)
            tokens = requests * (1 + drafting * int(rng.integers(8)))
            seconds = quiet(requests, tokens, drafting) * slowdowns[int(drafting)] * rng.lognormal()
            learner.observe(Timing(requests, tokens, drafting, rng.uniform(1, 4000), seconds))
        forecasts = learner.costs.seconds(1, [1, 9], [False, True], 1)
        assert (forecasts > 0).all() and np.isfinite(forecasts).all()


def test_right_timings_stay_right():
    rng = np.random.default_rng(0)
    best = tokens_a_second(Planner(SHAPES, Costs(timings(quiet)), padded=False), 100, rng)
    assert tokens_a_second(LearningPlanner(SHAPES, timings(quiet)), 1000, rng) > 0.98 * best


def test_the_concave_costs_of_a_mixture_of_experts_are_fitted():
    def experts(requests, tokens, drafting):
        """Each token chooses 8 of 128 experts, and a round reads those that any token chose."""
        return 2 + 0.5 * drafting + 20 * (1 - (1 - 8 / 128) ** tokens)

    costs = Costs(timings(experts))
    for size in [(1, 1, False), (1, 8, True), (1, 16, True), (4, 64, True), (16, 200, True)]:
        assert costs.seconds(*size, 200) == pytest.approx(experts(*size), rel=0.12)


def test_the_engine_tells_its_planner_the_size_of_each_round(monkeypatch):
    engine = kit_engine(speculation="auto")
    observed = []
    monkeypatch.setattr(engine.scheduler.draft_policy._learner, "observe", observed.append)
    request = run(engine, J, max_tokens=30)
    assert [timing.num_tokens for timing in observed] == [1 + round_.drafted for round_ in request.rounds]
    assert all(timing.seconds > 0 for timing in observed)
