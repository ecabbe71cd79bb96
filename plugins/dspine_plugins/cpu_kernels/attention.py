"""The CPU kernel of `tree_attention`.

A task takes one KV head and some of one request's queries. A query is a pair of a token and one of the query heads
that share that KV head. The task goes through the keys in chunks, with an online softmax. It copies each chunk's keys
and values into panels, so that both `q @ k.T` and `p @ v` use the GEMM's inner loop.

A key's position decides its chunk and its place in every sum, and a key that a query does not see adds exactly zero.
So a token gets the same bits whether its ancestors are cached or in its tree, and whichever queries share its task.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import int64
from torch import Tensor

from . import rows
from .attention_memory import (
    CHUNK,
    MOST_QUERIES,
    WIDTH,
    Buffers,
    Chunk,
    Inputs,
    Task,
    allocate_buffers,
    find_keys,
    qkv_address,
)
from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import (
    compiled,
    exp_of_negative,
    floats,
    free,
    inline,
    ints,
    longs,
    prefetch,
    sigmoid,
)
from .threads import NUM_TOKENS, REQUESTS, Kernel, addresses, as_float, float_argument, next_task, take_arguments
from .tile import make_tile_multiplier
from .vectors import LANES, VECTOR_BYTES, load, store, sum_of_lanes, transpose

_TILE_ROWS = 6
_LOWEST = np.finfo(np.float32).min
_multiply = make_tile_multiplier("float32", WIDTH, _TILE_ROWS)
_multiply_and_add = make_tile_multiplier("float32", WIDTH, _TILE_ROWS, accumulates=True)


@inline
def _oldest_position(inputs: Inputs, token: int) -> int:
    return max(inputs.positions[token] - inputs.window + 1, 0) if inputs.window else 0


@inline
def _transpose_keys(head_dim: int, first: int, buffers: Buffers) -> None:
    """Fill some columns of the panel with a vector's worth of keys, and prefetch as many of the next chunk's."""
    key_addresses = buffers.addresses + 8 * first
    column = buffers.panel + 4 * (first % WIDTH)
    for channel in range(0, rows.in_vectors(head_dim), LANES):
        for key in range(first, first + LANES):
            prefetch(longs(buffers.upcoming)[key] + 4 * channel)
        transpose(key_addresses, 4 * channel, column + 4 * channel * WIDTH, 4 * WIDTH)
    for channel in range(rows.in_vectors(head_dim), head_dim):
        for key in range(LANES):
            floats(column)[channel * WIDTH + key] = floats(longs(key_addresses)[key])[channel]


@compiled
def _score(head_dim: int, queries: int, keys: int, buffers: Buffers) -> None:
    query_bytes = 4 * buffers.padded_dim
    score_bytes = 4 * buffers.capacity
    for start in range(0, keys, WIDTH):
        for first in range(start, min(start + WIDTH, keys), LANES):
            _transpose_keys(head_dim, first, buffers)
        for query in range(0, queries, _TILE_ROWS):
            tile = buffers.queries + query * query_bytes
            scores = buffers.scores + query * score_bytes + 4 * start
            count = min(_TILE_ROWS, queries - query)
            _multiply(tile, query_bytes, buffers.panel, 4 * WIDTH, head_dim, scores, score_bytes, count)


@inline
def _mask(inputs: Inputs, token: int, chunk: Chunk, buffers: Buffers, scores: Any) -> None:
    """Give minus infinity to the keys that lie behind a token's window, and to new ones that are not its ancestors."""
    oldest = _oldest_position(inputs, token)
    for key in range(min(oldest - chunk.start, chunk.cached_keys)):
        scores[key] = -np.inf
    enter = inputs.dfs_ranges[2 * token]
    for key in range(chunk.cached_keys, chunk.keys):
        is_ancestor = (ints(buffers.enters)[key] <= enter) & (enter < ints(buffers.leaves)[key])
        is_seen = is_ancestor & (ints(buffers.positions)[key] >= oldest)
        scores[key] = scores[key] if is_seen else np.float32(-np.inf)
    for key in range(chunk.keys, rows.round_up(chunk.keys, WIDTH)):
        scores[key] = -np.inf


@inline
def _cap(scores: Any, count: int, soft_cap: Any) -> None:
    """This uses tanh(x) = 2 * sigmoid(2 * x) - 1."""
    two = np.float32(2)
    slope = two / soft_cap
    for key in range(count):
        scores[key] = soft_cap * (two * sigmoid(slope * scores[key]) - np.float32(1))


@compiled
def _softmax(inputs: Inputs, task: Task, chunk: Chunk, buffers: Buffers) -> None:
    """Replace the scores by their weights, and bring each query's maximum, total and sums up to date."""
    padded_keys = rows.round_up(chunk.keys, WIDTH)
    keys_in_order = rows.in_vectors(chunk.keys if inputs.prefill else chunk.cached_keys)
    group = inputs.q_heads // inputs.kv_heads
    maxima = floats(buffers.maxima)
    for query in range(task.queries):
        row = buffers.scores + 4 * query * buffers.capacity
        scores = floats(row)
        totals = buffers.totals + query * VECTOR_BYTES
        if inputs.soft_cap:
            _cap(scores, chunk.keys, inputs.soft_cap)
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
def _weigh_values(inputs: Inputs, queries: int, keys: int, buffers: Buffers) -> None:
    value_offset = 4 * inputs.kv_heads * inputs.head_dim
    row_bytes = 4 * buffers.padded_dim
    score_bytes = 4 * buffers.capacity
    for start in range(0, keys, WIDTH):
        steps = min(WIDTH, keys - start)
        for key in range(start, start + steps):
            for offset in range(value_offset, value_offset + 4 * inputs.head_dim, 64):
                prefetch(longs(buffers.upcoming)[key] + offset)
            value = longs(buffers.addresses)[key] + value_offset
            rows.copy(value, buffers.panel + (key - start) * row_bytes, inputs.head_dim)
        for offset in range(0, row_bytes, 4 * WIDTH):
            for query in range(0, queries, _TILE_ROWS):
                weights = buffers.scores + query * score_bytes + 4 * start
                sums = buffers.sums + query * row_bytes + offset
                count = min(_TILE_ROWS, queries - query)
                _multiply_and_add(
                    weights, score_bytes, buffers.panel + offset, row_bytes, steps, sums, row_bytes, count
                )


@compiled
def _run_task(inputs: Inputs, request: int, kv_head: int, first_query: int, queries: int, buffers: Buffers) -> None:
    group = inputs.q_heads // inputs.kv_heads
    head_dim = inputs.head_dim
    first_position = int64(inputs.context_lens[request])
    factor = inputs.scale if inputs.scale else np.float32(1) / np.sqrt(np.float32(head_dim))
    for query in range(queries):
        token, head = divmod(first_query + query, group)
        source = qkv_address(inputs, token, kv_head * group + head)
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
    task = Task(request, kv_head, first_query, queries, first_key, end_key, first_position)
    for start in range(first_position - first_position % CHUNK, last_position + 1, CHUNK):
        chunk = find_keys(inputs, task, start, buffers)
        _score(head_dim, queries, chunk.keys, buffers)
        _softmax(inputs, task, chunk, buffers)
        _weigh_values(inputs, queries, chunk.keys, buffers)

    for query in range(queries):
        token, head = divmod(first_query + query, group)
        out = inputs.out + 4 * (token * inputs.q_heads + kv_head * group + head) * head_dim
        total = sum_of_lanes(load(buffers.totals + query * VECTOR_BYTES))
        if inputs.sinks:
            excess = floats(inputs.sinks)[kv_head * group + head] - floats(buffers.maxima)[query]
            weight = exp_of_negative(-abs(excess))
            total += weight if excess < 0 else np.float32(1) / weight
        rows.scale(buffers.sums + 4 * query * buffers.padded_dim, np.float32(1) / total, out, head_dim)


@inline
def _count_tiles(queries: int, heads_in_pass: int, threads: int) -> int:
    """How many tasks share the queries of one KV head. A small pass is split further, to give each thread as much."""
    tiles = -(-queries // MOST_QUERIES)
    while tiles * heads_in_pass % threads and tiles * heads_in_pass < 4 * threads and queries > tiles * 2 * _TILE_ROWS:
        tiles += 1
    return tiles


@Kernel
def _attend(arguments: Any) -> None:
    others = take_arguments(arguments, 20)
    qkv, kv_cache, page_table, context_lens, query_ranges, positions, dfs_ranges, out = others[:8]
    q_heads, kv_heads, head_dim, page_size, table_width, window, prefill, cache_element_bytes = others[8:16]
    sinks, scale, soft_cap, threads = others[16:]
    inputs = Inputs(
        qkv, kv_cache, ints(page_table), ints(context_lens), ints(query_ranges), ints(positions), ints(dfs_ranges),
        out, q_heads, kv_heads, head_dim, page_size, table_width, window, prefill, cache_element_bytes,
        sinks, as_float(scale), as_float(soft_cap),
    )  # fmt: skip
    requests = arguments[REQUESTS]
    ranges = inputs.query_ranges
    largest_tree = 0
    for request in range(0 if prefill else requests):
        largest_tree = max(largest_tree, ranges[2 * request + 1] - ranges[2 * request])
    buffers = allocate_buffers(inputs, largest_tree)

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
    return are_floats(*inputs[:2]) and all(indices.dtype is torch.int32 for indices in inputs[2:7])


@computes_in_float32(except_inputs=[1])
def launch(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    workspace: Sequence[Tensor],
    *,
    window: int,
    prefill: bool,
    nodes: int,
    scale: float = 0.0,
    soft_cap: float = 0.0,
) -> None:
    sinks = inputs[7] if len(inputs) > 7 else None
    _, kv_cache, page_table = inputs[:3]
    num_tokens, q_heads, head_dim = outputs[0].shape
    _, page_size, _, kv_heads, _ = kv_cache.shape
    requests, table_width = page_table.shape
    _attend.run(
        *addresses(*inputs[:7], *outputs),
        q_heads,
        kv_heads,
        head_dim,
        page_size,
        table_width,
        window,
        prefill,
        kv_cache.element_size(),
        0 if sinks is None else sinks.data_ptr(),
        float_argument(scale),
        float_argument(soft_cap),
        torch.get_num_threads(),
        num_tokens=num_tokens,
        requests=requests,
        work_per_token=q_heads * head_dim * table_width * page_size,
    )
