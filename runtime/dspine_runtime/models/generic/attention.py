"""Our paged tree attention, as an attention function of Transformers.

The model runs a flat batch as if it were one sequence. Only the attention function knows which tokens belong together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from dspine_plugins.attention import AttentionMetadata, paged_attention
from dspine_plugins.attention_reference import Softmax
from dspine_plugins.rope import norm_rope_store

from .tracing import UnsupportedModel

IMPLEMENTATION = "dspine"
"""No mask function has this name, so Transformers builds no masks."""


@dataclass
class ForwardPass:
    """The state of one pass, which Transformers hands to each layer and to the attention function as `forward_pass`."""

    attn_metadata: AttentionMetadata
    kv_caches: Sequence[Any]
    windows: Sequence[int]
    target_layer_ids: Sequence[int]
    layer: int = 0  # The next layer to attend.
    aux_hidden_states: dict[int, Tensor] = field(default_factory=dict)
    _rotations: dict[int, Tensor] = field(default_factory=dict)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        """Write the next layer's keys and values to its KV cache, and attend. All are [tokens, heads, dim]."""
        kv_cache = self.kv_caches[self.layer]
        window = self.windows[self.layer]
        self.layer += 1
        _, heads, dim = q.shape
        shape = cache_shape(heads, k.shape[1], dim, kv_cache.shape[3] * kv_cache.shape[4])
        assert shape is not None
        cached_heads, cached_dim = shape
        kv_cache = kv_cache.view(*kv_cache.shape[:3], *shape)
        if (copies := cached_heads // k.shape[1]) > 1:
            k, v = (tensor[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for tensor in (k, v))
        qkv = torch.cat((q, k, v), 1).to(kv_cache.dtype)
        if cached_dim > dim:
            qkv = F.pad(qkv, (0, cached_dim - dim))
        if (slot_mapping := self.attn_metadata.slot_mapping) is not None:
            rotation = self._identity_rotation(qkv)
            qkv = norm_rope_store(qkv, rotation, None, None, kv_cache, slot_mapping, q_heads=heads, eps=0.0)
        return paged_attention(qkv, kv_cache, self.attn_metadata, window, softmax)[..., :dim]

    def _identity_rotation(self, qkv: Tensor) -> Tensor:
        """The model has applied its own RoPE, so the operator that writes to the cache must rotate by nothing."""
        num_tokens, _, dim = qkv.shape
        if dim not in self._rotations:
            self._rotations[dim] = qkv.new_zeros(num_tokens, 2, dim, dtype=torch.float32)
            self._rotations[dim][:, 0].fill_(1)
        return self._rotations[dim]


def cache_shape(heads: int, kv_heads: int, head_dim: int, slot_width: int) -> tuple[int, int] | None:
    """Return the KV heads and the head size with which a layer fills keys of `slot_width`, or None if it cannot.

    All layers have slots of one width. A narrower layer repeats its KV heads, or else pads each head with zeros.
    """
    for cached_heads in range(heads, 0, -kv_heads):
        cached_dim, remainder = divmod(slot_width, cached_heads)
        if heads % cached_heads == 0 and not remainder and cached_dim >= head_dim and cached_dim % 2 == 0:
            return cached_heads, cached_dim
    return None


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    forward_pass: ForwardPass,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """It takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim] and no weights."""
    if attention_mask is not None:
        raise UnsupportedModel("builds an attention mask of its own")
    sinks = None if s_aux is None else s_aux.float()
    softmax = Softmax(float(scaling or q.shape[-1] ** -0.5), float(softcap or 0), sinks)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
    return forward_pass.attend(q, k, v, softmax)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
