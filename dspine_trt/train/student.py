"""The drafter that is being trained: the runtime's modules, run on many blocks of each conversation at once."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dspine_plugins.injection import inject, project_messages
from dspine_plugins.norm import rms_norm
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.config.drafters.dspark import CHILD_TABLE, PARENT_TABLE
from dspine_runtime.config.drafters.dspine import BRIDGE
from dspine_runtime.layers.rotary import Rotary
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.models.drafters.block import Block, ContextGraph
from dspine_runtime.models.drafters.dspark import DSparkGraph
from dspine_runtime.models.drafters.dspine import DSpineGraph, parent_terms
from dspine_runtime.models.drafters.registry import make_block_graph

from .data.batches import Batch

_TEACHER_FORCED_SHARE = 0.6  # The published drafter forces three of its five layers.


def teacher_layers(config: BlockConfig) -> int:
    """The number of layers, from the first, whose injections may be teacher-forced. The last layer never is."""
    return min(round(_TEACHER_FORCED_SHARE * config.decoder.layers), config.decoder.layers - 1)


@dataclass(frozen=True)
class AnchoredBlocks:
    """Attention for training. Each block attends to its conversation up to its anchor, and to itself."""

    anchors: Tensor  # [conversations, anchors]: the index of each block's anchor in its conversation.
    context_positions: Tensor  # [conversations, length]
    block_positions: Tensor  # [conversations, anchors, block]
    causal: bool

    def attend(self, qkv: Tensor, kv_cache: Tensor, window: int) -> Tensor:
        """`kv_cache` holds the context's keys and values, [conversations, length, 2, kv heads, head_dim]."""
        count, anchors, block = self.block_positions.shape
        _, length, _, kv_heads, head_dim = kv_cache.shape
        q_heads = qkv.shape[1] - 2 * kv_heads
        q, block_k, block_v = qkv.view(count, anchors, block, -1, head_dim).split((q_heads, kv_heads, kv_heads), 3)
        # The queries become [conversations, kv heads, anchors, block, group, head_dim].
        q = (q * head_dim**-0.5).unflatten(3, (kv_heads, -1)).permute(0, 3, 1, 2, 4, 5).contiguous()
        block_k = block_k.permute(0, 3, 1, 2, 4)
        block_v = block_v.permute(0, 3, 1, 2, 4)
        k, v = kv_cache.permute(2, 0, 3, 1, 4)

        context_mask, block_mask = self._masks(window)
        context_scores = (q.flatten(2, 4) @ k.mT).view(*q.shape[:-1], length).float()
        context_scores = context_scores.where(context_mask[:, None, :, :, None], -torch.inf)
        block_scores = (q.flatten(3, 4) @ block_k.mT).view(*q.shape[:-1], block).float()
        block_scores = block_scores.where(block_mask[:, None], -torch.inf)

        # The two sets of scores share one softmax, which is computed without concatenating them.
        largest = torch.maximum(context_scores.amax(-1, keepdim=True), block_scores.amax(-1, keepdim=True)).detach()
        context_scores = (context_scores - largest).exp()
        block_scores = (block_scores - largest).exp()
        output = (context_scores.to(v.dtype).flatten(2, 4) @ v).view(q.shape)
        output = output + (block_scores.to(v.dtype).flatten(3, 4) @ block_v).view(q.shape)
        output = output / (context_scores.sum(-1, keepdim=True) + block_scores.sum(-1, keepdim=True))
        return output.to(v.dtype).permute(0, 2, 3, 1, 4, 5).reshape(len(qkv), -1, head_dim)

    def _masks(self, window: int) -> tuple[Tensor, Tensor]:
        """Return which tokens of the context, and which tokens of its block, each token of a block attends to."""
        device = self.anchors.device
        offsets = torch.arange(self.block_positions.shape[2], device=device)
        context_indices = torch.arange(self.context_positions.shape[1], device=device)
        context_mask = (context_indices < self.anchors[..., None])[:, :, None]
        block_mask = (offsets <= offsets[:, None]) | (not self.causal)
        if window:
            in_window = self.context_positions[:, None, None] > self.block_positions[..., None] - window
            context_mask = context_mask & in_window
            block_mask = block_mask & (offsets > offsets[:, None] - window)
        return context_mask, block_mask


class Drafts(NamedTuple):
    """What the loss is computed from. Each is [blocks, depth, ...], and is None if the family lacks that part."""

    first: Tensor  # The drafter's final hidden states, which are the LM head's input.
    refined: Tensor | None = None  # DSpine's final hidden states, with the last injection redone for the true parent.
    alignment: Tensor | None = None  # DSpine's cosine distance from each layer's code to the true token's, summed.
    correction: Tensor | None = None  # What DSpark's Markov head adds to the logits, given the true parent.
    confidence: Tensor | None = None  # The logits of DSpark's confidence head.


class Student:
    """The drafter's modules for one training step, built from tensors that carry gradients back to `Weights`."""

    def __init__(self, config: BlockConfig, read: Reader, embedding: Tensor, rotary: Rotary, injects: bool) -> None:
        """Unless `injects` is set, a DSpine drafter runs without its injections."""
        self.config = config
        self.embedding = embedding
        self.rotary = rotary
        self.injects = injects
        self.context = ContextGraph(config, read)
        self.block = make_block_graph(config, read)
        names = [f"{BRIDGE}codebook"] if isinstance(self.block, DSpineGraph) else [PARENT_TABLE, CHILD_TABLE]
        self.tables = [read(name) for name in names] if config.table_widths else []

    def draft(self, batch: Batch, teacher_forcing_prob: Tensor) -> Drafts:
        """`teacher_forcing_prob` is the probability that a block's early injections are teacher-forced."""
        config = self.config
        count, length = batch.positions.shape
        aux_hidden_states = batch.states[:, :, : len(config.target_layer_ids)]
        aux_hidden_states = aux_hidden_states.to(self.embedding.dtype).reshape(count * length, -1)
        kv = self.context(aux_hidden_states, self.rotary(batch.positions.flatten()))
        kv_caches = kv.unflatten(0, (count, length)).unbind(3)

        tokens = batch.tokens.flatten(0, 1)
        block_size = tokens.shape[1] - 1 if config.shifted else tokens.shape[1]
        offsets = torch.arange(block_size, device=tokens.device)
        positions = batch.positions.gather(1, batch.anchors)[..., None] + offsets
        embeddings = F.embedding(tokens[:, :1].where(offsets == 0, config.mask_token), self.embedding)
        attention = [AnchoredBlocks(batch.anchors, batch.positions, positions, causal) for causal in config.causal]
        block = Block(embeddings, self.rotary(positions.flatten(0, 1)), attention, kv_caches)
        if isinstance(self.block, DSpineGraph) and self.injects:
            teacher_forced = batch.teacher_forcing_draws.flatten() < teacher_forcing_prob
            return self._draft_dspine(self.block, block, tokens, teacher_forced)
        hidden = self.block.run_layers(block)[0]
        if isinstance(self.block, DSparkGraph):
            return self._draft_dspark(self.block, hidden, tokens[:, :-1], batch.vocabulary)
        return Drafts(hidden)

    def _draft_dspine(self, graph: DSpineGraph, block: Block, tokens: Tensor, forced_blocks: Tensor) -> Drafts:
        codes = F.embedding(tokens, self.tables[0])
        true_terms = parent_terms(codes[:, :-1], graph.mix)
        is_anchor = torch.arange(tokens.shape[1] - 1, device=tokens.device) == 0
        forced = forced_blocks[:, None] | is_anchor
        injection = _TeacherForcedInjection(true_terms, forced, codes[:, 1:], teacher_layers(self.config))
        hidden, before, gate = graph.run_layers(block, partial(graph.inject, injection))
        write, norm = injection.last_weights
        residual = inject(before, gate, true_terms, graph.bias, write)
        refined = rms_norm(residual[:, 1:], norm, eps=self.config.decoder.eps)
        return Drafts(hidden, refined, torch.stack(injection.cosine_distances).sum(0))

    def _draft_dspark(self, graph: DSparkGraph, hidden: Tensor, parents: Tensor, vocabulary: Tensor) -> Drafts:
        codes = None
        correction = None
        if self.tables:
            parent_table, child_table = self.tables
            codes = F.embedding(parents, parent_table)
            state = torch.zeros_like(codes[:, :1])
            messages = []
            for step_codes, step_hidden in zip(codes.split(1, 1), hidden.split(1, 1)):
                message, state = graph.message(step_codes, step_hidden, state)
                messages.append(message)
            correction = F.linear(torch.cat(messages, 1), F.embedding(vocabulary, child_table))
        confidence = graph.confidence(hidden, codes) if graph.config.confidence else None
        return Drafts(hidden, correction=correction, confidence=confidence)


class _TeacherForcedInjection:
    """Stands in for `gated_injection`. It adds teacher forcing, and records how far each layer's code is from true."""

    def __init__(self, true_terms: Tensor, forced: Tensor, true_codes: Tensor, forced_layers: int) -> None:
        """Where `forced` is set, the first `forced_layers` layers inject `true_terms`, which the true parents give."""
        self._true_terms = true_terms
        self._forced = forced
        self._true_codes = true_codes
        self._forced_layers = forced_layers
        self.cosine_distances: list[Tensor] = []

    def __call__(
        self, x: Tensor, residual: Tensor, *weights: Tensor, eps: float, norm_eps: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        read, mix, bias, write, norm = weights
        self.last_weights = write, norm
        before = x + residual
        gate, terms = project_messages(before, read, mix, eps)
        layer = len(self.cosine_distances)
        if layer < self._forced_layers:
            terms = self._true_terms.where(self._forced[..., None], terms[:, :-1])
        else:
            terms = torch.cat((self._true_terms[:, :1], terms[:, 1:-1]), 1)
        residual = inject(before, gate, terms, bias, write)
        code = F.normalize(F.linear(residual, read)[:, 1:].float(), dim=-1)
        self.cosine_distances.append(1 - (code * self._true_codes).sum(-1))
        residual = residual.flatten(0, 1)
        return rms_norm(residual, norm, eps=norm_eps), residual, before, gate
