"""The cosines and sines of the rotary position embedding."""

import math
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ..launching import Launchable
from .common import block_size, load_vector
from .synchronization import wait_for_inputs

_TAU_HIGH = tl.constexpr(float(np.float32(math.tau)))
_TAU_LOW = tl.constexpr(math.tau - _TAU_HIGH.value)


@triton.jit
def store_rotation(
    rotation: tl.tensor, position: tl.tensor, frequencies: tl.tensor, scales: tl.tensor, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Store one token's rotation.

    A GPU's fast cosine is exact to 2**-21 within one turn. Whole turns are taken off in two steps, which lose no more.
    """
    offs = tl.arange(0, BLOCK_D)
    angles = position.to(tl.float32) * load_vector(frequencies, offs, DIM)
    turns = tl.floor(angles / _TAU_HIGH + 0.5)
    angles = tl.fma(turns, -_TAU_LOW, tl.fma(turns, -_TAU_HIGH, angles))
    scale = 1.0 if scales is None else load_vector(scales, offs, DIM)
    tl.store(rotation + offs, libdevice.fast_cosf(angles) * scale, mask=offs < DIM)
    tl.store(rotation + DIM + offs, libdevice.fast_sinf(angles) * scale, mask=offs < DIM)


@Launchable
@triton.jit
def _rotary_angles(
    positions: tl.tensor, frequencies: tl.tensor, scales: tl.tensor, rotation: tl.tensor,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    store_rotation(rotation + 2 * token * DIM, tl.load(positions + token), frequencies, scales, DIM, BLOCK_D)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    positions, frequencies, scales = (*inputs, None)[:3]
    dim = outputs[0].shape[-1]
    _rotary_angles[(inputs[0].numel(),)](positions, frequencies, scales, *outputs, dim, block_size(dim))
