"""The CPU kernel of `score_edges`. A task is one draft position of one request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.edges import FEATURES, FILTER_PENALTY, MAX_CONFIDENCE, MIN_LOGPROB

from . import rows
from .intrinsics import allocate, bools, compiled, exp_of_negative, finite_or_zero, floats, free, ints
from .noise import gumbel, noise_key
from .sampling_metadata import FREQUENCY, MIN_P, PRESENCE, REPETITION, TEMPERATURE, TOP_K, TOP_P, settings_of
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments

_ZERO = np.float32(0)
_ONE = np.float32(1)


@compiled
def _log_softmax(address: int, size: int, divisor: Any, lowest: Any, out: int) -> None:
    """The result is clamped to at least `lowest`. `out` must be other memory than `address`."""
    largest = rows.largest(address, size)
    for index in range(size):
        floats(out)[index] = exp_of_negative((floats(address)[index] - largest) / divisor)
    total = _ZERO
    for index in range(size):
        total += floats(out)[index]
    log_total = np.log(total)
    for index in range(size):
        floats(out)[index] = max((floats(address)[index] - largest) / divisor - log_total, lowest)


@compiled
def _add_noise(address: int, k: int, settings: Any, noise: Any, work: int) -> None:
    """Add the target's noise to the logits, with a penalty for those that fail a filter. `work` holds 3 k floats."""
    logits = floats(address)
    weights = floats(work)
    likelier_weights = floats(work + 4 * k)
    ranks = floats(work + 8 * k)
    temperature = settings[TEMPERATURE]
    largest = rows.largest(address, k)
    for child in range(k):
        weights[child] = exp_of_negative((logits[child] - largest) / temperature)
    rows.fill(work + 4 * k, 2 * k, 0)
    for other in range(k if settings[TOP_K] < k or settings[TOP_P] < 1 else 0):
        for child in range(k):
            is_likelier = logits[other] > logits[child]
            likelier_weights[child] += weights[other] if is_likelier else _ZERO
            ranks[child] += _ONE if is_likelier else _ZERO
    top_k_weight = _ZERO
    for child in range(k):
        top_k_weight += weights[child] if ranks[child] < settings[TOP_K] else _ZERO
    for child in range(k):
        in_top_p = likelier_weights[child] <= settings[TOP_P] * top_k_weight or settings[TOP_P] >= 1
        passes = ranks[child] < settings[TOP_K] and in_top_p and weights[child] >= settings[MIN_P]
        logits[child] += temperature * (noise[child] if passes else noise[child] - np.float32(FILTER_PENALTY))


@compiled
def _write_features(noisy: Any, plain: Any, in_text: Any, confidence: Any, k: int, features: Any) -> None:
    lowest_noisy = lowest_plain = _ZERO
    for child in range(k):
        features[FEATURES * child] = noisy[child]
        features[FEATURES * child + 1] = plain[child]
        features[FEATURES * child + 2] = in_text[child]
        features[FEATURES * child + 3] = confidence * exp_of_negative(plain[child]) if confidence else _ZERO
        lowest_noisy = min(lowest_noisy, noisy[child])
        lowest_plain = min(lowest_plain, plain[child])
    features[FEATURES * k] = 1
    features[FEATURES * k + 1] = lowest_noisy
    features[FEATURES * k + 2] = lowest_plain
    features[FEATURES * k + 3] = confidence


@Kernel
def _score_edges(arguments: Any) -> None:
    others = take_arguments(arguments, 16)
    transitions, confidences, candidates, context_lens, req_indices, all_weights = others[:6]
    sampling_metadata, seeds, bias, counts, prompt_mask, edges, all_features, depth, k, vocabulary = others[6:]
    row_bytes = 4 * (k + 1)
    logits = allocate(11 * row_bytes)
    plain = logits + row_bytes
    noisy = plain + row_bytes
    biases = floats(noisy + row_bytes)
    penalties = floats(noisy + 2 * row_bytes)
    in_text = floats(noisy + 3 * row_bytes)
    noise = floats(noisy + 4 * row_bytes)
    work = noisy + 5 * row_bytes

    task = next_task(arguments)
    while task < arguments[NUM_TOKENS]:
        request, position = divmod(task, depth)
        req_index = ints(req_indices)[request]
        settings = settings_of(sampling_metadata, req_index)
        is_sampled = settings[TEMPERATURE] > 0
        scale = max(settings[TEMPERATURE], _ONE)
        weights = floats(all_weights + 8 * FEATURES * is_sampled)
        key = noise_key(ints(seeds), req_index, ints(context_lens)[request] + position + 1)
        for child in range(k):
            token = ints(candidates)[task * k + child]
            entry = req_index * vocabulary + token
            count = np.float32(ints(counts)[entry])
            biases[child] = floats(bias)[entry]
            penalties[child] = settings[FREQUENCY] * count + (settings[PRESENCE] if count else _ZERO)
            in_text[child] = _ONE if count or bools(prompt_mask)[entry] else _ZERO
            noise[child] = gumbel(key, token) if is_sampled else _ZERO

        for parent in range(task * k, (task + 1) * k):
            for child in range(k):
                logit = finite_or_zero(floats(transitions)[parent * k + child]) + biases[child]
                repeated = logit / settings[REPETITION] if logit > 0 else logit * settings[REPETITION]
                floats(logits)[child] = (repeated if in_text[child] else logit) - penalties[child]
            _log_softmax(logits, k, scale, np.float32(MIN_LOGPROB), plain)
            if is_sampled:
                _add_noise(logits, k, settings, noise, work)
                _log_softmax(logits, k, scale, np.float32(MIN_LOGPROB), noisy)

            confidence = finite_or_zero(floats(confidences)[parent]) if confidences else _ZERO
            confidence = min(max(confidence, np.float32(-MAX_CONFIDENCE)), np.float32(MAX_CONFIDENCE))
            features = floats(all_features + parent * row_bytes * FEATURES)
            _write_features(floats(noisy if is_sampled else plain), floats(plain), in_text, confidence, k, features)
            for outcome in range(k + 1):
                logit = _ZERO
                for feature in range(FEATURES):
                    logit += features[FEATURES * outcome + feature] * weights[FEATURES * (outcome == k) + feature]
                floats(logits)[outcome] = logit
            _log_softmax(logits, k + 1, _ONE, np.float32(-np.inf), plain)
            rows.copy(plain, edges + 4 * parent * k, k)
        task = next_task(arguments)
    free(logits)


def accepts(inputs: Sequence[Any]) -> bool:
    are_float32 = all(tensor is None or tensor.dtype is torch.float32 for tensor in inputs[:2])
    return are_float32 and all(indices.dtype is torch.int32 for indices in inputs[2:5])


def launch(inputs: Sequence[Any], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    requests, depth, k = inputs[2].shape
    vocabulary = inputs[-1].shape[1]
    sizes = depth, k, vocabulary
    _score_edges.run(*addresses(*inputs, *outputs), *sizes, num_tokens=requests * depth, work_per_token=32 * k * k)
