"""RMS norm: alone, fused with the residual addition, or deferred to the GEMM that follows it."""

import torch.nn.functional as F
from torch import Tensor

from .operator import Shape, like_first, operator

SQUARES_GROUP = 64
"""A deferred norm sums the squares of this many features at a time, which is the least that a GEMM's tile holds."""


@operator(shapes=like_first)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """Normalise the last axis of `x`. `weight` may have a more precise dtype than `x`, whose dtype the result has."""
    if weight.dtype != x.dtype:
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)
    return F.rms_norm(x, weight.shape, weight, eps)


@operator(shapes=lambda x, *_, eps: [x, x], dtypes=(None, None))
def add_norm(x: Tensor, weight: Tensor, residual: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
    """Add a sublayer's output `x` to the residual. Return the normalised sum, and the sum as the new residual."""
    residual = x + residual
    return rms_norm.reference(residual, weight, eps=eps), residual


def deferred_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` times the norm's weight, and the float32 sums of the squares of `x` in groups of features.

    That needs no whole row, so a GEMM's epilogue can do it. The division by the root mean square commutes with the
    next GEMM, which applies it to its own result.
    """
    squares = F.pad(x.float().square(), (0, -x.shape[-1] % SQUARES_GROUP))
    return (x * weight).to(x.dtype), squares.unflatten(-1, (-1, SQUARES_GROUP)).sum(-1)


def squares_shape(x: Shape) -> Shape:
    return *x[:-1], -(-x[-1] // SQUARES_GROUP)
