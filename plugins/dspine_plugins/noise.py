"""Gumbel noise as a pure function of (request key, position, token), shared by the target and the drafter."""

import torch
from torch import Tensor

# Odd multipliers with good avalanche, as signed 32-bit integers. All arithmetic wraps.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - (1 << 32))
LARGEST_UNIFORM = 1 - 2.0**-24


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16) & 0xFFFF) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * MULTIPLIERS[1]
    return bits ^ (bits >> 16) & 0xFFFF


def gumbel(keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """`keys` is [..., 2]. Without its last axis, it broadcasts with `positions` and `tokens`. All are int32."""
    offset = _scramble(_scramble(positions ^ keys[..., 0]) + keys[..., 1])
    stride = _scramble(offset ^ keys[..., 0]) | 1
    uniform = ((_scramble(tokens * stride + offset) & 0x7FFFFFFF) + 0.5) * 2.0**-31
    # Large noise comes from uniforms near 0, where float32 is finest, so rare tokens keep their true chance.
    return -(-torch.log1p(-uniform.clamp(max=LARGEST_UNIFORM))).log()
