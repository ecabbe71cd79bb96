"""The two passes that advance requests, the round and prefill. Neither reads anything back to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from dspine_plugins.acceptance import Tally, accept
from dspine_plugins.attention import Layout
from dspine_plugins.packing import SPARE_PAGE, pack_trees
from dspine_plugins.sampling import adjust_logits, sample

from .drafting import Drafter, Tree
from .limits import Limits
from .models.target import Target
from .report import ReportFormat
from .state import Batch, Sampler, SlotState, allocate_pools


class RoundShape(NamedTuple):
    """All that a captured graph fixes."""

    requests: int
    nodes: int  # Rows for each request. With 1, nothing is drafted.
    sampler: Sampler


class Rows(NamedTuple):
    """The nodes of every tree, packed. The first four are [rows]; `bounds` and `slots` are per request."""

    tokens: Tensor
    parents: Tensor
    positions: Tensor
    owners: Tensor
    bounds: Tensor
    slots: Tensor


class Decoder:
    def __init__(self, target: Target, drafter: Drafter | None, limits: Limits) -> None:
        self.target, self.drafter, self.limits = target, drafter, limits
        self.pools = allocate_pools(target.config, limits, target.embedding)
        self._layer_pools = [pool.detach() for pool in self.pools]
        self._taps, self._depth = (drafter.taps, drafter.depth) if drafter else ((), 0)
        self.state = SlotState(limits, target.config.vocabulary, self._depth + 1, target.embedding.device)

    def report_format(self, nodes: int, sampler: Sampler) -> ReportFormat:
        return ReportFormat(min(nodes, self._depth + 1), sampler, self.target.config.vocabulary)

    def round(self, slots: Tensor, shape: RoundShape) -> Tensor:
        """Draft, verify, accept and commit for the requests in `slots`. Returns their report."""
        report = self.report_format(shape.nodes, shape.sampler)
        batch = self.state.gather(slots)
        tree = self._draft(batch, shape)
        rows, layout, cells = self._pack(tree, batch, shape)
        hidden, taps = self.target(rows.tokens, layout, self._layer_pools, self._taps)
        logits = self.target.head(hidden)
        path, tokens, tally = self._accept(logits, rows, report)
        self._commit(path, Tally(*tally.unbind(1)).emitted, rows, cells, taps)
        return report.write(tally, tree.failed, tokens, logits, path)

    def prefill(self, tokens: Tensor, layout: Layout, ends: Rows, sampler: Sampler) -> Tensor:
        """Cache a chunk of each request's tokens. Returns their report.

        `ends` has the last row of each chunk: a tree of one node if it completes the prompt, and otherwise of none.
        """
        report = self.report_format(1, sampler)
        hidden, taps = self.target(tokens, layout, self._layer_pools, self._taps)
        if self.drafter and layout.cells is not None:
            self.drafter.observe(torch.cat(taps, 1), layout.positions, layout.cells)
        logits = self.target.head(hidden[layout.bounds[:, 1] - 1])
        path, tokens, tally = self._accept(logits, ends, report)
        return report.write(tally, torch.zeros_like(ends.slots), tokens, logits, path)

    def _draft(self, batch: Batch, shape: RoundShape) -> Tree:
        if self.drafter and shape.nodes > 1:
            return self.drafter.propose(self.state, batch, shape.nodes, shape.sampler)
        return Tree.bare(batch.anchors)

    def _pack(self, tree: Tree, batch: Batch, shape: RoundShape) -> tuple[Rows, Layout, Tensor]:
        """A tree is cut short at the end of the context. A frozen slot gets no rows at all."""
        room = (self.limits.capacity - batch.lengths).clamp(max=shape.nodes)
        sizes = torch.where(self.state.remaining[batch.slots] > 0, room, 0)
        tokens, parents, positions, owners, cells, spans, bounds = pack_trees(
            *(tree.tokens, tree.parents, sizes, batch.lengths, batch.slots, batch.page_table),
            rows=shape.requests * shape.nodes,
            page_size=self.limits.page_size,
        )
        layout = Layout(batch.page_table, batch.lengths, bounds, positions, spans, cells=cells)
        return Rows(tokens, parents, positions, owners, bounds, batch.slots), layout, cells

    def _accept(self, logits: Tensor, rows: Rows, report: ReportFormat) -> tuple[Tensor, Tensor, Tensor]:
        """Let the target choose at every row, walk the trees, and give each request the tokens that it has won."""
        state, sampler = self.state, report.sampler
        if sampler is Sampler.FULL:
            logits = adjust_logits(
                *(logits, rows.tokens, rows.parents, rows.positions, rows.owners),
                *(state.controls, state.bias, state.counts, state.prompted, state.stops),
            )
        picks = sample(
            logits, rows.positions, rows.owners, state.controls, state.keys, greedy=sampler is Sampler.GREEDY
        )
        path, tokens, tally = accept(
            picks, rows.tokens, rows.parents, rows.bounds, rows.slots, state.remaining, state.stops, steps=report.steps
        )
        counts = Tally(*tally.unbind(1))
        state.advance(rows.slots, tokens, counts.emitted, counts.remaining, sampler)
        return path, tokens, tally

    def _commit(self, path: Tensor, emitted: Tensor, rows: Rows, cells: Tensor, taps: list[Tensor]) -> None:
        """Make the walked rows part of both caches. Step i of a path belongs in the cell that node i was given."""
        if not self.drafter:
            return
        step = torch.arange(path.shape[1], dtype=torch.int32, device=path.device)
        kept = step < emitted[:, None]
        homes = cells[torch.where(kept, rows.bounds[:, :1] + step, 0)]
        homes, path = torch.where(kept, homes, SPARE_PAGE * self.limits.page_size).flatten(), path.flatten()
        if len(step) > 1:
            cache = self.pools.flatten(1, 2)
            cache[:, homes] = cache[:, cells[path]]
        self.drafter.observe(torch.cat(taps, 1)[path], rows.positions[path], homes)
