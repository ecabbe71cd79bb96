"""The calibrated log-probability of each edge of a draft tree."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import edges
from ..launching import Launchable
from .common import INF, gumbel, load_sampling_params, penalize
from .synchronization import wait_for_inputs

_FILTER_PENALTY = tl.constexpr(edges.FILTER_PENALTY)
_MIN_LOGPROB = tl.constexpr(edges.MIN_LOGPROB)
_MAX_CONFIDENCE = tl.constexpr(edges.MAX_CONFIDENCE)
_FEATURES = tl.constexpr(edges.FEATURES)


@triton.jit
def _clamped_log_softmax(logits: tl.tensor) -> tl.tensor:
    logits -= tl.max(logits)
    return tl.maximum(logits - tl.log(tl.sum(tl.exp(logits))), _MIN_LOGPROB)


@triton.jit
def _passes_filters(logits: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """Say which candidates pass top-k, top-p and min-p, as if they were the whole vocabulary."""
    weights = tl.exp(logits - tl.max(logits))
    likelier = logits[None, :] > logits[:, None]
    in_top_k = tl.sum(likelier.to(tl.float32), 1) < top_k
    likelier_weight = tl.sum(tl.where(likelier, weights[None, :], 0.0), 1)
    top_p_limit = tl.where(top_p < 1, top_p * tl.sum(tl.where(in_top_k, weights, 0.0)), INF)
    return in_top_k & (likelier_weight <= top_p_limit) & (weights >= min_p)


@triton.jit
def _outcome(
    features: tl.tensor, weights: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor
) -> tl.tensor:
    """Store an outcome's four features, and return its logit."""
    tl.store(features, first)
    tl.store(features + 1, second)
    tl.store(features + 2, third)
    tl.store(features + 3, fourth)
    logit = first * tl.load(weights) + second * tl.load(weights + 1)
    return logit + third * tl.load(weights + 2) + fourth * tl.load(weights + 3)


@Launchable
@triton.jit
def _score_edges(
    transitions: tl.tensor, confidence: tl.tensor, candidates: tl.tensor, context_lens: tl.tensor,
    req_indices: tl.tensor, weights: tl.tensor, sampling_metadata: tl.tensor, seeds: tl.tensor, bias: tl.tensor,
    counts: tl.tensor, prompt_mask: tl.tensor, scores: tl.tensor, features: tl.tensor,
    VOCABULARY: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program scores the K children of one parent, at one depth of one request."""
    wait_for_inputs(PDL)
    table = tl.program_id(0)  # This is request * DEPTH + depth.
    offs_k = tl.arange(0, K)
    parent = table * K + tl.program_id(1)
    req_index = tl.load(req_indices + table // DEPTH)
    tokens = tl.load(candidates + table * K + offs_k)
    entries = req_index.to(tl.int64) * VOCABULARY + tokens
    count = tl.load(counts + entries).to(tl.float32)
    in_text = (count > 0) | (tl.load(prompt_mask + entries) != 0)
    logits = tl.load(transitions + parent * K + offs_k)
    logits = tl.where(tl.abs(logits) < INF, logits, 0.0) + tl.load(bias + entries)
    logits = penalize(logits, count, in_text, sampling_metadata, req_index)

    temperature, top_k, top_p, min_p = load_sampling_params(sampling_metadata, req_index)
    logprobs = _clamped_log_softmax(logits / tl.maximum(temperature, 1.0))
    noisy_logprobs = logprobs
    if temperature > 0:
        position = tl.load(context_lens + table // DEPTH) + table % DEPTH + 1
        noise = gumbel(seeds, req_index, position, tokens)
        noise -= tl.where(_passes_filters(logits / temperature, top_k, top_p, min_p), 0.0, _FILTER_PENALTY)
        noisy_logprobs = _clamped_log_softmax((logits + temperature * noise) / tl.maximum(temperature, 1.0))

    parent_confidence = 0.0
    if confidence is not None:
        raw = tl.load(confidence + parent)
        clamped = tl.minimum(tl.maximum(raw, -_MAX_CONFIDENCE), _MAX_CONFIDENCE)
        parent_confidence = tl.where(tl.abs(raw) < INF, clamped, 0.0)

    mode_weights = weights + tl.where(temperature > 0, 2 * _FEATURES, 0)
    parent_features = features + parent * (K + 1) * _FEATURES
    child_logits = _outcome(
        parent_features + offs_k * _FEATURES, mode_weights,
        noisy_logprobs, logprobs, in_text.to(tl.float32), parent_confidence * tl.exp(logprobs),
    )  # fmt: skip
    none_logit = _outcome(
        parent_features + K * _FEATURES, mode_weights + _FEATURES,
        1.0, tl.min(noisy_logprobs), tl.min(logprobs), parent_confidence,
    )  # fmt: skip
    max_logit = tl.maximum(tl.max(child_logits), none_logit)
    exp_sum = tl.sum(tl.exp(child_logits - max_logit)) + tl.exp(none_logit - max_logit)
    tl.store(scores + parent * K + offs_k, child_logits - max_logit - tl.log(exp_sum))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    _, _, candidates, *_, prompt_mask = inputs
    num_requests, depth, k = candidates.shape
    vocabulary = prompt_mask.shape[1]
    _score_edges[num_requests * depth, k](*inputs, *outputs, vocabulary, depth, k, num_warps=1)
