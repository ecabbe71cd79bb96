"""The Transition Cache. A table is the k by k logits at one draft position of one request."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import block_size, dot, load_tile, load_vector, root_mean_square
from .synchronization import arrival_counters, finishes_last, wait_for_inputs

SPLITS = 8
"""A small batch has too few tables to fill a GPU, so this many programs share each table's sums."""


@triton.jit
def _gated_message(
    gate: tl.tensor, parent_table: tl.tensor, bias: tl.tensor, parent_ids: tl.tensor, mask_k: tl.tensor,
    offs_r: tl.tensor, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the features `offs_r` of the message from each possible parent."""
    parent_gate = load_tile(parent_table, parent_ids, mask_k, offs_r, RANK, 2 * RANK).to(tl.float32)
    value = load_tile(parent_table + RANK, parent_ids, mask_k, offs_r, RANK, 2 * RANK).to(tl.float32)
    child_gate = load_vector(gate, offs_r, RANK) + load_vector(bias, offs_r, RANK)
    return tl.sigmoid(parent_gate + child_gate[None, :]) * value


@Launchable
@triton.jit
def _transition_cache(
    before: tl.tensor, gate: tl.tensor, projected: tl.tensor, anchors: tl.tensor, candidates: tl.tensor,
    head: tl.tensor, parent_table: tl.tensor, child_table: tl.tensor, gram: tl.tensor, bias: tl.tensor, norm: tl.tensor,
    logits: tl.tensor, mean_squares: tl.tensor, counters: tl.tensor, out: tl.tensor, eps: tl.tensor,
    DRAFT_BLOCK: tl.constexpr, HIDDEN: tl.constexpr, RANK: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_K: tl.constexpr, PADDED_HIDDEN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_R: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one split of the hidden and rank axes, for one table's logits and for its norm's mean squares."""
    wait_for_inputs(PDL)
    table = tl.program_id(0)
    split = tl.program_id(1)
    request = table // (DRAFT_BLOCK - 1)
    depth = table % (DRAFT_BLOCK - 1)
    token = request * DRAFT_BLOCK + depth + 1
    offs_k = tl.arange(0, BLOCK_K)
    mask_k = offs_k < K
    child_ids = tl.load(candidates + table * K + offs_k, mask=mask_k, other=0).to(tl.int64)
    # At depth 0 the whole load is masked, so that every parent is the anchor.
    parent_mask = offs_k < tl.where(depth > 0, K, 0)
    anchor = tl.load(anchors + request)
    parent_ids = tl.load(candidates + (table - 1) * K + offs_k, mask=parent_mask, other=anchor).to(tl.int64)
    u = load_vector(before + token * HIDDEN, tl.arange(0, PADDED_HIDDEN), HIDDEN)
    scale = root_mean_square(tl.sum(u * u), HIDDEN)

    base_logits = tl.zeros((BLOCK_K,), tl.float32)
    for start_h in range(split * BLOCK_H, HIDDEN, SPLITS * BLOCK_H):
        offs_h = start_h + tl.arange(0, BLOCK_H)
        weighted = load_vector(before + token * HIDDEN, offs_h, HIDDEN) * load_vector(norm, offs_h, HIDDEN)
        embeddings = load_tile(head, child_ids, mask_k, offs_h, HIDDEN, HIDDEN).to(tl.float32)
        base_logits += tl.sum(embeddings * weighted[None, :], 1)

    message_logits = tl.zeros((BLOCK_K, BLOCK_K), tl.float32)
    added_squares = tl.zeros((BLOCK_K,), tl.float32)
    for start_r in range(split * BLOCK_R, RANK, SPLITS * BLOCK_R):
        offs_r = start_r + tl.arange(0, BLOCK_R)
        times_gram = tl.zeros((BLOCK_K, BLOCK_R), tl.float32)
        for start_j in range(0, RANK, BLOCK_R):
            offs_j = start_j + tl.arange(0, BLOCK_R)
            gram_tile = load_tile(gram, offs_j, offs_j < RANK, offs_r, RANK, RANK)
            message_j = _gated_message(gate + token * RANK, parent_table, bias, parent_ids, mask_k, offs_j, RANK)
            times_gram = dot(message_j.to(gram_tile.dtype), gram_tile, times_gram)
        message = _gated_message(gate + token * RANK, parent_table, bias, parent_ids, mask_k, offs_r, RANK)
        children = load_tile(child_table, child_ids, mask_k, offs_r, RANK, RANK)
        message_logits = dot(message.to(children.dtype), tl.trans(children), message_logits)
        twice_projected = 2 * load_vector(projected + token * RANK, offs_r, RANK)[None, :]
        added_squares += scale * tl.sum(message * (twice_projected + scale * times_gram), 1)

    offs_parent = (table * SPLITS + split) * K + offs_k
    sums = base_logits[None, :] + scale * message_logits
    tl.store(logits + offs_parent[:, None] * K + offs_k[None, :], sums, mask=mask_k[:, None] & mask_k[None, :])
    tl.store(mean_squares + offs_parent, scale * scale / SPLITS + added_squares / HIDDEN, mask=mask_k)
    if finishes_last(counters + table, SPLITS):
        _normalise(logits, mean_squares, out, eps, K, SPLITS)


@triton.jit
def _normalise(
    logits: tl.tensor, mean_squares: tl.tensor, out: tl.tensor, eps: tl.tensor, K: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """Add up the splits of this program's table, and apply the final RMS norm's scale for each parent."""
    table = tl.program_id(0)
    offs_k = tl.arange(0, K)
    acc = tl.zeros((K, K), tl.float32)
    mean_square = tl.zeros((K,), tl.float32)
    for split in tl.static_range(SPLITS):
        offs_parent = (table * SPLITS + split) * K + offs_k
        acc += tl.load(logits + offs_parent[:, None] * K + offs_k[None, :])
        mean_square += tl.load(mean_squares + offs_parent)
    acc *= tl.rsqrt(tl.maximum(mean_square, 0.0) + eps)[:, None]
    tl.store(out + (table * K + offs_k[:, None]) * K + offs_k[None, :], acc)


def scratch(inputs: Sequence[Tensor], *, norm_eps: float) -> list[tuple[int, torch.dtype]]:
    candidates = inputs[4]
    num_mean_squares = candidates.numel() * SPLITS
    return [(num_mean_squares * candidates.shape[2], torch.float32), (num_mean_squares, torch.float32)]


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, norm_eps: float
) -> None:
    before, gate, _, _, candidates = inputs[:5]
    num_requests, draft_block, hidden = before.shape
    rank = gate.shape[2]
    k = candidates.shape[2]
    num_tables = num_requests * (draft_block - 1)
    block_k = block_size(k)
    block_h = block_size(hidden // SPLITS, 4096 // block_k)
    block_r = block_size(rank // SPLITS, 128 // before.element_size())
    _transition_cache[num_tables, SPLITS](
        *inputs, *workspace, arrival_counters(before.device), *outputs, norm_eps,
        draft_block, hidden, rank, k, SPLITS, block_k, block_size(hidden), block_h, block_r, maxnreg=255,
    )  # fmt: skip
