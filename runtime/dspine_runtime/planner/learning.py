"""A planner whose costs follow the rounds that it serves, so that timings from a busy machine correct themselves."""

from collections.abc import Sequence
from itertools import count

from dspine_runtime.core.draft_policy import Load
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.core.running_request import RunningRequest
from dspine_runtime.core.scheduler_output import RoundPlan, StepOutput

from .cost_learner import CostLearner
from .cost_model import Timing
from .policy import MARGIN, NgramRounds, Planner

# A trial round tries a token budget only to time it. In a larger batch, that would delay requests too much.
_MOST_TRIAL_REQUESTS = 4


class LearningPlanner(Planner):
    """A planner that gives each round's time to its `CostLearner`. It needs eager rounds and no async scheduling."""

    def __init__(
        self,
        shapes: RoundShapes,
        timings: Sequence[Sequence[float]],
        margin: float = MARGIN,
        ngram_rounds: NgramRounds | None = None,
    ) -> None:
        self._learner = CostLearner(timings)
        super().__init__(shapes, self._learner.costs, padded=False, margin=margin, ngram_rounds=ngram_rounds)
        self._trials = count()
        self._load = Load(0, 0, 0, 0)
        self._num_drafts = 0

    def plan(self, load: Load, batch: Sequence[RunningRequest] = ()) -> RoundPlan:
        may_try = self._learner.is_stale and load.speculating and load.requests <= _MOST_TRIAL_REQUESTS
        is_trial = may_try and not any(running.request.grammar for running in batch)  # Guided rounds are not timed.
        plan = self._trial_round(load) if is_trial else super().plan(load, batch)
        self._load = load
        self._latest_shape = plan.shape
        self._num_drafts = 0
        return plan

    def record(self, step_output: StepOutput) -> None:
        super().record(step_output)
        self._num_drafts += step_output.drafted

    def note_round_time(self, seconds: float) -> None:
        load = self._load
        num_tokens = load.requests + self._num_drafts
        is_drafting = self._latest_shape.nodes > 1 and not self._latest_shape.ngram_only
        self._learner.observe(Timing(load.requests, num_tokens, is_drafting, load.context, seconds))
        self._costs = self._learner.costs

    def _trial_round(self, load: Load) -> RoundPlan:
        """Take each size of round in turn. Wrong costs would keep choosing one size, and never learn of the others."""
        self._pause = None
        shapes = self.shapes.for_batch(load.batch_size)
        shape = shapes[next(self._trials) % len(shapes)]
        return RoundPlan(shape._replace(num_tokens=min(shape.num_tokens, self.tokens_of_whole_trees(load))))
