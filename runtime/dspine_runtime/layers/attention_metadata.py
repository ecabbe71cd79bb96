"""Building `AttentionMetadata`, which tells attention where each token of a forward pass belongs.

A pass holds one of three things for each request: a chunk of a prompt, a draft tree, or a drafter's block.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from dspine_plugins.attention import AttentionMetadata, paged_attention
from dspine_plugins.block_attention import block_attention, block_metadata
from dspine_plugins.operator import is_traced
from dspine_plugins.pack import pack_trees
from dspine_runtime.utils.device import upload


class PackedTrees(NamedTuple):
    """The nodes of several trees, laid back to back. Each tensor is [tokens]."""

    tokens: Tensor
    parents: Tensor  # The index of each node's parent. A root is its own parent.
    token_to_req: Tensor
    slot_mapping: Tensor
    attn_metadata: AttentionMetadata


def lay_out_chunks(context_lens: ArrayLike, query_lens: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `query_ranges`, `positions` and `dfs_ranges` of a prefill pass."""
    starts = np.asarray(context_lens)
    sizes = np.asarray(query_lens)
    query_ends = sizes.cumsum()
    positions = np.concatenate([np.arange(start, start + size) for start, size in zip(starts, sizes)])
    # A chunk is a tree with no branches. A depth-first walk enters its tokens in order, and leaves all at its end.
    dfs_ranges = np.stack((positions, (starts + sizes).repeat(sizes)), 1)
    return np.stack((query_ends - sizes, query_ends), 1), positions, dfs_ranges


def prefill_metadata(
    page_table: Tensor, context_lens: ArrayLike, query_lens: ArrayLike, *, page_size: int | None = None
) -> AttentionMetadata:
    """Describe a prefill, in which each request has new tokens after its cached context, and attends causally.

    With a `page_size`, the new keys and values are written to the KV cache. Without one, the cache is only read.
    """
    to_device = partial(upload, device=page_table.device)
    query_ranges, host_positions, dfs_ranges = lay_out_chunks(context_lens, query_lens)
    positions = to_device(host_positions)

    slot_mapping = None
    if page_size:
        table_rows = to_device(np.arange(len(query_ranges)).repeat(np.asarray(query_lens)))
        slot_mapping = page_table[table_rows, positions // page_size] * page_size + positions % page_size
    return AttentionMetadata(
        page_table,
        to_device(context_lens),
        to_device(query_ranges),
        positions,
        to_device(dfs_ranges),
        prefill=True,
        slot_mapping=slot_mapping,
    )


def tree_metadata(
    tokens: Tensor,
    parents: Tensor,
    sizes: Tensor,
    context_lens: Tensor,
    req_indices: Tensor,
    page_table: Tensor,
    *,
    num_tokens: int,
    page_size: int,
) -> PackedTrees:
    """Pack the first `sizes` nodes of each tree [requests, nodes] on the device, and pad to `num_tokens`.

    Each node attends to its request's context and to its own ancestors.
    """
    packed_tokens, packed_parents, positions, token_to_req, slot_mapping, dfs_ranges, query_ranges = pack_trees(
        tokens, parents, sizes, context_lens, req_indices, page_table, num_tokens=num_tokens, page_size=page_size
    )
    metadata = AttentionMetadata(
        page_table, context_lens, query_ranges, positions, dfs_ranges, slot_mapping=slot_mapping, nodes=tokens.shape[1]
    )
    return PackedTrees(packed_tokens, packed_parents, token_to_req, slot_mapping, metadata)


class DraftBlocks:
    """Attention from one draft block after each request's context. Unless `causal`, a token sees its whole block."""

    def __init__(self, page_table: Tensor, context_lens: Tensor, block_size: int, *, causal: bool) -> None:
        self._tensors = page_table, context_lens
        self._causal = causal
        self._as_trees = None
        if context_lens.is_cpu and not is_traced(context_lens):  # The CPU's one attention kernel takes trees.
            self._as_trees = block_metadata(page_table, context_lens, block_size, causal=causal)

    def attend(self, qkv: Tensor, kv_cache: Tensor, window: int) -> Tensor:
        if self._as_trees:
            return paged_attention(qkv, kv_cache, self._as_trees, window)
        return block_attention(qkv, kv_cache, *self._tensors, window=window, causal=self._causal)
