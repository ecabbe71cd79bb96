"""The memory of the CPU attention kernel: its inputs, its working buffers, and where each chunk's keys lie."""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from . import rows
from .bfloat16 import widen
from .intrinsics import (
    HAS_AVX512,
    allocate,
    compiled,
    inline,
    ints,
    longs,
    prefetch,
)
from .vectors import LANES, VECTOR_BYTES

CHUNK = 128  # The positions in one chunk.
MOST_QUERIES = 96  # A task with more queries copies the keys less often, but its scores outgrow the nearest cache.
WIDTH = 4 * LANES if HAS_AVX512 else 2 * LANES  # The keys in a panel of keys, and the channels in one of values.


class Inputs(NamedTuple):
    """The operator's tensors, as addresses or pointers, and their sizes."""

    qkv: int
    kv_cache: int
    page_table: Any
    context_lens: Any
    query_ranges: Any
    positions: Any
    dfs_ranges: Any
    out: int
    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    table_width: int
    window: int
    prefill: int
    cache_element_bytes: int
    sinks: int  # This is 0 if there are none.
    scale: Any
    soft_cap: Any


class Task(NamedTuple):
    request: int
    kv_head: int
    first_query: int  # Queries are numbered through the pass, token by token.
    queries: int
    first_key: int  # These two bound the new tokens that any of the queries may see.
    end_key: int
    first_position: int  # Every query's window starts here or later.


class Buffers(NamedTuple):
    """The addresses of one thread's working memory. `capacity` bounds a chunk's keys."""

    capacity: int
    padded_dim: int  # The head's size, rounded up to whole panels.
    queries: int  # [queries, padded dim]
    sums: int  # [queries, padded dim]: the weighted values.
    totals: int  # [queries, lanes]: the softmax's denominator. A key's position decides its lane.
    maxima: int  # [queries]
    scores: int  # [queries, capacity]
    panel: int  # Transposed keys [padded dim, width], or values [width, padded dim].
    zeros: int  # This stands in for a key that no query sees. Its K and V are zero.
    # Zero times NaN is NaN. So a draft whose V is not finite is replaced by this key, whose K is NaN and V is zero.
    nan_key: int
    addresses: int  # [capacity]: where each key's K is. Its V follows by all the KV heads.
    upcoming: int  # The next chunk's addresses. They lie a slot apart, which the processor does not foresee.
    positions: int  # [capacity]
    enters: int  # [capacity]: with `leaves`, the `dfs_ranges` of each new key.
    leaves: int
    widened: int  # The K and V of a chunk of a bfloat16 cache.


class Chunk(NamedTuple):
    """The keys at `CHUNK` positions from `start`: first the cached ones in order, and then the new ones."""

    start: int
    cached_keys: int
    keys: int


@inline
def qkv_address(inputs: Inputs, token: int, head: int) -> int:
    """The address of one head of one token in `qkv`."""
    return inputs.qkv + 4 * (token * (inputs.q_heads + 2 * inputs.kv_heads) + head) * inputs.head_dim


@compiled
def _find_cached_keys(inputs: Inputs, task: Task, start: int, zeros: int, addresses: Any) -> int:
    """Write the addresses of the cached keys of the chunk at `start`, and return their number."""
    count = max(min(inputs.context_lens[task.request] - start, CHUNK), 0)
    head_bytes = inputs.cache_element_bytes * inputs.head_dim
    slot_bytes = 2 * inputs.kv_heads * head_bytes
    key = 0
    while key < count:
        column, offset = divmod(start + key, inputs.page_size)
        page = int64(inputs.page_table[task.request * inputs.table_width + column])
        address = inputs.kv_cache + (page * inputs.page_size + offset) * slot_bytes + task.kv_head * head_bytes
        for _ in range(min(inputs.page_size - offset, count - key)):
            addresses[key] = address if start + key >= task.first_position else zeros
            address += slot_bytes
            key += 1
    return count


@compiled
def _widen_cached_keys(inputs: Inputs, count: int, buffers: Buffers) -> None:
    """Point a chunk's keys at float32 copies of a bfloat16 cache. Each key takes the place of one head of a slot."""
    addresses = longs(buffers.addresses)
    upcoming = longs(buffers.upcoming)
    all_heads = inputs.kv_heads * inputs.head_dim
    for key in range(count):
        slot, head = divmod(key, inputs.kv_heads)
        copy = buffers.widened + 4 * (2 * slot * all_heads + head * inputs.head_dim)
        for half in range(2):
            for offset in range(0, 2 * inputs.head_dim, 64):
                prefetch(upcoming[key] + 2 * half * all_heads + offset)
            widen(addresses[key] + 2 * half * all_heads, copy + 4 * half * all_heads, inputs.head_dim)
        addresses[key] = copy
        upcoming[key] = copy


@compiled
def find_keys(inputs: Inputs, task: Task, start: int, buffers: Buffers) -> Chunk:
    addresses = longs(buffers.addresses)
    positions = ints(buffers.positions)
    cached_keys = _find_cached_keys(inputs, task, start, buffers.zeros, addresses)
    for key in range(cached_keys):
        positions[key] = start + key
    count = cached_keys
    if cached_keys < CHUNK:
        for token in range(task.first_key, task.end_key):
            if start <= inputs.positions[token] < start + CHUNK:
                addresses[count] = qkv_address(inputs, token, inputs.q_heads + task.kv_head)
                value = qkv_address(inputs, token, inputs.q_heads + inputs.kv_heads + task.kv_head)
                if not inputs.prefill and not rows.is_finite(value, inputs.head_dim):
                    addresses[count] = buffers.nan_key
                positions[count] = inputs.positions[token]
                ints(buffers.enters)[count] = inputs.dfs_ranges[2 * token]
                ints(buffers.leaves)[count] = inputs.dfs_ranges[2 * token + 1]
                count += 1
    for key in range(count, rows.round_up(count, LANES)):
        addresses[key] = buffers.zeros
    upcoming = longs(buffers.upcoming)
    for key in range(_find_cached_keys(inputs, task, start + CHUNK, buffers.zeros, upcoming), count + LANES):
        upcoming[key] = buffers.zeros
    if inputs.cache_element_bytes == 2:
        _widen_cached_keys(inputs, cached_keys, buffers)
    return Chunk(start, cached_keys, count)


@inline
def allocate_buffers(inputs: Inputs, largest_tree: int) -> Buffers:
    """All the buffers are parts of one allocation, which starts with `queries`."""
    # The extra vector keeps the rows of the scores from competing for the same few sets of the cache.
    capacity = rows.round_up(CHUNK + largest_tree, WIDTH) + LANES
    padded_dim = rows.round_up(inputs.head_dim, WIDTH)
    slot_size = rows.round_up((inputs.kv_heads + 1) * inputs.head_dim, LANES)
    query_size = 2 * padded_dim + LANES + 1 + capacity
    widened_size = 2 * (CHUNK + inputs.kv_heads) * inputs.head_dim if inputs.cache_element_bytes == 2 else 0
    size = MOST_QUERIES * query_size + WIDTH * padded_dim + 2 * slot_size + 7 * capacity + widened_size
    queries = allocate(4 * size)
    sums = queries + 4 * MOST_QUERIES * padded_dim
    totals = sums + 4 * MOST_QUERIES * padded_dim
    maxima = totals + MOST_QUERIES * VECTOR_BYTES
    scores = maxima + 4 * MOST_QUERIES
    panel = scores + 4 * MOST_QUERIES * capacity
    zeros = panel + 4 * WIDTH * padded_dim
    nan_key = zeros + 4 * slot_size
    addresses = nan_key + 4 * slot_size
    upcoming = addresses + 8 * capacity
    positions = upcoming + 8 * capacity
    enters = positions + 4 * capacity
    leaves = enters + 4 * capacity
    widened = leaves + 4 * capacity
    rows.fill(panel, WIDTH * padded_dim + 2 * slot_size, 0)  # Leftover denormal numbers in the panel would be slow.
    rows.fill(nan_key, inputs.head_dim, np.nan)
    return Buffers(
        capacity, padded_dim, queries, sums, totals, maxima, scores, panel, zeros, nan_key, addresses, upcoming,
        positions, enters, leaves, widened,
    )  # fmt: skip
