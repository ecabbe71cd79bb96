"""The walk down each tree that accepts draft tokens."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import accept, sample
from ..launching import Launchable
from .common import block_size
from .synchronization import wait_for_inputs

_NO_TOKEN = tl.constexpr(sample.NO_TOKEN)
_NUM_COUNTS = tl.constexpr(len(accept.AcceptCounts._fields))


@Launchable
@triton.jit
def _accept(
    target_token_ids: tl.tensor, tokens: tl.tensor, parents: tl.tensor, query_ranges: tl.tensor,
    req_indices: tl.tensor, remaining: tl.tensor, stops: tl.tensor,
    paths: tl.tensor, emitted: tl.tensor, accept_counts: tl.tensor,
    VOCABULARY: tl.constexpr, STEPS: tl.constexpr, BLOCK_STEPS: tl.constexpr, BLOCK_NODES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program loads one request's whole tree, and walks down it one emitted token at a time."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    steps = tl.arange(0, BLOCK_STEPS)
    req_index = tl.load(req_indices + request)
    query_start = tl.load(query_ranges + 2 * request)
    query_end = tl.load(query_ranges + 2 * request + 1)
    drafts = query_start + 1 + tl.arange(0, BLOCK_NODES)
    draft_tokens = tl.load(tokens + drafts, mask=drafts < query_end, other=0)
    draft_parents = tl.load(parents + drafts, mask=drafts < query_end, other=query_end)

    path = tl.zeros_like(steps)
    path_tokens = tl.zeros_like(steps)
    node = query_start
    num_remaining = tl.load(remaining + req_index)
    num_emitted = 0
    num_accepted = 0
    failed = 0
    while (node < query_end) & (num_remaining > 0):
        token = tl.load(target_token_ids + node)
        if token == _NO_TOKEN:
            failed += 1
            num_remaining *= 0
        else:
            path = tl.where(steps == num_emitted, node, path)
            path_tokens = tl.where(steps == num_emitted, token, path_tokens)
            num_emitted += 1
            is_stop = tl.load(stops + req_index.to(tl.int64) * VOCABULARY + token)
            num_remaining = tl.where(is_stop, 0, num_remaining - 1)
            # If no child holds the token, `node` becomes `query_end`, which ends the walk.
            node = tl.min(tl.where((draft_parents == node) & (draft_tokens == token), drafts, query_end))
            num_accepted += (node < query_end).to(tl.int32)

    tl.store(paths + request * STEPS + steps, path, mask=steps < STEPS)
    tl.store(emitted + request * STEPS + steps, path_tokens, mask=steps < STEPS)
    counts = accept_counts + request * _NUM_COUNTS
    tl.store(counts, num_emitted)
    tl.store(counts + 1, num_accepted)
    tl.store(counts + 2, tl.maximum(query_end - query_start - 1, 0))
    tl.store(counts + 3, num_remaining)
    tl.store(counts + 4, failed)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, steps: int) -> None:
    *_, req_indices, _, stops = inputs
    vocabulary = stops.shape[1]
    _accept[(len(req_indices),)](*inputs, *outputs, vocabulary, steps, block_size(steps), accept.MAX_NODES, num_warps=1)
