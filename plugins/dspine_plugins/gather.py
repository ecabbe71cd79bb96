"""Gathering the state of a round's requests from the tables that hold every request."""

import torch
from torch import Tensor

from .operator import Shape, operator


def _shapes(
    req_indices: Shape, context_lens: Shape, tokens: Shape, page_table: Shape, *_: Shape, **__: int
) -> list[Shape]:
    return [req_indices, req_indices, (req_indices[0], page_table[1]), req_indices]


@operator(shapes=_shapes, dtypes=(torch.int32,) * 4)
def gather_requests(
    req_indices: Tensor,
    context_lens: Tensor,
    tokens: Tensor,
    page_table: Tensor,
    remaining: Tensor,
    max_tree_sizes: Tensor,
    *,
    capacity: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each request's context length, its anchor, its row of the page table, and the most nodes of its tree.

    Every input but the first has a row for each request index. A tree must fit in a sequence of `capacity` tokens, and
    is empty if the request has no tokens `remaining`.
    """
    context_lens = context_lens[req_indices]
    tree_sizes = torch.minimum(capacity - context_lens, max_tree_sizes[req_indices])
    tree_sizes = tree_sizes.where(remaining[req_indices] > 0, 0)
    return context_lens, tokens[req_indices, context_lens], page_table[req_indices], tree_sizes
