"""The base class of every language model, whether it is the target or a small model that drafts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dspine_plugins.attention import AttentionMetadata
from dspine_plugins.norm import rms_norm
from dspine_plugins.operator import is_traced
from dspine_runtime.config.decoder import EMBEDDING, DecoderConfig, read_decoder
from dspine_runtime.config.drafters.block import EMBEDDING_LAYER_ID
from dspine_runtime.layers.attention import SelfAttention
from dspine_runtime.layers.decoder_layer import DecoderStack
from dspine_runtime.layers.deferred import Normed, add_and_norm, finished
from dspine_runtime.layers.gated_delta_net import GDNMetadata
from dspine_runtime.layers.linear import LMHead, frozen
from dspine_runtime.layers.mlp import GatedMLP
from dspine_runtime.layers.moe import MixtureOfExperts
from dspine_runtime.layers.quantization import WeightMatrix
from dspine_runtime.layers.rotary import Rotary
from dspine_runtime.layers.weight_loader import Reader, WeightLoader
from dspine_runtime.utils.json_config import Settings

from .cpu_graph import LayersGraph, suits_a_graph


class CausalLM(nn.Module):
    """A decoder-only model. It owns the embedding, the layers and the LM head, while the caller owns the caches.

    A family subclasses it, sets the class variables, and overrides `read_config`, `make_mixer` or `make_mlp` where it
    differs from Llama. `models/registry.py` lists the families.
    """

    model_type: ClassVar[str]  # The value of `model_type` in the family's configs.
    transformers_config: ClassVar[str]  # The name of the Transformers class that supplies the config's defaults.
    extra_keys: ClassVar[tuple[str, ...]] = ()  # The config keys that the family reads and `config/keys.py` lacks.
    loads_quantized: ClassVar[bool] = True  # Whether quantised checkpoints are supported.

    logit_soft_cap = 0.0  # `head` turns a logit x into `cap * tanh(x / cap)`. 0 means no cap.
    variance: str | None = None  # Why the model's own layers are not batch-invariant, if they are not.

    @classmethod
    def read_config(cls, config: Settings) -> DecoderConfig:
        """Describe the model, from a config whose defaults are filled in. Refuse whatever the family cannot run."""
        return read_decoder(config)

    def make_mixer(self, weights: WeightLoader, index: int) -> nn.Module:
        """Build the attention of layer `index`, from that layer's weights."""
        return SelfAttention(weights.under("self_attn"), self.config.windows[index])

    def make_mlp(self, weights: WeightLoader, index: int) -> nn.Module:
        """Build the MLP of layer `index`, from that layer's weights."""
        moe = self.config.moe
        if moe and index in moe.layers:
            return MixtureOfExperts(weights, moe)
        return GatedMLP(weights.under("mlp"))

    def __init__(
        self, config: DecoderConfig, read: Reader, head_name: str, pack_for: torch.dtype | None = None
    ) -> None:
        """`head_name` names the LM head's tensor, which is the embedding if the two are tied."""
        super().__init__()
        self.config = config
        self.embedding = frozen(read(EMBEDDING))
        self.layers = DecoderStack(WeightLoader(config, read, "model.", pack_for), self.make_mixer, self.make_mlp)
        if config.logit_scale != 1:
            *_, last_layer = self.layers
            last_layer.next_norm = frozen(last_layer.next_norm.float() * config.logit_scale)
        # `head` may later be packed or quantised. Drafters look rows up in `head_matrix`, which stays plain.
        self.head_matrix = self.embedding if head_name == EMBEDDING else frozen(read(head_name))
        self.set_head(self.head_matrix)
        self.rotary = Rotary(config, self.embedding.device)
        self._cpu_graphs = WeakIdKeyDictionary()
        """By the first layer's KV cache, the graphs that use that cache. They go when it does."""

    def set_head(self, matrix: WeightMatrix | Tensor) -> None:
        self.head = LMHead(matrix)

    def copy_final_norm(self) -> Callable[[Tensor], Tensor]:
        """Return a function from the last layer's hidden states to the input of `head`, which autograd accepts."""
        *_, last_layer = self.layers
        weight = last_layer.next_norm.clone()
        return lambda x: rms_norm(x, weight, eps=self.config.eps)

    def forward(
        self,
        tokens: Tensor,
        attn_metadata: AttentionMetadata,
        caches: Sequence[Tensor | GDNMetadata],
        target_layer_ids: Sequence[int],
    ) -> tuple[Tensor, list[Tensor]]:
        """Run a flat batch of tokens, with one entry of `caches` for each layer.

        Returns the input of `head`, and the hidden states after each layer in `target_layer_ids`, for a drafter to
        read. All are [tokens, hidden].
        """
        rotation = self.rotary(attn_metadata.positions)
        embeddings = F.embedding(tokens, self.embedding)
        if self.config.embedding_scale != 1:
            embeddings *= self.config.embedding_scale
        run = partial(self._run_layers, caches, target_layer_ids)
        if self._may_replay(embeddings) and suits_a_graph(attn_metadata):
            graphs = self._cpu_graphs.setdefault(caches[0], {})
            key = tuple(target_layer_ids), attn_metadata.page_table.shape[1]
            if key not in graphs:
                graphs[key] = LayersGraph.record(run, embeddings, rotation, attn_metadata)
            if graph := graphs[key]:
                return graph.replay(embeddings, rotation, attn_metadata)
        return run(embeddings, rotation, attn_metadata)

    def _may_replay(self, embeddings: Tensor) -> bool:
        """A CPU graph needs the CPU kernels, and the inputs of recurrent layers change from pass to pass."""
        if is_traced(embeddings) or self.config.gdn:
            return False
        return rms_norm.choose((embeddings, self.layers.first_norm)) == "cpu_kernel"

    def _run_layers(
        self,
        caches: Sequence[Tensor | GDNMetadata],
        target_layer_ids: Sequence[int],
        residual: Tensor,
        rotation: Tensor,
        attn_metadata: AttentionMetadata,
    ) -> tuple[Tensor, list[Tensor]]:
        x: Normed = rms_norm(residual, self.layers.first_norm, eps=self.config.eps)
        aux_hidden_states = {EMBEDDING_LAYER_ID: residual}
        for index, (layer, cache) in enumerate(zip(self.layers, caches)):
            output, residual = layer(x, residual, rotation, attn_metadata, cache)
            x, residual = add_and_norm(output, layer.next_norm, residual, self.config.eps)
            if index in target_layer_ids:
                aux_hidden_states[index] = residual
        return finished(x), [aux_hidden_states[index] for index in target_layer_ids]
