"""The CPU kernel of `log_sum_exp`. A task is one row of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from . import rows
from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import allocate, exp_of_negative, floats, free
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments

_CHUNK = 1024  # Each chunk is summed in float32, and the chunks' sums in float64.


@Kernel
def _log_sum_exp(arguments: Any) -> None:
    source, out, vocabulary = take_arguments(arguments, 3)
    weights = allocate(4 * _CHUNK)
    row = next_task(arguments)
    while row < arguments[NUM_TOKENS]:
        logits = source + 4 * row * vocabulary
        largest = rows.largest(logits, vocabulary)
        shift = largest if np.isfinite(largest) else np.float32(0)
        total = 0.0
        for start in range(0, vocabulary, _CHUNK):
            size = min(_CHUNK, vocabulary - start)
            for index in range(size):
                floats(weights)[index] = exp_of_negative(floats(logits)[start + index] - shift)
            total += rows.total(weights, size)
        floats(out)[row] = largest if largest == np.inf else shift + np.log(total)
        row = next_task(arguments)
    free(weights)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(inputs[0])


@computes_in_float32()
def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    num_tokens, vocabulary = inputs[0].shape
    _log_sum_exp.run(*addresses(*inputs, *outputs), vocabulary, num_tokens=num_tokens, work_per_token=4 * vocabulary)
