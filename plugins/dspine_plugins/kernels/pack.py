"""Packing draft trees into a flat batch of tokens."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import pack
from ..launching import Launchable
from .common import BLOCK_REQUESTS, block_size
from .synchronization import wait_for_inputs

_PADDING_REQ_INDEX = tl.constexpr(pack.PADDING_REQ_INDEX)
_NULL_PAGE = tl.constexpr(pack.NULL_PAGE)


@triton.jit
def _depth_first_walk(parents: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return each node's parent and depth, and the times at which a depth-first walk enters and leaves it.

    All the nodes climb to the root in parallel, once to count their subtrees and once to add up their entry times.
    """
    nodes = tl.arange(0, BLOCK)
    parent = tl.load(parents + nodes, mask=nodes < size, other=0)
    start = tl.where(nodes < size, nodes, 0)

    subtree_size = tl.zeros_like(nodes)
    depth = tl.zeros_like(nodes)
    ancestor = start
    while tl.max(ancestor) > 0:
        subtree_size += tl.histogram(ancestor, BLOCK)
        depth += (ancestor > 0).to(tl.int32)
        ancestor = tl.gather(parent, ancestor, 0)
    subtree_size = tl.where(nodes == 0, size, subtree_size)

    # The walk enters a node after its parent, and after the whole subtrees of its earlier siblings.
    is_earlier_sibling = (parent[None, :] == parent[:, None]) & (nodes[None, :] < nodes[:, None]) & (nodes[None, :] > 0)
    after_parent = tl.where(nodes > 0, 1 + tl.sum(tl.where(is_earlier_sibling, subtree_size[None, :], 0), 1), 0)
    enter = tl.zeros_like(nodes)
    ancestor = start
    while tl.max(ancestor) > 0:
        enter += tl.gather(after_parent, ancestor, 0)
        ancestor = tl.gather(parent, ancestor, 0)
    return parent, depth, enter, enter + subtree_size


@Launchable
@triton.jit(do_not_specialize=["num_requests", "num_tokens", "max_nodes", "table_width"])
def _pack(
    tree_tokens: tl.tensor, tree_parents: tl.tensor, sizes: tl.tensor, context_lens: tl.tensor, req_indices: tl.tensor,
    page_table: tl.tensor, tokens: tl.tensor, parents: tl.tensor, positions: tl.tensor, token_to_req: tl.tensor,
    slot_mapping: tl.tensor, dfs_ranges: tl.tensor, query_ranges: tl.tensor,
    num_requests: tl.tensor, num_tokens: tl.tensor, max_nodes: tl.tensor, table_width: tl.tensor,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program packs one request's tree. One more program, the last, fills in the padding."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    nodes = tl.arange(0, BLOCK)
    query_start = 0
    for start in range(0, request, BLOCK_REQUESTS):
        earlier = start + tl.arange(0, BLOCK_REQUESTS)
        query_start += tl.sum(tl.load(sizes + earlier, mask=earlier < request, other=0))

    if request == num_requests:
        for padding_start in range(query_start, num_tokens, BLOCK):
            padding = padding_start + nodes
            in_batch = padding < num_tokens
            tl.store(tokens + padding, 0, mask=in_batch)
            tl.store(parents + padding, padding, mask=in_batch)
            tl.store(positions + padding, 0, mask=in_batch)
            tl.store(token_to_req + padding, _PADDING_REQ_INDEX, mask=in_batch)
            tl.store(slot_mapping + padding, _NULL_PAGE * PAGE, mask=in_batch)
            tl.store(dfs_ranges + 2 * padding, 0, mask=in_batch)
            tl.store(dfs_ranges + 2 * padding + 1, 1, mask=in_batch)
        return

    size = tl.load(sizes + request)
    context_len = tl.load(context_lens + request)
    parent, depth, enter, leave = _depth_first_walk(tree_parents + request * max_nodes, size, BLOCK)
    offs = query_start + nodes
    mask = nodes < size
    page = tl.load(page_table + request * table_width + (context_len + nodes) // PAGE, mask=mask, other=0)
    token_ids = tl.load(tree_tokens + request * max_nodes + nodes, mask=mask, other=0)
    tl.store(tokens + offs, token_ids, mask=mask)
    tl.store(parents + offs, query_start + parent, mask=mask)
    tl.store(positions + offs, context_len + depth, mask=mask)
    tl.store(token_to_req + offs, tl.load(req_indices + request), mask=mask)
    tl.store(slot_mapping + offs, page * PAGE + (context_len + nodes) % PAGE, mask=mask)
    tl.store(dfs_ranges + 2 * offs, enter, mask=mask)
    tl.store(dfs_ranges + 2 * offs + 1, leave, mask=mask)
    tl.store(query_ranges + 2 * request, query_start)
    tl.store(query_ranges + 2 * request + 1, query_start + size)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, num_tokens: int, page_size: int
) -> None:
    tokens, *_, page_table = inputs
    num_requests, max_nodes = tokens.shape
    block = max(32, block_size(max_nodes))
    _pack[(num_requests + 1,)](
        *inputs, *outputs, num_requests, num_tokens, max_nodes, page_table.shape[1], page_size, block
    )
