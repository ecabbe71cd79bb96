"""A language model of Transformers, behind the interface of our own models."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from dspine_plugins.attention import AttentionMetadata
from dspine_plugins.operator import references_only
from dspine_runtime.config.drafters.block import EMBEDDING_LAYER_ID
from dspine_runtime.layers.gated_delta_net import GDNMetadata
from dspine_runtime.layers.linear import Linear
from dspine_runtime.layers.quantization import WeightMatrix, as_matrix
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.utils.json_config import Settings

from .attention import IMPLEMENTATION, ForwardPass
from .config import GenericConfig
from .experts import ROUTER_OPERATORS, Router, if_divisible, is_experts, is_router, take_experts, use_our_sigmoid
from .family import find_family, freeze_rope
from .layers import Activation, CappedHead, Norm, Projection, replacement_for
from .self_check import EagerRun
from .tracing import UnsupportedModel

_ROUTING_MODULES = {"gate", "router", "shared_expert_gate"}  # Nothing under these names is quantised.


class GenericCausalLM(CausalLM):
    """It owns a family's model without the head, in which our attention, GEMMs, norms and experts have been put."""

    config: GenericConfig

    def __init__(
        self, config: GenericConfig, settings: Settings, read: Reader, head_name: str, dtype: torch.dtype
    ) -> None:
        """Load and check the model on the CPU, from the tensors of the config's first layout. `place` comes next."""
        nn.Module.__init__(self)
        self.config = config
        model = _load(config, settings, read, head_name, dtype)
        try:
            self._adapt(model)
        except UnsupportedModel as error:
            settings.refuse("architectures", f"names {type(model).__name__}, which {error}")

    def _adapt(self, model: Any) -> None:
        eager = EagerRun(model)
        head = model.get_output_embeddings()
        self.embedding = model.get_input_embeddings().weight
        self.head_matrix = head.weight
        self.logit_scale = eager.logit_scale
        self.logit_soft_cap = eager.soft_cap
        self._head_bias = None if head.bias is None else head.bias.detach() * eager.logit_scale
        self.decoder = model.base_model
        self.layers = model.get_submodule(self.config.layers_path)

        freeze_rope(model)
        model.config._attn_implementation = IMPLEMENTATION
        with references_only():
            _replace(self.decoder, replacement_for)
        for name, operators in self.config.variant_operators.items():
            if "sigmoid" in operators:
                use_our_sigmoid(model.get_submodule(name))
        self.variance = _find_variance(model, self.config.variant_operators)
        _replace(self.decoder, lambda module: Router(module, self.embedding.dtype) if is_router(module) else None)
        for index, layer in enumerate(self.layers):
            layer.register_forward_hook(partial(_record_hidden_states, index), with_kwargs=True)
        eager.compare(self)

    def place(self, device: torch.device, pack_for: torch.dtype) -> None:
        """Move to `device`. Each matrix is quantised on its way, so a GPU never holds all of them unquantised."""
        quantization = self.config.quantization
        packs = device.type == "cpu" and pack_for == torch.float32
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                weight = module.weight.to(device)
                is_routing = not _ROUTING_MODULES.isdisjoint(name.split("."))
                module.set_matrix(
                    as_matrix(weight, None if is_routing else if_divisible(quantization, weight.shape[1]))
                )
        take = partial(take_experts, quantization=quantization, device=device, packs=packs)
        _replace(self.decoder, lambda module: take(module) if is_experts(module) else None)
        _move(self, device)
        self.set_head(self.head_matrix)

    def set_head(self, matrix: WeightMatrix | Tensor) -> None:
        bias = None if self._head_bias is None else self._head_bias.to(self.embedding.device)
        head = CappedHead(matrix, bias)
        head.soft_cap = self.logit_soft_cap
        self.head = head

    def copy_final_norm(self) -> Callable[[Tensor], Tensor]:
        norms = [child for child in self.decoder.children() if isinstance(child, Norm)]
        hidden = self.config.hidden
        norms = [norm for norm in norms if norm.weight is None or len(norm.weight) == hidden]
        if not norms:
            raise ValueError(f"no drafter can be trained for {type(self.decoder).__name__}: its last norm is unknown")
        norm = copy.deepcopy(norms[-1])
        return lambda x: norm(x) * self.logit_scale

    def forward(
        self,
        tokens: Tensor,
        attn_metadata: AttentionMetadata,
        caches: Sequence[Tensor | GDNMetadata],
        target_layer_ids: Sequence[int],
    ) -> tuple[Tensor, list[Tensor]]:
        forward_pass = ForwardPass(attn_metadata, caches, self.config.windows, target_layer_ids)
        # A draft may lie beyond the longest context, where a table of position embeddings has no row.
        positions = attn_metadata.positions.clamp(max=self.config.max_positions - 1)
        output = self.decoder(
            tokens[None].long(), position_ids=positions[None].long(), use_cache=False, forward_pass=forward_pass
        )
        hidden = output.last_hidden_state[0]
        if self.logit_scale != 1:
            hidden = hidden * self.logit_scale
        return hidden, [forward_pass.aux_hidden_states[index] for index in target_layer_ids]


def _load(config: GenericConfig, settings: Settings, read: Reader, head_name: str, dtype: torch.dtype) -> Any:
    """Transformers is given the tensors and no path, so it opens no file.

    It converts their names, layouts and dtypes. They must come as stored, since it keeps some in float32.
    """
    model_class, text = find_family(settings)
    layout = config.layouts[0]
    text.tie_word_embeddings = head_name == layout.embedding
    tensors = {name: read(name) for name in dict.fromkeys((layout.embedding, head_name, *layout.shapes))}
    with _quietly():
        model, report = model_class.from_pretrained(
            None,
            config=text,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,  # They would be fetched from the hub.
            output_loading_info=True,
        )
    for problem in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if report[problem]:
            settings.refuse("architectures", f"names a model that loads with {problem} {sorted(report[problem])[:4]}")
    return model.requires_grad_(False)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    showed_progress = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if showed_progress:
            transformers_logging.enable_progress_bar()


def _replace(parent: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Put in place of each module below `parent` what `replacement` returns for it, unless that is None."""
    for name, child in [*parent.named_children()]:
        new_child = replacement(child)
        if new_child is None:
            _replace(child, replacement)
        else:
            setattr(parent, name, new_child)


def _move(model: nn.Module, device: torch.device) -> None:
    """Unlike `Module.to`, this keeps a tensor that several modules share as one tensor on every kind of device."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or tensor.device == device:
                continue
            if tensor not in moved:
                there = tensor.to(device)
                moved[tensor] = nn.Parameter(there, requires_grad=False) if isinstance(tensor, nn.Parameter) else there
            setattr(module, name, moved[tensor])


def _find_variance(model: nn.Module, variant_operators: dict[str, list[str]]) -> str | None:
    """Name an operator whose bits may depend on the batch, in a module that has not been replaced."""
    for name, operators in variant_operators.items():
        module = model.get_submodule(name)
        if isinstance(module, Projection | Norm | Activation):
            continue
        for operator in operators:
            if operator not in (ROUTER_OPERATORS if is_router(module) else ("sigmoid",)):
                return f"PyTorch runs {operator} in {name}"
    return None


def _record_hidden_states(index: int, layer: nn.Module, inputs: Any, keywords: dict[str, Any], output: Any) -> None:
    forward_pass = keywords["forward_pass"]
    if index == 0 and EMBEDDING_LAYER_ID in forward_pass.target_layer_ids:
        forward_pass.aux_hidden_states[EMBEDDING_LAYER_ID] = (inputs[0] if inputs else keywords["hidden_states"])[0]
    if index in forward_pass.target_layer_ids:
        forward_pass.aux_hidden_states[index] = (output[0] if isinstance(output, tuple) else output)[0]
