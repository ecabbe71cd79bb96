"""The grouped GEMMs of a mixture of experts. Their grids depend only on the number of tokens, so they can be captured.

K is never split, since the experts give enough programs. So a token's sums do not depend on what shares its tile.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm import TOKEN_COUNTS, Tiling
from ..launching import Launchable
from .common import block_size, store_tile
from .experts_routing import RoutingConfig, find_tile, group_by_expert, sum_experts
from .gemm_launch import configure
from .gemm_mainloop import inverse_rms, multiply_split, pair_rows, scale_features, split_pairs
from .swiglu import gated_activation
from .synchronization import wait_for_inputs

_LOGITS_AT_ONCE = 8192
_SUM_BLOCK = 1024


@Launchable
@triton.jit(do_not_specialize=["m"])
def _grouped_linear(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, squares: tl.tensor, out: tl.tensor, slots: tl.tensor,
    counts: tl.tensor, m: tl.tensor, eps: tl.tensor, GATE_UP: tl.constexpr, G: tl.constexpr, R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes one tile of features for one tile of an expert's slots.

    With GATE_UP, `x` has a row for each token and SwiGLU follows. Otherwise it has a row for each slot.
    """
    wait_for_inputs(PDL)
    expert, offs_slot, mask_m = find_tile(slots, counts, m, tl.program_id(1), G.block_m, R)
    if expert >= R.routed + R.shared:
        return
    WIDTH: tl.constexpr = G.n // 2 if GATE_UP else G.n
    BLOCK_OUT: tl.constexpr = G.block_n // 2 if GATE_UP else G.block_n
    start = tl.program_id(0) * BLOCK_OUT
    offs_out = start + tl.arange(0, BLOCK_OUT)
    if GATE_UP:
        offs_m = offs_slot // R.slots_per_token
        pair, member = pair_rows(G.block_n)
        offs_n = member * WIDTH + start + pair
        mask_n = start + pair < WIDTH
    else:
        offs_m = offs_slot
        offs_n = offs_out
        mask_n = offs_out < WIDTH
    offs_n = expert.to(tl.int64) * G.n + offs_n

    tile = tl.trans(multiply_split(x, weights, scales, offs_m, mask_m, offs_n, mask_n, 0, G))
    tile = scale_features(tile, scales, offs_n, mask_n, G)
    if squares is not None:
        tile *= inverse_rms(squares, offs_m, mask_m, eps, G)[:, None]
    if GATE_UP:
        gate, up = split_pairs(tile)
        tile = gated_activation(gate, up)
    store_tile(out, offs_slot, mask_m, offs_out, WIDTH, tile)


def scratch(inputs: Sequence[Tensor], *, top_k: int, shared: int, **unused: Any) -> list[tuple[int, torch.dtype]]:
    x, _, gate_up = inputs[:3]
    num_tokens, hidden = x.shape
    num_experts, gate_up_features, _ = gate_up.shape
    num_slots = num_tokens * (top_k + shared)
    return [
        (num_experts * num_tokens, torch.int32),
        (num_experts, torch.int32),
        (num_slots, torch.float32),
        (num_slots * gate_up_features // 2, x.dtype),
        (num_slots * hidden, x.dtype),
    ]


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor],
    *, top_k: int, shared: int, renormalize: bool, eps: float, fp8: bool,
) -> None:  # fmt: skip
    x, router_logits, gate_up, down = inputs[:4]
    gate_up_scales, down_scales, squares = (*inputs[4:], None, None, None)[:3]
    slots, counts, slot_logits, activations, slot_outputs = workspace
    num_tokens, hidden = x.shape
    num_experts = len(gate_up)
    num_slots = num_tokens * (top_k + shared)
    block_e = block_size(num_experts)
    routing = RoutingConfig(
        routed=num_experts - shared,
        shared=shared,
        top_k=top_k,
        renormalize=renormalize,
        logits_per_token=router_logits.shape[1],
        slots_per_token=top_k + shared,
        block_e=block_e,
        block_t=16 if num_tokens <= 16 else block_size(_LOGITS_AT_ONCE // block_e, 64),
    )
    # An expert gets only a small share of a round's tokens.
    block_m, block_n = (16, 64) if num_tokens <= TOKEN_COUNTS[-1] else (64, 128)
    # Each expert that is chosen may end in a tile that is only partly full.
    max_tiles = min(num_experts + num_slots // block_m, num_slots)

    def multiply(rows: Tensor, weights: Tensor, scales: Tensor | None, out: Tensor) -> None:
        is_gate_up = rows is x
        if scales is not None:
            weights = weights.view(torch.int8)
        row_squares = squares if is_gate_up else None
        tiling = Tiling(block_n, splits=1)
        config, num_stages = configure(block_m, rows, weights, scales, row_squares, fp8, tiling)
        _grouped_linear[triton.cdiv(config.n, config.block_n), max_tiles](
            rows, weights, scales, row_squares, out, slots, counts, num_tokens, eps, is_gate_up, config, routing,
            num_warps=8 if block_n > 64 else 4, num_stages=num_stages, maxnreg=255,
        )  # fmt: skip

    group_by_expert[(num_experts,)](router_logits, slots, counts, slot_logits, num_tokens, routing, num_warps=8)
    multiply(x, gate_up, gate_up_scales, activations)
    multiply(activations.view(num_slots, -1), down, down_scales, slot_outputs)
    block = block_size(hidden, _SUM_BLOCK)
    grid = num_tokens, triton.cdiv(hidden, block)
    sum_experts[grid](router_logits, slot_logits, slot_outputs, outputs[0], hidden, block, routing)
