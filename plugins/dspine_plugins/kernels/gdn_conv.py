"""The first launch of Gated DeltaNet: the convolution along each path, and the L2 norm of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from .. import gdn
from ..launching import Launchable
from .common import BLOCK_REQUESTS, INF, block_size, load_vector, ordered_sum
from .synchronization import wait_for_inputs

BLOCK_TOKENS = 16
"""A program of the convolution or of the gated norm takes this many tokens."""
_L2_NORM_EPS = tl.constexpr(gdn.L2_NORM_EPS)


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    """Replace NaN and infinity with 0. A tree's NaN is put back in the outputs of the tokens that follow from it."""
    return tl.where(tl.abs(x) < INF, x, 0.0)


@triton.jit
def find_requests(query_ranges: tl.tensor, num_requests: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return each token's request, and the start of that request's tokens. Both are -1 for padding."""
    request = tl.full(tokens.shape, -1, tl.int32)
    query_start = tl.full(tokens.shape, -1, tl.int32)
    for scanned in range(0, num_requests, BLOCK_REQUESTS):
        requests = scanned + tl.arange(0, BLOCK_REQUESTS)[None, :]
        starts = tl.load(query_ranges + 2 * requests, mask=requests < num_requests, other=0)
        ends = tl.load(query_ranges + 2 * requests + 1, mask=requests < num_requests, other=0)
        in_request = (starts <= tokens[:, None]) & (tokens[:, None] < ends)
        request = tl.maximum(request, tl.max(tl.where(in_request, requests, -1), 1))
        query_start = tl.maximum(query_start, tl.max(tl.where(in_request, starts, -1), 1))
    return request, query_start


@triton.jit
def _flag_if_not_finite(projected: tl.tensor, not_finite: tl.tensor, token: tl.tensor, PROJECTED: tl.constexpr) -> None:
    found = tl.zeros((2048,), tl.int1)
    for start in tl.static_range(0, PROJECTED, 2048):
        x = load_vector(projected + token * PROJECTED, start + tl.arange(0, 2048), PROJECTED)
        found |= x != finite_or_zero(x)
    tl.store(not_finite + token, tl.max(found.to(tl.int32)))


@Launchable
@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _convolve(
    projected: tl.tensor, conv: tl.tensor, conv_state: tl.tensor, query_ranges: tl.tensor, req_indices: tl.tensor,
    parents: tl.tensor, log: tl.tensor, convolved: tl.tensor, not_finite: tl.tensor,
    num_requests: tl.tensor, num_tokens: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    PROJECTED: tl.constexpr, STATE: tl.constexpr, LOG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program convolves one query, key or value head of BLOCK_M tokens.

    For trees, BLOCK_M more programs follow the heads, and each checks whether one token's whole input is finite.
    HEADS and DIM describe the values. PROJECTED, STATE and LOG are the widths of the tensors with those names.
    """
    wait_for_inputs(PDL)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * DIM
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    if parents is not None:  # noqa: SIM102 (The outer test is made while compiling.)
        if head >= 2 * KEY_HEADS + HEADS:
            checked_token = start_m + head - (2 * KEY_HEADS + HEADS)
            if checked_token < num_tokens:
                _flag_if_not_finite(projected, not_finite, checked_token, PROJECTED)
            return
    offs_m = start_m + tl.arange(0, BLOCK_M)
    is_value = head >= 2 * KEY_HEADS
    head_start = tl.where(is_value, 2 * KEYS + (head - 2 * KEY_HEADS) * DIM, head * KEY_DIM)
    offs_c = head_start + tl.arange(0, BLOCK_D)
    head_end = head_start + tl.where(is_value, DIM, KEY_DIM)
    request, query_start = find_requests(query_ranges, num_requests, offs_m)
    mask_m = request >= 0
    mask_c = offs_c < head_end
    mask = mask_m[:, None] & mask_c[None, :]
    req_index = tl.load(req_indices + request, mask=mask_m, other=0).to(tl.int64)
    conv_state += (req_index * STATE)[:, None] + offs_c[None, :]

    # `source` climbs from each token through its ancestors. Below `query_start`, it counts back through `conv_state`.
    source = offs_m
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for back in tl.static_range(WIDTH):
        in_batch = (source >= query_start)[:, None]
        x = tl.load(projected + source[:, None] * PROJECTED + offs_c[None, :], mask=mask & in_batch, other=0.0)
        x = x.to(tl.float32)
        if parents is not None:
            x = finite_or_zero(x)
        if back == 0:
            conv_inputs = x
        else:
            state_index = source - query_start + WIDTH - 1
            x += tl.load(conv_state + state_index[:, None] * CHANNELS, mask=mask & ~in_batch, other=0.0)
        weight = tl.load(conv + offs_c * WIDTH + WIDTH - 1 - back, mask=mask_c, other=0.0).to(tl.float32)
        acc += x * weight[None, :]
        if parents is None:
            source -= 1
        else:
            source = tl.load(parents + source, mask=mask_m & (source > query_start), other=source - 1)
    acc *= tl.sigmoid(acc)
    if not is_value:
        scale = tl.rsqrt(ordered_sum(acc * acc) + _L2_NORM_EPS) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        acc *= scale[:, None]

    tl.store(convolved + offs_m[:, None] * CHANNELS + offs_c[None, :], acc, mask=mask)
    if log is not None:
        log_pointers = log + offs_m[:, None] * LOG + offs_c[None, :]
        tl.store(log_pointers, conv_inputs, mask=mask)
        is_key = head // KEY_HEADS == 1
        if is_key:
            tl.store(log_pointers + KEYS + HEADS * DIM, acc, mask=mask)


def convolve(
    sizes: gdn.GDNSizes, projected: Tensor, conv: Tensor, state: Tensor, query_ranges: Tensor, req_indices: Tensor,
    parents: Tensor | None, log: Tensor | None, convolved: Tensor, not_finite: Tensor,
) -> None:  # fmt: skip
    """Fill `convolved` [tokens, channels]. For trees, also fill `not_finite` [tokens], and log the inputs and keys."""
    num_tokens = len(projected)
    _, conv_state = sizes.view_state(state)
    num_heads = 2 * sizes.key_heads + sizes.value_heads
    num_checks = 0 if parents is None else BLOCK_TOKENS
    _convolve[triton.cdiv(num_tokens, BLOCK_TOKENS), num_heads + num_checks](
        projected, conv, conv_state, query_ranges, req_indices, parents, log, convolved, not_finite,
        len(query_ranges), num_tokens, *sizes, projected.shape[1], state.shape[1], sum(sizes.log_parts),
        BLOCK_TOKENS, block_size(max(sizes.key_dim, sizes.value_dim)),
    )  # fmt: skip
