"""Hidden states whose last step is left to the next layer, so that a GPU can fuse the two into one kernel."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from dspine_plugins.gemm_add_norm import linear_add_norm
from dspine_plugins.norm import add_norm, rms_norm

if TYPE_CHECKING:
    from .linear import Linear


class DeferredNorm(NamedTuple):
    """The RMS norm of `residual`. A fused GEMM takes the first two fields, which come from `deferred_norm`."""

    weighted: Tensor
    squares: Tensor
    residual: Tensor
    weight: Tensor
    eps: float

    def finish(self) -> Tensor:
        return rms_norm(self.residual, self.weight, eps=self.eps)


class DeferredGemm(NamedTuple):
    """The result of a sublayer's output projection, which `add_and_norm` fuses with the residual addition."""

    linear: "Linear"
    x: Tensor

    def finish(self) -> Tensor:
        return self.linear.forward(self.x)


Normed = Tensor | DeferredNorm
"""A sublayer's input."""
Projected = Tensor | DeferredGemm
"""A sublayer's output."""


def finished(x: Normed | Projected) -> Tensor:
    return x.finish() if isinstance(x, (DeferredNorm, DeferredGemm)) else x


def add_and_norm(x: Projected, weight: Tensor, residual: Tensor, eps: float) -> tuple[Normed, Tensor]:
    """Add a sublayer's output to the residual. Return the normalised sum, and the sum as the new residual."""
    if not isinstance(x, DeferredGemm):
        return add_norm(x, weight, residual, eps=eps)
    weighted, squares, residual = x.linear.run_fused(linear_add_norm, x.x, residual, weight)
    return DeferredNorm(weighted, squares, residual, weight, eps), residual
