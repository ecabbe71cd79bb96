"""The second launch of attention over trees, in which each node finishes its softmax over its own path.

A node's last tiles hold the end of the context and then its ancestors, each at its position. So they are the very
tiles that the node would see if its path were decoded one token at a time.
"""

import triton
import triton.language as tl

from ..launching import Launchable
from .attention_schedule import describe_requests
from .attention_softmax import (
    add_tile,
    empty_state,
    find_states,
    load_keys,
    load_state,
    merge,
    merge_stored,
    scores,
    segment_len,
    store_output,
)
from .common import INF, load_tile
from .synchronization import wait_for_inputs


@Launchable
@triton.jit(do_not_specialize=["num_requests", "num_tokens", "table_width"])
def attend_to_paths(
    qkv: tl.tensor, kv_cache: tl.tensor, page_table: tl.tensor, context_lens: tl.tensor, query_ranges: tl.tensor,
    positions: tl.tensor, dfs_ranges: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor,
    statistics: tl.tensor, stored: tl.tensor, num_requests: tl.tensor, num_tokens: tl.tensor, table_width: tl.tensor,
    A: tl.constexpr, BLOCK_NODES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token and one KV head.

    `stored` [tokens, 3] holds each token's request, that request's first slot, and the number of states that the first
    launch left there. The last of those may be of a segment that goes on here.
    """
    wait_for_inputs(PDL)
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    request = tl.load(stored + 3 * token)
    first_slot = tl.load(stored + 3 * token + 1)
    num_states = tl.load(stored + 3 * token + 2)
    offs_m = tl.arange(0, A.block_m)
    mask_m = offs_m < A.group
    heads = kv_head * A.group + offs_m
    q = load_tile(qkv, token * (A.group + 2) * A.kv_heads + heads, mask_m, tl.arange(0, A.block_d), A.dim, A.dim)
    batch = context_lens, query_ranges, num_requests, num_tokens
    query_start, query_len, context_len, _, shared_end = describe_requests(batch, request, A)
    node = token - query_start
    states = find_states((partials, statistics), first_slot, query_len, kv_head, node, node + 1, A)
    total = merge_stored(states, num_states - 1, A)
    state = empty_state(A)
    if num_states > 0:
        state = load_state(states, num_states - 1, A)

    nodes = tl.arange(0, BLOCK_NODES)
    is_node = (nodes < query_len) & (request < num_requests)
    enter = tl.load(dfs_ranges + 2 * token)
    node_enter = tl.load(dfs_ranges + 2 * (query_start + nodes), mask=is_node, other=0)
    node_leave = tl.load(dfs_ranges + 2 * (query_start + nodes) + 1, mask=is_node, other=0)
    on_path = ((node_enter <= enter) & (enter < node_leave)).to(tl.int32)
    path_so_far = tl.cumsum(on_path, 0)
    key_end = context_len + tl.sum(on_path)
    first_visible = tl.load(positions + token) - A.window + 1 if A.window > 0 else 0

    for start_n in tl.range(shared_end, key_end, A.block_n, num_stages=1):
        if start_n % segment_len(start_n) == 0:
            total = merge(total, state)
            state = empty_state(A)
        offs_n = start_n + tl.arange(0, A.block_n)
        mask_n = (offs_n >= first_visible) & (offs_n < key_end)
        page_ptrs = page_table + request * table_width + offs_n // A.page_size
        pages = tl.load(page_ptrs, mask=mask_n & (offs_n < context_len), other=0)
        depths = offs_n - context_len
        ancestors = query_start + tl.sum((path_so_far[None, :] <= depths[:, None]).to(tl.int32), 1)
        k, v = load_keys(qkv, kv_cache, kv_head, offs_n, mask_n, pages, ancestors, context_len, A)
        state = add_tile(state, tl.where(mask_n[None, :], scores(q, k, A), -INF), v, A)
    store_output(out, sinks, token * A.group * A.kv_heads + heads, mask_m, merge(total, state), A)
