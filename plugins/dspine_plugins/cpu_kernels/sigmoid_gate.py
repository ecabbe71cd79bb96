"""The CPU kernel of `sigmoid_gate`. A task is one token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import floats, sigmoid
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments


@Kernel
def _sigmoid_gate(arguments: Any) -> None:
    x, gate, out, width = take_arguments(arguments, 4)
    token = next_task(arguments)
    while token < arguments[NUM_TOKENS]:
        for index in range(token * width, (token + 1) * width):
            floats(out)[index] = floats(x)[index] * sigmoid(floats(gate)[index])
        token = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(*inputs) and inputs[0].shape == inputs[1].shape


@computes_in_float32()
def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    width = outputs[0].shape[-1]
    num_tokens = outputs[0].numel() // width
    _sigmoid_gate.run(*addresses(*inputs, *outputs), width, num_tokens=num_tokens, work_per_token=4 * width)
