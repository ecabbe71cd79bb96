"""How many rows the next round should verify, and whether to draft at all.

The aim is tokens per second: the requests' own tokens plus the chances of the drafts that are verified, over the
round's measured cost. The host chooses the total, and the device gives the rows to the likeliest nodes of any request.
The target's tokens do not depend on which drafts it is shown, so no choice made here can bias them.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .costs import Costs
from .request import Gain
from .shapes import RoundShape, RoundShapes

TREES = 48  # The forecast comes from this many of the latest trees.
LEAST_TREES = 3  # Drafting goes on until there are this many to judge by.
MARGIN = 1.05  # Drafting must be expected to win by this much, since the forecast is rough.
MEMORY = 12.0  # Trust in the drafter's own chances reflects about this many drafts that it expected to be accepted.
PAUSES = (16, 64, 256)  # Plain rounds before drafting is tried afresh, for the first, second and later times in a row.
SETTLED = 16  # Drafting rounds after which the next pause is the first again.


class Load(NamedTuple):
    requests: int
    drafters: int  # Those that have not opted out.
    size: int  # The batch with its padding, if rounds are padded.
    context: float  # The mean length.


class Plan(NamedTuple):
    shape: RoundShape
    trim: Callable[[np.ndarray], int] | None = None
    """Where the host can wait for the draft, this maps its chances, best first, to the number worth verifying."""


def whole_trees(shapes: RoundShapes, load: Load, padded: bool) -> Plan:
    if not load.drafters:
        return Plan(RoundShape(load.size, load.size, 1))
    rows = load.size * shapes.nodes if padded else load.requests + load.drafters * (shapes.nodes - 1)
    return Plan(RoundShape(load.size, rows, shapes.nodes))


class Planner:
    def __init__(self, shapes: RoundShapes, costs: Costs, padded: bool) -> None:
        self._shapes, self._costs, self._padded = shapes, costs, padded
        self._trees: deque[np.ndarray] = deque(maxlen=TREES)
        self._accepted = self._expected = 0.0
        self._streak = 0  # Drafting rounds in a row.
        self._pauses = 0  # Pauses since drafting last settled.
        self._rest = 0  # Plain rounds left before drafting is tried afresh.
        self._rested_at: tuple[int, ...] | None = None  # The load at which drafting was last found to lose.
        self._typical = 0.6 / np.arange(1, shapes.nodes)  # A middling drafter's chances.

    def record(self, gain: Gain) -> None:
        if gain.chances is not None:
            expected = float(gain.chances[: gain.drafted].sum())
            kept = math.exp(-expected / MEMORY)
            self._accepted, self._expected = kept * self._accepted + gain.accepted, kept * self._expected + expected
            self._trees.append(gain.chances)

    def plan(self, load: Load) -> Plan:
        plain = Plan(RoundShape(load.size, load.size, 1))
        if not load.drafters:
            return plain
        if self._rested_at:
            self._rest -= 1
            if not self._rest:  # The forecast is stale.
                self._trees.clear()
                self._accepted = self._expected = 0.0
            elif self._rested_at == load[:3]:
                return plain

        trust = min(
            (self._accepted + 1) / (self._expected + 1), 1
        )  # Below 1 if the drafter has been claiming too much.
        speedup, plan = self._best(load, [*self._trees] or [self._typical], trust)
        if speedup >= MARGIN or len(self._trees) < LEAST_TREES:
            self._rested_at, self._streak = None, self._streak + 1
            self._pauses *= self._streak < SETTLED
            return plan
        if not self._rested_at:  # If the load is to blame and not the drafter, there is no hurry to try again.
            hopeful = self._best(load, [self._typical], 1)[0] >= MARGIN
            self._rest = PAUSES[min(self._pauses, len(PAUSES) - 1) if hopeful else -1]
            self._pauses, self._streak = self._pauses + 1, 0
        self._rested_at = load[:3]
        return plain

    def _best(self, load: Load, trees: Sequence[np.ndarray], trust: float) -> tuple[float, Plan]:
        """The best drafting round if the coming trees are like `trees`, and its speed over plain decoding's."""
        budgets = np.array(self._shapes.budgets(load.size))
        if not self._padded:
            whole = whole_trees(self._shapes, load, padded=False).shape.rows
            budgets = np.arange(load.requests, min(budgets[-1], whole)) + 1
        best_first = np.concatenate(([0], np.sort(np.concatenate(trees))[::-1].cumsum())) / len(trees)
        taken = (budgets - load.requests) / load.drafters * len(trees)
        tokens = load.requests + trust * load.drafters * np.interp(taken, np.arange(len(best_first)), best_first)

        seconds = self._costs.seconds(load.size, budgets, True, load.context)
        rates, plain_rate = (
            tokens / seconds,
            load.requests / self._costs.seconds(load.size, load.size, False, load.context),
        )
        trim = None if self._padded else partial(_trim, max(rates.max(), plain_rate) * seconds / trust)
        shape = RoundShape(load.size, int(budgets[rates.argmax()]), self._shapes.nodes)
        return float(rates.max() / plain_rate), Plan(shape, trim)


def _trim(prices: np.ndarray, chances: np.ndarray) -> int:
    """`prices` are the tokens that the time for 1, 2, ... drafts would earn at the going rate."""
    count = min(len(prices), len(chances))
    return int((chances[:count].cumsum() - prices[:count]).argmax()) + 1 if count else 0
