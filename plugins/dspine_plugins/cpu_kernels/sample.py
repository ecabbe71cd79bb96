"""The CPU kernel of `sample`. A task is one row of logits, to which PyTorch has applied any penalties and grammar."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.sample import NO_TOKEN, adjusted_chunks

from . import rows
from .bfloat16 import are_floats
from .intrinsics import compiled, exp_of_negative, floats, inline, ints
from .noise import gumbel, noise_key, uniform
from .sampling_metadata import MIN_P, TEMPERATURE, TOP_K, TOP_P, settings_of
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments

_CHUNK = 128  # Most chunks cannot hold the winner, and one vectorised test skips them.
_SCORE_TOLERANCE = np.float32(0.01)  # That test allows this much rounding error in a score.
_WEIGHT_UNIT = np.float32(2**30)  # Weights are added as integers, so that their order does not matter.
_INFINITY = np.float32(np.inf)


@compiled
def _argmax(logits: int, vocabulary: int) -> int:
    if not rows.all_below(logits, vocabulary, _INFINITY):
        return NO_TOKEN
    best = -_INFINITY
    best_start = 0
    for start in range(0, vocabulary, _CHUNK):
        largest = rows.largest(logits + 4 * start, min(_CHUNK, vocabulary - start))
        if largest > best:
            best = largest
            best_start = start
    token = best_start
    while floats(logits)[token] != best:
        token += 1
    return token if best > -_INFINITY else NO_TOKEN


@compiled
def _best_noisy(logits: Any, vocabulary: int, top: int, floor: Any, temperature: Any, key: Any) -> int:
    """Return the token with the best noisy score among those whose logits exceed `floor`, as that of `top` does.

    A token's noise is below -log(u) for its uniform u, so it needs u < exp(its scaled logit - the best score) to win.
    """
    best = top
    best_score = logits[top] / temperature + gumbel(key, top)
    for start in range(0, vocabulary, _CHUNK):
        end = min(start + _CHUNK, vocabulary)
        threshold = best_score - _SCORE_TOLERANCE * (np.float32(1) + abs(best_score) / np.float32(1000))
        may_win = False
        for token in range(start, end):
            margin = min(logits[token] / temperature - threshold, np.float32(0))
            may_win |= (logits[token] > floor) & (uniform(key, token) <= exp_of_negative(margin))
        for token in range(start, end if may_win else start):
            score = logits[token] / temperature + gumbel(key, token)
            if logits[token] > floor and (score > best_score or (score == best_score and token < best)):
                best = token
                best_score = score
    return best


@compiled
def _count_above(logits: Any, vocabulary: int, floor: Any) -> int:
    count = 0
    for token in range(vocabulary):
        count += logits[token] > floor
    return count


@compiled
def _weight_above(logits: Any, vocabulary: int, top: int, floor: Any, temperature: Any) -> Any:
    max_logit = logits[top]
    total = np.int64(0)
    for token in range(vocabulary):
        weight = exp_of_negative((logits[token] - max_logit) / temperature)
        total += np.int32(weight * _WEIGHT_UNIT + np.float32(0.5)) if logits[token] > floor else 0
    return total


@inline
def _nth_float(n: int) -> Any:
    """Map the integers to the float32 values in order, with 0 at 0."""
    magnitude = np.int32(abs(n)).view(np.float32)
    return -magnitude if n < 0 else magnitude


@compiled
def _below_top_k(logits: Any, vocabulary: int, k: Any) -> Any:
    """Return the largest value that at least `k` logits exceed, or else minus infinity. It bisects the floats."""
    high = np.int64(np.float32(np.inf).view(np.int32))
    low = -high
    while high - low > 1:
        middle = (low + high) // 2
        if _count_above(logits, vocabulary, _nth_float(middle)) >= k:
            low = middle
        else:
            high = middle
    return _nth_float(low)


@compiled
def _draw(logits: Any, vocabulary: int, top: int, settings: Any, key: Any) -> int:
    """As in the reference, a token that fails a filter is drawn again from among the likelier ones."""
    temperature = settings[TEMPERATURE]
    floor = _below_top_k(logits, vocabulary, settings[TOP_K]) if settings[TOP_K] < vocabulary else -_INFINITY
    has_top_p = settings[TOP_P] < 1
    top_p_limit = settings[TOP_P] * _weight_above(logits, vocabulary, top, floor, temperature) if has_top_p else 0
    while True:
        token = _best_noisy(logits, vocabulary, top, floor, temperature, key)
        floor = logits[token]
        if floor == logits[top]:
            return token
        passes_min_p = exp_of_negative((floor - logits[top]) / temperature) >= settings[MIN_P]
        if passes_min_p and (
            not has_top_p or _weight_above(logits, vocabulary, top, floor, temperature) <= top_p_limit
        ):
            return token


@Kernel
def _choose_greedily(arguments: Any) -> None:
    logits, out, vocabulary = take_arguments(arguments, 3)
    row = next_task(arguments)
    while row < arguments[NUM_TOKENS]:
        ints(out)[row] = _argmax(logits + 4 * row * vocabulary, vocabulary)
        row = next_task(arguments)


@Kernel
def _choose_at_random(arguments: Any) -> None:
    """`out` holds the greedy choices when this starts."""
    logits, out, vocabulary, positions, token_to_req, sampling_metadata, seeds = take_arguments(arguments, 7)
    row = next_task(arguments)
    while row < arguments[NUM_TOKENS]:
        req_index = ints(token_to_req)[row]
        settings = settings_of(sampling_metadata, req_index)
        top = np.int64(ints(out)[row])
        if top != NO_TOKEN and settings[TEMPERATURE] > 0:
            key = noise_key(ints(seeds), req_index, ints(positions)[row] + 1)
            ints(out)[row] = _draw(floats(logits + 4 * row * vocabulary), vocabulary, top, settings, key)
        row = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(inputs[0]) and all(inputs[index].dtype is torch.int32 for index in (1, 2, 4))


def launch(inputs: Sequence[Any], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, greedy: bool) -> None:
    logits, positions, token_to_req, sampling_metadata, seeds, *others = inputs
    vocabulary = logits.shape[1]
    for chunk, values in adjusted_chunks(logits, positions, token_to_req, sampling_metadata, *others):
        wide = values.float()
        choice = wide.data_ptr(), outputs[0][chunk].data_ptr(), vocabulary
        _choose_greedily.run(*choice, num_tokens=len(values), work_per_token=vocabulary // 2)
        if not greedy:
            tables = addresses(positions[chunk], token_to_req[chunk], sampling_metadata, seeds)
            _choose_at_random.run(*choice, *tables, num_tokens=len(values), work_per_token=vocabulary)
