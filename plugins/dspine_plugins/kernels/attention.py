"""Paged attention, with the online softmax of FlashAttention and the split context of Flash-Decoding.

Prefill, plain decoding and draft blocks take one launch. Trees take a second, which is in `attention_paths.py`.
`attention_softmax.py` says why a token gets the same bits from all of them.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import may_split
from ..attention_reference import PLAIN_SOFTMAX, Softmax
from ..launching import Launchable, architecture
from .attention_paths import attend_to_paths
from .attention_schedule import describe_requests, find_work, part_start, segments_between
from .attention_softmax import (
    AttentionConfig,
    add_tile,
    count_segments,
    empty_state,
    find_states,
    load_keys,
    load_state,
    merge,
    merge_stored,
    scores,
    segment_index,
    segment_len,
    store_output,
    store_state,
)
from .common import INF, block_size, load_tile
from .synchronization import NUM_COUNTERS, arrival_counters, finishes_last, wait_for_inputs

_SHARES = 256
"""One request's keys are shared between this many programs, two for each multiprocessor of a large GPU."""
_MOST_SHARES = 512  # Several requests get smaller shares, since their programs are of less even length.
_SPLIT_SLOTS = 8192
_SPLIT_FLOATS = 32 << 20
"""The workspace for the states of split requests has at most this many slots, and this many numbers."""
_MOST_SEGMENTS = count_segments(1 << 18)


@triton.jit
def _attend_to_segment(
    q: tl.tensor, keys: tl.tuple, start: tl.tensor, end: tl.tensor, bounds: tl.tuple, A: tl.constexpr
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the state of the keys from `start` to `end`.

    `bounds` holds the first and the last position that each row sees, and a position before which none is hidden.
    """
    first_visible, last_visible, seen_by_all = bounds
    qkv, kv_cache, request_pages, kv_head, query_start, context_len = keys
    # Pages that have left the window may belong to another request by now, and must not be read.
    window_start = context_len - A.window + 1 if A.window > 0 else 0
    cached_end = tl.minimum(end, context_len)
    range_n = tl.arange(0, A.block_n)
    state = empty_state(A)
    pages = tl.load(request_pages + (start + range_n) // A.page_size, mask=start + range_n < cached_end, other=0)
    for start_n in tl.range(start, end, A.block_n, disable_licm=True):
        offs_n = start_n + range_n
        mask_n = (offs_n >= window_start) & (offs_n < end)
        new_tokens = None if A.trees else query_start + offs_n - context_len
        k, v = load_keys(qkv, kv_cache, kv_head, offs_n, mask_n, pages, new_tokens, context_len, A)
        # The next tile's pages are looked up now, so that Triton can ask for its keys while it multiplies these.
        next_n = offs_n + A.block_n
        pages = tl.load(request_pages + next_n // A.page_size, mask=next_n < cached_end, other=0)
        qk = scores(q, k, A)
        if not A.trees:  # noqa: SIM102 (The outer test is made while compiling.)
            if start_n + A.block_n > seen_by_all:
                qk = tl.where(range_n[None, :] <= (last_visible - start_n)[:, None], qk, -INF)
        if A.window > 0:
            qk = tl.where(range_n[None, :] >= (first_visible - start_n)[:, None], qk, -INF)
        state = add_tile(state, qk, v, A)
    return state


@triton.jit
def _keep_segment(
    states: tl.tuple, segment: tl.tensor, state: tl.tuple, is_split: tl.tensor, is_final: tl.tensor, A: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Store a segment's state, or add it to the running total and return that.

    The total waits in the workspace, because the registers have no room for a second state beside the loop over keys.
    """
    stands_alone = is_split | (is_final & A.trees)
    if (segment > 0) & ~stands_alone:
        tl.debug_barrier()  # Threads read and overwrite what others have stored.
        state = merge(load_state(states, 0, A), state)
        tl.debug_barrier()
    if stands_alone | ~is_final:
        store_state(states, tl.where(is_split, segment, stands_alone & (segment > 0)), state, A)
    return state


@Launchable
@triton.jit(do_not_specialize=["num_requests", "num_tokens", "table_width", "num_shares", "num_slots"])
def _attend(
    qkv: tl.tensor, kv_cache: tl.tensor, page_table: tl.tensor, context_lens: tl.tensor, query_ranges: tl.tensor,
    positions: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor, statistics: tl.tensor,
    stored: tl.tensor, counters: tl.tensor, num_requests: tl.tensor, num_tokens: tl.tensor, table_width: tl.tensor,
    num_shares: tl.tensor, num_slots: tl.tensor, A: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program attends from one query tile, for one KV head, to one part of the keys."""
    wait_for_inputs(PDL)
    kv_head = tl.program_id(0)
    batch = context_lens, query_ranges, num_requests, num_tokens
    request, index, num_parts, share, first_slot = find_work(batch, tl.program_id(1), num_shares, num_slots, A)
    if request > num_requests:
        return
    query_start, query_len, context_len, key_start, key_end = describe_requests(batch, request, A)
    BLOCK_Q: tl.constexpr = A.block_m // A.group
    num_tiles = tl.cdiv(query_len, BLOCK_Q)
    part = index // num_tiles
    tile_start = (num_tiles - 1 - index % num_tiles) * BLOCK_Q  # In prefill, the last tiles take longest.
    tile_end = tl.minimum(tile_start + BLOCK_Q, query_len)
    offsets = tile_start + tl.arange(0, A.block_m) // A.group
    mask_m = offsets < tile_end
    tokens = query_start + offsets
    heads = kv_head * A.group + tl.arange(0, A.block_m) % A.group
    q = load_tile(qkv, tokens * (A.group + 2) * A.kv_heads + heads, mask_m, tl.arange(0, A.block_d), A.dim, A.dim)

    position = tl.load(positions + tokens, mask=mask_m, other=0) if A.trees else context_len + offsets
    last_visible = position if A.causal else tl.full((A.block_m,), key_end - 1, tl.int32)
    bounds = position - A.window + 1, last_visible, context_len + tile_start
    if A.causal and not A.trees:
        key_end = tl.minimum(key_end, context_len + tile_end)
    is_split = num_parts > 1
    # The workspace ends with a slot for each token's running total. A tree's token has a second, for its last segment.
    first_slot = tl.where(is_split, first_slot, num_slots + (2 if A.trees else 1) * query_start)
    states = find_states((partials, statistics), first_slot, query_len, kv_head, tile_start, tile_end, A)
    start = part_start(key_start, part, share)
    end = tl.where(is_split, tl.minimum(part_start(key_start, part + 1, share), key_end), key_end)

    keys = qkv, kv_cache, page_table + request * table_width, kv_head, query_start, context_len
    state = empty_state(A)
    while tl.condition(start < end, disable_licm=True):  # Hoisted addresses would spill registers.
        length = segment_len(start)
        segment_end = tl.minimum((start // length + 1) * length, end)
        state = _attend_to_segment(q, keys, start, segment_end, bounds, A)
        segment = segment_index(start) - segment_index(key_start)
        state = _keep_segment(states, segment, state, is_split, segment_end == end, A)
        start = segment_end

    num_segments = tl.where(key_start < key_end, segments_between(key_start, key_end), 0)
    if A.trees:
        is_first = mask_m & (heads == 0) & (part == 0)
        tl.store(stored + 3 * tokens, request, mask=is_first)
        tl.store(stored + 3 * tokens + 1, first_slot, mask=is_first)
        tl.store(stored + 3 * tokens + 2, tl.where(is_split, num_segments, tl.minimum(num_segments, 2)), mask=is_first)
    else:
        if is_split:
            is_last = finishes_last(counters + (first_slot + tile_start) * A.kv_heads + kv_head, num_parts)
            state = merge_stored(states, tl.where(is_last, num_segments, 0), A)
            mask_m &= is_last
        store_output(out, sinks, tokens * A.group * A.kv_heads + heads, mask_m, state, A)


def scratch(inputs: Sequence[Tensor], *, prefill: bool, nodes: int, **_: float) -> list[tuple[int, torch.dtype]]:
    return workspace_sizes(*inputs[:2], trees=not prefill and nodes > 1)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor],
    *, window: int, prefill: bool, nodes: int, scale: float = 0.0, soft_cap: float = 0.0,
) -> None:  # fmt: skip
    trees = not prefill and nodes > 1
    sinks = inputs[7] if len(inputs) > 7 else None
    softmax = Softmax(scale, soft_cap, sinks)
    config = launch_attention(inputs[:6], outputs[0], workspace, softmax, window=window, trees=trees, prefill=prefill)
    if trees:
        num_tokens = len(inputs[0])
        num_requests, table_width = inputs[2].shape
        attend_to_paths[num_tokens, config.kv_heads](
            *inputs[:7], sinks, *outputs, *workspace, num_requests, num_tokens, table_width,
            replace(config, block_m=block_size(config.group)), block_size(nodes),
        )  # fmt: skip


def workspace_sizes(qkv: Tensor, kv_cache: Tensor, *, trees: bool) -> list[tuple[int, torch.dtype]]:
    """These are the `partials`, the `statistics` and the `stored` of the kernels."""
    num_tokens, heads, dim = qkv.shape
    num_slots = _count_slots(qkv, kv_cache) + (2 if trees else 1) * num_tokens
    rows = num_slots * (heads - 2 * kv_cache.shape[3])
    return [(rows * dim, torch.float32), (2 * rows, torch.float32), (3 * num_tokens, torch.int32)]


def launch_attention(
    inputs: Sequence[Tensor | None], out: Tensor, workspace: Sequence[Tensor], softmax: Softmax = PLAIN_SOFTMAX,
    *, window: int, trees: bool = False, prefill: bool = False, causal: bool = True,
) -> AttentionConfig:  # fmt: skip
    """`inputs` are the first six of `tree_attention`. Without the last two, all requests have as many tokens."""
    qkv, kv_cache, page_table, _, query_ranges, _ = inputs
    assert qkv is not None and kv_cache is not None and page_table is not None
    num_tokens, q_heads, dim = out.shape
    _, page_size, _, kv_heads, _ = kv_cache.shape
    num_requests, table_width = page_table.shape
    group = q_heads // kv_heads

    # The tiles are as large as they can be without spilling registers. Heads wider than 128 need twice as many.
    # `block_n` decides the order of the sums, so it must not depend on the batch.
    is_16bit = qkv.element_size() == 2
    block_n = 16 if not is_16bit or dim > 256 else 64 if dim <= 128 and architecture() == 90 else 32
    most_rows = 16 if dim > 256 else 32 if not is_16bit or dim > 128 else 128 if prefill else 64
    if softmax.soft_cap or softmax.sinks is not None:
        most_rows = min(most_rows, 32)
    rows = most_rows if prefill else triton.cdiv(num_tokens, num_requests) * group
    block_m = max(block_size(rows, most_rows), block_size(group))
    query_len = num_tokens // num_requests if query_ranges is None else 0
    config = AttentionConfig(
        kv_heads, group, dim, page_size, window, trees, causal, query_len, block_m, block_n, block_size(dim),
        softmax.scale or dim**-0.5, softmax.soft_cap,
    )  # fmt: skip

    # Each request, and the padding, may end in a tile that is only partly full.
    block_q = block_m // group
    max_tiles = min((num_tokens + (num_requests + 1) * (block_q - 1)) // block_q, num_tokens)
    num_shares = triton.cdiv(min(_SHARES * num_requests, _MOST_SHARES), kv_heads)
    num_shares = min(num_shares, max_tiles * count_segments(table_width * page_size))
    num_slots = _count_slots(qkv, kv_cache) if may_split.get() else 0
    _attend[kv_heads, max_tiles + num_shares](
        *inputs, softmax.sinks, out, *workspace, arrival_counters(qkv.device), num_requests, num_tokens, table_width,
        num_shares, num_slots, config,
        num_warps=8 if block_m * dim > 64 * 128 or dim > 128 else 4, num_stages=2 if dim > 256 else 3,
    )  # fmt: skip
    return config


def _count_slots(qkv: Tensor, kv_cache: Tensor) -> int:
    """Return how many states of whole tokens the workspace holds for split requests.

    It does not depend on the size of the KV cache, so that start-up can measure a pass's memory with a small one.
    """
    num_tokens, heads, dim = qkv.shape
    kv_heads = kv_cache.shape[3]
    fitting = min(_SPLIT_FLOATS // ((heads - 2 * kv_heads) * dim), NUM_COUNTERS // kv_heads)
    return min(num_tokens * _MOST_SEGMENTS, _SPLIT_SLOTS, fitting)
