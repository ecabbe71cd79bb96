"""An MLP's gate and up projections, fused with their activation. `gemm.py` describes the inputs."""

from torch import Tensor

from .gemm import linear
from .operator import operator
from .swiglu import swiglu


@operator(shapes=lambda x, weight, *_, **__: [(*x[:-1], weight[0] // 2)], plugin="LinearSwiGLU")
def linear_swiglu(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
    fp8: bool,
    tiling: int,
) -> Tensor:
    """Apply `linear`, and then `swiglu`."""
    return swiglu.reference(linear.reference(x, weight, scales, squares, bias, eps=eps, fp8=fp8, tiling=tiling))
