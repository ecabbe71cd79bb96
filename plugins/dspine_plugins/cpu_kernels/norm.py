"""The CPU kernel of `rms_norm` and `add_norm`. A task is one token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import floats, inline
from .rows import add, in_vectors, mean_square
from .threads import NUM_TOKENS, Kernel, as_float, float_argument, next_task, take_arguments
from .vectors import LANES, broadcast, load, store


@inline
def inverse_rms(address: int, size: int, eps: Any) -> Any:
    return np.float32(1) / np.sqrt(mean_square(address, size) + eps)


@inline
def normalize(source: int, weight: int, destination: int, size: int, eps: Any) -> None:
    scale = inverse_rms(source, size, eps)
    for index in range(0, in_vectors(size), LANES):
        store(destination + 4 * index, load(source + 4 * index) * broadcast(scale) * load(weight + 4 * index))
    for index in range(in_vectors(size), size):
        floats(destination)[index] = floats(source)[index] * scale * floats(weight)[index]


@Kernel
def _norm(arguments: Any) -> None:
    source, weight, residual_in, output, residual_out, hidden, eps = take_arguments(arguments, 7)
    num_tokens = arguments[NUM_TOKENS]
    token = next_task(arguments)
    while token < num_tokens:
        offset = 4 * token * hidden
        row = source + offset
        if residual_in:
            add(row, residual_in + offset, residual_out + offset, hidden)
            row = residual_out + offset
        normalize(row, weight, output + offset, hidden, as_float(eps))
        token = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    x, weight = inputs[:2]
    has_same_shapes = all(residual.shape == x.shape for residual in inputs[2:])
    return are_floats(*inputs) and has_same_shapes and weight.numel() == x.shape[-1]


@computes_in_float32()
def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, eps: float) -> None:
    x, weight = inputs[:2]
    hidden = weight.numel()
    residual = inputs[2].data_ptr() if len(inputs) > 2 else 0
    _norm.run(
        x.data_ptr(),
        weight.data_ptr(),
        residual,
        outputs[0].data_ptr(),
        outputs[-1].data_ptr(),
        hidden,
        float_argument(eps),
        num_tokens=x.numel() // hidden,
        work_per_token=hidden,
    )
