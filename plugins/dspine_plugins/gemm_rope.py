"""A merged QKV projection, fused with the operators of `rope.py`. That file and `gemm.py` describe the inputs."""

from torch import Tensor

from .gemm import linear
from .operator import Shape, operator
from .rope import norm_rope, write_kv

MAX_HEAD_DIM = 128
"""A program of the kernel computes one whole head, and larger ones would not fit its registers."""


def _shapes(x: Shape, weight: Shape, rotation: Shape, *_: Shape, **__: object) -> list[Shape]:
    dim = rotation[2]
    return [(x[0], weight[0] // dim, dim)]


@operator(shapes=_shapes, plugin="LinearRope")
def linear_rope(
    x: Tensor,
    weight: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    q_heads: int,
    eps: float,
    fp8: bool,
    tiling: int,
) -> Tensor:
    """Apply `linear` to `x` [tokens, inputs], and then `norm_rope`."""
    qkv = linear.reference(x, weight, scales, squares, bias, eps=eps, fp8=fp8, tiling=tiling)
    qkv = qkv.unflatten(1, (-1, rotation.shape[2]))
    return norm_rope.reference(qkv, rotation, q_norm, k_norm, q_heads=q_heads, eps=eps)


@operator(shapes=_shapes, mutates=("kv_cache",))
def linear_rope_store(
    x: Tensor,
    weight: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    q_heads: int,
    eps: float,
    fp8: bool,
    tiling: int,
) -> Tensor:
    """Apply `linear` to `x` [tokens, inputs], and then `norm_rope_store`."""
    qkv = linear_rope.reference(
        x, weight, rotation, q_norm, k_norm, scales, squares, bias, q_heads=q_heads, eps=eps, fp8=fp8, tiling=tiling
    )
    write_kv(qkv[:, q_heads:], kv_cache, slot_mapping)
    return qkv
