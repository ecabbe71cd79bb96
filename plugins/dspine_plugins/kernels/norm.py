"""RMS norm, with or without the residual addition before it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import norm
from ..launching import Launchable
from .common import block_size, load_tile, load_vector, ordered_sum, store_tile
from .synchronization import wait_for_inputs

_SQUARES_GROUP = tl.constexpr(norm.SQUARES_GROUP)


@triton.jit
def add_and_defer_norm(
    tile: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, start_n: tl.tensor, residual: tl.tensor, weight: tl.tensor,
    weighted: tl.tensor, squares: tl.tensor, new_residual: tl.tensor, HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Add a tile [tokens, features from `start_n`] to the residual, and store the sum and its `deferred_norm`."""
    BLOCK_M: tl.constexpr = tile.shape[0]
    GROUPS: tl.constexpr = tile.shape[1] // _SQUARES_GROUP
    offs_n = start_n + tl.arange(0, tile.shape[1])
    tile += load_tile(residual, offs_m, mask_m, offs_n, HIDDEN, HIDDEN).to(tl.float32)
    hidden = tile.to(new_residual.dtype.element_ty).to(tl.float32)
    store_tile(new_residual, offs_m, mask_m, offs_n, HIDDEN, hidden)
    store_tile(weighted, offs_m, mask_m, offs_n, HIDDEN, hidden * load_vector(weight, offs_n, HIDDEN)[None, :])
    sums = ordered_sum((hidden * hidden).reshape(BLOCK_M * GROUPS, _SQUARES_GROUP)).reshape(BLOCK_M, GROUPS)
    offs_group = start_n // _SQUARES_GROUP + tl.arange(0, GROUPS)
    store_tile(squares, offs_m, mask_m, offs_group, (HIDDEN + _SQUARES_GROUP - 1) // _SQUARES_GROUP, sums)


@Launchable
@triton.jit
def _norm(
    x: tl.tensor, weight: tl.tensor, residual: tl.tensor, normed: tl.tensor, new_residual: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program normalises one token's hidden state."""
    wait_for_inputs(PDL)
    start = tl.program_id(0).to(tl.int64) * HIDDEN
    offs = tl.arange(0, BLOCK)
    hidden = load_vector(x + start, offs, HIDDEN)
    if residual is not None:
        # The sum is rounded to the residual's dtype before the norm, as it is in the reference.
        rounded = (hidden + load_vector(residual + start, offs, HIDDEN)).to(new_residual.dtype.element_ty)
        tl.store(new_residual + start + offs, rounded, mask=offs < HIDDEN)
        hidden = rounded.to(tl.float32)
    hidden *= tl.rsqrt(tl.sum(hidden * hidden) / HIDDEN + eps) * load_vector(weight, offs, HIDDEN)
    tl.store(normed + start + offs, hidden.to(normed.dtype.element_ty), mask=offs < HIDDEN)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, eps: float) -> None:
    x, weight = inputs[:2]
    adds_residual = len(outputs) == 2
    residual = inputs[2] if adds_residual else None
    new_residual = outputs[1] if adds_residual else None
    hidden = x.shape[-1]
    num_tokens = x.numel() // hidden
    _norm[(num_tokens,)](x, weight, residual, outputs[0], new_residual, eps, hidden, block_size(hidden), num_warps=8)
