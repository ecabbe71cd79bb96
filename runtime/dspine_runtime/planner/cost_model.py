"""How long a round takes on this hardware, fitted to rounds that were timed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# At each of these token counts, the cost of a further token may change.
_TOKEN_KNEES = np.array([4, 8, 16, 64, 128, 256])
# Past this context length, a cached token may cost more, as a request's keys outgrow the processor's cache.
_CONTEXT_KNEE = 256
# Noise can look like a concave curve, so that shape is taken only if its error is below this share of a convex one's.
_CONCAVE_ERROR = 0.6


class Timing(NamedTuple):
    requests: int
    num_tokens: int
    drafting: bool
    context: float
    seconds: float


class Costs:
    """A linear model with no negative weights, so that it stays sensible between and beyond the timed rounds.

    In the number of tokens it is convex for a dense model, where arithmetic overtakes the time to read the weights. It
    is concave for a mixture of experts, where further tokens choose experts that are already being read.
    """

    def __init__(self, timings: ArrayLike, importance: ArrayLike = 1.0) -> None:
        """Each timing has the fields of `Timing`. Its error counts in proportion to its `importance`."""
        requests, num_tokens, drafting, context, seconds = np.array(timings, float).T
        sizes = requests, num_tokens, drafting, context
        importance = np.broadcast_to(importance, seconds.shape)
        self._knees = _TOKEN_KNEES[: np.searchsorted(_TOKEN_KNEES, num_tokens.max())]
        convex_weights, convex_error = _fit(self._terms(*sizes, concave=False), seconds, importance)
        concave_weights, concave_error = _fit(self._terms(*sizes, concave=True), seconds, importance)
        self._least_seconds = seconds.min() / 4  # Noisy timings can leave some kind of round with no weight at all.
        self._concave = concave_error < _CONCAVE_ERROR * convex_error
        self._weights = concave_weights if self._concave else convex_weights

    def seconds(
        self, requests: ArrayLike, num_tokens: ArrayLike, drafting: ArrayLike, context: ArrayLike
    ) -> np.ndarray:
        terms = self._terms(requests, num_tokens, drafting, context, concave=self._concave)
        return np.maximum(terms @ self._weights, self._least_seconds)

    def _terms(self, *sizes: ArrayLike, concave: bool) -> np.ndarray:
        requests, tokens, drafting, context = (np.asarray(size, float) for size in sizes)
        verification = 1, requests, tokens
        draft = drafting, drafting * requests
        attention = context * requests, np.maximum(context - _CONTEXT_KNEE, 0) * requests, context * tokens
        columns: list[ArrayLike] = [*verification, *draft, *attention]
        terms = np.empty((*np.broadcast(*columns).shape, len(columns) + len(self._knees)))
        for index, column in enumerate(columns):
            terms[..., index] = column
        tokens = tokens[..., None]
        terms[..., len(columns) :] = np.minimum(tokens, self._knees) if concave else np.maximum(tokens - self._knees, 0)
        return terms


def _fit(terms: np.ndarray, seconds: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights that minimise the relative errors, and the norm of those errors."""
    terms = terms * (importance / seconds)[:, None]
    scale = np.maximum(terms.max(0), 1e-9)
    kept = list(range(terms.shape[1]))
    while True:
        fitted = np.linalg.lstsq((terms / scale)[:, kept], importance, rcond=None)[0]
        if fitted.min() >= 0:
            break
        kept.pop(fitted.argmin())
    weights = np.zeros(terms.shape[1])
    weights[kept] = fitted / scale[kept]
    return weights, float(np.linalg.norm(terms @ weights - importance))
