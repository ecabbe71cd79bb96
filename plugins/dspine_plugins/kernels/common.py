"""Device functions and launch helpers that several kernels use."""

import triton
import triton.language as tl

from .. import injection, noise
from ..sample import SamplingMetadata

_MULTIPLIER_A = tl.constexpr(noise.MULTIPLIERS[0])
_MULTIPLIER_B = tl.constexpr(noise.MULTIPLIERS[1])
_LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)
_SAMPLING_FIELDS = tl.constexpr(len(SamplingMetadata._fields))
_TINY = tl.constexpr(injection.TINY)
INF = tl.constexpr(float("inf"))
BLOCK_REQUESTS = tl.constexpr(64)
"""Kernels scan the requests this many at a time, so that one compilation serves a batch of any size."""


def block_size(size: int, limit: int = 1 << 30) -> int:
    """Return the power of two that covers `size`, but at most `limit`, and at least the 16 that `tl.dot` needs."""
    return max(16, min(limit, triton.next_power_of_2(size)))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + a @ b. Float32 operands are multiplied at full precision.

    The inner axis is added to `acc` in order, 16 elements at a time, so the sizes of the tiles change no bit.
    """
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def ordered_sum(x: tl.tensor, NEIGHBORS: tl.constexpr = 1 << 30) -> tl.tensor:
    """Sum each row of a matrix in one fixed order. The order of `tl.sum` depends on the layout that Triton chooses.

    The two halves of a row are added until NEIGHBORS columns are left, and then neighbouring columns are.
    """
    ROWS: tl.constexpr = x.shape[0]
    LEVELS: tl.constexpr = _log2(x.shape[1])
    # The rows go last, or else Triton would pass the sums' layout on to a tile that they scale, and spill that tile.
    x = tl.trans(x).reshape([2] * LEVELS + [ROWS])
    for level in tl.static_range(LEVELS):  # Each of these sums has two terms, and so only one possible result.
        x = tl.sum(x, 0 if 1 << LEVELS - level > NEIGHBORS else LEVELS - level - 1)
    return x


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def load_tile(
    matrix: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, offs_n: tl.tensor, N: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """Return matrix[offs_m][:, offs_n], with zeros where `mask_m` is false and in the columns from N on."""
    mask = mask_m[:, None] & (offs_n < N)[None, :]
    return tl.load(matrix + offs_m[:, None] * STRIDE + offs_n[None, :], mask=mask, other=0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor, offs_m: tl.tensor, mask_m: tl.tensor, offs_n: tl.tensor, n: tl.tensor, values: tl.tensor
) -> None:
    """Store `values` in a contiguous matrix of `n` columns, converted to its dtype, where `mask_m` is true."""
    mask = mask_m[:, None] & (offs_n < n)[None, :]
    tl.store(matrix + offs_m[:, None] * n + offs_n[None, :], values.to(matrix.dtype.element_ty), mask=mask)


@triton.jit
def load_vector(vector: tl.tensor, offs: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return vector[offs] in float32, with zeros from SIZE on."""
    return tl.load(vector + offs, mask=offs < SIZE, other=0.0).to(tl.float32)


@triton.jit
def root_mean_square(sum_of_squares: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    return tl.sqrt(tl.maximum(sum_of_squares / HIDDEN, _TINY))


@triton.jit
def load_sampling_params(sampling_metadata: tl.tensor, req_index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a request's temperature, top_k, top_p and min_p."""
    fields = sampling_metadata + req_index * _SAMPLING_FIELDS
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def load_penalties(sampling_metadata: tl.tensor, req_index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a request's repetition, presence and frequency penalties, and its minimum length."""
    fields = sampling_metadata + req_index * _SAMPLING_FIELDS + 4
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def penalize(
    logits: tl.tensor, count: tl.tensor, in_text: tl.tensor, sampling_metadata: tl.tensor, req_index: tl.tensor
) -> tl.tensor:
    """Apply the penalties, given each token's `count` in the output, and whether the prompt or output holds it."""
    repetition, presence, frequency, _ = load_penalties(sampling_metadata, req_index)
    # Triton's `/` is approximate, whereas `div_rn` rounds as the reference does.
    repeated = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
    logits = tl.where(in_text, repeated, logits)
    return logits - frequency * count - tl.where(count > 0, presence, 0.0)


@triton.jit
def _hash(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16) & 0xFFFF) * _MULTIPLIER_A
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * _MULTIPLIER_B
    return bits ^ (bits >> 16) & 0xFFFF


@triton.jit
def gumbel(seeds: tl.tensor, req_index: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the same noise as `noise.gumbel`, for one request and one position."""
    seed_low = tl.load(seeds + 2 * req_index)
    seed_high = tl.load(seeds + 2 * req_index + 1)
    offset = _hash(_hash(position ^ seed_low) + seed_high)
    stride = _hash(offset ^ seed_low) | 1
    u = ((_hash(tokens * stride + offset) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    u = tl.minimum(u, _LARGEST_UNIFORM)
    # For a small u, 1 - u loses precision, so a Taylor series gives -log(1 - u).
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))
