"""From a table of transitions to a tree of drafts."""

import heapq

import torch
from torch import Tensor

from .noise import gumbel
from .operator import like_first, operator

FILTERED = 4.0
"""Taken off the score of a draft that fails a request's filters. It is finite because the target may rank otherwise."""


@operator(shapes=like_first, kernel="edges")
def score_edges(
    transitions: Tensor, candidates: Tensor, lengths: Tensor, slots: Tensor, controls: Tensor, keys: Tensor
) -> Tensor:
    """Turn transition logits [requests, depth, k, k] into log-probabilities of being the target's choice.

    A sampled request's edges get its temperature, its filters and the very noise that the target will use.
    The anchor of a request is at position `lengths`. A logit that is not finite counts as 0.
    """
    temperature, top_k, top_p, min_p, *_ = controls[slots][:, None, None, None].unbind(-1)
    logits = transitions.nan_to_num(0, 0, 0)
    if (temperature > 0).any():
        scaled = logits / temperature.where(temperature > 0, 1)
        weights = (scaled - scaled.amax(-1, keepdim=True)).exp()
        likelier = scaled[..., None, :] > scaled[..., None]
        ranked = likelier.sum(-1) < top_k
        ahead = (weights[..., None, :] * likelier).sum(-1)
        kept = ranked & (ahead <= top_p * (weights * ranked).sum(-1, keepdim=True)) & (weights >= min_p)
        depths = torch.arange(1, candidates.shape[1] + 1, dtype=torch.int32, device=lengths.device)
        noise = gumbel(keys[slots][:, None, None], (lengths[:, None] + depths)[..., None], candidates)
        logits = torch.where(temperature > 0, scaled + noise[:, :, None] - FILTERED * ~kept, logits)
    return logits.log_softmax(-1)


@operator(
    shapes=lambda edges, *_, nodes, chain: [(edges[0], nodes)] * 3,
    dtypes=(torch.int32, torch.int32, torch.float32),
    kernel="select",
)
def select_tree(
    edges: Tensor, candidates: Tensor, anchors: Tensor, *, nodes: int, chain: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Grow each request's `nodes` likeliest paths, or with `chain` follow only the best child at each step.

    Returns tokens, parents and path log-probabilities, each [requests, nodes], best first, so any prefix is a tree.
    Node 0 is the anchor, and its own parent. The table must hold as many paths as are asked for.
    """
    trees = []
    for table, ids, anchor in zip(edges.tolist(), candidates.tolist(), anchors.tolist()):
        tree = [(anchor, 0, 0.0)]
        frontier: list[tuple[float, int, int, int]] = []
        cost, lane, depth = 0.0, 0, 0
        for node in range(nodes - 1):
            if chain:
                frontier.clear()
            for child, edge in enumerate(table[depth][lane] if depth < len(table) else ()):
                heapq.heappush(frontier, (cost - edge, node, child, depth + 1))
            cost, parent, lane, depth = heapq.heappop(frontier)
            tree.append((ids[depth - 1][lane], parent, -cost))
        trees.append(list(zip(*tree)))
    tokens, parents, scores = zip(*trees)
    return anchors.new_tensor(tokens), anchors.new_tensor(parents), edges.new_tensor(scores)
