"""The examples that the runtime learns the weights of `score_edges` from, which lie along each accepted path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .edges import FEATURES
from .operator import Shape, operator


def _shapes(features: Shape, candidates: Shape, tokens: Shape, *, max_depth: int) -> list[Shape]:
    return [(features[0], max_depth * ((candidates[2] + 1) * FEATURES + 1))]


@operator(shapes=_shapes)
def path_examples(features: Tensor, candidates: Tensor, tokens: Tensor, *, max_depth: int) -> Tensor:
    """Return, for each request, the features of the outcomes at each of `max_depth` steps, and then each step's label.

    `features` comes from `score_edges`, and `tokens` [requests, steps] from `accept`. A label is the emitted token's
    index among the candidates, or k if it is not one of them, or -1 past the depth of the candidates. Steps after a
    label of k, or after the last emitted token, mean nothing.
    """
    _, depth, k = candidates.shape
    tokens = F.pad(tokens, (0, depth - tokens.shape[1]))
    is_candidate, indices = (candidates == tokens[..., None]).max(-1)
    parent_indices = F.pad(indices, (1, -1))
    outcomes = features.take_along_dim(parent_indices[..., None, None, None], 2).flatten(2)
    labels = indices.where(is_candidate, k)
    if depth < max_depth:
        outcomes = F.pad(outcomes, (0, 0, 0, max_depth - depth))
        labels = F.pad(labels, (0, max_depth - depth), value=-1)
    return torch.cat((outcomes.flatten(1), labels), 1)
