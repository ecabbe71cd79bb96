"""Gathering the state of a round's requests."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .synchronization import wait_for_inputs

_BLOCK = 1024


@Launchable
@triton.jit(do_not_specialize=["capacity", "tokens_width", "table_width"])
def _gather_requests(
    req_indices: tl.tensor, all_context_lens: tl.tensor, tokens: tl.tensor, all_pages: tl.tensor, remaining: tl.tensor,
    max_tree_sizes: tl.tensor, context_lens: tl.tensor, anchors: tl.tensor, page_table: tl.tensor,
    tree_sizes: tl.tensor, capacity: tl.tensor, tokens_width: tl.tensor, table_width: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program copies BLOCK entries of one request's page table. The request's first also does all the rest."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request).to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pages = tl.load(all_pages + req_index * table_width + offs, mask=offs < table_width)
    tl.store(page_table + request * table_width + offs, pages, mask=offs < table_width)
    if tl.program_id(1) == 0:
        context_len = tl.load(all_context_lens + req_index)
        tl.store(context_lens + request, context_len)
        tl.store(anchors + request, tl.load(tokens + req_index * tokens_width + context_len))
        tree_size = tl.minimum(capacity - context_len, tl.load(max_tree_sizes + req_index))
        tl.store(tree_sizes + request, tl.where(tl.load(remaining + req_index) > 0, tree_size, 0))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, capacity: int) -> None:
    req_indices, _, tokens, page_table, _, _ = inputs
    table_width = page_table.shape[1]
    _gather_requests[len(req_indices), triton.cdiv(table_width, _BLOCK)](
        *inputs, *outputs, capacity, tokens.shape[1], table_width, _BLOCK
    )
