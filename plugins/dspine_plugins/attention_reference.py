"""The PyTorch reference of `tree_attention`, which is also what serves on the CPU.

It sorts the requests into groups, gathers each group's keys and values from their pages, and calls PyTorch's attention
once for each group.
"""

import itertools
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from .attention import AttentionMetadata

_MAX_GROUP_KEYS = 2048
"""A group of several requests has at most this many keys in all, so that they stay in the CPU's cache."""


class Softmax(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float = 0.0  # This multiplies each product. 0 stands for the inverse root of the head's size.
    soft_cap: float = 0.0  # A score s becomes `soft_cap * tanh(s / soft_cap)`. 0 means no cap.
    sinks: Tensor | None = None  # [query heads] (float32) holds the score of one more key, whose value is zero.


PLAIN_SOFTMAX = Softmax()


class _Group(NamedTuple):
    """Requests that have the same number of tokens in this pass, and attend in one call.

    For a single request, a slice replaces consecutive indices, which saves a copy.
    """

    token_indices: slice | Tensor  # [requests, queries]
    kv_slots: slice | Tensor  # [requests, keys that are read from the KV cache]
    visible: Tensor  # [requests, queries, keys]
    mask: Tensor | None  # This is `visible` as an additive mask, or None if every key is visible.


_groups: "WeakKeyDictionary[AttentionMetadata, dict[int, list[_Group]]]" = WeakKeyDictionary()
"""The groups of each forward pass, by window size. The first layer makes them, and they go with the metadata."""


def reference_attention(
    qkv: Tensor, kv_cache: Tensor, metadata: "AttentionMetadata", window: int, softmax: Softmax = PLAIN_SOFTMAX
) -> Tensor:
    num_tokens, num_heads, dim = qkv.shape
    num_q_heads = num_heads - 2 * kv_cache.shape[3]
    groups_by_window = _groups.setdefault(metadata, {})
    if window not in groups_by_window:
        groups_by_window[window] = _make_groups(metadata, kv_cache.shape[1], window, qkv.dtype)
    groups = groups_by_window[window]

    kv_by_slot = kv_cache.flatten(0, 1).flatten(1, 2)
    group_outputs = []
    for group in groups:
        group_qkv = _take(qkv, group.token_indices)
        q = group_qkv[:, :, :num_q_heads]
        kv = _take(kv_by_slot, group.kv_slots)
        if metadata.slot_mapping is None:
            kv = torch.cat((kv, group_qkv[:, :, num_q_heads:]), 1)
        output = _attend(q, kv, group.mask, softmax)
        if q.shape[1] > 1 and not metadata.prefill and output.sum().isnan():
            _attend_one_by_one(q, kv, group.visible, softmax, output)
        group_outputs.append(output.flatten(0, 1))

    if len(groups) == 1 and groups[0].token_indices == slice(0, num_tokens):
        return group_outputs[0].contiguous()
    out = qkv.new_zeros(num_tokens, num_q_heads, dim)
    for group, output in zip(groups, group_outputs):
        indices = group.token_indices
        out[indices if isinstance(indices, slice) else indices.flatten()] = output
    return out


def _attend(q: Tensor, kv: Tensor, mask: Tensor | None, softmax: Softmax) -> Tensor:
    k, v = kv.transpose(1, 2).chunk(2, 1)
    if softmax.soft_cap or softmax.sinks is not None:
        return _attend_explicitly(q, k, v, mask, softmax)
    attend = partial(F.scaled_dot_product_attention, scale=softmax.scale or None)
    if q.shape[1] == 1:
        # Passing the query heads of one KV head as a sequence of queries is four times as fast in bfloat16.
        heads_as_queries = q[:, 0].unflatten(1, (k.shape[1], -1))
        return attend(heads_as_queries, k, v, mask).reshape(q.shape)
    return attend(q.transpose(1, 2), k, v, mask, enable_gqa=True).transpose(1, 2)


def _attend_explicitly(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, softmax: Softmax) -> Tensor:
    """PyTorch's fused attention has neither a soft cap nor sinks."""
    _, _, heads, dim = q.shape
    k, v = (tensor.float().repeat_interleave(heads // tensor.shape[1], 1) for tensor in (k, v))
    scores = q.transpose(1, 2).float() @ k.mT * (softmax.scale or dim**-0.5)
    if softmax.soft_cap:
        scores = softmax.soft_cap * (scores / softmax.soft_cap).tanh()
    if mask is not None:
        scores = scores + mask
    log_total = scores.logsumexp(-1, keepdim=True)
    if softmax.sinks is not None:
        log_total = log_total.logaddexp(softmax.sinks[:, None, None])
    return ((scores - log_total).exp() @ v).transpose(1, 2).to(q.dtype)


def _attend_one_by_one(q: Tensor, kv: Tensor, visible: Tensor, softmax: Softmax, output: Tensor) -> None:
    """Recompute each query from its visible keys alone, because an additive mask lets a hidden key's NaN through."""
    for request, query in itertools.product(range(q.shape[0]), range(q.shape[1])):
        visible_kv = kv[None, request, visible[request, query]]
        output[request, query] = _attend(q[None, request, None, query], visible_kv, None, softmax)


def _make_groups(metadata: "AttentionMetadata", page_size: int, window: int, dtype: torch.dtype) -> list[_Group]:
    query_lens = metadata.query_ranges.diff().flatten().tolist()
    context_lens = metadata.context_lens.tolist()
    members: list[list[int]] = []
    for query_len, context_len, request in sorted(zip(query_lens, context_lens, itertools.count())):
        if query_len == 0:
            continue
        same_query_len = members and query_len == query_lens[members[-1][0]]
        if same_query_len and (len(members[-1]) + 1) * (context_len + query_len) <= _MAX_GROUP_KEYS:
            members[-1].append(request)
        else:
            members.append([request])
    return [
        _make_group(metadata, requests, query_lens[requests[0]], context_lens[requests[-1]], page_size, window, dtype)
        for requests in members
    ]


def _make_group(
    metadata: "AttentionMetadata",
    requests: list[int],
    query_len: int,
    max_context_len: int,
    page_size: int,
    window: int,
    dtype: torch.dtype,
) -> _Group:
    """Shorter contexts are padded at the front with their first KV slot, so that the new keys always come last."""
    if window:
        # Pages that have left the window may belong to another request by now, and must not be read.
        max_context_len = min(max_context_len, window - 1)
    arange = partial(torch.arange, dtype=torch.int32, device=metadata.dfs_ranges.device)
    token_indices = metadata.query_ranges[requests, :1] + arange(query_len)
    # A key's offset counts from the start of its request's KV cache, and is negative in the padding.
    key_offsets = arange(max_context_len + query_len) - max_context_len + metadata.context_lens[requests, None]
    context_offsets = key_offsets[:, :max_context_len]

    enter, leave = metadata.dfs_ranges[token_indices].unbind(-1)
    is_ancestor = (enter[:, None] <= enter[..., None]) & (enter[..., None] < leave[:, None])
    in_context = (context_offsets[:, None] >= 0).expand(-1, query_len, -1)
    visible = torch.cat((in_context, is_ancestor), -1)
    if window:
        positions = metadata.positions[token_indices]
        key_positions = torch.cat((context_offsets, positions), 1)
        visible &= key_positions[:, None] > positions[..., None] - window
    mask = None if visible.all() else torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]

    cached_offsets = context_offsets if metadata.slot_mapping is None else key_offsets
    cached_offsets = cached_offsets.clamp(min=0)
    pages = metadata.page_table[requests].gather(1, (cached_offsets // page_size).long())
    kv_slots = pages * page_size + cached_offsets % page_size
    return _Group(_slice_if_consecutive(token_indices), _slice_if_consecutive(kv_slots), visible, mask)


def _slice_if_consecutive(indices: Tensor) -> slice | Tensor:
    if len(indices) > 1 or not indices.numel() or (indices.diff() != 1).any():
        return indices
    return slice(int(indices[0, 0]), int(indices[0, -1]) + 1)


def _take(tensor: Tensor, index: slice | Tensor) -> Tensor:
    if isinstance(index, slice):
        return tensor[None, index]
    return tensor.index_select(0, index.flatten()).unflatten(0, index.shape)
