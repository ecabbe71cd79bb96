"""The product of one tile, which every GEMM kernel computes before its own epilogue.

M counts tokens, N output features and K input features. The weights are the left operand of each dot, because tensor
cores work best with at least 64 rows there, and `x` may have only one.

K is cut into splits that depend only on the weight's shape. Each split is summed from zero, and the splits are then
added in order. With few tokens a program takes one split, and with many it takes them all, which gives the same bits.
"""

import triton
import triton.language as tl

from .common import dot, load_tile, ordered_sum, store_tile
from .gemm_int4 import load_group_scales, multiply_int4_block
from .synchronization import finishes_last, prefetch, wait_for_inputs


@triton.jit
def multiply(
    inputs: tl.tuple, offs_n: tl.tensor, mask_n: tl.tensor, G: tl.constexpr, PDL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Compute the features `offs_n` of this program's tokens. G is a `GemmConfig`.

    Return the float32 tile [tokens, features], its tokens, and a mask of those that this program is to store.
    """
    x, weight, scales, squares, bias, partials, counters, m, eps = inputs
    offs_m = (tl.program_id(0) * G.block_m + tl.arange(0, G.block_m)).to(tl.int64)
    offs_n = offs_n.to(tl.int64)
    mask_m = offs_m < m
    if PDL and G.prefetch_bytes > 0:  # The first weights load while the kernel before this one ends.
        first = tl.where(mask_n, offs_n, 0) * G.k + tl.program_id(2) * G.split_k
        prefetch(weight + (first // 2 if G.int4 else first), G.prefetch_bytes)
    wait_for_inputs(PDL)

    if squares is not None:
        norm_factors = inverse_rms(squares, offs_m, mask_m, eps, G)
    if G.cublas:
        pointers = partials + offs_m[:, None] * G.n + offs_n[None, :]
        tile = tl.load(pointers, mask=mask_m[:, None] & mask_n[None, :], other=0.0).to(tl.float32)
    elif G.splits == 1 or G.parallel_splits:
        tile = tl.trans(multiply_split(x, weight, scales, offs_m, mask_m, offs_n, mask_n, tl.program_id(2), G))
        if G.parallel_splits:
            tile, mask_m = _add_splits(tile, partials, counters, m, offs_m, mask_m, G)
    else:
        total = tl.full((G.block_n, G.block_m), 0, tl.float32)
        for split in tl.range(G.splits, flatten=True):
            total += multiply_split(x, weight, scales, offs_m, mask_m, offs_n, mask_n, split, G)
        tile = tl.trans(total)

    tile = scale_features(tile, scales, offs_n, mask_n, G)
    if squares is not None:
        tile *= norm_factors[:, None]
    if bias is not None:
        tile += tl.load(bias + offs_n, mask=mask_n, other=0.0).to(tl.float32)[None, :]
    return tile, offs_m, mask_m


@triton.jit
def pair_rows(BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For an epilogue that takes features in pairs, return which pair each row of a tile is in, and which member.

    The members are eight rows apart, because a tensor core leaves those rows in the same thread.
    """
    rows = tl.arange(0, BLOCK_N)
    return rows // 16 * 8 + rows % 8, rows // 8 % 2


@triton.jit
def split_pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and the second members of the pairs of `pair_rows`, each as [tokens, pairs]."""
    M: tl.constexpr = tile.shape[0]
    N: tl.constexpr = tile.shape[1]
    first, second = tile.reshape(M, N // 16, 2, 8).permute(0, 1, 3, 2).split()
    return first.reshape(M, N // 2), second.reshape(M, N // 2)


@triton.jit
def multiply_split(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, offs_n: tl.tensor,
    mask_n: tl.tensor, split: tl.tensor, G: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the sums [features, tokens] over one split of K."""
    acc = tl.full((G.block_n, G.block_m), 0, tl.float32)
    for offset in range(0, G.split_k, G.block_k):
        start_k = split * G.split_k + offset
        if G.int4:
            acc = multiply_int4_block(x, weight, scales, offs_m, mask_m, offs_n, mask_n, start_k, acc, G)
        else:
            acc = _multiply_block(x, weight, scales, offs_m, mask_m, offs_n, mask_n, start_k, acc, G)
    return acc


@triton.jit
def _multiply_block(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, offs_n: tl.tensor,
    mask_n: tl.tensor, start_k: tl.tensor, acc: tl.tensor, G: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the products of one block of K to `acc`, for dense or 8-bit weights."""
    offs_k = start_k + tl.arange(0, G.block_k)
    x_t = tl.trans(load_tile(x, offs_m, mask_m, offs_k, G.k, G.k))
    w = load_tile(weight, offs_n, mask_n, offs_k, G.k, G.k)
    if G.scale_groups > 0:
        w = _bytes_to_float(w, G.fp8, G.native_fp8).to(x_t.dtype)
    if G.scale_groups > 1:
        scale = load_group_scales(scales, offs_n, mask_n, start_k, G)
        acc = tl.fma(dot(w, x_t, tl.zeros_like(acc)), scale[:, None], acc)
    else:
        acc = dot(w, x_t, acc)
    return acc


@triton.jit
def scale_features(
    tile: tl.tensor, scales: tl.tensor, offs_n: tl.tensor, mask_n: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Apply the scales of whole output features. `multiply_split` applies those of groups of inputs, and of int4."""
    if G.scale_groups == 1 and not G.int4:
        tile *= tl.load(scales + offs_n, mask=mask_n, other=0.0)[None, :]
    return tile


@triton.jit
def _add_splits(
    tile: tl.tensor, partials: tl.tensor, counters: tl.tensor, m: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor,
    G: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The last of a tile's programs to finish adds up all their splits. For the others, the mask is all false."""
    tile_partials = partials + tl.program_id(1) * G.splits * m * G.block_n
    columns = tl.arange(0, G.block_n)
    store_tile(tile_partials, tl.program_id(2) * m + offs_m, mask_m, columns, G.block_n, tile)
    mask_m &= finishes_last(counters + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), G.splits)
    total = tl.zeros_like(tile)
    for split in tl.range(G.splits, loop_unroll_factor=G.splits_at_once):
        total += load_tile(tile_partials, split * m + offs_m, mask_m, columns, G.block_n, G.block_n)
    return total, mask_m


@triton.jit
def inverse_rms(squares: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, eps: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Return the factor that finishes each token's deferred norm."""
    GROUPS: tl.constexpr = G.square_groups
    sums = tl.full((G.block_m, 16), 0, tl.float32)
    for start in tl.static_range(0, GROUPS, 16):
        sums += load_tile(squares, offs_m, mask_m, start + tl.arange(0, 16), GROUPS, GROUPS)
    return tl.rsqrt(ordered_sum(sums) / G.k + eps)


@triton.jit
def _bytes_to_float(bits: tl.tensor, FP8: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Convert int8 or FP8 (E4M3) weights to floating point, without their scales."""
    if not FP8:
        values = bits.to(tl.float32)
    elif NATIVE_FP8:
        values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # Shifted into the fields of a float16, the same bits mean 1/256 of the value, even for subnormals.
        half = (bits.to(tl.int32) << 7) & 0xBF80
        values = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values
