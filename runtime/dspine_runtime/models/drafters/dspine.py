"""DSpine: a gated injection after each layer, and the Transition Cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspine_plugins.injection import gated_injection
from dspine_plugins.top_k import top_k
from dspine_plugins.transition import transition_cache
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.config.drafters.dspine import BRIDGE, DSpineConfig
from dspine_runtime.layers.deferred import DeferredNorm, Projected, finished
from dspine_runtime.layers.linear import Linear, frozen
from dspine_runtime.layers.weight_loader import Reader

from .block import Block, BlockGraph, Tables


def parent_terms(codes: Tensor, mix: Tensor) -> Tensor:
    """Return the gate term and the value that a token passes to its child, from the token's row of the codebook."""
    return F.linear(codes * codes.shape[-1] ** 0.5, mix[len(mix) // 3 :])


def _read_mix(read: Reader) -> Tensor:
    """Stack the three projections of a code: to the child's gate term, the parent's gate term and the value."""
    return torch.cat([read(f"{BRIDGE}{name}.weight") for name in ("gate", "predecessor_gate", "prev")])


class _InjectionWeights(nn.Module):
    """One layer's two projections: `read` takes a code from the residual, and `write` adds a message to it."""

    def __init__(self, read: Tensor, write: Tensor) -> None:
        super().__init__()
        self.read = frozen(read.clone())
        self.write = frozen(write.clone())


class DSpineGraph(BlockGraph):
    """Injects a message from the previous position after each layer.

    The Transition Cache then redoes the last injection for every candidate parent, which gives the transition logits.
    """

    config: DSpineConfig

    def __init__(self, config: DSpineConfig, read: Reader) -> None:
        super().__init__(config, read)
        reads = torch.cat((read(f"{BRIDGE}early_read_weights"), read(f"{BRIDGE}read_weight")[None]))
        writes = read(f"{BRIDGE}feature_write_weights")
        self.injections = nn.ModuleDict(
            {str(index): _InjectionWeights(reads[index], writes[index]) for index in sorted(config.writes)}
        )
        self.mix = frozen(_read_mix(read))
        self.bias = frozen(read(f"{BRIDGE}gate.bias"))
        # With these two, the Transition Cache gets the final norm's divisor without forming each pair's residual.
        self.project = Linear(writes[-1].T.contiguous())
        self.gram = frozen((writes[-1].T.float() @ writes[-1].float()).to(writes.dtype))

    @staticmethod
    def read_tables(config: BlockConfig, read: Reader, head: Tensor) -> Sequence[Tensor]:
        parent_table = parent_terms(read(f"{BRIDGE}codebook"), _read_mix(read))
        child_table = head @ (read("norm.weight")[:, None] * read(f"{BRIDGE}feature_write_weights")[-1])
        return parent_table, child_table

    def draft(self, block: Block, anchors: Tensor, tables: Tables) -> tuple[Tensor, ...]:
        parent_table, child_table = tables.family
        hook = partial(self.inject, partial(_inject_and_defer_norm, anchors, parent_table))
        normed, before_injection, gate = self.run_layers_deferred(block, hook)
        # The rest of the norm would scale all of a position's logits alike, and so choose the same candidates.
        hidden = self.drafting_positions(normed.weighted, block)
        candidates = top_k(tables.search.multiply(hidden), k=self.config.candidates)
        transitions = transition_cache(
            before_injection,
            gate,
            self.project(before_injection),
            anchors,
            candidates,
            tables.head,
            parent_table,
            child_table,
            self.gram,
            self.bias,
            self.norm_after(-1),
            norm_eps=self.config.decoder.eps,
        )
        return candidates, transitions

    def inject(
        self, injection: Callable[..., Sequence[Any]], index: int, x: Projected, residual: Tensor
    ) -> Sequence[Any]:
        """Add the residual, apply the gated injection and normalise. Bind `injection` to get a hook.

        The hook's further results are the residual before the injection, and each position's gate term.
        """
        if index not in self.config.writes:
            return self.finish_layer(index, x, residual)
        layer = self.injections[str(index)]
        weights = layer.read, self.mix, self.bias, layer.write, self.norm_after(index)
        output = finished(x).view_as(residual)
        return injection(output, residual, *weights, eps=self.config.eps, norm_eps=self.config.decoder.eps)


def _inject_and_defer_norm(
    anchors: Tensor, parent_table: Tensor, x: Tensor, residual: Tensor, *weights: Tensor, eps: float, norm_eps: float
) -> tuple[DeferredNorm, Tensor, Tensor, Tensor]:
    """Call `gated_injection`, whose last weight is the norm's, and return what a hook returns."""
    weighted, squares, after, before, gate = gated_injection(x, residual, anchors, parent_table, *weights, eps=eps)
    residual = after.flatten(0, 1)
    normed = DeferredNorm(weighted.flatten(0, 1), squares.flatten(0, 1), residual, weights[-1], norm_eps)
    return normed, residual, before, gate
