"""Advancing the recurrent states of Gated DeltaNet layers along the accepted paths.

The log holds the update of each token, so nothing is solved again. Each state is read once and written once.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..gdn import GDNSizes
from ..launching import Launchable
from .common import block_size, load_tile, load_vector, store_tile
from .synchronization import wait_for_inputs

_BLOCK_V = 32


@triton.jit
def apply_update(h: tl.tensor, log_decay: tl.tensor, update: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Decay some rows of a recurrent state, and add one token's update. All the kernels do it this one way."""
    return tl.fma(update[:, None], k[None, :], h * tl.exp(log_decay))


@triton.jit
def advance_conv_state(
    conv_state: tl.tensor, inputs: tl.tensor, path: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Shift `count` tokens of `inputs` into the convolution's state: those on `path`, or the first if that is None.

    The programs along the grid's first axis take BLOCK_C channels each.
    """
    offs_c = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    offs_w = tl.arange(0, triton.next_power_of_2(WIDTH))
    step = count - (WIDTH - 1) + offs_w  # This is negative for the entries that come from the old state.
    mask_w = offs_w < WIDTH - 1
    is_new = mask_w & (step >= 0)
    tokens = step if path is None else tl.load(path + step, mask=is_new, other=0)
    shifted = load_tile(conv_state, offs_w + count, step < 0, offs_c, CHANNELS, CHANNELS)
    shifted += load_tile(inputs, tokens, is_new, offs_c, CHANNELS, STRIDE).to(tl.float32)
    tl.debug_barrier()  # One thread overwrites what another reads.
    store_tile(conv_state, offs_w, mask_w, offs_c, CHANNELS, shifted)


@Launchable
@triton.jit(do_not_specialize=["num_tokens", "max_requests", "steps"])
def _replay(
    logs: tl.tensor, states: tl.tensor, path: tl.tensor, req_indices: tl.tensor, emitted: tl.tensor,
    num_tokens: tl.tensor, max_requests: tl.tensor, steps: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, STATE: tl.constexpr, LOG: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program advances BLOCK_V value features of one head's recurrent state `h`, for one layer of one request.

    HEADS and DIM describe the values. STATE and LOG are the widths of `states` and `logs`.
    """
    wait_for_inputs(PDL)
    head = tl.program_id(0) % HEADS
    layer = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2)
    count = tl.load(emitted + request)
    if count == 0:
        return
    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) // HEADS * BLOCK_V + tl.arange(0, BLOCK_V)
    log = logs + layer * num_tokens * LOG
    state = states + (layer * max_requests + tl.load(req_indices + request)) * STATE
    k_ptr = log + CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
    updates_ptr = log + CHANNELS + KEY_HEADS * KEY_DIM + head * DIM
    log_decay_ptr = log + LOG - HEADS + head
    path += request * steps

    h = load_tile(state, head * DIM + offs_v, offs_v < DIM, offs_k, KEY_DIM, KEY_DIM)
    for step in range(count):
        entry = tl.load(path + step) * LOG
        update = load_vector(updates_ptr + entry, offs_v, DIM)
        h = apply_update(h, tl.load(log_decay_ptr + entry), update, load_vector(k_ptr + entry, offs_k, KEY_DIM))
    store_tile(state, head * DIM + offs_v, offs_v < DIM, offs_k, KEY_DIM, h)
    advance_conv_state(state + HEADS * DIM * KEY_DIM, log, path, count, WIDTH, CHANNELS, LOG, BLOCK_C)


def split_state(sizes: GDNSizes, block_v: int) -> tuple[int, tuple[int, int, int]]:
    """Return how many programs share one request's state, and their BLOCK_K, BLOCK_V and BLOCK_C."""
    block_k = block_size(sizes.key_dim)
    programs = sizes.value_heads * triton.cdiv(sizes.value_dim, block_v)
    block_c = block_size(triton.cdiv(sizes.channels, programs))
    return programs, (block_k, block_v, block_c)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], **attributes: int) -> None:
    logs, states, path = inputs[:3]
    num_layers, num_tokens, log_width = logs.shape
    _, max_requests, state_width = states.shape
    num_requests, steps = path.shape
    sizes = GDNSizes(**attributes)
    programs, blocks = split_state(sizes, _BLOCK_V)
    _replay[programs, num_layers, num_requests](
        *inputs, num_tokens, max_requests, steps,
        *sizes, sizes.channels, state_width, log_width, *blocks, num_stages=1,
    )  # fmt: skip
