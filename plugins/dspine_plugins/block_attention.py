"""Paged attention from a block drafter's blocks. They all have one size, so the kernel needs no more metadata."""

import torch
from torch import Tensor

from .attention import AttentionMetadata, attention_shape
from .attention_reference import reference_attention
from .operator import operator


@operator(shapes=attention_shape, plugin="BlockAttention")
def block_attention(
    qkv: Tensor, kv_cache: Tensor, page_table: Tensor, context_lens: Tensor, *, window: int, causal: bool
) -> Tensor:
    """Do as `tree_attention` does, for one block after each request's context.

    Unless `causal`, every token sees its whole block.
    """
    metadata = block_metadata(page_table, context_lens, len(qkv) // len(page_table), causal=causal)
    return reference_attention(qkv, kv_cache, metadata, window)


def block_metadata(page_table: Tensor, context_lens: Tensor, block_size: int, *, causal: bool) -> AttentionMetadata:
    """Describe the blocks as trees, which is the form that the reference and the CPU kernel take."""
    device = context_lens.device
    offsets = torch.arange(block_size, dtype=torch.int32, device=device)
    query_starts = torch.arange(context_lens.shape[0], dtype=torch.int32, device=device) * block_size
    query_ranges = torch.stack((query_starts, query_starts + block_size), 1)
    positions = context_lens[:, None] + offsets
    block_start = context_lens[:, None].expand(-1, block_size)
    dfs_ranges = torch.stack((positions if causal else block_start, block_start + block_size), -1)
    return AttentionMetadata(page_table, context_lens, query_ranges, positions.flatten(), dfs_ranges.flatten(0, 1))
