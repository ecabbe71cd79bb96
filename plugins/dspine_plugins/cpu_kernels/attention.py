"""The CPU kernel of `tree_attention`.

A task takes one KV head and some of one request's queries. A query is a pair of a token and one of the query heads
that share that KV head. The task goes through the keys in chunks, with an online softmax. It copies each chunk's keys
and values into panels, so that both `q @ k.T` and `p @ v` use the GEMM's inner loop.

A key's position decides its chunk and its place in every sum, and a key that a query does not see adds exactly zero.
So a token gets the same bits whether its ancestors are cached or in its tree, and whichever queries share its task.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from . import rows
from .bfloat16 import are_floats, computes_in_float32, widen
from .intrinsics import (
    HAS_AVX512,
    allocate,
    compiled,
    exp_of_negative,
    floats,
    free,
    inline,
    ints,
    longs,
    prefetch,
)
from .threads import NUM_TOKENS, REQUESTS, Kernel, next_task, take_arguments
from .tile import make_tile_multiplier
from .vectors import LANES, VECTOR_BYTES, load, store, sum_of_lanes, transpose

_CHUNK = 128  # The positions in one chunk.
_MOST_QUERIES = 96  # A task with more queries copies the keys less often, but its scores outgrow the nearest cache.
_WIDTH = 4 * LANES if HAS_AVX512 else 2 * LANES  # The keys in a panel of keys, and the channels in one of values.
_TILE_ROWS = 6
_LOWEST = np.finfo(np.float32).min
_multiply = make_tile_multiplier("float32", _WIDTH, _TILE_ROWS)
_multiply_and_add = make_tile_multiplier("float32", _WIDTH, _TILE_ROWS, accumulates=True)


class _Inputs(NamedTuple):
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


class _Task(NamedTuple):
    request: int
    kv_head: int
    first_query: int  # Queries are numbered through the pass, token by token.
    queries: int
    first_key: int  # These two bound the new tokens that any of the queries may see.
    end_key: int
    first_position: int  # Every query's window starts here or later.


class _Buffers(NamedTuple):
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
    poison: int
    addresses: int  # [capacity]: where each key's K is. Its V follows by all the KV heads.
    upcoming: int  # The next chunk's addresses. They lie a slot apart, which the processor does not foresee.
    positions: int  # [capacity]
    enters: int  # [capacity]: with `leaves`, the `dfs_ranges` of each new key.
    leaves: int
    widened: int  # The K and V of a chunk of a bfloat16 cache.


class _Chunk(NamedTuple):
    """The keys at `_CHUNK` positions from `start`: first the cached ones in order, and then the new ones."""

    start: int
    cached_keys: int
    keys: int


@inline
def _new_head(inputs: _Inputs, token: int, head: int) -> int:
    """The address of one head of one token in `qkv`."""
    return inputs.qkv + 4 * (token * (inputs.q_heads + 2 * inputs.kv_heads) + head) * inputs.head_dim


@inline
def _oldest_position(inputs: _Inputs, token: int) -> int:
    return max(inputs.positions[token] - inputs.window + 1, 0) if inputs.window else 0


@compiled
def _find_cached_keys(inputs: _Inputs, task: _Task, start: int, zeros: int, addresses: Any) -> int:
    """Write the addresses of the cached keys of the chunk at `start`, and return their number."""
    count = max(min(inputs.context_lens[task.request] - start, _CHUNK), 0)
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
def _widen_cached_keys(inputs: _Inputs, count: int, buffers: _Buffers) -> None:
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
def _find_keys(inputs: _Inputs, task: _Task, start: int, buffers: _Buffers) -> _Chunk:
    addresses = longs(buffers.addresses)
    positions = ints(buffers.positions)
    cached_keys = _find_cached_keys(inputs, task, start, buffers.zeros, addresses)
    for key in range(cached_keys):
        positions[key] = start + key
    count = cached_keys
    if cached_keys < _CHUNK:
        for token in range(task.first_key, task.end_key):
            if start <= inputs.positions[token] < start + _CHUNK:
                addresses[count] = _new_head(inputs, token, inputs.q_heads + task.kv_head)
                value = _new_head(inputs, token, inputs.q_heads + inputs.kv_heads + task.kv_head)
                if not inputs.prefill and not rows.is_finite(value, inputs.head_dim):
                    addresses[count] = buffers.poison
                positions[count] = inputs.positions[token]
                ints(buffers.enters)[count] = inputs.dfs_ranges[2 * token]
                ints(buffers.leaves)[count] = inputs.dfs_ranges[2 * token + 1]
                count += 1
    for key in range(count, rows.round_up(count, LANES)):
        addresses[key] = buffers.zeros
    upcoming = longs(buffers.upcoming)
    for key in range(_find_cached_keys(inputs, task, start + _CHUNK, buffers.zeros, upcoming), count + LANES):
        upcoming[key] = buffers.zeros
    if inputs.cache_element_bytes == 2:
        _widen_cached_keys(inputs, cached_keys, buffers)
    return _Chunk(start, cached_keys, count)


@inline
def _transpose_keys(head_dim: int, first: int, buffers: _Buffers) -> None:
    """Fill some columns of the panel with a vector's worth of keys, and prefetch as many of the next chunk's."""
    addresses = buffers.addresses + 8 * first
    column = buffers.panel + 4 * (first % _WIDTH)
    for channel in range(0, rows.in_vectors(head_dim), LANES):
        for key in range(first, first + LANES):
            prefetch(longs(buffers.upcoming)[key] + 4 * channel)
        transpose(addresses, 4 * channel, column + 4 * channel * _WIDTH, 4 * _WIDTH)
    for channel in range(rows.in_vectors(head_dim), head_dim):
        for key in range(LANES):
            floats(column)[channel * _WIDTH + key] = floats(longs(addresses)[key])[channel]


@compiled
def _score(head_dim: int, queries: int, keys: int, buffers: _Buffers) -> None:
    query_bytes = 4 * buffers.padded_dim
    score_bytes = 4 * buffers.capacity
    for start in range(0, keys, _WIDTH):
        for first in range(start, min(start + _WIDTH, keys), LANES):
            _transpose_keys(head_dim, first, buffers)
        for query in range(0, queries, _TILE_ROWS):
            tile = buffers.queries + query * query_bytes
            scores = buffers.scores + query * score_bytes + 4 * start
            count = min(_TILE_ROWS, queries - query)
            _multiply(tile, query_bytes, buffers.panel, 4 * _WIDTH, head_dim, scores, score_bytes, count)


@inline
def _mask(inputs: _Inputs, token: int, chunk: _Chunk, buffers: _Buffers, scores: Any) -> None:
    """Give minus infinity to the keys that lie behind a token's window, and to new ones that are not its ancestors."""
    oldest = _oldest_position(inputs, token)
    for key in range(min(oldest - chunk.start, chunk.cached_keys)):
        scores[key] = -np.inf
    enter = inputs.dfs_ranges[2 * token]
    for key in range(chunk.cached_keys, chunk.keys):
        is_ancestor = (ints(buffers.enters)[key] <= enter) & (enter < ints(buffers.leaves)[key])
        is_seen = is_ancestor & (ints(buffers.positions)[key] >= oldest)
        scores[key] = scores[key] if is_seen else np.float32(-np.inf)
    for key in range(chunk.keys, rows.round_up(chunk.keys, _WIDTH)):
        scores[key] = -np.inf


@compiled
def _softmax(inputs: _Inputs, task: _Task, chunk: _Chunk, buffers: _Buffers) -> None:
    """Replace the scores by their weights, and bring each query's maximum, total and sums up to date."""
    padded_keys = rows.round_up(chunk.keys, _WIDTH)
    keys_in_order = rows.in_vectors(chunk.keys if inputs.prefill else chunk.cached_keys)
    group = inputs.q_heads // inputs.kv_heads
    maxima = floats(buffers.maxima)
    for query in range(task.queries):
        row = buffers.scores + 4 * query * buffers.capacity
        scores = floats(row)
        totals = buffers.totals + query * VECTOR_BYTES
        _mask(inputs, (task.first_query + query) // group, chunk, buffers, scores)
        largest = rows.largest(row, padded_keys)
        if largest > maxima[query]:
            factor = exp_of_negative(maxima[query] - largest)
            sums = buffers.sums + 4 * query * buffers.padded_dim
            rows.scale(sums, factor, sums, buffers.padded_dim)
            rows.scale(totals, factor, totals, LANES)
            maxima[query] = largest
        largest = maxima[query]
        for key in range(padded_keys):
            scores[key] = exp_of_negative(scores[key] - largest)

        total = load(totals)
        for key in range(0, keys_in_order, LANES):
            total = total + load(row + 4 * key)
        store(totals, total)
        for key in range(keys_in_order, chunk.keys):
            floats(totals)[ints(buffers.positions)[key] & (LANES - 1)] += scores[key]


@compiled
def _weigh_values(inputs: _Inputs, queries: int, keys: int, buffers: _Buffers) -> None:
    value_offset = 4 * inputs.kv_heads * inputs.head_dim
    row_bytes = 4 * buffers.padded_dim
    score_bytes = 4 * buffers.capacity
    for start in range(0, keys, _WIDTH):
        steps = min(_WIDTH, keys - start)
        for key in range(start, start + steps):
            for offset in range(value_offset, value_offset + 4 * inputs.head_dim, 64):
                prefetch(longs(buffers.upcoming)[key] + offset)
            value = longs(buffers.addresses)[key] + value_offset
            rows.copy(value, buffers.panel + (key - start) * row_bytes, inputs.head_dim)
        for offset in range(0, row_bytes, 4 * _WIDTH):
            for query in range(0, queries, _TILE_ROWS):
                weights = buffers.scores + query * score_bytes + 4 * start
                sums = buffers.sums + query * row_bytes + offset
                count = min(_TILE_ROWS, queries - query)
                _multiply_and_add(
                    weights, score_bytes, buffers.panel + offset, row_bytes, steps, sums, row_bytes, count
                )


@compiled
def _run_task(inputs: _Inputs, request: int, kv_head: int, first_query: int, queries: int, buffers: _Buffers) -> None:
    group = inputs.q_heads // inputs.kv_heads
    head_dim = inputs.head_dim
    first_position = int64(inputs.context_lens[request])
    factor = np.float32(1) / np.sqrt(np.float32(head_dim))
    for query in range(queries):
        token, head = divmod(first_query + query, group)
        source = _new_head(inputs, token, kv_head * group + head)
        rows.scale(source, factor, buffers.queries + 4 * query * buffers.padded_dim, head_dim)
        first_position = min(first_position, _oldest_position(inputs, token))
    rows.fill(buffers.sums, queries * buffers.padded_dim, 0)
    rows.fill(buffers.totals, queries * LANES, 0)
    rows.fill(buffers.maxima, queries, _LOWEST)

    first_key = int64(inputs.query_ranges[2 * request])
    end_key = (first_query + queries - 1) // group + 1 if inputs.prefill else inputs.query_ranges[2 * request + 1]
    last_position = 0
    for token in range(first_key, end_key):
        last_position = max(last_position, inputs.positions[token])
    task = _Task(request, kv_head, first_query, queries, first_key, end_key, first_position)
    for start in range(first_position - first_position % _CHUNK, last_position + 1, _CHUNK):
        chunk = _find_keys(inputs, task, start, buffers)
        _score(head_dim, queries, chunk.keys, buffers)
        _softmax(inputs, task, chunk, buffers)
        _weigh_values(inputs, queries, chunk.keys, buffers)

    for query in range(queries):
        token, head = divmod(first_query + query, group)
        out = inputs.out + 4 * (token * inputs.q_heads + kv_head * group + head) * head_dim
        total = sum_of_lanes(load(buffers.totals + query * VECTOR_BYTES))
        rows.scale(buffers.sums + 4 * query * buffers.padded_dim, np.float32(1) / total, out, head_dim)


@inline
def _allocate(inputs: _Inputs, largest_tree: int) -> _Buffers:
    """All the buffers are parts of one allocation, which starts with `queries`."""
    # The extra vector keeps the rows of the scores from competing for the same few sets of the cache.
    capacity = rows.round_up(_CHUNK + largest_tree, _WIDTH) + LANES
    padded_dim = rows.round_up(inputs.head_dim, _WIDTH)
    slot_size = rows.round_up((inputs.kv_heads + 1) * inputs.head_dim, LANES)
    query_size = 2 * padded_dim + LANES + 1 + capacity
    widened_size = 2 * (_CHUNK + inputs.kv_heads) * inputs.head_dim if inputs.cache_element_bytes == 2 else 0
    size = _MOST_QUERIES * query_size + _WIDTH * padded_dim + 2 * slot_size + 7 * capacity + widened_size
    queries = allocate(4 * size)
    sums = queries + 4 * _MOST_QUERIES * padded_dim
    totals = sums + 4 * _MOST_QUERIES * padded_dim
    maxima = totals + _MOST_QUERIES * VECTOR_BYTES
    scores = maxima + 4 * _MOST_QUERIES
    panel = scores + 4 * _MOST_QUERIES * capacity
    zeros = panel + 4 * _WIDTH * padded_dim
    poison = zeros + 4 * slot_size
    addresses = poison + 4 * slot_size
    upcoming = addresses + 8 * capacity
    positions = upcoming + 8 * capacity
    enters = positions + 4 * capacity
    leaves = enters + 4 * capacity
    widened = leaves + 4 * capacity
    rows.fill(panel, _WIDTH * padded_dim + 2 * slot_size, 0)  # Leftover denormal numbers in the panel would be slow.
    rows.fill(poison, inputs.head_dim, np.nan)
    return _Buffers(
        capacity, padded_dim, queries, sums, totals, maxima, scores, panel, zeros, poison, addresses, upcoming,
        positions, enters, leaves, widened,
    )  # fmt: skip


@inline
def _count_tiles(queries: int, heads_in_pass: int, threads: int) -> int:
    """How many tasks share the queries of one KV head. A small pass is split further, to give each thread as much."""
    tiles = -(-queries // _MOST_QUERIES)
    while tiles * heads_in_pass % threads and tiles * heads_in_pass < 4 * threads and queries > tiles * 2 * _TILE_ROWS:
        tiles += 1
    return tiles


@Kernel
def _attend(arguments: Any) -> None:
    others = take_arguments(arguments, 17)
    qkv, kv_cache, page_table, context_lens, query_ranges, positions, dfs_ranges, out = others[:8]
    q_heads, kv_heads, head_dim, page_size, table_width, window, prefill, cache_element_bytes, threads = others[8:]
    inputs = _Inputs(
        qkv, kv_cache, ints(page_table), ints(context_lens), ints(query_ranges), ints(positions), ints(dfs_ranges),
        out, q_heads, kv_heads, head_dim, page_size, table_width, window, prefill, cache_element_bytes,
    )  # fmt: skip
    requests = arguments[REQUESTS]
    ranges = inputs.query_ranges
    largest_tree = 0
    for request in range(0 if prefill else requests):
        largest_tree = max(largest_tree, ranges[2 * request + 1] - ranges[2 * request])
    buffers = _allocate(inputs, largest_tree)

    # Tasks are numbered request by request, and each thread draws rising numbers.
    group = q_heads // kv_heads
    number = next_task(arguments)
    earlier_tasks = 0
    for request in range(requests):
        queries = (ranges[2 * request + 1] - ranges[2 * request]) * group
        tiles = _count_tiles(queries, requests * kv_heads, threads)
        while number < earlier_tasks + tiles * kv_heads:
            kv_head, tile = divmod(number - earlier_tasks, tiles)
            first = queries * tile // tiles
            count = queries * (tile + 1) // tiles - first
            _run_task(inputs, request, kv_head, ranges[2 * request] * group + first, count, buffers)
            number = next_task(arguments)
        earlier_tasks += tiles * kv_heads
    if number == earlier_tasks:  # One last task writes zeros for the padding.
        first_padding = ranges[2 * requests - 1]
        width = q_heads * head_dim
        rows.fill(out + 4 * first_padding * width, (arguments[NUM_TOKENS] - first_padding) * width, 0)
    free(buffers.queries)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(*inputs[:2]) and all(indices.dtype is torch.int32 for indices in inputs[2:])


@computes_in_float32(except_inputs=[1])
def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, window: int, prefill: bool
) -> None:
    qkv, kv_cache, page_table, context_lens, query_ranges, positions, dfs_ranges = inputs
    num_tokens, q_heads, head_dim = outputs[0].shape
    _, page_size, _, kv_heads, _ = kv_cache.shape
    requests, table_width = page_table.shape
    _attend.run(
        qkv.data_ptr(),
        kv_cache.data_ptr(),
        page_table.data_ptr(),
        context_lens.data_ptr(),
        query_ranges.data_ptr(),
        positions.data_ptr(),
        dfs_ranges.data_ptr(),
        outputs[0].data_ptr(),
        q_heads,
        kv_heads,
        head_dim,
        page_size,
        table_width,
        window,
        prefill,
        kv_cache.element_size(),
        torch.get_num_threads(),
        num_tokens=num_tokens,
        requests=requests,
        work_per_token=q_heads * head_dim * table_width * page_size,
    )
