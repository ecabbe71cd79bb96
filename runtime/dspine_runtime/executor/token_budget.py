"""Dividing a round's token budget between the requests' trees."""

import numpy as np
import torch
from torch import Tensor


def share_token_budget(scores: Tensor, sizes: Tensor, num_tokens: int) -> Tensor:
    """Cut trees of `sizes` down to `num_tokens` nodes in all, keeping those that are likeliest to be accepted.

    `scores` [requests, nodes] are log-probabilities, best first. Returns the new sizes.
    """
    node = torch.arange(scores.shape[1], device=scores.device)
    priorities = scores.exp() + (node == 0)  # Every root ranks above every draft.
    priorities = torch.where(node < sizes[:, None], priorities, -1).flatten()
    best = priorities.topk(num_tokens, sorted=False).indices
    chosen = torch.zeros_like(priorities, dtype=torch.int32).index_fill_(0, best, 1).view_as(scores)
    return torch.minimum(chosen.sum(1, dtype=torch.int32), sizes)


def cut_by_price(scores: Tensor, sizes: Tensor, draft_prices: np.ndarray) -> tuple[Tensor, int]:
    """Keep as many of the likeliest drafts as make the expected accepted tokens exceed their price by the most.

    The host must see the scores, so only a CPU can do this. Returns the new sizes, and the tokens of the round.
    """
    old_sizes = sizes.numpy()
    accept_probs = np.exp(scores.numpy()[:, 1:])
    is_draft = (np.arange(1, scores.shape[1]) < old_sizes[:, None]) & (accept_probs > 0)
    requests = is_draft.nonzero()[0]
    accept_probs = accept_probs[is_draft]
    best_first = np.argsort(-accept_probs, kind="stable")[: len(draft_prices)]
    profits = accept_probs[best_first].cumsum() - draft_prices[: len(best_first)]
    num_drafts = int(profits.argmax()) + 1 if len(profits) else 0
    new_sizes = np.minimum(old_sizes, 1) + np.bincount(requests[best_first[:num_drafts]], minlength=len(old_sizes))
    return torch.from_numpy(new_sizes.astype(np.int32)), len(old_sizes) + num_drafts
