"""Our products, norms and activations, in place of PyTorch's, whose bits may depend on the batch.

Families define these modules many times over. So a norm or an activation is recognised by what it computes.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dspine_plugins.norm import rms_norm
from dspine_plugins.sigmoid_gate import sigmoid_gate
from dspine_runtime.layers.deferred import Normed
from dspine_runtime.layers.linear import Linear, LMHead, frozen

_EPS_NAMES = ("eps", "variance_epsilon")
_ROOT_OF_8_OVER_PI = math.sqrt(8 / math.pi)


class Projection(Linear):
    """A linear layer for inputs with any leading axes."""

    def forward(self, x: Normed) -> Tensor:
        assert isinstance(x, Tensor)
        return super().forward(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


class CappedHead(LMHead):
    """An LM head whose logits may have a soft cap."""

    soft_cap = 0.0

    def forward(self, x: Normed) -> Tensor:
        logits = super().forward(x)
        if not self.soft_cap:
            return logits
        # This is the cap times tanh(logits / cap), from an operator that treats every element alike.
        doubled = logits.float() * (2 / self.soft_cap)
        return sigmoid_gate(torch.full_like(doubled, 2 * self.soft_cap), doubled).sub_(self.soft_cap)


class Norm(nn.Module):
    """An RMS norm, or a layer norm if it is `centered`. Its weights are float32."""

    def __init__(self, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool) -> None:
        super().__init__()
        self.weight = None if weight is None else frozen(weight)
        self.bias = None if bias is None else frozen(bias)
        self.eps = eps
        self.centered = centered

    def forward(self, x: Tensor) -> Tensor:
        if self.centered:
            return F.layer_norm(x.float(), x.shape[-1:], self.weight, self.bias, self.eps).to(x.dtype)
        weight = x.new_ones(x.shape[-1], dtype=torch.float32) if self.weight is None else self.weight
        output = rms_norm(x, weight, eps=self.eps)
        return output if self.bias is None else (output + self.bias).to(x.dtype)


class Activation(nn.Module):
    """Applies a formula in float32."""

    def __init__(self, formula: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, x: Tensor) -> Tensor:
        return self.formula(x.float()).to(x.dtype)


def swish(x: Tensor, slope: float = 1.0) -> Tensor:
    return sigmoid_gate(x, x if slope == 1 else x * slope)


def _tanh_gelu(x: Tensor) -> Tensor:
    return sigmoid_gate(x, x * (x * x * (0.044715 * _ROOT_OF_8_OVER_PI) + _ROOT_OF_8_OVER_PI))


def _gelu(x: Tensor) -> Tensor:
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu() * x


_FORMULAS: list[Callable[[Tensor], Tensor]] = [swish, partial(swish, slope=1.702), _tanh_gelu, _gelu, _squared_relu]


def replacement_for(module: nn.Module) -> nn.Module | None:
    """Return a module of ours that computes the same, if there is one."""
    if type(module) is nn.Linear:
        return Projection(module.weight, module.bias)
    if isinstance(module, Conv1D):
        return Projection(module.weight.T.contiguous(), module.bias)
    kind = type(module)
    is_activation = kind.__module__ in ("transformers.activations", "torch.nn.modules.activation")
    if is_activation and not module.state_dict():
        return _first_match(module, map(Activation, _FORMULAS), torch.linspace(-6, 6, 97))
    if kind.__name__.endswith("Norm") and not [*module.children()]:
        weight = getattr(module, "weight", None)
        sizes = getattr(module, "normalized_shape", (24,)) if weight is None else weight.shape
        if len(sizes) == 1:
            # The rows' sizes differ so much that eps decides the first, and does not affect the last.
            sample = (torch.arange(sizes[0]).sin() + 0.5) * torch.tensor([[[1e-4], [1.0], [30.0]]])
            return _first_match(module, _norms_like(module), sample)
    return None


def _norms_like(module: nn.Module) -> Iterator[Norm]:
    weight, bias = (getattr(module, name, None) for name in ("weight", "bias"))
    bias = None if bias is None else bias.float()
    weights = [None] if weight is None else [weight.float(), 1 + weight.float()]
    for eps in (getattr(module, name, None) for name in _EPS_NAMES):
        if eps is not None:
            yield from (Norm(each, bias, eps, centered) for each in weights for centered in (False, True))


def _first_match(module: nn.Module, candidates: Iterator[nn.Module], sample: Tensor) -> nn.Module | None:
    tensors = {name: tensor.float() for name, tensor in module.state_dict().items()}
    try:
        expected = torch.func.functional_call(module, tensors, (sample,))
    except (TypeError, RuntimeError, ValueError):  # It takes other arguments, or inputs of another shape.
        return None
    tolerance = 1e-5 * expected.abs().amax(-1, keepdim=True)
    return next((each for each in candidates if ((each(sample) - expected).abs() <= tolerance).all()), None)
