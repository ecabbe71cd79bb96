"""Rounds of a few fixed shapes over one static input, which a GPU replays as CUDA graphs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dspine_plugins.packing import SPARE_SLOT

from .decoder import Decoder, RoundShape
from .state import Sampler, upload
from .streams import capture


def batch_buckets(most: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, ending at `most`: padding wastes less than a third of a large batch."""
    sizes = {size for power in range(most.bit_length()) for size in (1 << power, 3 << max(power - 1, 2))}
    return sorted({size for size in sizes if size < most} | {most})


class RoundGraphs:
    """Every shape is captured here, before any request is served. Construct and run it on the compute stream."""

    def __init__(self, decoder: Decoder, nodes: int) -> None:
        self._device, self._buckets = decoder.state.device, batch_buckets(decoder.limits.max_batch_size)
        self.slots = torch.full((self._buckets[-1],), SPARE_SLOT, dtype=torch.int32, device=self._device)
        self._loaded: list[int] = []
        self._memory = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        # Largest first, so that the others fit in the memory that it leaves.
        shapes = [RoundShape(size, nodes, sampler) for size in reversed(self._buckets) for sampler in reversed(Sampler)]
        self._replays = {
            shape: capture(partial(decoder.round, self.slots[: shape.requests], shape), self._device, self._memory)
            for shape in shapes
        }

    def run(self, slots: Sequence[int], shape: RoundShape) -> Tensor:
        """The report is padded, and is valid until the next call."""
        size = next(size for size in self._buckets if size >= len(slots))
        padded = [*slots, *[SPARE_SLOT] * (size - len(slots))]
        if padded != self._loaded:
            self.slots[:size] = upload(padded, self._device)
            self._loaded = padded
        return self._replays[shape._replace(requests=size)]()
