"""Choosing the tiles of a GEMM kernel, and launching it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from ..gemm import TILINGS, TOKEN_COUNTS, Tiling, is_int4
from ..launching import Launchable, architecture
from .common import block_size
from .synchronization import arrival_counters

_FEW_TOKENS = TOKEN_COUNTS[-1]
"""Up to this many tokens, a GEMM's time goes on reading the weights, and each split of K has a program of its own."""
_FEATURES_TO_FILL_A_GPU = 16384
"""A weight with fewer output features than this gets split-K, so that every multiprocessor has a program."""
_NARROW_FEATURES = 512  # A weight with so few, such as a router's, gets more programs from smaller tiles of tokens.
_MOST_SPLITS = 8
_SHORTEST_SPLIT = 512
_LARGEST_BLOCK_K = 128  # It is also the number of inputs that share a scale.
_PREFETCH_BYTES = 32 << 10  # For each program. An H100 reads this in about the time between two kernels.
_SHARED_KIB = {80: 160, 90: 192, 100: 192}  # By compute capability, the most that a pipeline takes.
_LEAST_SHARED_KIB = 96


@dataclass(frozen=True)
class GemmConfig:
    """What a GEMM kernel is specialised for."""

    n: int
    k: int
    scale_groups: int  # The scales of each output feature. Dense weights have none.
    square_groups: int
    int4: bool
    groups_per_block: int  # The scales that each output feature of int4 weights needs for one block of K.
    fp8: bool
    native_fp8: bool
    cublas: bool
    splits: int
    split_k: int  # The input features in each split.
    parallel_splits: bool
    splits_at_once: int  # The registers hold this many splits' tiles while they are added up.
    block_m: int
    block_n: int
    block_k: int
    prefetch_bytes: int  # For each row of the weights.


def scratch(inputs: Sequence[Tensor], *, tiling: int, **_: float) -> list[tuple[int, torch.dtype]]:
    x, weight = inputs[:2]
    m = x.shape[:-1].numel()
    if TILINGS[tiling].cublas:
        return [(m * len(weight), x.dtype)]
    splits = _count_splits(len(weight), x.shape[-1], TILINGS[tiling])
    padded_n = 2 * len(weight) + 256  # Up to half of each tile may be padding, and nearly all of the last.
    return [(1 if splits == 1 else splits * min(m, _FEW_TOKENS) * padded_n, torch.float32)]


def launch_gemm(
    kernel: Launchable,
    x: Tensor,
    weight: Tensor,
    optional: Sequence[Tensor | None],
    workspace: Sequence[Tensor],
    epilogue: Sequence[Any],
    *,
    eps: float,
    fp8: bool,
    tiling: int,
    head_dim: int = 0,
) -> None:
    """Launch `kernel`, whose arguments are the `inputs` of `multiply`, then `epilogue`, and then a `GemmConfig`.

    `optional` holds the scales, the squares and the bias, as far as they are given. With a `head_dim`, each program
    computes one head.
    """
    scales, squares, bias = (*optional, None, None, None)[:3]
    if scales is not None:
        weight = weight.view(torch.int8)
    m = x.shape[:-1].numel()
    config, num_stages = configure(m, x, weight, scales, squares, fp8, TILINGS[tiling], head_dim)
    if config.cublas:
        torch.mm(x.view(m, -1), weight.T, out=workspace[0].view(m, -1))
    tiles_n = triton.cdiv(config.n, head_dim or config.block_n)
    grid = triton.cdiv(m, config.block_m), tiles_n, config.splits if config.parallel_splits else 1
    num_warps = 8 if config.block_n > 64 else 4
    # Two small programs must fit a multiprocessor's registers, or the last few would wait for a second wave.
    is_small = config.block_m <= 64 and config.scale_groups <= 1 and not config.int4 and x.element_size() == 2
    kernel[grid](
        x, weight, scales, squares, bias, *workspace, arrival_counters(x.device), m, eps, *epilogue, config,
        num_warps=num_warps, num_stages=num_stages, maxnreg=128 if is_small and num_warps == 8 else 255,
    )  # fmt: skip


def _count_splits(n: int, k: int, tiling: Tiling) -> int:
    if tiling.cublas:
        return 1
    wanted = tiling.splits or triton.next_power_of_2(triton.cdiv(_FEATURES_TO_FILL_A_GPU, n))
    return max(min(wanted, _MOST_SPLITS, k // _SHORTEST_SPLIT), 1)


def configure(
    m: int, x: Tensor, weight: Tensor, scales: Tensor | None, squares: Tensor | None, fp8: bool,
    tiling: Tiling, head_dim: int = 0,
) -> tuple[GemmConfig, int]:  # fmt: skip
    """Return the kernel's configuration for `m` tokens like those of `x`, and the number of stages in its pipeline."""
    n = weight.shape[-2]
    k = x.shape[-1]
    row_bytes = weight.shape[-1] * weight.element_size()
    int4 = is_int4(weight, k)
    scale_groups = 0 if scales is None else scales.shape[-1]
    has_groups = scale_groups > 1 or int4
    is_float32 = x.dtype == torch.float32
    has_few_tokens = m <= _FEW_TOKENS
    splits = _count_splits(n, k, tiling)
    split_k = k if splits == 1 else triton.cdiv(k, splits * _LARGEST_BLOCK_K) * _LARGEST_BLOCK_K

    # Float32 operands, scales for groups of inputs, and splits each take registers that a larger tile would need.
    is_simple = not is_float32 and not has_groups
    block_m = block_size(m, 128 if is_simple and n > _NARROW_FEATURES else 64)
    block_n = tiling.block_n or (64 if m <= 32 else 128 if has_few_tokens else 256)
    block_n = min(block_n, 256 if is_simple and splits == 1 and architecture() == 90 else 128)
    if splits > 1 and not has_few_tokens:
        block_n = 128
    if head_dim:
        block_n = block_size(head_dim)

    shared_kib = tiling.shared_kib or (96 if has_few_tokens else 192)
    shared_bytes = 1024 * min(shared_kib, _SHARED_KIB.get(architecture(), _LEAST_SHARED_KIB))
    bytes_per_k = block_n * weight.element_size() + block_m * x.element_size()
    # Scales for groups are applied once for each block of K, so then its size must not depend on the tiling.
    takes_largest = has_groups or 4 * _LARGEST_BLOCK_K * bytes_per_k <= shared_bytes
    block_k = block_size(k, 32 if is_float32 else _LARGEST_BLOCK_K if takes_largest else 64)
    num_stages = min(max(shared_bytes // (block_k * bytes_per_k), 2), 6)

    last_split_bytes = max(k - (splits - 1) * split_k, 0) * row_bytes // k
    is_aligned = weight.data_ptr() % 16 == 0 and last_split_bytes % 16 == 0
    prefetches = has_few_tokens and is_aligned and not tiling.cublas
    config = GemmConfig(
        n=n,
        k=k,
        scale_groups=scale_groups,
        square_groups=0 if squares is None else squares.shape[-1],
        int4=int4,
        groups_per_block=block_k // math.gcd(k // scale_groups, block_k) if scale_groups > 1 else 1,
        fp8=fp8,
        native_fp8=architecture() >= 89,
        cublas=tiling.cublas,
        splits=splits,
        split_k=split_k,
        parallel_splits=splits > 1 and has_few_tokens,
        splits_at_once=4 if block_m <= 32 else 2 if block_m == 64 else 1,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        prefetch_bytes=min(_PREFETCH_BYTES // block_n, last_split_bytes) if prefetches else 0,
    )
    return config, num_stages
