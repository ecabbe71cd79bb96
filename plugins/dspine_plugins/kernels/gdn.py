"""Gated DeltaNet in three launches: the convolution, the delta rule and the gated norm.

Each launch needs whole heads from the one before. The delta rule is the plain recurrence, one token at a time. So a
token gets the same bits in a tree as in a chain, and wherever a prompt is cut into chunks.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gdn import GDNSizes
from ..launching import Launchable
from .common import block_size, load_tile, load_vector, ordered_sum, store_tile
from .gdn_conv import BLOCK_TOKENS, convolve, find_requests, finite_or_zero
from .gdn_replay import advance_conv_state, apply_update, split_state
from .synchronization import wait_for_inputs

_BLOCK_V = 8
"""A step waits for the one before it, so the rows of a state are spread over many programs, each of one warp."""


@triton.jit
def _load_gates(gates: tl.tuple, token: tl.tensor, TREE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a token's write strength and its log-decay, for this program's head."""
    betas, dts, stride, rate, dt_bias = gates
    beta = tl.load(betas + token * stride).to(tl.float32)
    dt = tl.load(dts + token * stride).to(tl.float32)
    if TREE:
        beta = finite_or_zero(beta)
        dt = finite_or_zero(dt)
    dt += dt_bias
    return tl.sigmoid(beta), rate * tl.where(dt > 20, dt, tl.log(1 + tl.exp(dt)))


@triton.jit
def _step(
    h: tl.tensor, vectors: tl.tuple, token: tl.tensor, beta: tl.tensor, log_decay: tl.tensor, offs_v: tl.tensor,
    KEY_DIM: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Advance the rows `offs_v` of a state past one token. Return them, the token's update, and its output."""
    queries, keys, values = vectors
    offs_k = tl.arange(0, h.shape[1])
    q = load_vector(queries + token * CHANNELS, offs_k, KEY_DIM)
    k = load_vector(keys + token * CHANNELS, offs_k, KEY_DIM)
    v = load_vector(values + token * CHANNELS, offs_v, DIM)
    update = beta * (v - tl.exp(log_decay) * ordered_sum(h * k[None, :]))
    h = apply_update(h, log_decay, update, k)
    return h, update, ordered_sum(h * q[None, :])


@Launchable
@triton.jit
def _delta_rule(
    projected: tl.tensor, rates: tl.tensor, state: tl.tensor, query_ranges: tl.tensor, req_indices: tl.tensor,
    parents: tl.tensor, dfs_ranges: tl.tensor, log: tl.tensor, convolved: tl.tensor, not_finite: tl.tensor,
    attended: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, PROJECTED: tl.constexpr, STATE: tl.constexpr, LOG: tl.constexpr,
    BLOCK_NODES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one request, and BLOCK_V value features of one head's recurrent state `h`, which it reads once.

    HEADS and DIM describe the values. PROJECTED, STATE and LOG are the widths of the tensors with those names.
    """
    wait_for_inputs(PDL)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head = tl.program_id(0) % HEADS
    request = tl.program_id(1)
    query_start = tl.load(query_ranges + 2 * request)
    query_end = tl.load(query_ranges + 2 * request + 1)
    state += tl.load(req_indices + request).to(tl.int64) * STATE
    if query_start >= query_end:
        return
    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) // HEADS * BLOCK_V + tl.arange(0, BLOCK_V)
    mask_v = offs_v < DIM
    h = load_tile(state, head * DIM + offs_v, mask_v, offs_k, KEY_DIM, KEY_DIM)
    queries = convolved + head // (HEADS // KEY_HEADS) * KEY_DIM
    vectors = queries, queries + KEYS, convolved + 2 * KEYS + head * DIM
    betas = projected + PROJECTED - 2 * HEADS + head
    gates = betas, betas + HEADS, PROJECTED, tl.load(rates + head), tl.load(rates + HEADS + head)
    attended += head * DIM + offs_v

    if dfs_ranges is None:
        for token in tl.range(query_start, query_end, num_stages=3):
            beta, log_decay = _load_gates(gates, token, TREE=False)
            h, _, output = _step(h, vectors, token, beta, log_decay, offs_v, KEY_DIM, DIM, CHANNELS)
            tl.store(attended + token * HEADS * DIM, output, mask=mask_v)
        store_tile(state, head * DIM + offs_v, mask_v, offs_k, KEY_DIM, h)
        conv_state = state + HEADS * DIM * KEY_DIM
        conv_inputs = projected + query_start * PROJECTED
        advance_conv_state(conv_state, conv_inputs, None, query_end - query_start, WIDTH, CHANNELS, PROJECTED, BLOCK_C)
    else:
        nodes = query_start + tl.arange(0, BLOCK_NODES)
        enter = tl.load(dfs_ranges + 2 * nodes, mask=nodes < query_end, other=-1)
        leave = tl.load(dfs_ranges + 2 * nodes + 1, mask=nodes < query_end, other=-1)
        has_nan = tl.load(not_finite + nodes, mask=nodes < query_end, other=0)
        updates = log + CHANNELS + KEYS + head * DIM
        first_h = h
        previous = query_start + 0
        # A depth-first walk carries `h` down each branch. After a leaf, it replays the next node's ancestors.
        for time in range(query_end - query_start):
            token = tl.max(tl.where(enter == time, nodes, 0))
            on_path = ((enter <= time) & (time < leave)).to(tl.int32)
            if tl.load(parents + token) != previous:
                tl.debug_barrier()  # Threads read updates that others have logged.
                h = first_h
                path_so_far = tl.cumsum(on_path, 0)
                for depth in range(tl.sum(on_path) - 1):
                    ancestor = query_start + tl.sum((path_so_far <= depth).to(tl.int32))
                    _, log_decay = _load_gates(gates, ancestor, TREE=True)
                    update = load_vector(updates + ancestor * LOG, offs_v, DIM)
                    k = load_vector(queries + KEYS + ancestor * CHANNELS, offs_k, KEY_DIM)
                    h = apply_update(h, log_decay, update, k)
            beta, log_decay = _load_gates(gates, token, TREE=True)
            h, update, output = _step(h, vectors, token, beta, log_decay, offs_v, KEY_DIM, DIM, CHANNELS)
            previous = token

            output = tl.where(tl.max(on_path * has_nan) > 0, float("nan"), output)
            tl.store(attended + token * HEADS * DIM, output, mask=mask_v)
            tl.store(updates + token * LOG + offs_v, update, mask=mask_v)
            tl.store(log + (token + 1) * LOG - HEADS + head, log_decay, mask=tl.program_id(0) < HEADS)


@Launchable
@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _gated_norm(
    attended: tl.tensor, projected: tl.tensor, norm: tl.tensor, query_ranges: tl.tensor, out: tl.tensor,
    num_requests: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr, PROJECTED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program applies the RMS norm and the SiLU gate to one head of BLOCK_M tokens. Padding gets zeros."""
    wait_for_inputs(PDL)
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

    programs, blocks = split_state(sizes, _BLOCK_V)
    _delta_rule[programs, num_requests](
        projected, rates, state, query_ranges, req_indices, parents, dfs_ranges, log, *workspace,
        *sizes, sizes.channels, projected_width, state.shape[1], sum(sizes.log_parts),
        block_size(nodes), *blocks, num_warps=1,
    )  # fmt: skip
    _gated_norm[triton.cdiv(num_tokens, BLOCK_TOKENS), sizes.value_heads](
        attended, projected, norm, query_ranges, *outputs, num_requests, num_tokens, eps,
        sizes.value_heads, sizes.value_dim, sizes.channels, projected_width, BLOCK_TOKENS, block_size(sizes.value_dim),
    )  # fmt: skip
