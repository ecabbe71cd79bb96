"""Sampling without a sort, in two launches.

The first summarises each chunk of the vocabulary. The second takes the best token of all the chunks and tests it
against top-k, top-p and min-p, for which it reads only the few chunks that hold a likelier token.

Both read the unmodified logits, and apply the bias, the penalties and the grammar bitmask as they read. The second
compares what it reads with the maxima from the first, so they must round alike.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import sample
from ..launching import Launchable
from .common import INF, block_size, gumbel, load_penalties, load_sampling_params, load_vector, ordered_sum, penalize
from .synchronization import wait_for_inputs

CHUNK = 2048
"""A program of the first launch summarises this many logits."""
_NO_TOKEN = tl.constexpr(sample.NO_TOKEN)
_NUM_INPUTS = len(sample.sample.parameters) - len(sample.sample.attributes)


@triton.jit
def _sum(weights: tl.tensor) -> tl.tensor:
    """Every sampler mode has its own specialisation, and all of them must agree on which tokens pass top-p."""
    return tl.sum(ordered_sum(weights[None, :]))


@triton.jit
def _load_logits(inputs: tl.tuple, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Return this program's logits for `ids` in float32, after the request's bias, penalties and grammar."""
    (
        logits, positions, token_to_req, sampling_metadata, allowed, mask_bytes,
        tokens, parents, bias, counts, prompt_mask, stops,
    ) = inputs  # fmt: skip
    token_index = tl.program_id(0)
    mask = ids < VOCABULARY
    values = load_vector(logits + token_index.to(tl.int64) * VOCABULARY, ids, VOCABULARY)
    if bias is not None:
        req_index = tl.load(token_to_req + token_index)
        req_offset = req_index.to(tl.int64) * VOCABULARY
        repetition, presence, frequency, min_length = load_penalties(sampling_metadata, req_index)
        values += load_vector(bias + req_offset, ids, VOCABULARY)
        if (repetition != 1) | (presence != 0) | (frequency != 0):
            count = load_vector(counts + req_offset, ids, VOCABULARY) + _count_drafts(tokens, parents, token_index, ids)
            in_text = count + load_vector(prompt_mask + req_offset, ids, VOCABULARY) > 0
            values = penalize(values, count, in_text, sampling_metadata, req_index)
        if tl.load(positions + token_index) + 1 < min_length:
            values = tl.where(load_vector(stops + req_offset, ids, VOCABULARY) > 0, -INF, values)
    if allowed is not None:
        byte = tl.load(allowed + token_index.to(tl.int64) * mask_bytes + ids // 8, mask=mask, other=0).to(tl.int32)
        mask &= ((byte >> (ids % 8)) & 1) == 1
    return tl.where(mask, values, -INF)


@triton.jit
def _count_drafts(tokens: tl.tensor, parents: tl.tensor, token_index: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Count how often each of `ids` occurs on the path from the root to `token_index`, leaving out the root."""
    count = tl.zeros_like(ids).to(tl.float32)
    node = token_index
    parent = tl.load(parents + token_index)
    while parent != node:
        count += tl.where(ids == tl.load(tokens + node), 1.0, 0.0)
        node = parent
        parent = tl.load(parents + node)
    return count


@triton.jit
def _load_chunk(
    inputs: tl.tuple, chunk: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the token ids of a chunk, and their logits."""
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    return ids, _load_logits(inputs, ids, VOCABULARY)


@Launchable
@triton.jit
def _summarise(
    logits: tl.tensor, positions: tl.tensor, token_to_req: tl.tensor, sampling_metadata: tl.tensor, seeds: tl.tensor,
    allowed: tl.tensor, tokens: tl.tensor, parents: tl.tensor,
    bias: tl.tensor, counts: tl.tensor, prompt_mask: tl.tensor, stops: tl.tensor,
    max_logits: tl.tensor, exp_sums: tl.tensor, best_scores: tl.tensor, best_ids: tl.tensor, mask_bytes: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, GREEDY: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads one chunk of one token's logits.

    It stores their maximum, the sum of their exponentials relative to it, and the best noisy score with its token id.
    """
    wait_for_inputs(PDL)
    inputs = (
        logits, positions, token_to_req, sampling_metadata, allowed, mask_bytes,
        tokens, parents, bias, counts, prompt_mask, stops,
    )  # fmt: skip
    token_index = tl.program_id(0)
    chunk = tl.program_id(1)
    out_index = token_index * tl.num_programs(1) + chunk
    ids, values = _load_chunk(inputs, chunk, VOCABULARY, CHUNK)
    values = tl.where(values == values, values, INF)  # NaN becomes +inf, which then shows in the maximum.
    max_logit = tl.max(values)
    scores = values
    if not GREEDY:
        req_index = tl.load(token_to_req + token_index)
        temperature, _, _, _ = load_sampling_params(sampling_metadata, req_index)
        if temperature > 0:
            scores = values / temperature + gumbel(seeds, req_index, tl.load(positions + token_index) + 1, ids)
            weights = tl.where(values > -INF, tl.exp((values - max_logit) / temperature), 0.0)
            tl.store(exp_sums + out_index, _sum(weights))
    best_score, best_index = tl.max(scores, 0, return_indices=True)
    tl.store(max_logits + out_index, max_logit)
    tl.store(best_scores + out_index, best_score)
    tl.store(best_ids + out_index, chunk * CHUNK + best_index)


@triton.jit
def _top_k_weight(
    inputs: tl.tuple, chunk_maxima: tl.tensor, temperature: tl.tensor, top_k: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum the softmax weights of the `top_k` likeliest tokens and any that tie with them, with the largest as 1.

    Each iteration takes the largest logit that is left, and lowers its chunk's maximum to the next one in that chunk.
    """
    max_logit = tl.max(chunk_maxima)
    chunks = tl.arange(0, chunk_maxima.shape[0])
    count = 0.0
    weight = 0.0
    logit = max_logit
    # This must not start as `max_logit`. Triton does not carry a variable whose first update leaves it unchanged.
    previous_logit = INF
    while (logit > -INF) & ((count < top_k) | (logit == previous_logit)):
        chunk = tl.argmax(chunk_maxima, 0)
        _, values = _load_chunk(inputs, chunk, VOCABULARY, CHUNK)
        num_equal = tl.sum(tl.where(values == logit, 1.0, 0.0))
        count += num_equal
        weight += num_equal * tl.exp((logit - max_logit) / temperature)
        chunk_maxima = tl.where(chunks == chunk, tl.max(tl.where(values < logit, values, -INF)), chunk_maxima)
        previous_logit = logit
        logit = tl.max(chunk_maxima)
    return weight


@triton.jit
def _filter(
    inputs: tl.tuple, token: tl.tensor, chunk_maxima: tl.tensor, chunk_sums: tl.tensor,
    sampling_metadata: tl.tensor, seeds: tl.tensor, req_index: tl.tensor, position: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Starting from the `token` with the best noisy score, return the best one that passes top-k, top-p and min-p.

    If a token fails, so does every token that is no likelier, and the best of the likelier ones is tried next.
    """
    temperature, top_k, top_p, min_p = load_sampling_params(sampling_metadata, req_index)
    max_logit = tl.max(chunk_maxima)
    chunks = tl.arange(0, chunk_maxima.shape[0])
    top_p_limit = tl.where(top_p < 1, top_p * _sum(chunk_sums * tl.exp((chunk_maxima - max_logit) / temperature)), INF)
    if (top_p < 1) & (top_k < VOCABULARY):
        top_p_limit = top_p * _top_k_weight(inputs, chunk_maxima, temperature, top_k, VOCABULARY, CHUNK)
    untested = (top_k < VOCABULARY) | (top_p < 1) | (min_p > 0)
    while untested:
        logit = _load_logits(inputs, token, VOCABULARY)
        num_likelier = 0.0
        likelier_weight = 0.0
        next_score = -INF + logit
        next_token = token
        # Visit each chunk that holds a likelier token. The value VOCABULARY means that no such chunk is left.
        chunk = tl.min(tl.where(chunk_maxima > logit, chunks, VOCABULARY))
        while chunk < VOCABULARY:
            ids, values = _load_chunk(inputs, chunk, VOCABULARY, CHUNK)
            values = tl.where(values > logit, values, -INF)
            num_likelier += tl.sum(tl.where(values > logit, 1.0, 0.0))
            likelier_weight += _sum(tl.exp((values - max_logit) / temperature))
            scores = values / temperature + gumbel(seeds, req_index, position, ids)
            score, index = tl.max(scores, 0, return_indices=True)
            next_token = tl.where(score > next_score, chunk * CHUNK + index, next_token)
            next_score = tl.maximum(score, next_score)
            chunk = tl.min(tl.where((chunk_maxima > logit) & (chunks > chunk), chunks, VOCABULARY))
        passes = (num_likelier < top_k) & (likelier_weight <= top_p_limit)
        passes &= tl.exp((logit - max_logit) / temperature) >= min_p
        untested = (passes == 0) & (next_token != token)
        token = tl.where(untested, next_token, token)
    return token


@Launchable
@triton.jit
def _choose(
    logits: tl.tensor, positions: tl.tensor, token_to_req: tl.tensor, sampling_metadata: tl.tensor, seeds: tl.tensor,
    allowed: tl.tensor, tokens: tl.tensor, parents: tl.tensor,
    bias: tl.tensor, counts: tl.tensor, prompt_mask: tl.tensor, stops: tl.tensor,
    max_logits: tl.tensor, exp_sums: tl.tensor, best_scores: tl.tensor, best_ids: tl.tensor,
    target_token_ids: tl.tensor, mask_bytes: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_C: tl.constexpr, GREEDY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program combines the summaries of one token's chunks, and stores the token id that the target chooses."""
    wait_for_inputs(PDL)
    inputs = (
        logits, positions, token_to_req, sampling_metadata, allowed, mask_bytes,
        tokens, parents, bias, counts, prompt_mask, stops,
    )  # fmt: skip
    token_index = tl.program_id(0)
    offs = token_index * CHUNKS + tl.arange(0, BLOCK_C)
    mask = tl.arange(0, BLOCK_C) < CHUNKS
    chunk_maxima = tl.load(max_logits + offs, mask=mask, other=-INF)
    is_finite = tl.abs(tl.max(chunk_maxima)) < INF
    best_chunk = tl.argmax(tl.load(best_scores + offs, mask=mask, other=-INF), 0)
    token = tl.load(best_ids + token_index * CHUNKS + best_chunk)
    if not GREEDY:
        req_index = tl.load(token_to_req + token_index)
        temperature, _, _, _ = load_sampling_params(sampling_metadata, req_index)
        if is_finite & (temperature > 0):
            chunk_sums = tl.load(exp_sums + offs, mask=mask, other=0.0)
            position = tl.load(positions + token_index) + 1
            token = _filter(
                inputs, token, chunk_maxima, chunk_sums, sampling_metadata, seeds, req_index, position,
                VOCABULARY, CHUNK,
            )  # fmt: skip
    tl.store(target_token_ids + token_index, tl.where(is_finite, token, _NO_TOKEN))


def scratch(inputs: Sequence[Tensor], *, greedy: bool) -> list[tuple[int, torch.dtype]]:
    num_tokens, vocabulary = inputs[0].shape
    size = num_tokens * triton.cdiv(vocabulary, CHUNK)
    return [(size, torch.float32), (size, torch.float32), (size, torch.float32), (size, torch.int32)]


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, greedy: bool) -> None:
    num_tokens, vocabulary = inputs[0].shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    omitted = [None] * (_NUM_INPUTS - len(inputs))
    tensors = [*inputs, *omitted]
    allowed = tensors[5]
    mask_bytes = None if allowed is None else allowed.shape[1]
    _summarise[num_tokens, chunks](*tensors, *workspace, mask_bytes, vocabulary, CHUNK, greedy)
    _choose[(num_tokens,)](
        *tensors, *workspace, *outputs, mask_bytes, vocabulary, CHUNK, chunks, block_size(chunks), greedy,
        num_warps=8, maxnreg=128,
    )  # fmt: skip
