"""The two graphs of a block drafter. Neither has side effects, so each can become a TensorRT engine.

`ContextGraph` turns the target's hidden states into the drafter's keys and values. `BlockGraph` attends to those, and
proposes candidates for every position of a block. Each family subclasses `BlockGraph` to add its head.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspine_plugins.norm import rms_norm
from dspine_plugins.rope import norm_rope
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.layers.attention import Attention, SelfAttention
from dspine_runtime.layers.attention_metadata import DraftBlocks
from dspine_runtime.layers.decoder_layer import DecoderStack
from dspine_runtime.layers.deferred import Normed, Projected, add_and_norm, finished
from dspine_runtime.layers.linear import Linear, frozen
from dspine_runtime.layers.mlp import GatedMLP
from dspine_runtime.layers.quantization import WeightMatrix, matrix_from_tensors
from dspine_runtime.layers.weight_loader import Reader, WeightLoader

REQUEST_INPUTS = 5
"""The first inputs of `BlockGraph`, up to the page table, have a row for each request and change with every call."""

PostLayerHook = Callable[[int, Projected, Tensor], Sequence[Any]]
"""Finishes a layer, given its index, its MLP's output [tokens, hidden] and the residual [requests, block, hidden].

It returns the next layer's normalised input and the new residual, both [tokens, hidden], and then any further tensors
that the family's head needs.
"""


class Tables(NamedTuple):
    """The weights that have a row for each token. TensorRT engines take them as inputs, so the GPU holds one copy."""

    head: Tensor  # The LM head as a plain matrix, which scores the candidates exactly.
    family: Sequence[Tensor]  # The family's tables, in the order of its config's `table_widths`.
    search: WeightMatrix  # The LM head again, perhaps quantised, which only finds the candidates.
    # With a reduced vocabulary, the head is the drafter's own, and this holds each of its rows' token id, [rows, 1].
    token_ids: Tensor | None = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        token_ids = () if self.token_ids is None else (self.token_ids,)
        return self.head, *self.family, *token_ids, *self.search.tensors

    @classmethod
    def from_inputs(cls, config: BlockConfig, inputs: Sequence[Tensor]) -> "Tables":
        """Undo `inputs`."""
        family_end = 1 + len(config.table_widths)
        token_ids = inputs[family_end] if config.reduced_vocabulary else None
        search_start = family_end if token_ids is None else family_end + 1
        search = matrix_from_tensors(inputs[search_start:], config.decoder.quantization)
        return cls(inputs[0], inputs[1:family_end], search, token_ids)

    def tokens_of(self, rows: Tensor) -> Tensor:
        """Return the target's token ids for some rows of the head."""
        return rows if self.token_ids is None else F.embedding(rows, self.token_ids).squeeze(-1)


class Block(NamedTuple):
    """The input of the drafter's layers. `attn_metadata` and `kv_caches` have one entry for each layer."""

    embeddings: Tensor
    rotation: Tensor
    attn_metadata: Sequence[Attention]
    kv_caches: Sequence[Tensor]


class ContextGraph(nn.Module):
    """Projects the target's hidden states for some tokens to those tokens' keys and values in every draft layer.

    It is never quantised. A few channels of the hidden states are huge, and the weights for them would round to zero.
    """

    def __init__(self, config: BlockConfig, read: Reader) -> None:
        super().__init__()
        self.config = config.decoder
        layers = [f"layers.{index}.self_attn" for index in range(config.decoder.layers)]
        self.fuse = Linear(read("fc.weight"))
        self.norm = frozen(read("hidden_norm.weight"))
        self.kv = Linear(torch.cat([read(f"{layer}.{name}_proj.weight") for name in "kv" for layer in layers]))
        self.k_norm = frozen(torch.stack([read(f"{layer}.k_norm.weight") for layer in layers]))

    def forward(self, aux_hidden_states: Tensor, rotation: Tensor) -> Tensor:
        """Returns the keys and values, [tokens, 2, layers, kv heads, head_dim].

        aux_hidden_states  [tokens, len(target_layer_ids) * hidden]
        rotation           [tokens, 2, head_dim]
        """
        config = self.config
        fused = rms_norm(self.fuse(aux_hidden_states), self.norm, eps=config.eps)
        kv = self.kv(fused).view(-1, 2 * config.layers * config.kv_heads, config.head_dim)
        kv = norm_rope(kv, rotation, self.k_norm[0], self.k_norm, q_heads=0, eps=config.eps)
        return kv.view(-1, 2, config.layers, config.kv_heads, config.head_dim)


class BlockGraph(nn.Module):
    """Drafts one block for each request. It owns the drafter's layers, and a family adds `draft` and a head."""

    def __init__(self, config: BlockConfig, read: Reader) -> None:
        super().__init__()
        self.config = config
        self.outputs = ["candidates", "transitions"]
        self.layers = DecoderStack(WeightLoader(config.decoder, read, ""), self.make_mixer, self.make_mlp)

    def make_mixer(self, weights: WeightLoader, index: int) -> nn.Module:
        return SelfAttention(weights.under("self_attn"), self.config.decoder.windows[index])

    def make_mlp(self, weights: WeightLoader, index: int) -> nn.Module:
        return GatedMLP(weights.under("mlp"))

    @staticmethod
    def read_tables(config: BlockConfig, read: Reader, head: Tensor) -> Sequence[Tensor]:
        """Return the tensors of `Tables.family`."""
        return ()

    def forward(
        self,
        embeddings: Tensor,
        rotation: Tensor,
        anchors: Tensor,
        context_lens: Tensor,
        page_table: Tensor,
        *resident: Tensor,
    ) -> tuple[Tensor, ...]:
        """Returns the candidate tokens [requests, depth, k] and the transition logits [requests, depth, k, k].

        `transitions[r, d, i, j]` is the logit of candidate j at depth d, given that its parent is candidate i of the
        depth before. A drafter with a confidence head also returns a logit for each parent, [requests, depth, k].

        embeddings    [requests, block, hidden]: the anchor's embedding, and then the mask token's
        rotation      [requests, block, 2, head_dim]
        anchors       [requests]: the last token of each request
        context_lens  [requests]: the number of tokens in the KV cache, which is also the anchor's position
        resident      `Tables.inputs`, and then each layer's KV cache, which is only read
        """
        config = self.config
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            # If Dynamo has already compiled a drafter of other sizes, it would make these dynamic, and stall.
            torch._check(embeddings.shape[1] == config.block)
            torch._check(embeddings.shape[2] == config.decoder.hidden)
        caches_start = len(resident) - len(self.layers)
        tables = Tables.from_inputs(config, resident[:caches_start])
        metadata = {
            causal: DraftBlocks(page_table, context_lens, embeddings.shape[1], causal=causal)
            for causal in dict.fromkeys(config.causal)
        }
        block = Block(embeddings, rotation, [metadata[causal] for causal in config.causal], resident[caches_start:])
        return self.draft(block, anchors, tables)

    def draft(self, block: Block, anchors: Tensor, tables: Tables) -> tuple[Tensor, ...]:
        """Compute the outputs of `forward`, by calling `run_layers` and then applying the family's head."""
        raise NotImplementedError

    def run_layers(self, block: Block, hook: PostLayerHook | None = None) -> tuple[Tensor, ...]:
        """Return the final hidden states of the positions that draft, [requests, depth, hidden].

        They are followed by any further tensors that `hook` returned for the last layer.
        """
        x, *extras = self.run_layers_deferred(block, hook or self.finish_layer)
        return self.drafting_positions(finished(x), block), *extras

    def run_layers_deferred(self, block: Block, hook: PostLayerHook) -> tuple[Any, ...]:
        """Do as `run_layers`, but return the final hidden states as `hook` left them, for every token."""
        residual = block.embeddings.flatten(0, 1)
        x = rms_norm(residual, self.layers.first_norm, eps=self.config.decoder.eps)
        rotation = block.rotation.flatten(0, 1)
        for index, (layer, metadata, kv_cache) in enumerate(zip(self.layers, block.attn_metadata, block.kv_caches)):
            output, residual = layer(x, residual, rotation, metadata, kv_cache)
            x, residual, *extras = hook(index, output, residual.view(block.embeddings.shape))
        return x, *extras

    def drafting_positions(self, x: Tensor, block: Block) -> Tensor:
        """From hidden states [tokens, hidden], take [requests, depth, hidden]."""
        x = x.view(block.embeddings.shape)
        return x if self.config.shifted else x[:, 1:].contiguous()

    def finish_layer(self, index: int, x: Projected, residual: Tensor) -> tuple[Normed, Tensor]:
        """The default `PostLayerHook`, which adds the residual and normalises."""
        return add_and_norm(x, self.norm_after(index), residual.flatten(0, 1), self.config.decoder.eps)

    def norm_after(self, index: int) -> Tensor:
        return list(self.layers)[index].next_norm


def score_tokens(x: Tensor, token_ids: Tensor, table: Tensor) -> Tensor:
    """Multiply `x` [..., parents, width] by the rows `token_ids` [..., k] of `table`, in float32: [..., parents, k]."""
    return x.float() @ F.embedding(token_ids, table).float().mT
