"""How many tokens the next round should verify, and whether it should draft at all.

The aim is the most tokens a second. A round gives each request one token, and each verified draft adds its probability
of being accepted. The planner divides that by the round's measured cost, and chooses the total. The device then spends
it on the likeliest nodes of any request. The target's tokens do not depend on which drafts it is shown, so nothing that
is chosen here can change them.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from dspine_runtime.core.draft_policy import DraftPolicy, Load
from dspine_runtime.core.limits import MAX_BATCH_SIZE
from dspine_runtime.core.round_shapes import RoundShape, RoundShapes
from dspine_runtime.core.running_request import RunningRequest
from dspine_runtime.core.scheduler_output import RoundPlan, StepOutput

from .cost_model import Costs
from .repetition import RepetitionWatcher

TREES = 16  # The forecast comes from this many of the latest trees, or from four rounds' trees if those are more.
LEAST_TREES = 3  # Drafting goes on until there are this many trees to judge it by.
MARGIN = 1.05  # Drafting must be expected to win by this factor, since the forecast is rough.
NGRAM_MARGIN = 0.97  # N-gram drafts pay in bursts that a pause would miss, so they may lose a little meanwhile.
MEMORY = 12.0  # Trust in the drafter reflects about this many drafts a request that it expected to be accepted.
PAUSES = (16, 64, 256)  # Plain rounds before drafting is tried again, for the first, second and later pauses in a row.
WORTH_TRYING = 1.25  # At a load where even a good drafter would win by less than this, every pause is the longest.
STEADY_ROUNDS = 16  # After this many drafting rounds in a row, the next pause is the shortest again.
WASTED_ROUNDS = 12  # A drafter that has been saving time may waste as much as this many drafting rounds cost.
# After a short match, an n-gram draft's first token is typically right this often, and each later one more often.
_FIRST_COPY_PROB = 0.6
_LATER_COPY_PROB = 0.9


class NgramRounds(NamedTuple):
    """The kind of round that drafts during a pause, for the requests that are repeating earlier text."""

    nodes: int
    ngram_only: bool  # Otherwise it is an ordinary drafting round, whose trees include the n-gram drafts.


class _Forecast(NamedTuple):
    """A drafting round, with its tokens a second and its time as multiples of a plain round's."""

    plan: RoundPlan
    speedup: float
    relative_cost: float


@dataclass
class _Pause:
    """A run of plain rounds, because drafting was forecast to be slower."""

    sizes: tuple[int, ...]  # The counts of requests at which that was forecast. Any others are judged afresh.
    blames_drafter: bool  # A good drafter would have won at this load.
    length: int
    rounds: int = 0


class Planner(DraftPolicy):
    """It forecasts the next trees from the latest ones, and keeps track of how far the drafter can be trusted."""

    def __init__(
        self,
        shapes: RoundShapes,
        costs: Costs,
        padded: bool,
        margin: float = MARGIN,
        ngram_rounds: NgramRounds | None = None,
    ) -> None:
        super().__init__(shapes, padded)
        self._ngram_rounds = ngram_rounds
        self._repetition = RepetitionWatcher()
        self._costs = costs
        self._margin = margin
        self._trees: deque[np.ndarray] = deque(maxlen=MAX_BATCH_SIZE)  # Each is its nodes' probabilities, best first.
        self._good_tree = 0.9 / np.arange(1, shapes.nodes) ** 0.6  # What a good drafter typically gives.
        # Decaying sums of the drafts that were accepted, and of those that the drafter expected to be.
        self._accepted = 1.0
        self._expected = 1.0
        # These two are in plain rounds: the time that drafting has lately saved, and what it adds to the latest round.
        self._savings = 0.0
        self._extra_cost = 0.0
        self._latest_shape = RoundShape.plain(1)
        self._speculating = 1  # The requests with drafts in the latest round that had any.
        self._requests = 1  # All the requests of that round.
        self._drafting_rounds = 0  # In a row.
        self._pauses_in_a_row = 0
        self._pause: _Pause | None = None

    def record(self, step_output: StepOutput) -> None:
        if step_output.accept_probs is None or self._latest_shape.ngram_only:
            return
        expected = float(step_output.accept_probs[: step_output.drafted].sum())
        decay = math.exp(-expected / (MEMORY * self._speculating))
        self._accepted = decay * self._accepted + step_output.accepted
        self._expected = decay * self._expected + expected
        self._trees.append(step_output.accept_probs)
        saved = step_output.accepted / self._requests - self._extra_cost / self._speculating
        self._savings = min(self._savings + saved, WASTED_ROUNDS * self._extra_cost)

    def note_arrival(self) -> None:
        """A new request may be easier to draft for than those that led to the pause."""
        if self._pause and self._pause.blames_drafter:
            self._pause.length = min(self._pause.length, PAUSES[1])

    def plan(self, load: Load, batch: Sequence[RunningRequest] = ()) -> RoundPlan:
        plan = None
        if load.speculating:
            plan = self._drafting_round(load) or self._ngram_round(load, batch)
        plan = plan or RoundPlan(RoundShape.plain(load.batch_size))
        self._latest_shape = plan.shape
        return plan

    def _drafting_round(self, load: Load) -> RoundPlan | None:
        """Return None during a pause."""
        if (load.requests, load.speculating) != (self._requests, self._speculating):
            self._savings = min(self._savings, 0)  # They were made at another load, and say little about this one.
        self._requests = load.requests
        self._speculating = load.speculating
        if self._pause:
            self._pause.rounds += 1
            if self._pause.rounds >= self._pause.length:
                self._forget_forecast()
            elif self._pause.sizes == _sizes(load):
                return None

        trees = [*islice(reversed(self._trees), max(TREES, 4 * load.speculating))]
        trust = min(max(self._accepted / self._expected, 1e-6), 1)
        best = self._best_round(load, trees or [self._good_tree], trust)
        # Hard and easy stretches of text alternate, so a poor forecast alone does not pause a drafter that has paid.
        if best.speedup < self._margin and len(trees) >= LEAST_TREES and (self._pause or self._savings <= 0):
            self._pause_drafting(load)
            return None
        self._pause = None
        self._extra_cost = best.relative_cost - 1
        self._drafting_rounds += 1
        if self._drafting_rounds >= STEADY_ROUNDS:
            self._pauses_in_a_row = 0
        return best.plan

    def _ngram_round(self, load: Load, batch: Sequence[RunningRequest]) -> RoundPlan | None:
        """Return None unless enough requests are repeating earlier text for a round of n-gram drafts to pay.

        Such rounds that run the drafter's model stop for the rest of the pause once they have wasted enough time.
        """
        if not self._ngram_rounds or self._savings < -WASTED_ROUNDS * abs(self._extra_cost):
            return None
        speculating = [running for running in batch if running.request.params.speculation]
        repeating = sum(map(self._repetition.is_repeating, speculating))
        if not repeating:
            return None
        typical_chain = _FIRST_COPY_PROB * _LATER_COPY_PROB ** np.arange(self._ngram_rounds.nodes - 1)
        best = self._best_round(load._replace(speculating=repeating), [typical_chain], 1, self._ngram_rounds)
        return best.plan if best.speedup >= MARGIN else None

    def _forget_forecast(self) -> None:
        """After a pause, the trees from before it say little, so the drafter gets a fresh trial."""
        self._trees.clear()
        self._accepted = 1.0
        self._expected = 1.0
        self._savings = 0.0

    def _pause_drafting(self, load: Load) -> None:
        """Begin a pause, or carry the present one over to a new load."""
        if not self._pause:
            self._pauses_in_a_row += 1
            self._drafting_rounds = 0
            self._savings = 0.0
        good_speedup = self._best_round(load, [self._good_tree], trust=1).speedup
        blames_drafter = good_speedup >= WORTH_TRYING
        length = PAUSES[min(self._pauses_in_a_row, len(PAUSES)) - 1] if blames_drafter else PAUSES[-1]
        if self._pause:
            self._pause = _Pause(_sizes(load), blames_drafter, min(length, self._pause.length), self._pause.rounds)
        else:
            self._pause = _Pause(_sizes(load), blames_drafter, length)

    def _best_round(
        self, load: Load, trees: Sequence[np.ndarray], trust: float, kind: NgramRounds | None = None
    ) -> _Forecast:
        """The best drafting round if the coming trees are like `trees`."""
        nodes, ngram_only = kind or (self.shapes.nodes, False)
        budgets = np.array(self.shapes.budgets(load.batch_size))
        if not self.padded:  # With no graphs, a round can have any size.
            budgets = np.arange(load.requests, min(budgets[-1], load.requests + load.speculating * (nodes - 1))) + 1
        # Entry i is what a tree gains on average, if the i likeliest nodes among all of `trees` are verified.
        best_first = np.sort(np.concatenate(trees))[::-1]
        accepted_by_count = np.concatenate(([0], best_first.cumsum())) / len(trees)
        counts = (budgets - load.requests) / load.speculating * len(trees)
        accepted = np.interp(counts, np.arange(len(accepted_by_count)), accepted_by_count)
        tokens = load.requests + trust * load.speculating * accepted

        seconds = self._costs.seconds(load.batch_size, budgets, not ngram_only, load.context)
        plain_seconds = self._costs.seconds(load.batch_size, load.batch_size, False, load.context)
        rates = tokens / seconds
        plain_rate = load.requests / plain_seconds
        best = rates.argmax()
        shape = RoundShape(load.batch_size, int(budgets[best]), nodes, ngram_only=ngram_only)
        # A round's price is the tokens that its time would earn at the best rate, in the drafter's own probabilities.
        draft_prices = None if self.padded else max(rates.max(), plain_rate) * seconds / trust
        plan = RoundPlan(shape, draft_prices)
        return _Forecast(plan, float(rates[best] / plain_rate), float(seconds[best] / plain_seconds))


def _sizes(load: Load) -> tuple[int, ...]:
    return load.requests, load.speculating, load.batch_size
