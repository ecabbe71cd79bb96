"""The per-head norm, the rotary embedding and the KV cache write, in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from .. import pack
from ..launching import Launchable
from .common import block_size, ordered_sum
from .synchronization import wait_for_inputs

_NULL_PAGE = tl.constexpr(pack.NULL_PAGE)
_HEADS_PER_PROGRAM = 8


@dataclass(frozen=True)
class RopeConfig:
    """What `rotate_and_store` is specialised for."""

    q_heads: int
    kv_heads: int
    dim: int
    layers: int  # The layers whose keys lie side by side, each with a norm of its own.
    page_size: int

    @classmethod
    def of(cls, qkv: Tensor, k_norm: Tensor | None, kv_cache: Tensor | None, q_heads: int) -> "RopeConfig":
        _, heads, dim = qkv.shape
        layers = 1 if k_norm is None else len(k_norm)
        return cls(q_heads, (heads - q_heads) // 2, dim, layers, 0 if kv_cache is None else kv_cache.shape[1])


@triton.jit
def rotate_and_store(
    first: tl.tensor, second: tl.tensor, tokens: tl.tensor, heads: tl.tensor, mask: tl.tensor, tensors: tl.tuple,
    eps: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of `first` and `second` holds the two halves of one of `heads` for one of `tokens`, in float32."""
    rotation, q_norm, k_norm, kv_cache, slot_mapping, out = tensors
    is_query = heads < R.q_heads
    rotates = mask & (heads < R.q_heads + R.kv_heads)
    x1 = first
    x2 = second
    if k_norm is not None:
        layer = (heads - R.q_heads) // (R.kv_heads // R.layers)
        weights = tl.where(is_query, q_norm + 0 * heads, k_norm + layer * R.dim)
        scale = tl.rsqrt(ordered_sum(x1 * x1 + x2 * x2) / R.dim + eps)[:, None]
        x1 *= scale * _load_half(weights, rotates, 0, first.shape[1], R.dim)
        x2 *= scale * _load_half(weights, rotates, 1, first.shape[1], R.dim)

    kv_rows = None
    is_cached = None
    if kv_cache is not None:
        kv_slots = tl.load(slot_mapping + tokens, mask=mask, other=0).to(tl.int64)
        kv_rows = kv_cache + (kv_slots * 2 * R.kv_heads + heads - R.q_heads) * R.dim
        is_cached = mask & ~is_query & (kv_slots // R.page_size != _NULL_PAGE)
    out_rows = out + (tokens * (R.q_heads + 2 * R.kv_heads) + heads) * R.dim
    cos_rows = rotation + 2 * tokens * R.dim
    for half in tl.static_range(2):
        cos = _load_half(cos_rows, rotates, half, first.shape[1], R.dim)
        sin = _load_half(cos_rows + R.dim, rotates, half, first.shape[1], R.dim)
        rotated = x1 * cos + x2 * sin if half == 0 else x2 * cos + x1 * sin
        result = tl.where(rotates[:, None], rotated, first if half == 0 else second)
        _store_half(out_rows, mask, half, result, R.dim)
        if kv_cache is not None:
            _store_half(kv_rows, is_cached, half, result, R.dim)


@triton.jit
def _load_half(
    rows: tl.tensor, mask: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """`rows` point at vectors of DIM elements. Return the first or the second half of each, in float32."""
    offs = tl.arange(0, BLOCK)[None, :]
    pointers = rows[:, None] + HALF * (DIM // 2) + offs
    return tl.load(pointers, mask=mask[:, None] & (offs < DIM // 2), other=0.0).to(tl.float32)


@triton.jit
def _store_half(rows: tl.tensor, mask: tl.tensor, HALF: tl.constexpr, values: tl.tensor, DIM: tl.constexpr) -> None:
    offs = tl.arange(0, values.shape[1])[None, :]
    pointers = rows[:, None] + HALF * (DIM // 2) + offs
    tl.store(pointers, values.to(rows.dtype.element_ty), mask=mask[:, None] & (offs < DIM // 2))


@Launchable
@triton.jit
def _norm_rope(
    qkv: tl.tensor, rotation: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, kv_cache: tl.tensor,
    slot_mapping: tl.tensor, out: tl.tensor, eps: tl.tensor,
    R: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program handles BLOCK_H heads of one token, which may be any mix of queries, keys and values."""
    wait_for_inputs(PDL)
    HEADS: tl.constexpr = R.q_heads + 2 * R.kv_heads
    tokens = tl.full((BLOCK_H,), tl.program_id(0), tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    mask = heads < HEADS
    rows = qkv + (tokens * HEADS + heads) * R.dim
    first = _load_half(rows, mask, 0, BLOCK_D, R.dim)
    second = _load_half(rows, mask, 1, BLOCK_D, R.dim)
    tensors = rotation, q_norm, k_norm, kv_cache, slot_mapping, out
    rotate_and_store(first, second, tokens, heads, mask, tensors, eps, R)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, q_heads: int, eps: float
) -> None:
    qkv, rotation, q_norm, k_norm = inputs[:4]
    kv_cache, slot_mapping = inputs[4:] or (None, None)
    num_tokens, heads, dim = qkv.shape
    _norm_rope[num_tokens, triton.cdiv(heads, _HEADS_PER_PROGRAM)](
        qkv, rotation, q_norm, k_norm, kv_cache, slot_mapping, *outputs, eps,
        RopeConfig.of(qkv, k_norm, kv_cache, q_heads), _HEADS_PER_PROGRAM, block_size(dim // 2),
    )  # fmt: skip
