"""An output projection, fused with the residual addition and the next norm. `gemm.py` describes the inputs."""

import torch
from torch import Tensor

from .gemm import linear
from .norm import deferred_norm, squares_shape
from .operator import Shape, operator


def _shapes(x: Shape, weight: Shape, residual: Shape, *_: Shape, **__: object) -> list[Shape]:
    return [residual, squares_shape(residual), residual]


@operator(shapes=_shapes, dtypes=(None, torch.float32, None), plugin="LinearAddNorm")
def linear_add_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    norm: Tensor,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
    fp8: bool,
    tiling: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add the result of `linear` to the residual. Return the sum's `deferred_norm`, and then the sum."""
    residual = residual + linear.reference(x, weight, scales, squares, bias, eps=eps, fp8=fp8, tiling=tiling)
    return *deferred_norm(residual, norm), residual
