"""Gated injection in three launches: read, gate and write. Each needs whole vectors from the one before.

Both normalisations commute with the GEMM that follows them, so they are applied to its result and need no launch.
With few tokens the tiles are small, because it takes many programs to use the full memory bandwidth.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from ..norm import SQUARES_GROUP
from .common import block_size, dot, load_tile, load_vector, root_mean_square, store_tile
from .norm import add_and_defer_norm
from .synchronization import wait_for_inputs


@triton.jit
def _tile_offsets(num_tokens: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's tokens, a mask of those that exist, and its output features."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    return offs_m, offs_m < num_tokens, tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)


@Launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _read(
    x: tl.tensor, residual: tl.tensor, read: tl.tensor, before: tl.tensor, scales: tl.tensor, codes: tl.tensor,
    num_tokens: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, CODE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes one tile of the codes from x + residual.

    The programs of the first tile of features also store that sum in `before`, and its root mean square in `scales`.
    """
    wait_for_inputs(PDL)
    offs_m, mask_m, offs_n = _tile_offsets(num_tokens, BLOCK_M, BLOCK_N)
    store_mask = offs_m < tl.where(tl.program_id(1) == 0, num_tokens, 0)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    for start_k in range(0, HIDDEN, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        u = load_tile(x, offs_m, mask_m, offs_k, HIDDEN, HIDDEN).to(tl.float32)
        u += load_tile(residual, offs_m, mask_m, offs_k, HIDDEN, HIDDEN).to(tl.float32)
        u = u.to(x.dtype.element_ty)
        store_tile(before, offs_m, store_mask, offs_k, HIDDEN, u)
        squares += tl.sum(u.to(tl.float32) * u.to(tl.float32), 1)
        weights = load_tile(read, offs_n, offs_n < CODE, offs_k, HIDDEN, HIDDEN)
        acc = dot(u, tl.trans(weights), acc)
    scale = root_mean_square(squares, HIDDEN)
    tl.store(scales + offs_m, scale, mask=store_mask)
    store_tile(codes, offs_m, mask_m, offs_n, CODE, acc / (scale + eps)[:, None])


@Launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _gate(
    codes: tl.tensor, anchors: tl.tensor, parent_table: tl.tensor, mix: tl.tensor, bias: tl.tensor, gates: tl.tensor,
    messages: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    DRAFT_BLOCK: tl.constexpr, CODE: tl.constexpr, RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes one tile of the gate terms and the messages, from each token's code and its parent's."""
    wait_for_inputs(PDL)
    offs_m, mask_m, offs_n = _tile_offsets(num_tokens, BLOCK_M, BLOCK_N)
    position = offs_m % DRAFT_BLOCK
    mask_n = offs_n < RANK
    gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    parent_gate = tl.zeros_like(gate)
    value = tl.zeros_like(gate)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    parent_squares = tl.zeros((BLOCK_M,), tl.float32)
    for start_k in range(0, CODE, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        code = load_tile(codes, offs_m, mask_m, offs_k, CODE, CODE)
        parent_code = load_tile(codes, offs_m - 1, mask_m & (position > 1), offs_k, CODE, CODE)
        squares += tl.sum(code.to(tl.float32) * code.to(tl.float32), 1)
        parent_squares += tl.sum(parent_code.to(tl.float32) * parent_code.to(tl.float32), 1)
        weights = load_tile(mix, offs_n, mask_n, offs_k, CODE, CODE)
        gate = dot(code, tl.trans(weights), gate)
        weights = load_tile(mix, RANK + offs_n, mask_n, offs_k, CODE, CODE)
        parent_gate = dot(parent_code, tl.trans(weights), parent_gate)
        weights = load_tile(mix, 2 * RANK + offs_n, mask_n, offs_k, CODE, CODE)
        value = dot(parent_code, tl.trans(weights), value)
    gate *= (CODE**0.5 / (tl.sqrt(squares) + eps))[:, None]
    parent_scale = tl.where(position > 1, CODE**0.5 / (tl.sqrt(parent_squares) + eps), 0.0)[:, None]

    # The parent's terms for position 1 come from the table. Position 0 has no parent, so its message stays 0.
    follows_anchor = mask_m & (position == 1)
    anchor = tl.load(anchors + offs_m // DRAFT_BLOCK, mask=follows_anchor, other=0).to(tl.int64)
    parent_gate *= parent_scale
    parent_gate += load_tile(parent_table, anchor, follows_anchor, offs_n, RANK, 2 * RANK).to(tl.float32)
    value *= parent_scale
    value += load_tile(parent_table + RANK, anchor, follows_anchor, offs_n, RANK, 2 * RANK).to(tl.float32)
    store_tile(gates, offs_m, mask_m, offs_n, RANK, gate)
    message = tl.sigmoid(gate + parent_gate + load_vector(bias, offs_n, RANK)[None, :]) * value
    store_tile(messages, offs_m, mask_m, offs_n, RANK, message)


@Launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _write(
    messages: tl.tensor, write: tl.tensor, before: tl.tensor, scales: tl.tensor, norm: tl.tensor,
    weighted: tl.tensor, squares: tl.tensor, after: tl.tensor, num_tokens: tl.tensor,
    HIDDEN: tl.constexpr, RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program projects the messages to one tile of the residual, scales them and adds them to it."""
    wait_for_inputs(PDL)
    offs_m, mask_m, offs_n = _tile_offsets(num_tokens, BLOCK_M, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_k in range(0, RANK, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        weights = load_tile(write, offs_n, offs_n < HIDDEN, offs_k, RANK, RANK)
        message = load_tile(messages, offs_m, mask_m, offs_k, RANK, RANK)
        acc = dot(message, tl.trans(weights), acc)
    acc *= tl.load(scales + offs_m, mask=mask_m, other=0.0)[:, None]
    add_and_defer_norm(acc, offs_m, mask_m, tl.program_id(1) * BLOCK_N, before, norm, weighted, squares, after, HIDDEN)


def scratch(inputs: Sequence[Tensor], *, eps: float) -> list[tuple[int, torch.dtype]]:
    x, _, _, _, read, _, bias, _, _ = inputs
    num_tokens = x.shape[0] * x.shape[1]
    return [(num_tokens, torch.float32), (num_tokens * len(read), x.dtype), (num_tokens * len(bias), x.dtype)]


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, eps: float) -> None:
    x, residual, anchors, parent_table, read, mix, bias, write, norm = inputs
    weighted, squares, after, before, gates = outputs
    scales, codes, messages = workspace
    num_requests, draft_block, hidden = x.shape
    code = len(read)
    rank = len(bias)
    num_tokens = num_requests * draft_block
    is_16bit = x.element_size() == 2
    block_m = 64 if num_tokens > 256 and is_16bit else 16
    block_n = 16 if num_tokens <= 64 else 64
    block_k = (256 if num_tokens <= 64 else 128) // x.element_size()
    grid_m = triton.cdiv(num_tokens, block_m)
    _read[grid_m, triton.cdiv(code, block_n)](
        x, residual, read, before, scales, codes, num_tokens, eps,
        hidden, code, block_m, block_n, block_size(hidden, 2 * block_k if block_m == 16 else block_k),
    )  # fmt: skip
    _gate[grid_m, triton.cdiv(rank, block_n)](
        codes, anchors, parent_table, mix, bias, gates, messages, num_tokens, eps,
        draft_block, code, rank, block_m, block_n, block_size(code, block_k),
        num_warps=4 if block_m == 16 else 8, num_stages=3 if block_m == 16 else 2,
    )  # fmt: skip
    write_block_n = max(2 * block_n, SQUARES_GROUP)
    _write[grid_m, triton.cdiv(hidden, write_block_n)](
        messages, write, before, scales, norm, weighted, squares, after, num_tokens,
        hidden, rank, block_m, write_block_n, block_size(rank, block_k),
    )  # fmt: skip
