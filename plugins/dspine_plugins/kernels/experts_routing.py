"""Grouping tokens by their experts, and adding up the experts' outputs.

A token has a slot for each of its experts, in the order of their ranks. Slots are numbered through the whole batch.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..launching import Launchable
from .common import INF, load_vector, ordered_sum
from .synchronization import wait_for_inputs


@dataclass(frozen=True)
class RoutingConfig:
    """What the kernels of a mixture of experts are specialised for."""

    routed: int  # The experts that the router chooses between.
    shared: int
    top_k: int
    renormalize: bool
    logits_per_token: int
    slots_per_token: int
    block_e: int  # It covers all the experts.
    block_t: int  # The tokens that are ranked at once.


@Launchable
@triton.jit(do_not_specialize=["m"])
def group_by_expert(
    router_logits: tl.tensor, slots: tl.tensor, counts: tl.tensor, slot_logits: tl.tensor, m: tl.tensor,
    R: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program lists one expert's slots, in its row of `slots` [experts, tokens].

    An expert's rank is the number of experts that beat it, so no program sorts or needs another's result.
    """
    wait_for_inputs(PDL)
    expert = tl.program_id(0)
    is_shared = expert >= R.routed
    others = tl.arange(0, R.block_e)[None, :]
    count = 0
    for start in range(0, m, R.block_t):
        tokens = start + tl.arange(0, R.block_t)
        rows = router_logits + tokens * R.logits_per_token
        logit = tl.load(rows + tl.minimum(expert, R.routed), mask=tokens < m, other=0.0).to(tl.float32)
        rivals = tl.load(rows[:, None] + others, mask=(tokens < m)[:, None] & (others < R.routed), other=-INF)
        rivals = _without_nan(rivals.to(tl.float32))
        own = _without_nan(logit)[:, None]
        beats = (rivals > own) | ((rivals == own) & (others < expert))
        rank = tl.where(is_shared, R.top_k + expert - R.routed, tl.sum(beats.to(tl.int32), 1))
        is_chosen = (tokens < m) & (is_shared | (rank < R.top_k))
        slot = tokens * R.slots_per_token + rank
        place = count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(slots + expert * m + place, slot, mask=is_chosen)
        tl.store(slot_logits + slot, logit, mask=is_chosen)
        count += tl.sum(is_chosen.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _without_nan(logits: tl.tensor) -> tl.tensor:
    """With NaN among its logits, a token would take more than its share of the grid, and so harm other tokens."""
    return tl.where(logits == logits, logits, -INF)


@triton.jit
def find_tile(
    slots: tl.tensor, counts: tl.tensor, m: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr, R: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each expert's slots are cut into tiles. Return one tile's expert, its slots, and a mask of those that exist."""
    experts = tl.arange(0, R.block_e)
    all_counts = tl.load(counts + experts, mask=experts < R.routed + R.shared, other=0)
    tiles = tl.cdiv(all_counts, BLOCK_M)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = places < tl.sum(tl.where(experts == expert, all_counts, 0))
    return expert, tl.load(slots + expert * m + places, mask=mask, other=0).to(tl.int64), mask


@Launchable
@triton.jit
def sum_experts(
    router_logits: tl.tensor, slot_logits: tl.tensor, slot_outputs: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, R: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program weights and adds one block of the features of one token's slots."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    SLOTS: tl.constexpr = R.slots_per_token
    first_slot = token * SLOTS
    experts = tl.arange(0, R.block_e)
    if R.renormalize:
        logits = tl.load(slot_logits + first_slot + experts, mask=experts < R.top_k, other=-INF)
    else:
        row = router_logits + token * R.logits_per_token
        logits = tl.load(row + experts, mask=experts < R.routed, other=-INF).to(tl.float32)
    largest = tl.load(slot_logits + first_slot)
    total = ordered_sum(tl.exp(logits - largest)[None, :])

    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(SLOTS):
        logit = tl.load(slot_logits + first_slot + rank)
        weight = tl.exp(logit - largest) / total if rank < R.top_k else tl.sigmoid(logit)
        acc += weight * load_vector(slot_outputs + (first_slot + rank) * HIDDEN, offs, HIDDEN)
    tl.store(out + token * HIDDEN + offs, acc.to(out.dtype.element_ty), mask=offs < HIDDEN)
