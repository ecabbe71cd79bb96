"""Learning what a model does from one forward pass on the meta device, which needs no weights."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

_NAME = "dspine_tracing"
_TOKENS = 13  # No size of a model is likely to equal this.
_HARMLESS_ARGUMENTS = {
    *("dropout", "scaling", "softcap", "s_aux", "sliding_window", "position_ids", "use_cache", "is_causal"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "cache_position", "logits_to_keep"),
}
"""The arguments of an attention function that ours either honours, or does not need."""
_ROW_INVARIANT = {
    *("view", "_unsafe_view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "slice", "select"),
    *("split", "split_with_sizes", "unbind", "detach", "clone", "copy", "_to_copy", "cat", "stack", "repeat", "flip"),
    *("embedding", "index", "index_select", "gather", "scatter", "where", "masked_fill", "lift_fresh", "fill", "alias"),
    *("empty", "empty_like", "zeros", "zeros_like", "ones", "ones_like", "full", "full_like", "scalar_tensor"),
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "clamp", "relu", "floor", "eq", "ne", "lt", "le", "gt", "ge"),
    *("new_empty", "arange", "bitwise_not"),
    *("cos", "sin", "exp", "log", "sqrt", "native_layer_norm", "_softmax", "log1p"),
}
"""PyTorch's operators that move data, round each element on its own, or give each row to one thread or block."""


class UnsupportedModel(Exception):
    """Its message completes a sentence that starts with the model's name."""


class AttentionCall(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int


class Trace(TorchDispatchMode):
    """Runs a model that is on the meta device, and records its attention and its other operators."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.attention: list[AttentionCall] = []
        self.attention_modules: list[str] = []
        self.variant_operators: dict[str, list[str]] = {}
        self.counts_positions: list[str] = []  # These modules number the tokens of a pass themselves.
        self._running: list[str] = []
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(self._leave)
        model.config._attn_implementation = _NAME
        model.config._experts_implementation = _NAME
        tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        # Without a padding mask, Transformers would read the positions' values to look for packed sequences.
        padding_mask = torch.ones_like(tokens, dtype=torch.bool)
        with self:
            model.base_model(tokens, position_ids=tokens, attention_mask=padding_mask, use_cache=False, trace=self)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **keywords or {})
        name = operator.overloadpacket.__name__.removesuffix("_")
        is_outer_product = name == "bmm" and arguments[0].shape[-1] == 1
        if name not in _ROW_INVARIANT and not is_outer_product:
            self.variant_operators.setdefault(self._running[-1], []).append(name)
        if name == "arange" and len(result) == _TOKENS:
            self.counts_positions.append(self._running[-1])
        return result

    def note_attention(self, call: AttentionCall) -> None:
        self.attention.append(call)
        self.attention_modules.append(self._running[-1])

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)

    def _leave(self, *_: object) -> None:
        self._running.pop()


def _mask(*, local_size: int | None = None, **_: object) -> Tensor:
    """Return a stand-in whose last size is the window. Not every family passes its window to the attention function."""
    return torch.empty(1, 1, _TOKENS, local_size or 0, device="meta")


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    trace = arguments.pop("trace", None)
    if trace is None:
        raise UnsupportedModel("does not pass extra arguments on to its attention function")
    if attention_mask is None or arguments.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnsupportedModel("has attention that is not causal")
    for name, value in arguments.items():
        if value is not None and name not in _HARMLESS_ARGUMENTS:
            raise UnsupportedModel(f"gives its attention function {name}, which ours does not take")
    if k.shape != v.shape or k.shape[2] != _TOKENS or q.shape[2] != _TOKENS:
        raise UnsupportedModel("does not have one key and one value of the same size for each token")
    if q.shape[1] % k.shape[1]:
        raise UnsupportedModel("has a num_key_value_heads that does not divide its num_attention_heads")
    trace.note_attention(AttentionCall(q.shape[1], k.shape[1], q.shape[3], attention_mask.shape[-1]))
    return q.transpose(1, 2).contiguous(), None


def _experts(module: Any, x: Tensor, *_: object, **__: object) -> Tensor:
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise UnsupportedModel("has experts that are not plain gated MLPs")
    module._apply_gate(x.new_empty(len(x), module.gate_up_proj.shape[2 if module.is_transposed else 1]))
    return torch.empty_like(x)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
ExpertsInterface.register(_NAME, _experts)
