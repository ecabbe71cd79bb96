"""Times each stage of a round, and counts the bytes that a round has to read."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import nn

from dspine_runtime.core.round_shapes import RoundShape
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.layers.moe import MixtureOfExperts
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.planner.profile_run import dummy_requests
from dspine_runtime.spec_decode.block_drafter import BlockDrafter
from dspine_runtime.spec_decode.lm_drafter import LMDrafter
from dspine_runtime.startup.kv_sizing import size_of
from dspine_runtime.utils.graph_capture import capture
from dspine_runtime.utils.measurements import time_calls
from dspine_runtime.utils.streams import side_stream


def time_stage(run: Callable[[], object], device: torch.device, reset: Callable[[], object] = lambda: None) -> float:
    """Return the median seconds of `run`, which a GPU replays as a CUDA graph. `reset` runs, untimed, between calls."""
    replay = capture(run, device)
    repeats = 20 if device.type == "cuda" else 3
    return statistics.median(time_calls(replay, device, repeats, reset))


@torch.inference_mode()
def time_round_stages(engine: EngineCore, num_requests: int, num_tokens: int, context: int) -> dict[str, float]:
    """Time each stage of a greedy round that verifies `num_tokens`, on dummy requests. The engine must be idle."""
    executor = engine.executor
    device = executor.state.device
    max_nodes = engine.runner.shapes.nodes
    has_drafts = num_tokens > num_requests
    shape = RoundShape(num_requests, min(num_tokens, num_requests * max_nodes), max_nodes if has_drafts else 1)
    context = max(min(context, engine.limits.capacity - max_nodes), 1)
    with side_stream(device), dummy_requests(executor, num_requests, context) as reset:
        batch = executor.state.gather(torch.arange(1, num_requests + 1, dtype=torch.int32, device=device))
        # The round runs once as far as acceptance, to give each stage its inputs.
        tree = executor.draft(batch, shape)
        output = executor.output_layout(shape.nodes, shape.sampler_mode)
        packed, attn_metadata = executor.select(tree, batch, shape)
        logits, trace = executor.verify(packed, attn_metadata)
        accept_result = executor.accept(logits, packed, output)
        stages: dict[str, Callable[[], object]] = {
            "draft": lambda: executor.draft(batch, shape),
            "select": lambda: executor.select(tree, batch, shape),
            "verify": lambda: executor.verify(packed, attn_metadata),
            "accept": lambda: output.write(executor.accept(logits, packed, output), logits, tree),
            "commit": lambda: executor.commit(accept_result, packed, trace),
        }
        skipped = set()
        if executor.drafter is None:
            skipped.add("commit")
        if shape.nodes == 1:
            skipped.add("draft")
        reset()
        return {name: 0.0 if name in skipped else time_stage(run, device, reset) for name, run in stages.items()}


def bytes_read(engine: EngineCore, num_requests: int, context: int, drafting_fraction: float) -> int:
    """Return the mean bytes of weights, KV cache and recurrent state that a round reads.

    `drafting_fraction` is the fraction of the rounds that run the drafter.
    """
    executor = engine.executor
    drafter = executor.drafter

    def kv_bytes(kv_caches: torch.Tensor, window: int = 0) -> int:
        num_tokens = num_requests * min(context, window or context)
        return num_tokens * len(kv_caches) * math.prod(kv_caches.shape[3:]) * kv_caches.element_size()

    total = weight_bytes(executor.target) + kv_bytes(executor.cache.kv_caches)
    total += size_of([executor.cache.states[:, :num_requests]])
    if isinstance(drafter, BlockDrafter):
        block = drafter.block
        total += _parameter_bytes(block.backend.context)  # The drafter's context is updated even without drafts.
        draft_bytes = _parameter_bytes(block.backend.block) + size_of(block.tables.search.tensors)
        draft_bytes += kv_bytes(block.kv_caches, min(block.config.decoder.windows))
        total += int(drafting_fraction * draft_bytes)
    elif isinstance(drafter, LMDrafter):
        pass_bytes = weight_bytes(drafter.model) + kv_bytes(drafter.kv_caches)
        total += int(drafting_fraction * drafter.config.depth * pass_bytes)
    return total


def weight_bytes(model: CausalLM) -> int:
    """Return the bytes of the weights that one token reads, which excludes the embedding and the idle experts."""
    total = size_of([*model.layers.parameters(), *model.head.matrix.tensors])
    return total - sum(layer.mlp.idle_bytes for layer in model.layers if isinstance(layer.mlp, MixtureOfExperts))


def _parameter_bytes(graph: object) -> int:
    """Return the bytes of a PyTorch module's parameters. A TensorRT engine does not expose any, and counts as 0."""
    return size_of(list(graph.parameters())) if isinstance(graph, nn.Module) else 0
