"""Matrix products with fixed weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def pack(weight: Tensor) -> Tensor:
    """The weight in the layout that `linear` reads fastest. On the CPU that is oneDNN's own."""
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return weight
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = frozen(weight), None if bias is None else frozen(bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def pack_weights(model: nn.Module) -> None:
    """Prepare a model for eager inference. It cannot be traced afterwards."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.weight = frozen(pack(module.weight))
