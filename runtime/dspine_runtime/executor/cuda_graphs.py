"""Rounds and short prefill passes of a few fixed shapes over static inputs, which a GPU replays as CUDA graphs."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_runtime.core.round_shapes import (
    PrefillShape,
    RoundShape,
    RoundShapes,
    SamplerMode,
    batch_buckets,
    short_prefills,
)
from dspine_runtime.core.scheduler_output import PrefillChunk
from dspine_runtime.utils.device import upload
from dspine_runtime.utils.graph_capture import CaptureError, record_graphs
from dspine_runtime.utils.nvtx import nvtx_range
from dspine_runtime.utils.progress import track

from .prefill_batch import PrefillBatch, pack_chunks, shape_of
from .round import RoundExecutor

log = logging.getLogger(__name__)

Shape = RoundShape | PrefillShape


class CudaGraphs:
    """It owns one executor's graphs, and their inputs and output. Construct and run it on the compute stream.

    The graphs that are captured here sample, and serve greedy requests too. The rarer kinds of round, with penalties,
    logprobs or a grammar, are captured when they are first needed. All share one memory pool, which the largest round
    of any kind sizes at the start.
    """

    def __init__(self, executor: RoundExecutor, shapes: RoundShapes) -> None:
        self._executor = executor
        self._device = executor.state.device
        buckets = batch_buckets(executor.limits.max_batch_size)
        self.req_indices = torch.full((buckets[-1],), PADDING_REQ_INDEX, dtype=torch.int32, device=self._device)
        self._loaded: list[int] = []
        self._prefill_inputs = {
            shape: upload(pack_chunks([], shape), self._device) for shape in short_prefills(executor.limits)
        }
        self._replays: dict[Shape, Callable[[], Tensor]] = {}
        self.eager: dict[Shape, str] = {}
        """The shapes that have no graph, each with the reason."""
        self._failures: list[CaptureError] = []
        self._captures = self._device.type == "cuda"
        if not self._captures:
            return
        self._pool = torch.cuda.graph_pool_handle()
        width = executor.output_layout(shapes.nodes, SamplerMode.FULL).width
        self._output = torch.zeros(buckets[-1] * width, dtype=torch.int32, device=self._device)
        rounds = [_as_captured(shape) for size in buckets for shape in shapes.for_batch(size)]
        # Largest first, so that the others fit in the memory that it leaves. They run on padding alone.
        captured: list[Shape] = [shapes.largest(buckets[-1]), *reversed(self._prefill_inputs), *reversed(rounds)]
        for shape in track(captured, "Capturing CUDA graphs"):
            self._run_and_capture(shape)

    @property
    def shapes(self) -> list[Shape]:
        """The shapes that have run so far, with a graph or without."""
        return [*self._replays, *self.eager]

    def run(self, req_indices: Sequence[int], shape: RoundShape) -> Tensor:
        """Run one round. Its output has rows for the padding too, and is valid until the next pass."""
        padded = [*req_indices, *[PADDING_REQ_INDEX] * (shape.requests - len(req_indices))]
        if padded != self._loaded:
            self._loaded = []
            self.req_indices[: len(padded)] = upload(padded, self._device)
            self._loaded = padded
        with nvtx_range("round", self._device):
            return self._run(_as_captured(shape))

    def prefill(self, chunks: Sequence[PrefillChunk], sampler_mode: SamplerMode, guided: bool) -> Tensor:
        """Run one prefill pass, from the smallest graph that holds it if there is one. Its output is as for `run`."""
        requests, num_tokens = shape_of(chunks)
        if sampler_mode is not SamplerMode.FULL and not guided:
            for shape in self._prefill_inputs:
                if requests <= shape.requests and num_tokens <= shape.num_tokens and shape not in self.eager:
                    return self.run_prefill(chunks, shape)
        return self._executor.prefill(chunks, sampler_mode, guided)

    def run_prefill(self, chunks: Sequence[PrefillChunk], shape: PrefillShape) -> Tensor:
        """Run one prefill pass that is padded to `shape`, which is one of `short_prefills`."""
        self._prefill_inputs[shape].copy_(upload(pack_chunks(chunks, shape), self._device))
        return self._run(shape)

    def disable(self, reason: str) -> None:
        """Run every pass eagerly from now on."""
        self.eager |= dict.fromkeys(self._replays, reason)
        self._replays.clear()
        self._captures = False

    def _run(self, shape: Shape) -> Tensor:
        if shape in self._replays:
            return self._replays[shape]()
        if self._captures and shape not in self.eager:
            return self._run_and_capture(shape)
        return self._run_eagerly(shape)

    def _run_eagerly(self, shape: Shape) -> Tensor:
        if isinstance(shape, RoundShape):
            return self._executor.round(self.req_indices[: shape.requests], shape)
        return self._executor.prefill_batch(PrefillBatch.view(self._prefill_inputs[shape], shape), SamplerMode.SAMPLED)

    def _run_into_output(self, shape: Shape) -> Tensor:
        """A result that stayed in the pool would split one of its large blocks, and the next graph would need more."""
        output = self._run_eagerly(shape)
        return self._output[: output.numel()].view_as(output).copy_(output)

    def _run_and_capture(self, shape: Shape) -> Tensor:
        """An eager run loads kernels and binds TensorRT engines, which a capture cannot do. A capture runs nothing."""
        output = self._run_into_output(shape)
        if self._failures and self._failures[-1].spoiled:
            self.eager[shape] = str(self._failures[-1])
            return output
        torch.cuda.empty_cache()  # During a capture, the allocator cannot give cached memory back to make room.
        try:
            self._replays[shape] = record_graphs(partial(self._run_into_output, shape), self._pool)
        except CaptureError as error:
            reason = str(error)
            if not self.eager:
                log.warning("some passes run without a CUDA graph, which is slower: %s", reason)
            self.eager[shape] = reason
            self._failures.append(error.with_traceback(None))
        return output


def _as_captured(shape: RoundShape) -> RoundShape:
    """The sampler draws no noise for a greedy request, so a graph of its own would save nothing."""
    return shape._replace(sampler_mode=max(shape.sampler_mode, SamplerMode.SAMPLED))
