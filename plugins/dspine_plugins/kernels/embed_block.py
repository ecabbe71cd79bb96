"""The embeddings and the rotation of each request's draft block."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import block_size
from .rotary import store_rotation
from .synchronization import wait_for_inputs


@Launchable
@triton.jit(do_not_specialize=["mask_token"])
def _embed_block(
    embedding: tl.tensor, anchors: tl.tensor, context_lens: tl.tensor, frequencies: tl.tensor, scales: tl.tensor,
    embeddings: tl.tensor, rotation: tl.tensor, mask_token: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one position of one request's block."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    offset = tl.program_id(1)
    token = request * tl.num_programs(1) + offset
    token_id = tl.where(offset == 0, tl.load(anchors + request), mask_token).to(tl.int64)
    offs = tl.arange(0, BLOCK_H)
    values = tl.load(embedding + token_id * HIDDEN + offs, mask=offs < HIDDEN)
    tl.store(embeddings + token * HIDDEN + offs, values, mask=offs < HIDDEN)
    position = tl.load(context_lens + request) + offset
    store_rotation(rotation + 2 * token * DIM, position, frequencies, scales, DIM, BLOCK_D)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, block: int, mask_token: int
) -> None:
    num_requests, _, hidden = outputs[0].shape
    dim = outputs[1].shape[-1]
    tensors = (*inputs, None)[:5]
    _embed_block[num_requests, block](*tensors, *outputs, mask_token, hidden, dim, block_size(hidden), block_size(dim))
