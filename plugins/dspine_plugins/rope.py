"""The per-head norm and rotary embedding of a merged QKV projection, alone or fused with the KV cache write."""

import torch
from torch import Tensor

from .norm import rms_norm
from .operator import like_first, operator
from .pack import NULL_PAGE


@operator(shapes=like_first, plugin="NormRope")
def norm_rope(
    qkv: Tensor, rotation: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, *, q_heads: int, eps: float
) -> Tensor:
    """Normalise and rotate the queries and keys of `qkv`. The values pass through unchanged.

    qkv       [tokens, heads, dim] holds `q_heads` queries (there may be none), then the keys, then as many values.
    rotation  [tokens, 2, dim] (float32) holds the cosines, and then the sines with their first half negated.
    q_norm    [dim] is None, like `k_norm`, in a model that has no per-head norm.
    k_norm    [layers, dim] has several weights when the keys of several layers lie side by side in `qkv`.
    """
    _, heads, dim = qkv.shape
    kv_heads = (heads - q_heads) // 2
    qk, v = qkv.split_with_sizes((q_heads + kv_heads, kv_heads), 1)
    qk = qk.float()
    if q_norm is not None and k_norm is not None:
        weight = torch.cat((q_norm.expand(q_heads, dim), k_norm.repeat_interleave(kv_heads // len(k_norm), 0)))
        qk = rms_norm.reference(qk, torch.ones(dim, device=qkv.device), eps=eps) * weight
    cos, sin = rotation.chunk(2, 1)
    qk = torch.addcmul(qk * cos, qk.roll(dim // 2, -1), sin)
    return torch.cat((qk.to(qkv.dtype), v), 1)


@operator(shapes=like_first, mutates=("kv_cache",))
def norm_rope_store(
    qkv: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    *,
    q_heads: int,
    eps: float,
) -> Tensor:
    """Apply `norm_rope`, and write each token's keys and values to `kv_cache` [pages, page size, 2, kv heads, dim].

    `slot_mapping` gives each token's KV slot, which is page * page size + offset. The null page is never written.
    """
    qkv = norm_rope.reference(qkv, rotation, q_norm, k_norm, q_heads=q_heads, eps=eps)
    write_kv(qkv[:, q_heads:], kv_cache, slot_mapping)
    return qkv


def write_kv(kv: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Write `kv` [tokens, 2 * kv heads, dim] to its slots, except for those in the null page."""
    kv_by_slot = kv_cache.view(-1, *kv.shape[1:])
    is_padding = (slot_mapping // kv_cache.shape[1] == NULL_PAGE).view(-1, 1, 1)
    # Padding writes back what is already there, because leaving it out would synchronise with the host.
    kv = torch.where(is_padding, kv_by_slot.index_select(0, slot_mapping), kv)
    kv_by_slot.index_put_((slot_mapping,), kv)
