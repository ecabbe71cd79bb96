"""N-gram matching. Each program searches one tile of a text, and the last to finish follows the best match."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ngram
from ..launching import Launchable
from .common import block_size, load_sampling_params
from .synchronization import arrival_counters, finishes_last, wait_for_inputs

_SEARCH_BLOCK = 512
_LONGEST_MATCH = tl.constexpr(ngram.LONGEST_MATCH)
_MATCH_LENGTHS = tl.constexpr(ngram.MATCH_LENGTHS)


@triton.jit
def _search(
    context_lens: tl.tensor, req_indices: tl.tensor, history: tl.tensor, best_matches: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Find the best match that ends in this program's tile of its request's text.

    This stores length * width + end, so that the largest value is the longest match, and among those the latest.
    """
    request = tl.program_id(0)
    text = history + tl.load(req_indices + request).to(tl.int64) * width
    context_len = tl.load(context_lens + request)
    ends = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    match_lens = tl.zeros_like(ends)
    if tl.program_id(1) * BLOCK < context_len:
        for back in range(_LONGEST_MATCH):
            mask = (ends >= back) & (ends < context_len)
            earlier = tl.load(text + ends - back, mask=mask, other=0)
            suffix_token = tl.load(text + tl.maximum(context_len - back, 0))
            extends = mask & (match_lens == back) & (earlier == suffix_token)
            match_lens += extends.to(tl.int32)
    best = tl.max(match_lens * width + tl.where(match_lens > 0, ends, 0))
    tl.store(best_matches + request * tl.num_programs(1) + tl.program_id(1), best)


@triton.jit
def _load_draft(
    text: tl.tensor, period: tl.tensor, candidates: tl.tensor, steps: tl.tensor, DEPTH: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the draft's token at each of `steps`, and its index among the candidates, or K if it is absent."""
    tokens = tl.load(text + steps % period)
    offs_k = tl.arange(0, K)[None, :]
    ids = tl.load(candidates + steps[:, None] * K + offs_k, mask=(steps < DEPTH)[:, None] & (offs_k < K), other=-1)
    return tokens, tl.min(tl.where(ids == tokens[:, None], offs_k, K), 1)


@Launchable
@triton.jit(do_not_specialize=["width"])
def _find_match(
    edges: tl.tensor, candidates: tl.tensor, context_lens: tl.tensor, req_indices: tl.tensor, history: tl.tensor,
    sampling_metadata: tl.tensor, case_probs: tl.tensor, best_matches: tl.tensor, counters: tl.tensor,
    tokens: tl.tensor, candidate_indices: tl.tensor, cases: tl.tensor, draft_probs: tl.tensor, copy_probs: tl.tensor,
    width: tl.tensor,
    DRAFT_LEN: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STEPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A request's last program takes the best match of all its tiles, and stores its `NgramMatch`."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    _search(context_lens, req_indices, history, best_matches, width, BLOCK)
    if not finishes_last(counters + request, tl.num_programs(1)):
        return
    steps = tl.arange(0, BLOCK_STEPS)
    req_index = tl.load(req_indices + request)
    context_len = tl.load(context_lens + request)
    num_tiles = tl.cdiv(width, BLOCK)
    best = 0
    for start in range(0, num_tiles, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        matches = tl.load(best_matches + request * num_tiles + offs, mask=offs < num_tiles, other=0)
        best = tl.maximum(best, tl.max(matches))
    match_len = best // width
    match_end = tl.where(match_len > 0, best % width, context_len - 1)

    continuation = history + req_index.to(tl.int64) * width + match_end + 1
    request_candidates = candidates + request * DEPTH * K
    period = context_len - match_end
    token, index = _load_draft(continuation, period, request_candidates, steps, DEPTH, K)
    _, parent_index = _load_draft(continuation, period, request_candidates, tl.maximum(steps - 1, 0), DEPTH, K)
    parent_index = tl.where(steps == 0, 0, parent_index)

    # `ngram.CASES` describes the three axes of a case: the sampling mode, the kind and the length.
    kind = tl.where((steps >= DEPTH) | (parent_index == K), 2, (index == K).to(tl.int32))
    edge = tl.load(edges + ((request * DEPTH + steps) * K + parent_index) * K + index, mask=kind == 0, other=0.0)
    temperature, _, _, _ = load_sampling_params(sampling_metadata, req_index)
    length = tl.where(match_len > 0, tl.minimum(match_len + steps, _MATCH_LENGTHS - 1), 0)
    case = (tl.where(temperature > 0, 3, 0) + kind) * _MATCH_LENGTHS + length
    offs_out = request * DRAFT_LEN + steps
    mask = steps < DRAFT_LEN
    tl.store(tokens + offs_out, token, mask=mask)
    tl.store(candidate_indices + offs_out, index, mask=mask)
    tl.store(cases + offs_out, case, mask=mask)
    tl.store(copy_probs + offs_out, tl.load(case_probs + case), mask=mask)
    tl.store(draft_probs + offs_out, tl.where(kind == 0, tl.exp(edge), 0.0), mask=mask)


def scratch(inputs: Sequence[Tensor], *, draft_len: int) -> list[tuple[int, torch.dtype]]:
    req_indices, history = inputs[3:5]
    return [(len(req_indices) * triton.cdiv(history.shape[1], _SEARCH_BLOCK), torch.int32)]


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, draft_len: int) -> None:
    _, candidates, _, _, history, _, _ = inputs
    num_requests, depth, k = candidates.shape
    width = history.shape[1]
    _find_match[num_requests, triton.cdiv(width, _SEARCH_BLOCK)](
        *inputs, *workspace, arrival_counters(history.device), *outputs, width,
        draft_len, depth, k, _SEARCH_BLOCK, block_size(draft_len),
    )  # fmt: skip
