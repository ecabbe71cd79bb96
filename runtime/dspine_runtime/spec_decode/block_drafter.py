"""Drafters that read the target's hidden states and draft a whole block of tokens in one forward pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dspine_plugins.attention import tree_attention
from dspine_plugins.embed_block import embed_block
from dspine_runtime.batch.kv_cache import allocate_kv_caches
from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.config.drafters.block import SHORTEST_BLOCK, BlockConfig
from dspine_runtime.core.limits import Limits
from dspine_runtime.layers.rotary import Rotary
from dspine_runtime.models.cpu_graph import MOST_TOKENS, GraphedFunction
from dspine_runtime.models.drafters.block import Tables

from .drafter import TargetHiddenStates, Tree
from .tree_builder import TreeBuilder

_MAX_DEFERRED_UPDATES = 32
"""On the CPU a pass over a few tokens costs as much as one over this many, so context updates are batched."""
_MAX_CPU_BATCH = 8
"""On the CPU, the logits of more requests than this cost more in page faults than batching saves."""


class Backend(NamedTuple):
    """Runs a drafter's `ContextGraph` and `BlockGraph`, in PyTorch or TensorRT.

    A result is valid only until the next call.
    """

    name: str
    context: Callable[..., Tensor]
    block: Callable[..., tuple[Tensor, ...]]


class BlockPass:
    """Feeds a backend's two graphs. It owns the drafter's KV cache, and looks up embeddings and rotary angles."""

    def __init__(
        self, config: BlockConfig, backend: Backend, embedding: Tensor, tables: Tables, limits: Limits
    ) -> None:
        self.config = config
        self.backend = backend
        self.tables = tables
        num_pages = limits.window_pages or limits.pages
        self.kv_caches = allocate_kv_caches(config.decoder, num_pages, limits.page_size, embedding)
        self._embedding = embedding
        self._rotary = Rotary(config.decoder, embedding.device)
        self._cpu_graphs = GraphedFunction()

    def update_context(self, aux_hidden_states: Tensor, positions: Tensor, slot_mapping: Tensor) -> None:
        """Project the target's hidden states to the drafter's keys and values, and write those to the KV cache."""
        kv = self.backend.context(aux_hidden_states, self._rotary(positions))
        self.kv_caches.flatten(1, 2)[:, slot_mapping] = kv.permute(2, 0, 1, 3, 4)

    def draft(
        self, anchors: Tensor, context_lens: Tensor, page_table: Tensor, depth: int | None = None
    ) -> tuple[Tensor, ...]:
        """Run `BlockGraph` on each request's anchor followed by mask tokens, and return its outputs.

        On a GPU, a drafter that `has_short_blocks` drafts no more than `depth` positions.
        """
        inputs = anchors, context_lens, page_table
        if anchors.is_cpu and len(anchors) > _MAX_CPU_BATCH:
            return self._draft_in_chunks(inputs)
        if self._may_replay(len(anchors)):
            return self._cpu_graphs.call(self._run_block, *inputs)
        if depth and self.config.has_short_blocks and not anchors.is_cpu:
            return self._run_block(*inputs, min(max(depth + 1, SHORTEST_BLOCK), self.config.block))
        return self._run_block(*inputs)

    def _may_replay(self, requests: int) -> bool:
        """A CPU graph needs attention's CPU kernel, since the reference reads the page table into Python."""
        is_small = requests * self.config.block <= MOST_TOKENS
        has_kernel = tree_attention.choose((self._embedding, self.kv_caches)) == "cpu_kernel"
        return is_small and has_kernel and self.backend.name == "torch" and torch.is_inference_mode_enabled()

    def _run_block(
        self, anchors: Tensor, context_lens: Tensor, page_table: Tensor, block: int | None = None
    ) -> tuple[Tensor, ...]:
        embeddings, rotation = embed_block(
            self._embedding,
            anchors,
            context_lens,
            self._rotary.frequencies,
            self._rotary.scales,
            block=block or self.config.block,
            mask_token=self.config.mask_token,
        )
        resident = *self.tables.inputs, *self.kv_caches.unbind()
        return self.backend.block(embeddings, rotation, anchors, context_lens, page_table, *resident)

    def _draft_in_chunks(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        split_inputs = [tensor.split(_MAX_CPU_BATCH) for tensor in inputs]
        chunk_outputs = [
            self.draft(anchors, context_lens, pages) for anchors, context_lens, pages in zip(*split_inputs)
        ]
        return tuple(torch.cat(outputs) for outputs in zip(*chunk_outputs))


class BlockDrafter:
    """The `Drafter` of DSpine, DFlash and DSpark: a `BlockPass` scores candidates, and a `TreeBuilder` picks the tree.

    It owns the context updates that have been deferred on the CPU.
    """

    def __init__(self, block: BlockPass, tree_builder: TreeBuilder) -> None:
        self.block = block
        self.tree_builder = tree_builder
        self.kv_caches = block.kv_caches
        self.depth = tree_builder.depth
        self.target_layer_ids: Sequence[int] = block.config.target_layer_ids
        self.calibration = tree_builder.calibration if tree_builder.calibration.learns else None
        self._deferred: list[tuple[Tensor, Tensor, Tensor]] = []

    def update_context(self, state: RequestStates, hidden_states: TargetHiddenStates) -> None:
        """On the CPU, updates from rounds with no drafts wait until there are many, or until the next draft."""
        aux_hidden_states = torch.cat(hidden_states.aux_hidden_states, 1)
        self._deferred.append((aux_hidden_states, hidden_states.positions, hidden_states.slot_mapping))
        may_defer = hidden_states.idle and hidden_states.slot_mapping.is_cpu
        if not may_defer or len(self._deferred) == _MAX_DEFERRED_UPDATES:
            self.catch_up()

    def propose(self, state: RequestStates, batch: Batch, useful_depth: int) -> Tree:
        self.catch_up()
        fills_a_tree = self.block.config.candidates**useful_depth >= self.tree_builder.num_nodes
        depth = useful_depth if fills_a_tree else None
        outputs = self.block.draft(batch.anchors, batch.context_lens, batch.page_table, depth)
        return self.tree_builder.build(state, batch, *outputs)

    def catch_up(self) -> None:
        """Write all the deferred updates to the KV cache in one pass."""
        deferred = self._deferred
        self._deferred = []
        if len(deferred) == 1:
            self.block.update_context(*deferred[0])
        elif deferred:
            aux_hidden_states, positions, slot_mapping = map(torch.cat, zip(*deferred))
            # A page may have gone to another request meanwhile, so only the last write to each KV slot counts.
            last_writes = {kv_slot: index for index, kv_slot in enumerate(slot_mapping.tolist())}
            kept = list(last_writes.values())
            self.block.update_context(aux_hidden_states[kept], positions[kept], slot_mapping[kept])
