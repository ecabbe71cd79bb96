"""Rounds of a few fixed shapes over one static input, which a GPU replays as CUDA graphs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dspine_plugins.packing import SPARE_SLOT

from .decoder import Decoder
from .shapes import RoundShape, RoundShapes, batch_buckets
from .state import Sampler, upload
from .streams import capture


class RoundGraphs:
    """Every shape is captured here, before any request is served. Construct and run it on the compute stream."""

    def __init__(self, decoder: Decoder, shapes: RoundShapes) -> None:
        device, buckets = decoder.state.device, batch_buckets(decoder.limits.max_batch_size)
        self.slots = torch.full((buckets[-1],), SPARE_SLOT, dtype=torch.int32, device=device)
        self._loaded: list[int] = []
        memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        kinds = [*((sampler, False) for sampler in Sampler), (Sampler.FULL, True)]
        sized = [shape for size in buckets for shape in shapes.for_batch(size)]
        every = [shape._replace(sampler=sampler, guided=guided) for shape in sized for sampler, guided in kinds]
        # Largest first, so that the others fit in the memory that it leaves. Only the spare slot is touched.
        self._replays = {
            shape: capture(partial(decoder.round, self.slots[: shape.requests], shape), device, memory)
            for shape in reversed(every)
        }

    def run(self, slots: Sequence[int], shape: RoundShape) -> Tensor:
        """The report is padded, and is valid until the next call."""
        padded = [*slots, *[SPARE_SLOT] * (shape.requests - len(slots))]
        if padded != self._loaded:
            self.slots[: len(padded)] = upload(padded, self.slots.device)
            self._loaded = padded
        return self._replays[shape]()
