"""Best-first growth of draft trees."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import select
from ..launching import Launchable
from .common import INF, block_size
from .synchronization import wait_for_inputs

_MIN_PROB = tl.constexpr(select.MIN_PROB)


@Launchable
@triton.jit(do_not_specialize=["nodes"])
def _select(
    edges: tl.tensor, candidates: tl.tensor, anchors: tl.tensor,
    ngram_tokens: tl.tensor, ngram_indices: tl.tensor, ngram_draft_probs: tl.tensor, copy_probs: tl.tensor,
    tokens: tl.tensor, parents: tl.tensor, scores: tl.tensor, nodes: tl.tensor,
    NGRAM_LEN: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, CHAIN: tl.constexpr, BLOCK_NODES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program grows one request's tree. Each iteration scores the newest node's children, and adds the best child.

    The frontier stays in registers. Its entry node * K + i is the score of that node's child i, until that child joins
    the tree. A chain needs only the newest node's children.
    """
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    out = request * nodes
    tl.store(tokens + out, tl.load(anchors + request))
    tl.store(parents + out, 0)
    tl.store(scores + out, 0.0)

    entries = tl.arange(0, BLOCK_NODES * K)
    offs_node = tl.arange(0, BLOCK_NODES)
    frontier = tl.full((BLOCK_NODES * K,), -INF, tl.float32)
    depths = tl.zeros((BLOCK_NODES,), tl.int32)
    # The n-gram draft's next token is kept apart from the frontier. Its parent is `ngram_node`, at `ngram_depth`.
    # Adding a zero tensor to a constant, here and below, gives the variable the type that later assignments have.
    ngram_node = 0
    ngram_depth = 0
    ngram_score = -INF + tl.zeros((), tl.float32)
    ngram_index = K + 0 * request
    # These three describe the newest node. A candidate index of K means that its token is not a candidate.
    score = 0.0
    candidate_index = 0
    depth = 0
    for node in range(nodes - 1):
        excluded_index = K + 0 * request
        frontier_node = 0 if CHAIN else node
        if NGRAM_LEN > 0:  # noqa: SIM102 (The outer test is made while compiling.)
            if (node == ngram_node) & (ngram_depth < NGRAM_LEN):
                step = request * NGRAM_LEN + ngram_depth
                copy_prob = tl.load(copy_probs + step)
                ngram_index = tl.load(ngram_indices + step)
                ngram_prob = copy_prob + (1 - copy_prob) * tl.load(ngram_draft_probs + step)
                ngram_score = score + tl.log(tl.maximum(ngram_prob, _MIN_PROB))
                # The node's other children are reached only if the target does not follow the n-gram match.
                score += tl.log(1 - copy_prob)
                excluded_index = ngram_index
        has_children = (depth < DEPTH) & (candidate_index < K)
        is_child = entries // K == tl.where(has_children, frontier_node, BLOCK_NODES)
        is_child &= entries % K != excluded_index
        node_edges = edges + ((request * DEPTH + depth) * K + candidate_index) * K
        logprobs = tl.load(node_edges + entries % K, mask=is_child, other=0.0)
        frontier = tl.where(is_child, score + logprobs, frontier)
        depths = tl.where(offs_node == frontier_node, depth, depths)

        score, best = tl.max(frontier, 0, return_indices=True)
        if ngram_score > score:
            # With no n-gram draft this branch never runs, but it still needs some pointer in order to compile.
            token = tl.load((candidates if ngram_tokens is None else ngram_tokens) + request * NGRAM_LEN + ngram_depth)
            parent = ngram_node
            score = ngram_score
            candidate_index = ngram_index
            depth = ngram_depth + 1
            ngram_node = node + 1
            ngram_depth = depth
            ngram_score = -INF + tl.zeros((), tl.float32)
        else:
            frontier = tl.where(entries == best, -INF, frontier)
            parent = node if CHAIN else best // K
            candidate_index = best % K
            depth = tl.max(tl.where(offs_node == best // K, depths, 0)) + 1
            token = tl.load(candidates + (request * DEPTH + depth - 1) * K + candidate_index)
        tl.store(tokens + out + node + 1, token)
        tl.store(parents + out + node + 1, parent)
        tl.store(scores + out + node + 1, score)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, nodes: int, chain: bool
) -> None:
    _, candidates, _, ngram_tokens = inputs[:4]
    num_requests, depth, k = candidates.shape
    ngram_len = 0 if ngram_tokens is None else ngram_tokens.shape[1]
    block_nodes = 1 if chain else block_size(nodes)
    num_warps = 8 if block_nodes * k > 2048 else 4  # A large frontier needs the registers of more threads.
    _select[(num_requests,)](*inputs, *outputs, nodes, ngram_len, depth, k, chain, block_nodes, num_warps=num_warps)
