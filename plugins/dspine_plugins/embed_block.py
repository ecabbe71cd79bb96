"""The input of a block drafter's layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .operator import Shape, operator
from .rotary import rotary_angles


def _shapes(
    embedding: Shape, anchors: Shape, context_lens: Shape, frequencies: Shape, *_: Shape, block: int, mask_token: int
) -> list[Shape]:
    return [(anchors[0], block, embedding[1]), (anchors[0], block, 2, frequencies[0])]


@operator(shapes=_shapes, dtypes=(None, torch.float32))
def embed_block(
    embedding: Tensor,
    anchors: Tensor,
    context_lens: Tensor,
    frequencies: Tensor,
    scales: Tensor | None = None,
    *,
    block: int,
    mask_token: int,
) -> tuple[Tensor, Tensor]:
    """Return the embeddings of each request's anchor followed by mask tokens, and their `rotary_angles`."""
    offsets = torch.arange(block, dtype=torch.int32, device=anchors.device)
    tokens = torch.where(offsets == 0, anchors[:, None], mask_token)
    return F.embedding(tokens, embedding), rotary_angles.reference(context_lens[:, None] + offsets, frequencies, scales)
