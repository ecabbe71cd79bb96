"""Where a round's time goes, and how much it has to read."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import nn

from dspine_runtime.drafting import BlockDrafter
from dspine_runtime.engine import Engine
from dspine_runtime.measurements import time_calls
from dspine_runtime.memory import size_of
from dspine_runtime.rehearsal import rehearsal
from dspine_runtime.shapes import RoundShape
from dspine_runtime.streams import capture, side_stream


def time_stage(run: Callable[[], object], device: torch.device, reset: Callable[[], object] = int) -> float:
    """The median seconds for `run`, which on a GPU is replayed as a graph."""
    replay = capture(run, device)
    return statistics.median(time_calls(replay, device, 20 if device.type == "cuda" else 3, reset))


@torch.inference_mode()
def split_round(engine: Engine, requests: int, rows: int, context: int) -> dict[str, float]:
    """Time each stage of a greedy round by itself, on made-up requests. The engine must be idle."""
    decoder, device, nodes = engine.decoder, engine.decoder.state.device, engine.runner.shapes.nodes
    shape = RoundShape(requests, min(rows, requests * nodes), nodes if rows > requests else 1)
    with (
        side_stream(device),
        rehearsal(decoder, requests, max(min(context, engine.limits.capacity - nodes), 1)) as reset,
    ):
        batch = decoder.state.gather(torch.arange(1, requests + 1, dtype=torch.int32, device=device))
        tree, report = decoder.draft(batch, shape), decoder.report_format(shape.nodes, shape.sampler)
        packed, layout = decoder.select(tree, batch, shape)
        logits, taps = decoder.verify(packed, layout)
        verdict = decoder.accept(logits, packed, report)
        stages: dict[str, Callable[[], object]] = {
            "draft": lambda: decoder.draft(batch, shape),
            "select": lambda: decoder.select(tree, batch, shape),
            "verify": lambda: decoder.verify(packed, layout),
            "accept": lambda: report.write(decoder.accept(logits, packed, report), logits, tree),
            "commit": lambda: decoder.commit(verdict, packed, taps),
        }
        idle = ["commit"] * (decoder.drafter is None) + ["draft"] * (shape.nodes == 1)
        reset()
        return {name: 0.0 if name in idle else time_stage(run, device, reset) for name, run in stages.items()}


def bytes_read(engine: Engine, tokens: int, drafting: float) -> int:
    """The weights, and the cache for `tokens` of context, when that share of the rounds drafts."""
    decoder = engine.decoder

    def cache(pools: torch.Tensor) -> int:
        return tokens * len(pools) * math.prod(pools.shape[3:]) * pools.element_size()

    total = size_of([*decoder.target.layers.parameters(), *decoder.target.head.matrix]) + cache(decoder.pools)
    if isinstance(decoder.drafter, BlockDrafter):
        block = decoder.drafter.block
        for graph, share in ((block.backend.context, 1.0), (block.backend.block, drafting)):
            total += int(share * size_of([*graph.parameters()])) if isinstance(graph, nn.Module) else 0
        total += int(drafting * (size_of(block.tables.search) + cache(block.pools)))
    return total
