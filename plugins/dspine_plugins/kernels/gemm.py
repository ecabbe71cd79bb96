"""A GEMM with no epilogue but its bias."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import store_tile
from .gemm_launch import launch_gemm, scratch
from .gemm_mainloop import multiply

__all__ = ["launch", "scratch"]


@Launchable
@triton.jit(do_not_specialize=["m"])
def _linear(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, squares: tl.tensor, bias: tl.tensor, partials: tl.tensor,
    counters: tl.tensor, m: tl.tensor, eps: tl.tensor,
    out: tl.tensor, G: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes one tile of the output."""
    inputs = x, weight, scales, squares, bias, partials, counters, m, eps
    offs_n = tl.program_id(1) * G.block_n + tl.arange(0, G.block_n)
    tile, offs_m, mask_m = multiply(inputs, offs_n, offs_n < G.n, G, PDL)
    store_tile(out, offs_m, mask_m, offs_n, G.n, tile)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], **attributes: Any) -> None:
    x, weight, *optional = inputs
    launch_gemm(_linear, x, weight, optional, workspace, outputs, **attributes)
