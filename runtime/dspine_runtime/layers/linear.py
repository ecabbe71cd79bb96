"""The linear layer."""

import bisect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dspine_plugins.gemm import DEFAULT_TILING, TOKEN_COUNTS, linear, linear_logits
from dspine_plugins.operator import Operator

from .deferred import DeferredGemm, DeferredNorm, Normed, Projected, finished
from .quantization import DenseMatrix, WeightMatrix

R = TypeVar("R")


def frozen(tensor: Tensor) -> Tensor:
    """Make a tensor a module's parameter. A tensor that is being trained is returned as it is, to keep its gradient."""
    if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
        return tensor
    return nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    """A linear layer whose weights may have any `WeightMatrix` format. A plain tensor is taken as dense.

    It owns the format's tensors as its parameters, so that `torch.export` and `Module.to` find them.
    """

    def __init__(self, matrix: WeightMatrix | Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.set_matrix(DenseMatrix(matrix) if isinstance(matrix, Tensor) else matrix)
        self.bias = None if bias is None else frozen(bias)
        self.fused = False
        """Whether it runs our GPU kernels, which also do the work of the operators before and after it."""
        self.tilings: Sequence[int] = ()
        """The tilings that autotuning found fastest: one for each of `TOKEN_COUNTS`, and one for larger batches."""

    @property
    def matrix(self) -> WeightMatrix:
        return self.format(self.weight, self.scales)

    def set_matrix(self, matrix: WeightMatrix) -> None:
        self.format = type(matrix)
        self.weight = frozen(matrix.weight)
        self.scales = None if matrix.scales is None else frozen(matrix.scales)

    def forward(self, x: Normed) -> Tensor:
        if self.fused:
            return self.run_fused(linear, x)
        output = self.format.gemm(finished(x), self.weight, self.scales)
        return output if self.bias is None else output + self.bias

    def defer(self, x: Tensor) -> Projected:
        """Return a sublayer's output. A fused layer leaves its GEMM to `add_and_norm`."""
        return DeferredGemm(self, x) if self.fused else self.forward(x)

    def run_fused(self, operator: Operator[..., R], x: Normed, *epilogue_inputs: Tensor | None, **attributes: Any) -> R:
        """Call one of the GEMM operators with this layer's weights. `attributes` are added to the layer's own."""
        squares = None
        eps = 0.0
        if isinstance(x, DeferredNorm):
            squares = x.squares
            eps = x.eps
            x = x.weighted
        tiling = self.tilings[bisect.bisect_left(TOKEN_COUNTS, len(x))] if self.tilings else DEFAULT_TILING
        attributes = {"eps": eps, "fp8": self.format.quantization == "fp8", "tiling": tiling, **attributes}
        return operator(x, self.weight, *epilogue_inputs, self.scales, squares, self.bias, **attributes)


class LMHead(Linear):
    """On a GPU its logits are float32, since bfloat16 would round the best few of them into ties."""

    def forward(self, x: Normed) -> Tensor:
        return self.run_fused(linear_logits, x) if self.fused else super().forward(x)


class ConcatenatedLinear(nn.Module):
    """Layers of the same input whose weights have different formats. Their outputs are joined end to end."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Normed) -> Tensor:
        return torch.cat([part(x) for part in self.parts], -1)


def pack_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Prepare a model's linear layers for inference on their device. On the CPU, it cannot be traced afterwards."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.set_matrix(module.matrix.packed(dtype))
            module.fused = not module.weight.is_cpu


def fuse_quantized(model: nn.Module) -> None:
    """Prepare a model for export. Its quantised layers become fused plugins, and TensorRT compiles the others."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.fused = module.format.quantization is not None
