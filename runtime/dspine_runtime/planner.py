"""How many rows the next round should verify, and whether to draft at all.

The aim is tokens per second: the requests' own tokens plus the chances of the drafts that are verified, over the
round's measured cost. The host chooses the total, and the device gives the rows to the likeliest nodes of any request.
The target's tokens do not depend on which drafts it is shown, so no choice made here can bias them.
"""

import math
from collections import deque
from collections.abc import Callable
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
        self._paused = self._pauses = self._streak = 0
        self._last_load = Load(0, 0, 0, 0)

    @property
    def _trust(self) -> float:
        """Scales the drafter's chances when it has lately been worse than it claimed."""
        return min((self._accepted + 1) / (self._expected + 1), 1)

    def record(self, gain: Gain) -> None:
        if gain.chances is not None:
            expected = float(gain.chances[: gain.drafted].sum())
            kept = math.exp(-expected / MEMORY)
            self._accepted, self._expected = kept * self._accepted + gain.accepted, kept * self._expected + expected
            self._trees.append(gain.chances)

    def plan(self, load: Load) -> Plan:
        plain = RoundShape(load.size, load.size, 1)
        if not load.drafters:
            return Plan(plain)
        if 0 < self._paused < PAUSES[self._pauses] and load[:3] == self._last_load[:3]:  # Nothing has changed.
            self._paused += 1
            return Plan(plain)
        self._last_load = load
        if self._paused >= PAUSES[self._pauses]:  # The forecast is stale: forget it.
            self._trees.clear()
            self._accepted = self._expected = 0.0
            self._paused, self._pauses = 0, min(self._pauses + 1, len(PAUSES) - 1)

        budgets = np.array(self._shapes.budgets(load.size))
        if not self._padded:
            budgets = np.arange(
                load.requests + 1, min(budgets[-1], load.requests + load.drafters * (self._shapes.nodes - 1)) + 1
            )
        seconds = self._costs.seconds(load.size, budgets, True, load.context)
        rates = (load.requests + self._forecast(budgets - load.requests, load.drafters)) / seconds
        plain_rate = load.requests / float(self._costs.seconds(load.size, load.size, False, load.context))
        if rates.max() < MARGIN * plain_rate and len(self._trees) >= LEAST_TREES:
            self._paused, self._streak = self._paused + 1, 0
            return Plan(plain)

        self._paused, self._streak = 0, self._streak + 1
        self._pauses *= self._streak < SETTLED
        shape = RoundShape(load.size, int(budgets[rates.argmax()]), self._shapes.nodes)
        prices = max(rates.max(), plain_rate) * seconds / self._trust
        return Plan(shape, None if self._padded else partial(_trim, prices))

    def _forecast(self, drafts: np.ndarray, drafters: int) -> np.ndarray:
        """The drafts that would be accepted out of so many verified, if the coming trees are like the latest."""
        trees = [*self._trees] or [0.6 / np.arange(1, self._shapes.nodes)]  # With none yet, a middling drafter's.
        per_tree = np.concatenate(([0], np.sort(np.concatenate(trees))[::-1].cumsum())) / len(trees)
        return self._trust * drafters * np.interp(drafts / drafters * len(trees), np.arange(len(per_tree)), per_tree)


def _trim(prices: np.ndarray, chances: np.ndarray) -> int:
    """`prices` are the tokens that the time for 1, 2, ... drafts would earn at the going rate."""
    count = min(len(prices), len(chances))
    return int((chances[:count].cumsum() - prices[:count]).argmax()) + 1 if count else 0
