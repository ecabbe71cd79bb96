"""The online softmax of attention, in an order that depends only on the positions of the keys.

Keys are taken in tiles of `block_n` positions, counted from position 0. Tiles form segments, whose bounds are fixed
too. Each segment is summed from an empty state, and the segments are then merged in order. A masked key, an empty tile
and an empty segment change no bit. So a token gets the same result however the segments are shared between programs.

A state holds each row's running maximum `m`, its running sum `l`, and its unnormalised output `acc`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .common import dot, load_tile, ordered_sum, store_tile

_LOG2_E = tl.constexpr(1.4426950408889634)
SHORTEST_SEGMENT = tl.constexpr(256)
_FIRST_DOUBLING = tl.constexpr(2048)
_DOUBLINGS = tl.constexpr(5)
"""Segments double in length whenever the position quadruples, which balances their length against their number."""


@dataclass(frozen=True)
class AttentionConfig:
    """What the attention kernels are specialised for."""

    kv_heads: int
    group: int  # The query heads for each KV head.
    dim: int
    page_size: int
    window: int
    trees: bool  # Otherwise each request's tokens follow one another.
    causal: bool
    query_len: int  # The tokens of every request, or 0 if `query_ranges` gives them.
    block_m: int  # A row is one query head of one token, so each key is read once for a whole group.
    block_n: int
    block_d: int
    scale: float
    soft_cap: float


@triton.jit
def segment_len(position: tl.tensor) -> tl.tensor:
    """Return the length of the segment that holds `position`. The segment starts at a multiple of that length."""
    length = SHORTEST_SEGMENT + 0 * position
    for level in tl.static_range(_DOUBLINGS):
        length = tl.where(position >= _FIRST_DOUBLING << 2 * level, 2 * length, length)
    return length


@triton.jit
def segment_index(position: tl.tensor) -> tl.tensor:
    index = position // SHORTEST_SEGMENT
    for level in tl.static_range(_DOUBLINGS):
        beyond = tl.maximum(position - (_FIRST_DOUBLING << 2 * level), 0)
        index += beyond // (SHORTEST_SEGMENT << level + 1) - beyond // (SHORTEST_SEGMENT << level)
    return index


def count_segments(num_keys: int) -> int:
    """Return the number of segments that the first `num_keys` positions span."""
    count = 0
    start = 0
    for level in range(_DOUBLINGS.value + 1):
        end = num_keys if level == _DOUBLINGS.value else min(_FIRST_DOUBLING.value << 2 * level, num_keys)
        count += triton.cdiv(end - start, SHORTEST_SEGMENT.value << level)
        start = end
    return count


@triton.jit
def empty_state(A: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The maximum is finite, so that two empty states merge without NaN."""
    m = tl.full((A.block_m,), -1e30, tl.float32)
    return m, tl.full((A.block_m,), 0, tl.float32), tl.full((A.block_m, A.block_d), 0, tl.float32)


@triton.jit
def load_keys(
    qkv: tl.tensor, kv_cache: tl.tensor, kv_head: tl.tensor, offs_n: tl.tensor, mask_n: tl.tensor, pages: tl.tensor,
    new_tokens: tl.tensor, context_len: tl.tensor, A: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the keys and values at the positions `offs_n`: from `pages` within the context, and else `new_tokens`."""
    kv_slots = pages.to(tl.int64) * A.page_size + offs_n % A.page_size
    offs_d = tl.arange(0, A.block_d)[None, :]
    pointers = kv_cache + (kv_slots[:, None] * 2 * A.kv_heads + kv_head) * A.dim + offs_d
    if new_tokens is not None:
        new_rows = (new_tokens.to(tl.int64) * (A.group + 2) + A.group) * A.kv_heads + kv_head
        pointers = tl.where(offs_n[:, None] < context_len, pointers, qkv + new_rows[:, None] * A.dim + offs_d)
    mask = mask_n[:, None] & (offs_d < A.dim)
    return tl.load(pointers, mask=mask, other=0.0), tl.load(pointers + A.kv_heads * A.dim, mask=mask, other=0.0)


@triton.jit
def scores(q: tl.tensor, k: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The scale is left to `add_tile`, so the soft cap is divided by it here."""
    qk = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    if A.soft_cap > 0:
        CAP: tl.constexpr = A.soft_cap / A.scale
        qk = CAP - 2 * CAP / (1 + tl.exp2(qk * (2 * _LOG2_E / CAP)))  # This is CAP * tanh(qk / CAP).
    return qk


@triton.jit
def add_tile(state: tl.tuple, qk: tl.tensor, v: tl.tensor, A: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Fold one tile of keys into a state, given their `scores`. A key that a row does not see has a score of -inf."""
    m_i, l_i, acc = state
    SCALE: tl.constexpr = _LOG2_E * A.scale  # With log2(e) in it, the softmax can use `exp2`.
    m_new = tl.maximum(m_i, tl.max(qk, 1) * SCALE)
    p = tl.exp2(tl.fma(qk, SCALE, -m_new[:, None]))
    alpha = tl.exp2(m_i - m_new)
    # A tensor core leaves every eighth column in the same thread, so those are added first.
    l_i = tl.fma(l_i, alpha, ordered_sum(p, NEIGHBORS=8))
    return m_new, l_i, dot(p.to(v.dtype), v, acc * alpha[:, None])


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, ...]:
    m_1, l_1, acc_1 = earlier
    m_2, l_2, acc_2 = later
    m_new = tl.maximum(m_1, m_2)
    alpha = tl.exp2(m_1 - m_new)
    beta = tl.exp2(m_2 - m_new)
    return m_new, tl.fma(l_1, alpha, l_2 * beta), tl.fma(acc_1, alpha[:, None], acc_2 * beta[:, None])


@triton.jit
def store_output(
    out: tl.tensor, sinks: tl.tensor, rows: tl.tensor, mask_m: tl.tensor, state: tl.tuple, A: tl.constexpr
) -> None:
    """A row that saw no key, as padding does, gets zeros. A sink adds only to the softmax's denominator."""
    m_i, l_i, acc = state
    if sinks is not None:
        sink = tl.load(sinks + rows % (A.group * A.kv_heads), mask=mask_m, other=0.0)
        l_i += tl.exp2(tl.minimum(sink * _LOG2_E - m_i, 126.0))
    inverse = 1 / tl.where(l_i == 0, 1.0, l_i)
    store_tile(out, rows, mask_m, tl.arange(0, A.block_d), A.dim, acc * inverse[:, None])


@triton.jit
def find_states(
    workspace: tl.tuple, first_slot: tl.tensor, query_len: tl.tensor, kv_head: tl.tensor, tile_start: tl.tensor,
    tile_end: tl.tensor, A: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return where the workspace holds the states of some of a request's tokens, for `store_state` and `load_state`.

    A slot has room for one state of each query head of one token. From `first_slot` on, a request's rows are laid out
    as [states, kv heads, tokens, group].
    """
    partials, statistics = workspace
    row = (first_slot * A.kv_heads + kv_head * query_len + tile_start) * A.group
    stride = query_len * A.kv_heads * A.group
    return partials + row * A.dim, statistics + 2 * row, stride, (tile_end - tile_start) * A.group


@triton.jit
def store_state(states: tl.tuple, index: tl.tensor, state: tl.tuple, A: tl.constexpr) -> None:
    partials, statistics, stride, num_rows = states
    m_i, l_i, acc = state
    rows = tl.arange(0, A.block_m)
    statistics += 2 * (index * stride + rows)
    tl.store(statistics, m_i, mask=rows < num_rows)
    tl.store(statistics + 1, l_i, mask=rows < num_rows)
    store_tile(partials + index * stride * A.dim, rows, rows < num_rows, tl.arange(0, A.block_d), A.dim, acc)


@triton.jit
def load_state(states: tl.tuple, index: tl.tensor, A: tl.constexpr) -> tuple[tl.tensor, ...]:
    partials, statistics, stride, num_rows = states
    rows = tl.arange(0, A.block_m)
    statistics += 2 * (index * stride + rows)
    m_i = tl.load(statistics, mask=rows < num_rows, other=-1e30)
    l_i = tl.load(statistics + 1, mask=rows < num_rows, other=0.0)
    acc = load_tile(partials + index * stride * A.dim, rows, rows < num_rows, tl.arange(0, A.block_d), A.dim, A.dim)
    return m_i, l_i, acc


@triton.jit
def merge_stored(states: tl.tuple, count: tl.tensor, A: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Merge the first `count` stored states, in order."""
    total = empty_state(A)
    for index in tl.range(count, num_stages=2):
        total = merge(total, load_state(states, index, A))
    return total
