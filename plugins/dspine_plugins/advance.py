"""Appending the tokens that a pass has emitted to the tables that hold every request."""

import torch
from torch import Tensor

from .accept import AcceptCounts
from .operator import operator


@operator(shapes=lambda *_: [], dtypes=(), mutates=("tokens", "context_lens", "remaining", "counts"))
def advance_requests(
    req_indices: Tensor,
    new_tokens: Tensor,
    accept_counts: Tensor,
    tokens: Tensor,
    context_lens: Tensor,
    remaining: Tensor,
    counts: Tensor,
) -> None:
    """`new_tokens` and `accept_counts` come from `accept`. The other four have a row for each request index.

    `tokens` holds each request's text, with its anchor at `context_lens`, and must have room for all the steps of
    `new_tokens`. `counts` [max requests, vocabulary] says how often each token occurs in the output.
    """
    accepted = AcceptCounts(*accept_counts.unbind(1))
    offsets = torch.arange(1, new_tokens.shape[1] + 1, dtype=torch.int32, device=tokens.device)
    tokens[req_indices[:, None], context_lens[req_indices][:, None] + offsets] = new_tokens
    context_lens.index_add_(0, req_indices, accepted.emitted)
    remaining[req_indices] = accepted.remaining
    flat_entries = req_indices[:, None] * counts.shape[1] + new_tokens
    is_emitted = offsets <= accepted.emitted[:, None]
    counts.view(-1).index_add_(0, flat_entries.flatten(), is_emitted.int().flatten())
