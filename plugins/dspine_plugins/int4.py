"""The format of 4-bit weights. A weight is `(value - zero point) * scale`, where the first two run from 0 to 15.

Each 16 bytes of a row hold a block of 32 values: the first 16 in the low nibbles, and the others in the high nibbles.
So masking or shifting adjacent bytes gives adjacent inputs' values.

A group of whole blocks shares a scale and a zero point. The zero point replaces the lowest four bits of the float32
scale. Those bits are zero in a scale that was published in 16 bits, so such a scale stays exact.
"""

import math

import torch
from torch import Tensor

INT4_BLOCK = 32
INT4_MASK = 0xF
_LARGEST_GROUP = 128


def pack_int4(values: Tensor, scales: Tensor, zero_points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `weight` and `scales` of `gemm.linear`, from uint8 `values` [outputs, inputs] and their groups'."""
    low, high = values.unflatten(1, (-1, 2, INT4_BLOCK // 2)).unbind(2)
    packed = (low | high << 4).flatten(1).contiguous()
    scale_bits = scales.float().contiguous().view(torch.int32) & ~INT4_MASK | zero_points.int()
    return packed.view(torch.int32), scale_bits.contiguous().view(torch.float32)


def default_group_size(inputs: int) -> int:
    """Return the group size of `quantize_int4` for a weight with this many inputs."""
    return math.gcd(inputs, _LARGEST_GROUP)


def quantize_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round each group to the nearest of 16 levels, which span its weights and include zero."""
    groups = weight.float().unflatten(1, (-1, default_group_size(weight.shape[1])))
    lowest = groups.amin(2, keepdim=True).clamp(max=0)
    highest = groups.amax(2, keepdim=True).clamp(min=0)
    scales = (highest - lowest).clamp(min=1e-30) / INT4_MASK
    zero_points = (-lowest / scales).round()
    values = (groups / scales).round_().add_(zero_points).clamp_(0, INT4_MASK)
    return pack_int4(values.flatten(1).to(torch.uint8), scales[..., 0], zero_points[..., 0])


def dequantize_int4(packed_weight: Tensor, scales: Tensor) -> Tensor:
    """Return the float32 weight matrix."""
    blocks = packed_weight.view(torch.uint8).unflatten(1, (-1, INT4_BLOCK // 2))
    values = torch.cat((blocks & INT4_MASK, blocks >> 4), 2).float()
    scale_bits = scales.view(torch.int32)[..., None]
    groups = values.view(*scales.shape, -1).sub_(scale_bits & INT4_MASK)
    return groups.mul_((scale_bits & ~INT4_MASK).view(torch.float32)).flatten(1)
