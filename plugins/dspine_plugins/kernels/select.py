"""Best-first tree growth. One program a request keeps the children of all its nodes in registers."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .common import INF, tile

_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _select(
    edges: tl.tensor, candidates: tl.tensor, anchors: tl.tensor, tokens: tl.tensor, parents: tl.tensor,
    scores: tl.tensor, nodes: tl.tensor, DEPTH: tl.constexpr, K: tl.constexpr, CHAIN: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    out = request * nodes
    tl.store(tokens + out, tl.load(anchors + request))
    tl.store(parents + out, 0)
    tl.store(scores + out, 0.0)

    # Entry node * K + lane is the score of a child that is not in the tree yet. A chain needs only its last node's.
    entry = tl.arange(0, TILE * K)
    frontier, depths = tl.full((TILE * K,), -INF, tl.float32), tl.zeros((TILE * K,), tl.int32)
    score, lane, depth = 0.0, 0, 0
    for node in range(nodes - 1):
        fresh = entry // K == tl.where(depth < DEPTH, 0 if CHAIN else node, TILE)
        children = tl.load(edges + ((request * DEPTH + depth) * K + lane) * K + entry % K, mask=fresh, other=0.0)
        frontier = tl.where(fresh, tl.maximum(score + children, _LOWEST), frontier)
        depths = tl.where(fresh, depth + 1, depths)
        score, best = tl.max(frontier, 0, return_indices=True)
        frontier = tl.where(entry == best, -INF, frontier)
        lane, depth = best % K, tl.max(tl.where(entry == best, depths, 0))
        tl.store(tokens + out + node + 1, tl.load(candidates + (request * DEPTH + depth - 1) * K + lane))
        tl.store(parents + out + node + 1, node if CHAIN else best // K)
        tl.store(scores + out + node + 1, score)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, nodes: int, chain: bool
) -> None:
    requests, depth, k = inputs[1].shape
    _select[(requests,)](*inputs, *outputs, nodes, depth, k, chain, 1 if chain else tile(nodes))
