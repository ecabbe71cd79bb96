"""Drafters as the round sees them: they follow the target's taps, and propose trees."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dspine_plugins.sampling import penalize
from dspine_plugins.selection import score_edges, select_tree

from .checkpoints.dspine import DSpineConfig
from .limits import Limits
from .models.dspine import Tables
from .models.layers import Rotary
from .state import Batch, Sampler, SlotState, allocate_pools


class Tree(NamedTuple):
    """One tree a request, each [requests, nodes]. Node 0 is the anchor, and any prefix of the nodes is a tree."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor  # The log-probability that the node is accepted.
    failed: Tensor  # [requests] bool: the drafter's numbers were not finite. The tree is valid, but a poor guess.

    @classmethod
    def bare(cls, anchors: Tensor) -> "Tree":
        """Plain decoding."""
        zeros = torch.zeros_like(anchors)[:, None]
        return cls(anchors[:, None], zeros, zeros.float(), zeros[:, 0].bool())


class Drafter(Protocol):
    taps: Sequence[int]  # The target layers that `observe` wants.
    depth: int  # No node lies deeper.

    def observe(self, taps: Tensor, positions: Tensor, cells: Tensor) -> None:
        """Take in tokens that the target has seen and kept. `taps` is [rows, taps * hidden]."""

    def propose(self, state: SlotState, batch: Batch, nodes: int, sampler: Sampler) -> Tree: ...


class Backend(NamedTuple):
    """Something that runs `ContextGraph` and `BlockGraph`. A result is valid until the next call."""

    name: str
    context: Callable[..., Tensor]
    block: Callable[..., tuple[Tensor, Tensor]]


class BlockDrafter:
    """Drafts a whole block in one pass, from its own paged cache."""

    def __init__(
        self, config: DSpineConfig, backend: Backend, embedding: Tensor, tables: Tables, limits: Limits, *, chain: bool
    ) -> None:
        self.taps: Sequence[int] = config.taps
        self.depth = config.block - 1
        self.backend, self._embedding, self.tables, self._chain = backend, embedding, tables, chain
        self.pools = allocate_pools(config.decoder, limits, embedding)
        self._rotary = Rotary(config.decoder.rope, embedding.device)
        self._steps = torch.arange(config.block, dtype=torch.int32, device=embedding.device)
        self._mask_token = config.mask_token

    def observe(self, taps: Tensor, positions: Tensor, cells: Tensor) -> None:
        kv = self.backend.context(taps, self._rotary(positions))
        self.pools.flatten(1, 2)[:, cells] = kv.permute(2, 0, 1, 3, 4)

    def draft(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The candidates and their Transition Cache."""
        tokens = torch.where(self._steps == 0, batch.anchors[:, None], self._mask_token)
        embeddings, rotation = F.embedding(tokens, self._embedding), self._rotary(batch.lengths[:, None] + self._steps)
        request = batch.anchors, batch.lengths, batch.page_table
        return self.backend.block(embeddings, rotation, *request, *self.tables, *self.pools.unbind())

    def propose(self, state: SlotState, batch: Batch, nodes: int, sampler: Sampler) -> Tree:
        candidates, transitions = self.draft(batch)
        if sampler is Sampler.FULL:  # The penalties here miss the drafts on a node's own path, which costs only speed.
            at = batch.slots[:, None, None, None], candidates[:, :, None]
            controls = state.controls[batch.slots][:, None, None]
            transitions = penalize(transitions + state.bias[at], state.counts[at], state.prompted[at], controls)
        edges = score_edges(transitions, candidates, batch.lengths, batch.slots, state.controls, state.keys)
        tree = select_tree(edges, candidates, batch.anchors, nodes=nodes, chain=self._chain)
        return Tree(*tree, failed=~transitions.sum((1, 2, 3)).isfinite())
