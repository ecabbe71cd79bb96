"""Edge scores. One program for each sender's row of a table."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import selection
from .common import INF, gumbel, load_controls

_FILTERED = tl.constexpr(selection.FILTERED)


@triton.jit
def _score_edges(
    transitions: tl.tensor, candidates: tl.tensor, lengths: tl.tensor, slots: tl.tensor, controls: tl.tensor,
    keys: tl.tensor, edges: tl.tensor, DEPTH: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    table, lane = tl.program_id(0), tl.arange(0, K)
    at = (table * K + tl.program_id(1)) * K + lane
    slot = tl.load(slots + table // DEPTH)
    temperature, top_k, top_p, min_p = load_controls(controls, slot, 0)
    logits = tl.load(transitions + at)
    logits = tl.where(tl.abs(logits) < INF, logits, 0.0)
    if temperature > 0:
        logits /= temperature
        weights = tl.exp(logits - tl.max(logits))
        likelier = logits[None, :] > logits[:, None]
        ranked = tl.sum(likelier.to(tl.float32), 1) < top_k
        ahead = tl.sum(tl.where(likelier, weights[None, :], 0.0), 1)
        kept = ranked & (ahead <= top_p * tl.sum(tl.where(ranked, weights, 0.0))) & (weights >= min_p)
        position = tl.load(lengths + table // DEPTH) + table % DEPTH + 1
        logits += gumbel(keys, slot, position, tl.load(candidates + table * K + lane))
        logits -= tl.where(kept, 0.0, _FILTERED)
    logits -= tl.max(logits)
    tl.store(edges + at, logits - tl.log(tl.sum(tl.exp(logits))))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    requests, depth, k = inputs[1].shape
    _score_edges[requests * depth, k](*inputs, *outputs, depth, k, num_warps=1)
