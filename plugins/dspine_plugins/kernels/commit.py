"""Moving the keys and values of each accepted path into consecutive KV slots, in place."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import pack
from ..launching import Launchable
from .common import block_size
from .synchronization import wait_for_inputs

_NULL_PAGE = tl.constexpr(pack.NULL_PAGE)
_THREADS = 128  # In a smaller block, several warps would read each element while one of them overwrites it.


@Launchable
@triton.jit(do_not_specialize=["num_tokens", "slots_per_layer"])
def _commit(
    slot_mapping: tl.tensor, kv_caches: tl.tensor, path: tl.tensor, query_ranges: tl.tensor, emitted: tl.tensor,
    final_slots: tl.tensor, num_tokens: tl.tensor, slots_per_layer: tl.tensor,
    STEPS: tl.constexpr, SLOT_SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK_STEPS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program moves one slice of the keys and values of one request's path, in one layer.

    Going along the path in order is safe in place. A token only moves to the KV slot of an earlier token, which has
    already moved or was rejected.
    """
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    offs = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    query_start = tl.load(query_ranges + 2 * request)
    num_emitted = tl.load(emitted + request)
    kv_cache = kv_caches + tl.program_id(1).to(tl.int64) * slots_per_layer * SLOT_SIZE + offs
    for step in range(num_emitted):
        source = tl.load(path + request * STEPS + step)
        if source != query_start + step:
            source_slot = tl.load(slot_mapping + source)
            values = tl.load(kv_cache + source_slot.to(tl.int64) * SLOT_SIZE, mask=offs < SLOT_SIZE)
            slot = tl.load(slot_mapping + query_start + step)
            mask = (offs < SLOT_SIZE) & (slot // PAGE != _NULL_PAGE)
            tl.store(kv_cache + slot.to(tl.int64) * SLOT_SIZE, values, mask=mask)

    # One program for each request stores its tokens' final KV slots. The last request's also covers the padding.
    if (tl.program_id(1) == 0) & (tl.program_id(2) == 0):
        steps = tl.arange(0, BLOCK_STEPS)
        accepted = tl.load(path + request * STEPS + steps, mask=steps < num_emitted, other=-1)
        slots = tl.load(slot_mapping + query_start + steps, mask=steps < num_emitted, other=0)
        end = tl.where(request == tl.num_programs(0) - 1, num_tokens, tl.load(query_ranges + 2 * request + 1))
        for start in range(query_start, end, 32):
            tokens = start + tl.arange(0, 32)
            final = tl.max(tl.where(accepted[None, :] == tokens[:, None], slots[None, :], -1), 1)
            tl.store(final_slots + tokens, tl.where(final < 0, _NULL_PAGE * PAGE, final), mask=tokens < end)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    slot_mapping, kv_caches, path = inputs[:3]
    num_layers, num_pages, page_size = kv_caches.shape[:3]
    num_requests, steps = path.shape
    slot_size = kv_caches.shape[3:].numel()
    block = max(block_size(slot_size, 2048), _THREADS)
    _commit[num_requests, num_layers, triton.cdiv(slot_size, block)](
        *inputs, *outputs, len(slot_mapping), num_pages * page_size,
        steps, slot_size, page_size, block_size(steps), block,
    )  # fmt: skip
