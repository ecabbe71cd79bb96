"""Paged tree attention. One mask covers trees, causal and bidirectional blocks, and prefill."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operator import is_traced, operator, runs_kernels


@operator(
    shapes=lambda qkv, pool, *_, **__: [(qkv[0], qkv[1] - 2 * pool[3], qkv[2])],
    kernel="attention",
    plugin="TreeAttention",
)
def tree_attention(
    qkv: Tensor,
    pool: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    bounds: Tensor,
    positions: Tensor,
    spans: Tensor,
    *,
    window: int,
    prefill: bool,
) -> Tensor:
    """Each row attends to its request's cached context, and to the rows of that request that it sees.

    `qkv` is [rows, heads, dim] as in `norm_rope`; `pool` is [pages, page size, 2, kv heads, dim] and is only read.
    `Layout` describes the rest. A row sees `window` positions, its own included; 0 is no limit.
    Rows of no request give zeros. Outside prefill, a NaN in one row harms only the rows that see it.
    """
    return Layout(page_table, lengths, bounds, positions, spans, prefill).reference(qkv, pool, window)


class _Request(NamedTuple):
    rows: slice
    cells: slice | Tensor  # The keys that come from the pool: a slice where they lie in one run.
    seen: Tensor  # [rows, keys]
    mask: Tensor | None  # `seen` as an additive mask; None where every row sees every key.


@dataclass(frozen=True)
class Layout:
    """Where the packed rows of one forward pass belong. All tensors are int32."""

    page_table: Tensor  # [requests, pages]
    lengths: Tensor  # [requests]: tokens cached before these rows
    bounds: Tensor  # [requests, 2]: first and end row. Requests lie back to back from row 0; any tail is padding.
    positions: Tensor  # [rows]
    spans: Tensor  # [rows, 2]: depth-first entry and exit. Row i sees row j when enter[j] <= enter[i] < exit[j].
    prefill: bool = False  # Many rows, none of which sees a later one.
    cells: Tensor | None = None  # [rows]: set if the rows are stored, in order behind the context, before they attend

    def attend(self, qkv: Tensor, pool: Tensor, window: int) -> Tensor:
        """`tree_attention`. On the CPU, the layers of a pass share their masks and page look-ups."""
        if is_traced(qkv) or runs_kernels(qkv):
            tensors = self.page_table, self.lengths, self.bounds, self.positions, self.spans
            return tree_attention(qkv, pool, *tensors, window=window, prefill=self.prefill)
        return self.reference(qkv, pool, window)

    def reference(self, qkv: Tensor, pool: Tensor, window: int) -> Tensor:
        rows, heads, dim = qkv.shape
        kv_heads = pool.shape[3]
        heads -= 2 * kv_heads
        if window not in self._requests:
            self._requests[window] = self._locate(pool.shape[1], window, qkv.dtype)
        cache = pool.view(-1, 2 * kv_heads, dim)
        parts = []
        for own, cells, seen, mask in self._requests[window]:
            kv = cache[cells] if isinstance(cells, slice) else cache.index_select(0, cells)
            if self.cells is None:
                kv = torch.cat((kv, qkv[own, heads:]))
            mixed = _attend(qkv[own, :heads], kv, mask)
            if mask is not None and not self.prefill and mixed.sum().isnan():  # An additive mask lets NaN through.
                mixed = torch.cat([_attend(q[None], kv[keys], None) for q, keys in zip(qkv[own, :heads], seen)])
            parts.append(mixed)
        if padding := rows - sum(len(part) for part in parts):
            parts.append(qkv.new_zeros(padding, heads, dim))
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    @cached_property
    def _requests(self) -> dict[int, list[_Request]]:
        """By window."""
        return {}

    def _locate(self, page_size: int, window: int, dtype: torch.dtype) -> list[_Request]:
        requests, device = [], self.spans.device
        for pages, length, (first, end) in zip(self.page_table, self.lengths.tolist(), self.bounds.tolist()):
            if first == end:
                continue
            enter, leave = self.spans[first:end].unbind(1)
            seen = F.pad((enter <= enter[:, None]) & (enter[:, None] < leave), (length, 0), value=True)
            if window:
                positions = self.positions[first:end]
                seen &= torch.cat((torch.arange(length, device=device), positions)) > positions[:, None] - window
            mask = None if seen.all() else torch.where(seen, 0.0, -torch.inf).to(dtype)
            cached = length if self.cells is None else length + end - first
            requests.append(_Request(slice(first, end), _cells(pages, cached, page_size), seen, mask))
        return requests


def _cells(pages: Tensor, count: int, page_size: int) -> slice | Tensor:
    pages = pages[: max(1, -(-count // page_size))]
    if (pages.diff() == 1).all():
        start = int(pages[0]) * page_size
        return slice(start, start + count)
    return (pages[:, None] * page_size + torch.arange(page_size, device=pages.device)).flatten()[:count]


def _attend(q: Tensor, kv: Tensor, mask: Tensor | None) -> Tensor:
    k, v = kv.transpose(0, 1)[None].chunk(2, 1)
    return F.scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, mask, enable_gqa=True)[0].transpose(0, 1)
