"""Mixtures of experts. A family keeps its own way of routing, and its experts run on our GEMMs."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import _default_apply_gate

from dspine_plugins.experts import mixture_of_experts
from dspine_plugins.quantization import Quantization, input_multiple
from dspine_plugins.sigmoid_gate import sigmoid_gate
from dspine_runtime.layers.moe import stack_experts
from dspine_runtime.layers.quantization import WeightMatrix, as_matrix

from .layers import Activation, Projection, swish

ROUTER_OPERATORS = ("mm", "addmm", "topk", "sum", "sigmoid")
"""The operators that `Router` makes batch-invariant."""
_UNCHOSEN = -1e4  # This is below the logarithm of any weight.


class Router(nn.Module):
    """Runs a family's router with our GEMM, with sums in a fixed order, and with ties going to the first expert."""

    def __init__(self, router: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.router = router
        self.dtype = dtype
        self.projection = None
        if getattr(router, "weight", None) is not None:
            self.projection = Projection(router.weight.detach().to(dtype))

    def forward(self, *inputs: Any, **options: Any) -> Any:
        with _RowInvariant(self._linear):
            return self.router(*inputs, **options)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Some routers pass float32 copies, so the router's own weight is known by its shape."""
        if self.projection is None or weight.shape != self.router.weight.shape:
            return F.linear(x, weight, bias)
        output = self.projection(x.to(self.dtype)).to(x.dtype)
        return output if bias is None else output + bias


class _OurSigmoid(TorchFunctionMode):
    """On a CPU, PyTorch's sigmoid rounds the last few elements of a tensor in another way than the rest."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.sigmoid, Tensor.sigmoid):
            function = _sigmoid
        return function(*arguments, **keywords or {})


class _RowInvariant(_OurSigmoid):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is F.linear:
            function = self._linear
        elif function in (torch.topk, Tensor.topk):
            function = _top_k
        elif function in (torch.sum, Tensor.sum) and (len(arguments) > 1 or "dim" in keywords):
            function = _ordered_sum
        return super().__torch_function__(function, types, arguments, keywords)


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=largest, stable=True))


def _ordered_sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    total = reduce(torch.add, x.float().unbind(dim)).to(x.dtype)
    return total.unsqueeze(dim) if keepdim else total


def _sigmoid(x: Tensor) -> Tensor:
    return sigmoid_gate(torch.ones_like(x), x)


class SwiGLUExperts(nn.Module):
    """Plain SwiGLU experts, which run as grouped GEMMs."""

    def __init__(self, gate_ups: list[WeightMatrix], downs: list[WeightMatrix], packs: bool) -> None:
        super().__init__()
        self.fp8 = downs[0].quantization == "fp8"
        self.gate_up, self.gate_up_scales = stack_experts(gate_ups, packs)
        self.down, self.down_scales = stack_experts(downs, packs)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The operator routes by logits. So it gets logits whose softmax gives the weights, but for their sum."""
        weights = weights.float()
        logits = weights.new_full((len(x), len(self.down)), 2 * _UNCHOSEN)
        logits.scatter_(1, expert_ids, weights.log().clamp(min=_UNCHOSEN))
        tensors = self.gate_up, self.down, self.gate_up_scales, self.down_scales, None
        top_k = expert_ids.shape[1]
        output = mixture_of_experts(x, logits, *tensors, top_k=top_k, shared=0, renormalize=True, eps=0.0, fp8=self.fp8)
        return (output * _ordered_sum(weights, 1, keepdim=True)).to(x.dtype)


class SeparateExperts(nn.Module):
    """Experts with biases or another activation, each of which runs as two GEMMs of its own."""

    def __init__(self, gate_ups: list[Projection], downs: list[Projection], gate: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_ups = nn.ModuleList(gate_ups)
        self.downs = nn.ModuleList(downs)
        self.gate = gate

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        outputs = x.new_zeros(*expert_ids.shape, x.shape[1])
        if x.is_cpu:
            for expert in expert_ids.unique().tolist():
                tokens, ranks = (expert_ids == expert).nonzero(as_tuple=True)
                outputs[tokens, ranks] = self._run(expert, x[tokens])
        else:  # A CUDA graph cannot depend on the routing, so every expert takes every token.
            for expert in range(len(self.downs)):
                outputs = torch.where((expert_ids == expert)[..., None], self._run(expert, x)[:, None], outputs)
        return _ordered_sum(outputs.float() * weights[..., None], 1).to(x.dtype)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        gate_up = self.gate_ups[expert](x)
        with _OurSigmoid():
            hidden = self.gate(gate_up)
        return self.downs[expert](hidden)


def use_our_sigmoid(module: Any) -> None:
    """Make a module that calls PyTorch's sigmoid, as the gate of a shared expert does, call ours."""
    forward = module.forward

    def forward_with_our_sigmoid(*inputs: Any, **options: Any) -> Any:
        with _OurSigmoid():
            return forward(*inputs, **options)

    module.forward = forward_with_our_sigmoid


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def is_experts(module: nn.Module) -> bool:
    """Transformers gives this method to every module that goes through its `ExpertsInterface`."""
    return hasattr(module, "_apply_gate")


def if_divisible(quantization: Quantization | None, inputs: int) -> Quantization | None:
    """A matrix whose inputs do not fill the format's words or blocks stays unquantised."""
    return quantization if quantization and inputs % input_multiple(quantization) == 0 else None


def take_experts(module: Any, quantization: Quantization | None, device: torch.device, packs: bool) -> nn.Module:
    """Move the weights out of a family's experts, into a module of ours. `packs` asks for the CPU kernel's format."""
    quantization = if_divisible(quantization, math.gcd(*module.down_proj.shape[1:]))

    def take(name: str) -> list[WeightMatrix]:
        stack = module._parameters.pop(name).to(device)
        return [as_matrix((each.T if module.is_transposed else each).contiguous(), quantization) for each in stack]

    def take_projections(name: str) -> list[Projection]:
        biases = module._parameters.pop(f"{name}_bias", None)
        matrices = enumerate(take(name))
        return [Projection(matrix, None if biases is None else biases[index].clone()) for index, matrix in matrices]

    activation = getattr(module, "act_fn", None)
    is_silu = isinstance(activation, Activation) and activation.formula is swish
    if is_silu and type(module)._apply_gate is _default_apply_gate and not module.has_bias:
        packs = packs and mixture_of_experts.cpu_kernel is not None
        return SwiGLUExperts(take("gate_up_proj"), take("down_proj"), packs)
    return SeparateExperts(take_projections("gate_up_proj"), take_projections("down_proj"), module._apply_gate)
