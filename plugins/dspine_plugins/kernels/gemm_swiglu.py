"""A GEMM whose epilogue is SwiGLU."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import store_tile
from .gemm_launch import launch_gemm, scratch
from .gemm_mainloop import multiply, pair_rows, split_pairs
from .swiglu import gated_activation

__all__ = ["launch", "scratch"]


@Launchable
@triton.jit(do_not_specialize=["m"])
def _linear_swiglu(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, squares: tl.tensor, bias: tl.tensor, partials: tl.tensor,
    counters: tl.tensor, m: tl.tensor, eps: tl.tensor,
    out: tl.tensor, G: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes the gate and the up projection for one tile of the output."""
    inputs = x, weight, scales, squares, bias, partials, counters, m, eps
    WIDTH: tl.constexpr = G.n // 2
    start = tl.program_id(1) * (G.block_n // 2)
    pair, member = pair_rows(G.block_n)
    tile, offs_m, mask_m = multiply(inputs, member * WIDTH + start + pair, start + pair < WIDTH, G, PDL)
    gate, up = split_pairs(tile)
    store_tile(out, offs_m, mask_m, start + tl.arange(0, G.block_n // 2), WIDTH, gated_activation(gate, up))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], **attributes: Any) -> None:
    x, weight, *optional = inputs
    launch_gemm(_linear_swiglu, x, weight, optional, workspace, outputs, **attributes)
