"""A GEMM whose epilogue is the per-head norm, the rotary embedding and the KV cache write."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .gemm_launch import launch_gemm, scratch
from .gemm_mainloop import multiply, pair_rows, split_pairs
from .rope import RopeConfig, rotate_and_store

__all__ = ["launch", "scratch"]


@Launchable
@triton.jit(do_not_specialize=["m"])
def _linear_rope(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, squares: tl.tensor, bias: tl.tensor, partials: tl.tensor,
    counters: tl.tensor, m: tl.tensor, eps: tl.tensor,
    rotation: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, kv_cache: tl.tensor, slot_mapping: tl.tensor,
    out: tl.tensor, R: tl.constexpr, G: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes one head of one tile of tokens. R is a `RopeConfig`."""
    inputs = x, weight, scales, squares, bias, partials, counters, m, eps
    HALF: tl.constexpr = R.dim // 2
    head = tl.program_id(1)
    pair, member = pair_rows(G.block_n)
    tile, offs_m, mask_m = multiply(inputs, head * R.dim + member * HALF + pair, pair < HALF, G, PDL)
    first, second = split_pairs(tile)
    heads = tl.full((G.block_m,), head, tl.int32)
    tensors = rotation, q_norm, k_norm, kv_cache, slot_mapping, out
    rotate_and_store(first, second, offs_m, heads, mask_m, tensors, eps, R)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, q_heads: int, **attributes: Any
) -> None:
    x, weight, rotation, q_norm, k_norm, *others = inputs
    # Only `linear_rope_store` has a KV cache here. It has five axes, and the scales have two.
    stores = bool(others) and others[0] is not None and others[0].dim() == 5
    kv_cache, slot_mapping, *optional = others if stores else (None, None, *others)
    rope = RopeConfig.of(outputs[0], k_norm, kv_cache, q_heads)
    epilogue = rotation, q_norm, k_norm, kv_cache, slot_mapping, *outputs, rope
    launch_gemm(_linear_rope, x, weight, optional, workspace, epilogue, head_dim=rope.dim, **attributes)
