"""Running the float32 kernels for a bfloat16 model, whose activations are rounded between operators as on a GPU."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .intrinsics import floats, inline, shorts

Launcher = Callable[..., None]


def are_floats(*tensors: Tensor | None) -> bool:
    """Whether a launcher under `computes_in_float32` can take these."""
    return all(tensor is None or tensor.dtype in (torch.float32, torch.bfloat16) for tensor in tensors)


def computes_in_float32(*, except_inputs: Sequence[int] = ()) -> Callable[[Launcher], Launcher]:
    """Give a launcher float32 copies of its bfloat16 inputs and outputs. It reads `except_inputs` as they are."""

    def decorate(launch: Launcher) -> Launcher:
        @wraps(launch)
        def launch_widened(
            inputs: Sequence[Any], outputs: Sequence[Tensor], workspace: Sequence[Tensor], **attributes: Any
        ) -> None:
            wide_inputs = [
                tensor.float() if _is_bfloat16(tensor) and index not in except_inputs else tensor
                for index, tensor in enumerate(inputs)
            ]
            wide_outputs = [
                output.new_empty(output.shape, dtype=torch.float32) if _is_bfloat16(output) else output
                for output in outputs
            ]
            launch(wide_inputs, wide_outputs, workspace, **attributes)
            for output, wide in zip(outputs, wide_outputs):
                if wide is not output:
                    output.copy_(wide)

        return launch_widened

    return decorate


def _is_bfloat16(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype is torch.bfloat16


@inline
def widen(source: int, destination: int, size: int) -> None:
    values = shorts(source)
    out = floats(destination)
    for index in range(size):
        out[index] = np.int32(values[index] << 16).view(np.float32)


@inline
def narrow(source: int, destination: int, size: int) -> None:
    """Round to the nearest bfloat16, with ties to even, as PyTorch does."""
    values = floats(source)
    out = shorts(destination)
    for index in range(size):
        bits = np.float32(values[index]).view(np.int32)
        out[index] = 0x7FC0 if np.isnan(values[index]) else (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
