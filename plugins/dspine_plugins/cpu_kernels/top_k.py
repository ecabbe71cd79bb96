"""The CPU kernel of `top_k`. A task is one row of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import floats, inline, ints
from .threads import NUM_TOKENS, Kernel, next_task, take_arguments

_CHUNK = 64  # Most chunks have nothing better than the worst token kept, and one vectorised test skips them.


@inline
def _any_above(logits: int, size: int, threshold: Any) -> bool:
    values = floats(logits)
    found = False
    for index in range(size):
        found |= values[index] > threshold
    return found


@inline
def _worst(kept: Any, k: int) -> int:
    """The place of the lowest logit. Among equal ones it is the last, which has the highest id."""
    worst = 0
    for place in range(k):
        if kept[place] <= kept[worst]:
            worst = place
    return worst


@Kernel
def _top_k(arguments: Any) -> None:
    source, output, vocabulary, k = take_arguments(arguments, 4)
    kept = np.empty(k, np.float32)  # The logits of `ids`, which stay in ascending order of id.
    row = next_task(arguments)
    while row < arguments[NUM_TOKENS]:
        address = source + 4 * row * vocabulary
        logits = floats(address)
        ids = ints(output + 4 * row * k)
        for token in range(k):
            ids[token] = token
            kept[token] = -np.inf if np.isnan(logits[token]) else logits[token]
        worst = _worst(kept, k)
        for start in range(k, vocabulary, _CHUNK):
            end = min(start + _CHUNK, vocabulary)
            if not _any_above(address + 4 * start, end - start, kept[worst]):
                continue
            for token in range(start, end):
                if logits[token] > kept[worst]:
                    for place in range(worst, k - 1):
                        ids[place] = ids[place + 1]
                        kept[place] = kept[place + 1]
                    ids[k - 1] = token
                    kept[k - 1] = logits[token]
                    worst = _worst(kept, k)
        row = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(inputs[0])


@computes_in_float32()
def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, k: int) -> None:
    logits = inputs[0]
    vocabulary = logits.shape[-1]
    if not 0 < k <= vocabulary:
        raise ValueError(f"k is {k}, and there are {vocabulary} logits")
    rows = logits.numel() // vocabulary
    _top_k.run(logits.data_ptr(), outputs[0].data_ptr(), vocabulary, k, num_tokens=rows, work_per_token=vocabulary)
