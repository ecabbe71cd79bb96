"""The decoder layer that targets and drafters share, and a stack of such layers."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dspine_runtime.utils.device import release_free_memory

from .attention import Attention
from .deferred import Normed, Projected, add_and_norm
from .weight_loader import WeightLoader

MakeSublayer = Callable[[WeightLoader, int], nn.Module]
"""Builds a layer's mixer or its MLP, from the layer's weights and the layer's index."""


class DecoderLayer(nn.Module):
    """A pre-norm layer: a mixer, which is attention or linear attention, and then an MLP.

    Each residual addition is fused with the norm that follows it. So a layer takes an input that is already normalised,
    and owns `next_norm`, the norm after it. The caller applies that norm, because DSpine injects a message first.
    """

    def __init__(self, mixer: nn.Module, mlp: nn.Module, mlp_norm: Tensor, next_norm: Tensor, eps: float) -> None:
        super().__init__()
        self.mixer = mixer
        self.mlp = mlp
        self.mlp_norm = mlp_norm
        self.next_norm = next_norm
        self.eps = eps

    def forward(
        self, x: Normed, residual: Tensor, rotation: Tensor, attn_metadata: Attention, cache: Any
    ) -> tuple[Projected, Tensor]:
        """Return the MLP's output, and the residual that it is yet to be added to. All are [tokens, hidden].

        `cache` is an attention layer's KV cache, or a Gated DeltaNet layer's `GDNMetadata`.
        """
        # Calling `forward` skips PyTorch's hooks, whose overhead shows with a small model on the CPU.
        mixed = self.mixer.forward(x, rotation, attn_metadata, cache)
        x, residual = add_and_norm(mixed, self.mlp_norm, residual, self.eps)
        return self.mlp.forward(x), residual


class DecoderStack(nn.ModuleList):
    """A model's layers, and `first_norm`, the norm before the first of them."""

    def __init__(self, weights: WeightLoader, make_mixer: MakeSublayer, make_mlp: MakeSublayer) -> None:
        super().__init__()
        config = weights.config
        for index in range(config.layers):
            layer_weights = weights.under(f"layers.{index}")
            is_last = index == config.layers - 1
            layer = DecoderLayer(
                mixer=make_mixer(layer_weights, index),
                mlp=make_mlp(layer_weights, index),
                mlp_norm=layer_weights.norm("post_attention_layernorm"),
                next_norm=weights.norm("norm" if is_last else f"layers.{index + 1}.input_layernorm"),
                eps=config.eps,
            )
            self.append(layer)
            if weights.pack_for:
                release_free_memory()
        self.first_norm = weights.norm("layers.0.input_layernorm")

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[DecoderLayer]: ...
