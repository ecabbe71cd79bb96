"""A GEMM whose epilogue adds the residual and begins the next norm."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .gemm_launch import launch_gemm, scratch
from .gemm_mainloop import multiply
from .norm import add_and_defer_norm

__all__ = ["launch", "scratch"]


@Launchable
@triton.jit(do_not_specialize=["m"])
def _linear_add_norm(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, squares: tl.tensor, bias: tl.tensor, partials: tl.tensor,
    counters: tl.tensor, m: tl.tensor, eps: tl.tensor,
    residual: tl.tensor, norm: tl.tensor, weighted: tl.tensor, new_squares: tl.tensor, new_residual: tl.tensor,
    G: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes one tile of the new residual."""
    inputs = x, weight, scales, squares, bias, partials, counters, m, eps
    start_n = tl.program_id(1) * G.block_n
    offs_n = start_n + tl.arange(0, G.block_n)
    tile, offs_m, mask_m = multiply(inputs, offs_n, offs_n < G.n, G, PDL)
    add_and_defer_norm(tile, offs_m, mask_m, start_n, residual, norm, weighted, new_squares, new_residual, G.n)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], **attributes: Any) -> None:
    x, weight, residual, norm, *optional = inputs
    launch_gemm(_linear_add_norm, x, weight, optional, workspace, (residual, norm, *outputs), **attributes)
