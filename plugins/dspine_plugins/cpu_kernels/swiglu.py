"""The CPU kernel of `swiglu`. A task is one token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import floats, inline, sigmoid
from .threads import NUM_TOKENS, Kernel, next_task, take_arguments


@inline
def activate(gate_up: int, destination: int, width: int) -> None:
    """Apply SwiGLU to one row."""
    gates = floats(gate_up)
    ups = floats(gate_up + 4 * width)
    out = floats(destination)
    for index in range(width):
        out[index] = gates[index] * sigmoid(gates[index]) * ups[index]


@Kernel
def _swiglu(arguments: Any) -> None:
    gate_up, output, width = take_arguments(arguments, 3)
    num_tokens = arguments[NUM_TOKENS]
    token = next_task(arguments)
    while token < num_tokens:
        activate(gate_up + 8 * token * width, output + 4 * token * width, width)
        token = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(inputs[0])


@computes_in_float32()
def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    out = outputs[0]
    width = out.shape[-1]
    _swiglu.run(inputs[0].data_ptr(), out.data_ptr(), width, num_tokens=out.numel() // width, work_per_token=4 * width)
