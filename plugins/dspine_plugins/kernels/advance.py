"""Appending the emitted tokens to each request's state."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..accept import AcceptCounts
from ..launching import Launchable
from .common import block_size
from .synchronization import wait_for_inputs

_NUM_COUNTS = tl.constexpr(len(AcceptCounts._fields))
_EMITTED = tl.constexpr(AcceptCounts._fields.index("emitted"))
_REMAINING = tl.constexpr(AcceptCounts._fields.index("remaining"))


@Launchable
@triton.jit(do_not_specialize=["tokens_width"])
def _advance_requests(
    req_indices: tl.tensor, new_tokens: tl.tensor, accept_counts: tl.tensor, tokens: tl.tensor,
    context_lens: tl.tensor, remaining: tl.tensor, counts: tl.tensor, tokens_width: tl.tensor,
    VOCABULARY: tl.constexpr, STEPS: tl.constexpr, BLOCK_STEPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program advances one request. Several may be padding, which emit nothing and all store the same values."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request).to(tl.int64)
    num_emitted = tl.load(accept_counts + request * _NUM_COUNTS + _EMITTED)
    steps = tl.arange(0, BLOCK_STEPS)
    is_emitted = steps < num_emitted
    token_ids = tl.load(new_tokens + request * STEPS + steps, mask=steps < STEPS, other=0)
    context_len = tl.load(context_lens + req_index)
    old_counts = tl.load(counts + req_index * VOCABULARY + token_ids, mask=is_emitted, other=0)
    repeats = tl.sum(((token_ids[:, None] == token_ids[None, :]) & is_emitted[None, :]).to(tl.int32), 1)

    tl.debug_barrier()  # One thread overwrites what another reads.
    tl.store(tokens + req_index * tokens_width + context_len + 1 + steps, token_ids, mask=steps < STEPS)
    tl.store(counts + req_index * VOCABULARY + token_ids, old_counts + repeats, mask=is_emitted)
    tl.store(context_lens + req_index, context_len + num_emitted, mask=num_emitted > 0)
    tl.store(remaining + req_index, tl.load(accept_counts + request * _NUM_COUNTS + _REMAINING))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    _, new_tokens, _, tokens, _, _, counts = inputs
    num_requests, steps = new_tokens.shape
    _advance_requests[(num_requests,)](*inputs, tokens.shape[1], counts.shape[1], steps, block_size(steps))
