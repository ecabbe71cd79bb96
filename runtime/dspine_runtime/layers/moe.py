"""The feed-forward half of a decoder layer, as a mixture of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspine_plugins.experts import mixture_of_experts
from dspine_plugins.sigmoid_gate import sigmoid_gate
from dspine_runtime.config.moe import MoEConfig
from dspine_runtime.utils.errors import CheckpointError

from .deferred import DeferredNorm, Normed, finished
from .linear import frozen
from .mlp import GatedMLP
from .quantization import PanelMatrix, WeightMatrix
from .weight_loader import WeightLoader

Expert = tuple[WeightMatrix, WeightMatrix]
"""Its gate and up projections as one matrix, and its down projection."""


class MixtureOfExperts(nn.Module):
    """It owns a router and the stacked weights of SwiGLU experts, of which any shared ones come last."""

    def __init__(self, weights: WeightLoader, moe: MoEConfig) -> None:
        """`weights` are those of the whole layer."""
        super().__init__()
        # The router is never quantised, since a small error there changes which experts run.
        exact = weights._replace(config=replace(weights.config, quantization=None, stored=None))
        self.router = exact.linear(moe.router, *(["mlp.shared_expert_gate"] if moe.shared_experts else []))
        self.shared_mlp = None
        """A quantised checkpoint's shared expert runs by itself, since it often has another format than the others."""
        if weights.config.stored and moe.shared_experts:
            self.shared_mlp = GatedMLP(weights.under("mlp.shared_expert"))
            moe = replace(moe, shared_intermediate=0)
        self.config = moe
        gate_ups, downs = zip(*_routed_experts(weights, moe), *_shared_experts(weights, moe))
        if len({matrix.quantization for matrix in (*gate_ups, *downs)}) > 1:
            raise CheckpointError(f"{weights.prefix}mlp.experts must be all quantised or all unquantised")
        self.fp8 = downs[0].quantization == "fp8"
        packs = bool(weights.pack_for and self.router.weight.is_cpu and mixture_of_experts.cpu_kernel)
        self.gate_up, self.gate_up_scales = stack_experts(gate_ups, packs)
        self.down, self.down_scales = stack_experts(downs, packs)

    @property
    def idle_bytes(self) -> int:
        """The size of the experts that one token does not read."""
        expert_bytes = sum(stack[0].nbytes for stack in self.parameters(recurse=False))
        return (self.config.experts - self.config.top_k) * expert_bytes

    def forward(self, x: Normed) -> Tensor:
        router_logits = self.router.forward(x)
        if self.shared_mlp is None:
            return self._run_stacked(x, router_logits)
        shared = finished(self.shared_mlp(x))
        gated = sigmoid_gate(shared, router_logits[:, -1:].expand_as(shared))
        return self._run_stacked(x, router_logits[:, :-1]) + gated

    def _run_stacked(self, x: Normed, router_logits: Tensor) -> Tensor:
        moe = self.config
        x, squares, eps = (x.weighted, x.squares, x.eps) if isinstance(x, DeferredNorm) else (x, None, 0.0)
        return mixture_of_experts(
            x,
            router_logits,
            self.gate_up,
            self.down,
            self.gate_up_scales,
            self.down_scales,
            squares,
            top_k=moe.top_k,
            shared=moe.shared_experts,
            renormalize=moe.renormalize,
            eps=eps,
            fp8=self.fp8,
        )


def _routed_experts(weights: WeightLoader, moe: MoEConfig) -> Iterator[Expert]:
    try:
        gate_ups = weights.tensor(moe.stacked_gate_up)
    except KeyError:  # Each expert has tensors of its own.
        for index in range(moe.experts):
            expert = weights.under(f"mlp.experts.{index}")
            yield expert.matrix("gate_proj", "up_proj"), expert.matrix("down_proj")
    else:
        for gate_up, down in zip(gate_ups, weights.tensor(moe.stacked_down)):
            yield weights.plain_matrix(gate_up), weights.plain_matrix(down)


def _shared_experts(weights: WeightLoader, moe: MoEConfig) -> Iterator[Expert]:
    """Cut the shared expert into parts as wide as the others. Zeros fill up the last part, and add nothing."""
    if not moe.shared_experts:
        return
    gate, up, down = (weights.tensor(f"mlp.shared_expert.{name}_proj.weight") for name in ("gate", "up", "down"))
    padding = -moe.shared_intermediate % moe.intermediate
    gate_ups = F.pad(torch.stack((gate, up)), (0, 0, 0, padding)).split(moe.intermediate, 1)
    downs = F.pad(down, (0, padding)).split(moe.intermediate, 1)
    for gate_up, down_part in zip(gate_ups, downs):
        yield weights.plain_matrix(gate_up.flatten(0, 1)), weights.plain_matrix(down_part.contiguous())


def stack_experts(matrices: Sequence[WeightMatrix], packs: bool) -> tuple[Tensor, Tensor | None]:
    """Return all the experts' weights, and their scales if they have any."""
    if packs:
        packed = [matrix.to_panels() for matrix in matrices]
        if len({matrix.weight.dtype for matrix in packed}) > 1:  # Only some of the weights are exact in 16 bits.
            packed = [PanelMatrix.unscaled(matrix.weight.float()) for matrix in matrices]
        matrices = packed
    weights, *scales = (frozen(torch.stack(tensors)) for tensors in zip(*(matrix.tensors for matrix in matrices)))
    return weights, scales[0] if scales else None
