"""Sampling: the target's choice of a next token, at every token of a forward pass.

Each request's settings are stored at its request index, in `sampling_metadata` [max requests, fields] (float32) and
`seeds` [max requests, 2] (int32). `token_to_req` [tokens] gives each token's request index. The logits of the token at
position p choose the token at position p + 1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .noise import gumbel
from .operator import operator

NO_TOKEN = -1
"""This is chosen where the logits hold NaN or +inf, or allow no token."""
LOGITS_AT_ONCE = 1 << 22
"""The references work on chunks of about this many logits, which bounds the size of their float32 copies."""


class SamplingMetadata(NamedTuple):
    """One request's entry in the `sampling_metadata` tensor. The defaults decode greedily."""

    temperature: float = 0
    top_k: float = torch.inf
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    min_length: float = 0  # No stop token is chosen for a position below this.


class Adjustments(NamedTuple):
    """What `sample` needs to apply each request's logit bias, penalties and minimum length.

    The first two fields are [tokens], and describe the packed trees. The others are [max requests, vocabulary].
    """

    tokens: Tensor
    parents: Tensor  # A root is its own parent.
    bias: Tensor
    counts: Tensor  # These count the committed output. Each tree node adds the drafts on its path from the root.
    prompt_mask: Tensor
    stops: Tensor


def penalize(logits: Tensor, counts: Tensor, prompt_mask: Tensor, sampling_metadata: Tensor) -> Tensor:
    """Apply the three penalties, given how often each token was generated and whether the prompt holds it."""
    *_, repetition, presence, frequency, _ = sampling_metadata[..., None].unbind(-2)
    in_output = counts > 0
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(prompt_mask | in_output, repeated, logits)
    return logits - frequency * counts - presence.where(in_output, 0)


@operator(shapes=lambda logits, *_, greedy: [logits[:1]], dtypes=(torch.int32,))
def sample(
    logits: Tensor,
    positions: Tensor,
    token_to_req: Tensor,
    sampling_metadata: Tensor,
    seeds: Tensor,
    allowed: Tensor | None = None,
    tokens: Tensor | None = None,
    parents: Tensor | None = None,
    bias: Tensor | None = None,
    counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    stops: Tensor | None = None,
    *,
    greedy: bool,
) -> Tensor:
    """Choose argmax(logits / temperature + Gumbel noise) among the tokens that pass top-k, then top-p, then min-p.

    Ties go to the lower id, and tokens with equal logits pass or fail a filter together. `greedy` promises that every
    temperature is 0.

    `allowed` [tokens, bytes] (uint8) is a grammar's bitmask, in which token id i has bit i % 8 of byte i // 8. The last
    six inputs are the fields of `Adjustments`, and are given all together or not at all.
    """
    adjustments = tokens, parents, bias, counts, prompt_mask, stops
    token_ids = [
        _choose(values, positions[chunk], token_to_req[chunk], sampling_metadata, seeds, greedy)
        for chunk, values in adjusted_chunks(logits, positions, token_to_req, sampling_metadata, allowed, *adjustments)
    ]
    return torch.cat(token_ids)


def adjusted_chunks(
    logits: Tensor,
    positions: Tensor,
    token_to_req: Tensor,
    sampling_metadata: Tensor,
    allowed: Tensor | None = None,
    *adjustments: Any,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of the tokens, and its logits after any `Adjustments` and any grammar's bitmask."""
    for chunk in logit_chunks(logits):
        values = logits[chunk]
        if adjustments and adjustments[0] is not None:
            fields = Adjustments(*adjustments)
            values = _adjust(values, chunk, positions[chunk], token_to_req[chunk], sampling_metadata, fields)
        if allowed is not None:
            values = _apply_bitmask(values, allowed[chunk])
        yield chunk, values


def logit_chunks(logits: Tensor) -> list[slice]:
    """Split the first axis of `logits` into chunks of about `LOGITS_AT_ONCE` elements."""
    size = max(LOGITS_AT_ONCE // logits.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _adjust(
    logits: Tensor,
    chunk: slice,
    positions: Tensor,
    token_to_req: Tensor,
    sampling_metadata: Tensor,
    adjustments: Adjustments,
) -> Tensor:
    """Apply the bias, the penalties and the minimum length.

    `logits`, `positions` and `token_to_req` hold only the tokens of `chunk`, whereas `adjustments` holds them all.
    """
    tokens = adjustments.tokens.tolist()
    parents = adjustments.parents.tolist()
    drafts_on_paths = []
    for index, node in enumerate(range(len(parents))[chunk]):
        while parents[node] != node:
            drafts_on_paths.append(index * logits.shape[1] + tokens[node])
            node = parents[node]
    entries = token_to_req.new_tensor(drafts_on_paths)
    counts = adjustments.counts[token_to_req]
    counts.view(-1).index_add_(0, entries, torch.ones_like(entries))

    settings = sampling_metadata[token_to_req]
    biased = logits + adjustments.bias[token_to_req]
    adjusted = penalize(biased, counts, adjustments.prompt_mask[token_to_req], settings)
    too_early = positions + 1 < settings[:, SamplingMetadata._fields.index("min_length")]
    return adjusted.masked_fill_(adjustments.stops[token_to_req] & too_early[:, None], -torch.inf)


def _apply_bitmask(logits: Tensor, allowed: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (allowed[:, :, None] >> shifts) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _choose(
    logits: Tensor, positions: Tensor, token_to_req: Tensor, sampling_metadata: Tensor, seeds: Tensor, greedy: bool
) -> Tensor:
    max_logits, token_ids = logits.max(-1)
    is_finite = max_logits.isfinite()
    if not greedy:
        vocabulary = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        noises: dict[tuple[int, int], Tensor] = {}  # All the nodes at one depth of a tree have the same noise.
        all_settings = map(SamplingMetadata._make, sampling_metadata[token_to_req].tolist())
        tokens = zip(token_to_req.tolist(), positions.tolist(), all_settings, is_finite.tolist())
        for index, (req_index, position, settings, finite) in enumerate(tokens):
            if finite and settings.temperature > 0:
                if (req_index, position) not in noises:
                    noises[req_index, position] = gumbel(seeds[req_index], positions[index] + 1, vocabulary)
                noise = noises[req_index, position]
                token_ids[index] = _draw(logits[index].float(), max_logits[index], noise, settings)
    return torch.where(is_finite, token_ids, NO_TOKEN).int()


def _draw(logits: Tensor, max_logit: Tensor, noise: Tensor, settings: SamplingMetadata) -> Tensor:
    """Sample one token without sorting the vocabulary.

    If the token with the best noisy score fails a filter, so does every token that is no likelier. The draw then
    repeats among the likelier ones.
    """
    scores = logits / settings.temperature + noise
    token = scores.argmax()
    if settings.top_k >= len(logits) and settings.top_p >= 1 and settings.min_p <= 0:
        return token
    weights = ((logits - max_logit) / settings.temperature).exp()
    top_p_limit = torch.inf
    if settings.top_p < 1:
        kth_logit = logits.topk(int(settings.top_k)).values[-1] if settings.top_k < len(logits) else -torch.inf
        top_p_limit = settings.top_p * float(weights.where(logits >= kth_logit, 0).sum())
    while True:
        likelier = logits > logits[token]
        if (
            likelier.sum() < settings.top_k
            and weights.where(likelier, 0).sum() <= top_p_limit
            and weights[token] >= settings.min_p
        ):
            return token
        token = scores.where(likelier, -torch.inf).argmax()
