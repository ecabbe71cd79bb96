"""GEMMs with dense, int8, FP8 or int4 weights. The files `gemm_*.py` fuse them with the operators that follow.

All of them take these inputs and attributes:

x        [..., inputs] is never quantised.
weight   [outputs, inputs] is dense. With `scales` it is [outputs, inputs / 4], and holds one-byte weights as int32,
         which TensorRT passes on without interpreting them. `fp8` says whether they are FP8 or int8.
         If it is [outputs, inputs / 8], it and `scales` are in the format of `int4.py`.
scales   [outputs, groups] (float32) has one factor for each output feature, or one for each 128 of its inputs.
squares  [..., groups] (float32) is given if `x` and it come from `norm.deferred_norm`, whose epsilon is `eps`.
bias     [outputs]
tiling   is an index into `TILINGS`. Only the kernels use it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operator import Shape, operator
from .quantization import Quantization, dequantize


class Tiling(NamedTuple):
    """A layout of the GEMM kernel. A field of 0 lets the kernel choose from the sizes of the matrices."""

    block_n: int = 0  # The output features of one program.
    shared_kib: int = 0  # The shared memory that a program's pipeline may take.
    splits: int = 0  # The split-K factor. The kernel's own choice depends only on the weight's shape.
    cublas: bool = False  # PyTorch multiplies, and our kernel runs only the epilogue.

    @property
    def is_batch_invariant(self) -> bool:
        """Whether it sums in the default tiling's order."""
        return not (self.splits or self.cublas)


TILINGS = (
    Tiling(),
    Tiling(64, 96),
    Tiling(128, 96),
    Tiling(128, 192),
    Tiling(256, 192),
    Tiling(64, 96, splits=1),
    Tiling(128, 96, splits=8),
    Tiling(cublas=True),
)
DEFAULT_TILING = 0
TOKEN_COUNTS = (16, 32, 64, 128, 256)
"""The kernel is specialised for batches of up to each of these sizes, and once more for all larger ones."""
FLOATS_AT_ONCE = 1 << 24
"""The reference dequantises in chunks, so that no float32 temporary has more elements than this."""


def is_int4(weight: Tensor, inputs: int) -> bool:
    """Whether a weight with this many inputs has 4 bits. Only its size tells, so that plugins need no attribute."""
    return 2 * weight.shape[-1] * weight.element_size() == inputs


def product_shape(x: Shape, weight: Shape, *_: Shape, **__: object) -> list[Shape]:
    return [(*x[:-1], weight[0])]


@operator(shapes=product_shape, plugin="Linear")
def linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
    fp8: bool,
    tiling: int,
) -> Tensor:
    """Return x @ weight^T + bias, after finishing any deferred norm of `x`."""
    out = F.linear(x, weight) if scales is None else _multiply_quantized(x, weight, scales, fp8)
    if squares is not None:
        out *= (squares.sum(-1, keepdim=True) / x.shape[-1] + eps).rsqrt()
    return out if bias is None else out.add_(bias)


@operator(shapes=product_shape, dtypes=(torch.float32,))
def linear_logits(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
    fp8: bool,
    tiling: int,
) -> Tensor:
    """Return `linear` in float32. The kernel does not round its sums to the dtype of `x` first."""
    return linear.reference(x, weight, scales, squares, bias, eps=eps, fp8=fp8, tiling=tiling).float()


def _multiply_quantized(x: Tensor, weight: Tensor, scales: Tensor, fp8: bool) -> Tensor:
    kind: Quantization = "int4" if is_int4(weight, x.shape[-1]) else "fp8" if fp8 else "int8"
    x_float = x.float()
    out = x.new_empty(*x.shape[:-1], len(weight))
    chunk_size = max(FLOATS_AT_ONCE // max(x.shape[-1], x.shape[:-1].numel()), 1)
    for start in range(0, len(weight), chunk_size):
        chunk = slice(start, start + chunk_size)
        out[..., chunk] = F.linear(x_float, dequantize(weight[chunk], scales[chunk], kind))
    return out
