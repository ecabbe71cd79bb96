"""Self-attention layers."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from dspine_plugins.attention import AttentionMetadata, paged_attention
from dspine_plugins.gemm_rope import MAX_HEAD_DIM, linear_rope, linear_rope_store
from dspine_plugins.rope import norm_rope, norm_rope_store
from dspine_plugins.sigmoid_gate import sigmoid_gate

from .deferred import Normed, Projected
from .linear import frozen
from .weight_loader import WeightLoader


class ReadOnlyAttention(Protocol):
    """Attention that writes no keys or values to a cache. A drafter's blocks have one, and training has another."""

    def attend(self, qkv: Tensor, kv_cache: Tensor, window: int) -> Tensor: ...


Attention = AttentionMetadata | ReadOnlyAttention
"""Decides which tokens each token attends to."""


class SelfAttention(nn.Module):
    """Grouped-query attention with RoPE over a paged KV cache. It owns the projections and any query and key norms."""

    def __init__(self, weights: WeightLoader, window: int, reorder: Callable[[Tensor], Tensor] | None = None) -> None:
        """`window` is the sliding window, or 0 for full attention."""
        super().__init__()
        self.config = weights.config
        self.window = window
        self.qkv = weights.linear("q_proj", "k_proj", "v_proj", reorder=reorder)
        self.out = weights.linear("o_proj")
        self.q_norm = weights.norm("q_norm") if self.config.qk_norm else None
        self.k_norm = frozen(weights.norm("k_norm")[None]) if self.config.qk_norm else None

    def forward(self, x: Normed, rotation: Tensor, attn_metadata: Attention, kv_cache: Tensor) -> Projected:
        config = self.config
        if self.qkv.fused and config.head_dim <= MAX_HEAD_DIM:
            store = _where_to_store(attn_metadata, kv_cache)
            operator = linear_rope_store if store else linear_rope
            inputs = rotation, self.q_norm, self.k_norm, *store
            qkv = self.qkv.run_fused(operator, x, *inputs, q_heads=config.heads, eps=config.eps)
        else:
            qkv = self.rotate(self.qkv(x), rotation, attn_metadata, kv_cache)
        return self.out.defer(self.attend(qkv, attn_metadata, kv_cache))

    def rotate(self, qkv: Tensor, rotation: Tensor, attn_metadata: Attention, kv_cache: Tensor) -> Tensor:
        """Apply the norms and RoPE to the projection's result, and write to the KV cache if the pass does."""
        config = self.config
        qkv = qkv.view(qkv.shape[0], config.heads + 2 * config.kv_heads, config.head_dim)
        store = _where_to_store(attn_metadata, kv_cache)
        operator: Callable[..., Tensor] = norm_rope_store if store else norm_rope
        return operator(qkv, rotation, self.q_norm, self.k_norm, *store, q_heads=config.heads, eps=config.eps)

    def attend(self, qkv: Tensor, attn_metadata: Attention, kv_cache: Tensor) -> Tensor:
        if isinstance(attn_metadata, AttentionMetadata):
            return paged_attention(qkv, kv_cache, attn_metadata, self.window).flatten(1)
        return attn_metadata.attend(qkv, kv_cache, self.window).flatten(1)


class GatedAttention(SelfAttention):
    """Attention whose query projection also makes a sigmoid gate for the output, and whose RoPE may be partial.

    `norm_rope` pairs each channel with the one half a head away, while partial RoPE pairs channels within the first
    part of a head. So the channels of queries and keys are permuted at load time, which leaves the scores unchanged.
    """

    def __init__(self, weights: WeightLoader, window: int) -> None:
        heads = weights.config.heads
        kv_heads = weights.config.kv_heads
        head_dim = weights.config.head_dim
        order = _partial_rope_order(head_dim, len(weights.config.rope.frequencies))

        def reorder(matrix: Tensor) -> Tensor:
            """The checkpoint alternates query heads with their gates. This puts all the gates after the values."""
            q_and_gates, k, v = matrix.unflatten(0, (-1, head_dim)).split_with_sizes((2 * heads, kv_heads, kv_heads))
            return torch.cat((q_and_gates[0::2, order], k[:, order], v, q_and_gates[1::2])).flatten(0, 1)

        super().__init__(weights, window, reorder)
        self.q_norm = frozen(weights.norm("q_norm")[order])
        self.k_norm = frozen(weights.norm("k_norm")[None, order])
        self.split_sizes = (heads + 2 * kv_heads) * head_dim, heads * head_dim

    def forward(self, x: Normed, rotation: Tensor, attn_metadata: Attention, kv_cache: Tensor) -> Projected:
        qkv, gate = self.qkv(x).split_with_sizes(self.split_sizes, 1)
        qkv = self.rotate(qkv, rotation, attn_metadata, kv_cache)
        return self.out.defer(sigmoid_gate(self.attend(qkv, attn_metadata, kv_cache), gate))


def _where_to_store(attn_metadata: Attention, kv_cache: Tensor) -> tuple[Tensor, ...]:
    """Return the KV cache and the slot mapping, or nothing if the pass only reads the cache."""
    if isinstance(attn_metadata, AttentionMetadata) and attn_metadata.slot_mapping is not None:
        return kv_cache, attn_metadata.slot_mapping
    return ()


def _partial_rope_order(head_dim: int, pairs: int) -> list[int]:
    """Order a head's channels so that each half starts with one member of every rotating pair."""
    split = head_dim // 2 + pairs
    first_half = [*range(pairs), *range(2 * pairs, split)]
    second_half = [*range(pairs, 2 * pairs), *range(split, head_dim)]
    return first_half + second_half
