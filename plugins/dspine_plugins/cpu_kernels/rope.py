"""The CPU kernel of `norm_rope` and `norm_rope_store`. A task is one token."""

from collections.abc import Sequence
from typing import Any

import torch
from numba import int64
from torch import Tensor

from .bfloat16 import are_floats, computes_in_float32, narrow
from .intrinsics import floats, fma, inline, ints
from .norm import normalize
from .rows import copy
from .threads import NUM_TOKENS, Kernel, as_float, float_argument, next_task, take_arguments


@inline
def _rotate(head: int, rotation: int, head_dim: int) -> None:
    """Rotate each channel with the one half a head away, in place."""
    half = head_dim // 2
    first = floats(head)
    second = floats(head + 4 * half)
    cos = floats(rotation)
    sin = floats(rotation + 4 * head_dim)
    for index in range(half):
        a = first[index]
        b = second[index]
        first[index] = fma(b, sin[index], a * cos[index])
        second[index] = fma(a, sin[half + index], b * cos[half + index])


@Kernel
def _norm_rope(arguments: Any) -> None:
    others = take_arguments(arguments, 14)
    qkv, rotation, q_norm, k_norm, kv_cache, slots, output = others[:7]
    q_heads, kv_heads, head_dim, heads_per_k_norm, page_size, cache_element_bytes, eps = others[7:]
    num_tokens = arguments[NUM_TOKENS]
    slot_mapping = ints(slots)

    head_bytes = 4 * head_dim
    heads = q_heads + 2 * kv_heads
    token = next_task(arguments)
    while token < num_tokens:
        out = output + token * heads * head_bytes
        copy(qkv + token * heads * head_bytes, out, heads * head_dim)
        for head in range(q_heads + kv_heads):
            values = out + head * head_bytes
            if q_norm:
                weight = q_norm if head < q_heads else k_norm + (head - q_heads) // heads_per_k_norm * head_bytes
                normalize(values, weight, values, head_dim, as_float(eps))
            _rotate(values, rotation + token * 2 * head_bytes, head_dim)
        if kv_cache and slot_mapping[token] >= page_size:  # Padding has a slot in page 0, and writes nothing.
            slot_size = 2 * kv_heads * head_dim
            slot = kv_cache + int64(slot_mapping[token]) * slot_size * cache_element_bytes
            if cache_element_bytes == 2:
                narrow(out + q_heads * head_bytes, slot, slot_size)
            else:
                copy(out + q_heads * head_bytes, slot, slot_size)
        token = next_task(arguments)


def accepts(inputs: Sequence[Any]) -> bool:
    has_every_rotation = inputs[1].shape[0] == inputs[0].shape[0]
    return are_floats(*inputs[:5]) and has_every_rotation and (len(inputs) == 4 or inputs[5].dtype is torch.int32)


@computes_in_float32(except_inputs=[4])
def launch(
    inputs: Sequence[Any], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, q_heads: int, eps: float
) -> None:
    qkv, rotation, q_norm, k_norm = inputs[:4]
    num_tokens, heads, head_dim = qkv.shape
    kv_heads = (heads - q_heads) // 2
    normalizes = q_norm is not None and k_norm is not None
    stores = len(inputs) > 4
    _norm_rope.run(
        qkv.data_ptr(),
        rotation.data_ptr(),
        q_norm.data_ptr() if normalizes else 0,
        k_norm.data_ptr() if normalizes else 0,
        inputs[4].data_ptr() if stores else 0,
        inputs[5].data_ptr() if stores else 0,
        outputs[0].data_ptr(),
        q_heads,
        kv_heads,
        head_dim,
        kv_heads // k_norm.shape[0] if normalizes else 1,
        inputs[4].shape[1] if stores else 0,
        inputs[4].element_size() if stores else 0,
        float_argument(eps),
        num_tokens=num_tokens,
        work_per_token=heads * head_dim,
    )
