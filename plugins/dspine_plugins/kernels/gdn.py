"""Gated DeltaNet in three launches: the convolution, the delta rule and the gated norm.

Each launch needs whole heads from the one before. In the delta rule, the tokens are the columns of every dot, because
warps share a chain of dots by the rows of its result.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gdn import GDNSizes
from ..launching import Launchable
from .common import INF, architecture, block_size, load_tile, load_vector, store_tile
from .gdn_conv import BLOCK_TOKENS, convolve, find_requests, finite_or_zero, store_strided_tile
from .gdn_replay import advance_conv_state, split_state

_MAX_BLOCK_V = 64
"""Four warps take 16 value features each. With a smaller block, the warps of a program would repeat the same work."""


@triton.jit
def _dot_transposed(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return a @ b.T for matrices of few rows. The inner axis is split, or else every warp would compute all of it."""
    PARTS: tl.constexpr = (a.shape[1] + 31) // 32
    a = a.reshape(a.shape[0], PARTS, a.shape[1] // PARTS)
    b = b.reshape(b.shape[0], PARTS, b.shape[1] // PARTS)
    return tl.sum(tl.dot(a.permute(1, 0, 2), b.permute(1, 2, 0), input_precision=PRECISION), 0)


@triton.jit
def _ancestor_mask(dfs_ranges: tl.tensor, offs_n: tl.tensor, offs_m: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Return a mask [n, m] that says whether token n is token m or one of its ancestors. It is false from `end` on.

    Without `dfs_ranges`, the tokens form a chain.
    """
    if dfs_ranges is None:
        mask = (offs_n[:, None] <= offs_m[None, :]) & (offs_m < end)[None, :]
    else:
        enter_m = tl.load(dfs_ranges + 2 * offs_m, mask=offs_m < end, other=-1)[None, :]
        enter_n = tl.load(dfs_ranges + 2 * offs_n, mask=offs_n < end, other=0)[:, None]
        leave_n = tl.load(dfs_ranges + 2 * offs_n + 1, mask=offs_n < end, other=0)[:, None]
        mask = (enter_n <= enter_m) & (enter_m < leave_n)
    return mask


@triton.jit
def _pair_decay(mask: tl.tensor, log_decay_n: tl.tensor, log_decay_m: tl.tensor) -> tl.tensor:
    """Return the fraction [n, m] of token n's update that is left at token m, or 0 where `mask` is false."""
    return tl.exp(tl.where(mask, log_decay_m[None, :] - log_decay_n[:, None], -INF))


@triton.jit
def _invert(system: tl.tensor, count: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert the identity plus the strict upper triangle of `system`, of which only the first `count` rows matter.

    Inverted blocks on the diagonal are joined in pairs. Each step holds parts of the true inverse, which are small,
    whereas the powers in a Neumann series grow like binomial coefficients when keys repeat.
    """
    index = tl.arange(0, system.shape[0])
    # Entry (i, j) lies in a diagonal block of size s, a power of two, exactly when i ^ j < s.
    distance = tl.where(index[:, None] <= index[None, :], index[:, None] ^ index[None, :], -1)
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -system, 0.0))
    size = 2
    while size < count:
        off_diagonal = tl.where((size <= distance) & (distance < 2 * size), -system, 0.0)
        off_diagonal = tl.dot(inverse, off_diagonal, input_precision=PRECISION)
        inverse = tl.dot(off_diagonal, inverse, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@Launchable
@triton.jit
def _delta_rule(
    projected: tl.tensor, rates: tl.tensor, state: tl.tensor, query_ranges: tl.tensor, req_indices: tl.tensor,
    dfs_ranges: tl.tensor, log: tl.tensor, convolved: tl.tensor, not_finite: tl.tensor, attended: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, PROJECTED: tl.constexpr, STATE: tl.constexpr, LOG: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_NODES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one request, and BLOCK_V value features of one head's recurrent state `h`, which it reads once.

    It solves for the updates of BLOCK_M tokens at a time. In a chain, `h` then advances past those tokens. In a tree,
    `h` stays as it is, and later tokens read the updates of earlier ones from the log.

    HEADS and DIM describe the values. PROJECTED, STATE and LOG are the widths of the tensors with those names.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    TREE: tl.constexpr = dfs_ranges is not None
    head = tl.program_id(0) % HEADS
    request = tl.program_id(1)
    query_start = tl.load(query_ranges + 2 * request)
    query_end = tl.load(query_ranges + 2 * request + 1)
    state += tl.load(req_indices + request).to(tl.int64) * STATE
    if query_start >= query_end:
        return
    range_m = tl.arange(0, BLOCK_M)
    offs_k = tl.arange(0, BLOCK_K)
    range_v = tl.arange(0, BLOCK_V)
    start_v = tl.program_id(0) // HEADS * BLOCK_V
    offs_v = start_v + range_v
    h_ptr = state + (head * DIM + start_v) * KEY_DIM
    h = load_tile(h_ptr, range_v, offs_v < DIM, offs_k, KEY_DIM, KEY_DIM)
    q_ptr = convolved + head // (HEADS // KEY_HEADS) * KEY_DIM
    beta_ptr = projected + PROJECTED - 2 * HEADS + head
    rate = tl.load(rates + head)
    dt_bias = tl.load(rates + HEADS + head)

    # Addresses that were hoisted out of this loop would spill registers.
    for start_m in tl.range(query_start, query_end, BLOCK_M, disable_licm=True):
        offs_m = start_m + range_m
        mask_m = offs_m < query_end
        # The decay is summed over the tokens since `h` last advanced, which in a tree are all of them.
        nodes = query_start + tl.arange(0, BLOCK_NODES) if TREE else offs_m
        beta = tl.load(beta_ptr + offs_m * PROJECTED, mask=mask_m, other=0.0).to(tl.float32)
        dt = tl.load(beta_ptr + HEADS + nodes * PROJECTED, mask=nodes < query_end, other=0.0).to(tl.float32)
        if TREE:
            beta = finite_or_zero(beta)
            dt = finite_or_zero(dt)
        beta = tl.sigmoid(beta)[None, :]
        dt += dt_bias
        step_log_decay = rate * tl.where(dt > 20, dt, tl.log(1 + tl.exp(dt)))
        ancestors = _ancestor_mask(dfs_ranges, nodes, offs_m, query_end)
        log_decay = tl.sum(tl.where(ancestors, step_log_decay[:, None], 0.0), 0)

        k = load_tile(q_ptr + KEYS + start_m * CHANNELS, range_m, mask_m, offs_k, KEY_DIM, CHANNELS)
        q = load_tile(q_ptr + start_m * CHANNELS, range_m, mask_m, offs_k, KEY_DIM, CHANNELS)
        v = tl.trans(load_tile(convolved + 2 * KEYS + head * DIM, offs_m, mask_m, offs_v, DIM, CHANNELS))
        decay = _pair_decay(_ancestor_mask(dfs_ranges, offs_m, offs_m, query_end), log_decay, log_decay)
        errors = v - tl.exp(log_decay)[None, :] * tl.dot(h, tl.trans(k), input_precision=PRECISION)
        acc = tl.exp(log_decay)[None, :] * tl.dot(h, tl.trans(q), input_precision=PRECISION)
        system = beta * decay * _dot_transposed(k, k, PRECISION)
        weights = decay * _dot_transposed(k, q, PRECISION)
        if TREE:
            bad_ancestors = ancestors & (tl.load(not_finite + nodes, mask=nodes < query_end, other=0) > 0)[:, None]
            acc += tl.sum(tl.where(bad_ancestors, float("nan"), 0.0), 0)[None, :]
            updates_ptr = log + CHANNELS + KEYS + head * DIM
            log_decay_ptr = log + LOG - HEADS + head
            for start_n in range(query_start, start_m, BLOCK_M):
                offs_n = start_n + range_m
                mask_n = offs_n < start_m
                k_n = load_tile(q_ptr + KEYS + start_n * CHANNELS, range_m, mask_n, offs_k, KEY_DIM, CHANNELS)
                updates_n = tl.trans(load_tile(updates_ptr, offs_n, mask_n, offs_v, DIM, LOG))
                log_decay_n = tl.load(log_decay_ptr + offs_n * LOG, mask=mask_n, other=0.0)
                decay_n = _pair_decay(_ancestor_mask(dfs_ranges, offs_n, offs_m, query_end), log_decay_n, log_decay)
                system_n = -decay_n * _dot_transposed(k_n, k, PRECISION)
                errors = tl.dot(updates_n, system_n, errors, input_precision=PRECISION)
                weights_n = decay_n * _dot_transposed(k_n, q, PRECISION)
                acc = tl.dot(updates_n, weights_n, acc, input_precision=PRECISION)
        inverse = _invert(system, tl.minimum(query_end - start_m, BLOCK_M), PRECISION)
        updates = tl.dot(beta * errors, inverse, input_precision=PRECISION)
        acc = tl.dot(updates, weights, acc, input_precision=PRECISION)
        store_tile(attended, offs_m * HEADS + head, mask_m, offs_v, DIM, tl.trans(acc))

        if TREE:
            store_strided_tile(updates_ptr, offs_m, mask_m, offs_v, DIM, LOG, tl.trans(updates))
            # Every program of this head stores the same decays, because each one reads them back without waiting.
            tl.store(log_decay_ptr + offs_m * LOG, log_decay, mask=mask_m)
            tl.store(log_decay_ptr - HEADS + nodes * LOG, step_log_decay, mask=nodes < query_end)
            tl.debug_barrier()
        else:
            last_log_decay = tl.sum(tl.where(mask_m, step_log_decay, 0.0))
            updates *= tl.exp(last_log_decay - log_decay)[None, :]
            h = tl.dot(updates, k, h * tl.exp(last_log_decay), input_precision=PRECISION)

    if not TREE:
        store_tile(h_ptr, range_v, offs_v < DIM, offs_k, KEY_DIM, h)
        conv_state = state + HEADS * DIM * KEY_DIM
        conv_inputs = projected + query_start * PROJECTED
        advance_conv_state(conv_state, conv_inputs, None, query_end - query_start, WIDTH, CHANNELS, PROJECTED, BLOCK_C)


@Launchable
@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _gated_norm(
    attended: tl.tensor, projected: tl.tensor, norm: tl.tensor, query_ranges: tl.tensor, out: tl.tensor,
    num_requests: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr, PROJECTED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program applies the RMS norm and the SiLU gate to one head of BLOCK_M tokens. Padding gets zeros."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    head = tl.program_id(1)
    offs_d = tl.arange(0, BLOCK_D)
    mask_m = offs_m < num_tokens
    x = load_tile(attended, offs_m * HEADS + head, mask_m, offs_d, DIM, DIM)
    gate = load_tile(projected + CHANNELS + head * DIM, offs_m, mask_m, offs_d, DIM, PROJECTED).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * load_vector(norm, offs_d, DIM)[None, :]
    request, _ = find_requests(query_ranges, num_requests, offs_m)
    x = tl.where((request >= 0)[:, None], x * gate * tl.sigmoid(gate), 0.0)
    store_tile(out, offs_m * HEADS + head, mask_m, offs_d, DIM, x)


def scratch(inputs: Sequence[Tensor], **_: float) -> list[tuple[int, torch.dtype]]:
    projected, conv, rates, norm = inputs[:4]
    num_tokens = len(projected)
    values = rates.shape[1] * len(norm)
    return [(num_tokens * len(conv), torch.float32), (num_tokens, torch.int32), (num_tokens * values, torch.float32)]


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor],
    *, key_heads: int, key_dim: int, eps: float, nodes: int = 0,
) -> None:  # fmt: skip
    projected, conv, rates, norm, state, query_ranges, req_indices = inputs[:7]
    parents, dfs_ranges, log = inputs[7:] if nodes else (None, None, None)
    convolved, not_finite, attended = workspace
    sizes = GDNSizes.of(conv, rates, norm, key_heads, key_dim)
    num_tokens, projected_width = projected.shape
    num_requests = len(query_ranges)
    convolve(sizes, projected, conv, state, query_ranges, req_indices, parents, log, convolved, not_finite)

    programs, blocks = split_state(sizes, _MAX_BLOCK_V)
    precision = "tf32" if projected.element_size() == 2 else "ieee"
    # Hopper's tensor cores need no registers for their operands, so fewer warps hold the same tiles.
    num_warps = 4 if architecture() == 90 else 8
    _delta_rule[programs, num_requests](
        projected, rates, state, query_ranges, req_indices, dfs_ranges, log, *workspace,
        *sizes, sizes.channels, projected_width, state.shape[1], sum(sizes.log_parts),
        precision, block_size(nodes), BLOCK_TOKENS, *blocks, num_warps=num_warps, num_stages=1,
    )  # fmt: skip
    _gated_norm[triton.cdiv(num_tokens, BLOCK_TOKENS), sizes.value_heads](
        attended, projected, norm, query_ranges, *outputs, num_requests, num_tokens, eps,
        sizes.value_heads, sizes.value_dim, sizes.channels, projected_width, BLOCK_TOKENS, block_size(sizes.value_dim),
    )  # fmt: skip
