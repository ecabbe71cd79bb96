"""One step of the GEMM's main loop for the 4-bit weights of `int4.py`, which are dequantised in registers."""

import triton
import triton.language as tl

from .. import int4
from .common import dot, load_tile

_HALF_BLOCK = tl.constexpr(int4.INT4_BLOCK // 2)
_MASK = tl.constexpr(int4.INT4_MASK)
_SCALE_MASK = tl.constexpr(~int4.INT4_MASK)
_TWO_TO_THE_23 = tl.constexpr(0x4B000000)  # The lowest bit of this float32 counts ones.


@triton.jit
def multiply_int4_block(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, offs_n: tl.tensor,
    mask_n: tl.tensor, start_k: tl.tensor, acc: tl.tensor, G: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the products of one block of K to `acc`: first those of the low nibbles, and then those of the high ones."""
    BYTES: tl.constexpr = G.block_k // 2
    offs_byte = tl.arange(0, BYTES)
    start_byte = tl.multiple_of(start_k // 2, _HALF_BLOCK)
    packed = load_tile(weight, offs_n, mask_n, start_byte + offs_byte, G.k // 2, G.k // 2).to(tl.int32)
    scale_bits = _load_scales(scales, offs_n, mask_n, start_k, G)
    scale = (scale_bits & _SCALE_MASK).to(tl.float32, bitcast=True)
    zero_point = _biased_float(scale_bits)
    offs_low = start_k + offs_byte // _HALF_BLOCK * (2 * _HALF_BLOCK) + offs_byte % _HALF_BLOCK
    for nibble in tl.static_range(2):
        x_t = tl.trans(load_tile(x, offs_m, mask_m, offs_low + nibble * _HALF_BLOCK, G.k, G.k))
        w = (_biased_float(packed >> 4 * nibble) - zero_point) * scale
        acc = dot(w.to(x_t.dtype), x_t, acc)
    return acc


@triton.jit
def _load_scales(
    scales: tl.tensor, offs_n: tl.tensor, mask_n: tl.tensor, start_k: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Return the bits of the scales, in a shape that broadcasts to the block's bytes [features, bytes]."""
    PARTS: tl.constexpr = G.groups_per_block
    PART_K: tl.constexpr = G.block_k // PARTS
    parts = tl.arange(0, G.block_k // 2)[None, :] // (PART_K // 2)
    tile = load_group_scales(scales, offs_n, mask_n, start_k, G)[:, None]
    for part in tl.static_range(1, PARTS):
        column = load_group_scales(scales, offs_n, mask_n, start_k + part * PART_K, G)[:, None]
        tile = tl.where(parts == part, column, tile)
    return tile.to(tl.int32, bitcast=True)


@triton.jit
def load_group_scales(
    scales: tl.tensor, offs_n: tl.tensor, mask_n: tl.tensor, input_index: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Return each feature's scale for the group that holds one input. FP8 and int8 weights use this too."""
    group = tl.minimum(input_index // (G.k // G.scale_groups), G.scale_groups - 1)
    return tl.load(scales + offs_n * G.scale_groups + group, mask=mask_n, other=0.0)


@triton.jit
def _biased_float(bits: tl.tensor) -> tl.tensor:
    """Return 2 ** 23 plus the lowest four bits, which avoids a GPU's slow conversion from integers."""
    return (bits & _MASK | _TWO_TO_THE_23).to(tl.float32, bitcast=True)
