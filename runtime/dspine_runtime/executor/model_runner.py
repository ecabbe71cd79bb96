"""Carrying out a `SchedulerOutput` on the device."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_runtime.core.round_shapes import RoundShape, RoundShapes, SamplerMode
from dspine_runtime.core.scheduler_output import (
    ModelRunnerOutput,
    NewRequest,
    PrefillChunk,
    ScheduledPrefill,
    ScheduledRound,
    SchedulerOutput,
    StepOutput,
)
from dspine_runtime.spec_decode.host_drafter import HostDrafter
from dspine_runtime.text.grammar import Grammar
from dspine_runtime.utils.device import upload
from dspine_runtime.utils.streams import CudaStream, InlineStream, Stream

from .cuda_graphs import CudaGraphs
from .output_buffers import OutputBuffers
from .round import RoundExecutor

T = TypeVar("T")

_PASSES_IN_FLIGHT = 4  # Each of two steps has a round and a prefill pass.

OutputFuture = Callable[[], ModelRunnerOutput]
"""Call it once, to wait for a step and get its results."""


@dataclass(frozen=True)
class Execution:
    """How work reaches the device. Tests run the CPU with a GPU's settings, though it gains nothing from them."""

    compute: Stream
    transfer: Stream
    async_scheduling: bool  # A step is launched before the results of the one before it are read.
    padded: bool  # Rounds are padded to a few fixed shapes.

    @classmethod
    def on(cls, device: torch.device) -> "Execution":
        if device.type == "cuda":
            return cls(CudaStream(device), CudaStream(device), async_scheduling=True, padded=True)
        return cls(InlineStream(), InlineStream(), async_scheduling=False, padded=False)


class ModelRunner:
    """It queues a step's work on the compute stream, and brings the results back.

    It owns the streams, the CUDA graphs and the output buffers around one `RoundExecutor`. All that it knows of the
    requests comes from the `SchedulerOutput`s that it has been given.
    """

    def __init__(self, executor: RoundExecutor, shapes: RoundShapes, execution: Execution) -> None:
        self.executor = executor
        self.shapes = shapes
        self._compute = execution.compute
        self._device = executor.state.device
        self._requests: dict[int, NewRequest] = {}  # By request index.
        size = executor.limits.max_batch_size * executor.output_layout(shapes.nodes, SamplerMode.FULL).width
        self._buffers = OutputBuffers(execution.compute, execution.transfer, self._device, _PASSES_IN_FLIGHT, size)
        self.graphs: CudaGraphs | None = None
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The weights and the state were written on another stream.
            weakref.finalize(self, _wait_before_freeing, execution, executor).atexit = False
            self.do(self._warm_up_prefill)
        if execution.padded:
            self.graphs = self.do(partial(CudaGraphs, executor, shapes))

    def execute(self, step: SchedulerOutput) -> OutputFuture:
        """Launch a step, and return without waiting for it. At most four passes may be in flight."""
        for request in step.new_requests:
            self._add_request(request)
        if step.new_pages:
            self._compute.submit(partial(self.executor.state.map_pages, step.new_pages))
        round_outputs = self._launch_round(step.round) if step.round else list
        prefill_outputs = self._launch_prefill(step.prefill) if step.prefill else list
        return lambda: ModelRunnerOutput(round_outputs(), prefill_outputs())

    def run_round(
        self, req_indices: Sequence[int], shape: RoundShape, draft_prices: np.ndarray | None = None
    ) -> Tensor:
        """Run one round on the current stream, from its CUDA graph if there is one."""
        if self.graphs:
            return self.graphs.run(req_indices, shape)
        return self.executor.round(upload(req_indices, self._device), shape, draft_prices)

    def run_prefill(self, chunks: Sequence[PrefillChunk], sampler_mode: SamplerMode, guided: bool = False) -> Tensor:
        """Run one prefill pass on the current stream, from a CUDA graph if it is short."""
        if self.graphs:
            return self.graphs.prefill(chunks, sampler_mode, guided)
        return self.executor.prefill(chunks, sampler_mode, guided)

    @torch.inference_mode()
    def do(self, work: Callable[[], T]) -> T:
        """Run other work on the compute stream, behind the steps in flight, and wait for its result."""
        results: list[T] = []
        self._compute.submit(lambda: results.append(work()))
        self._compute.record().synchronize()
        return results[0]

    def reset(self) -> None:
        """Forget every request and every step in flight, after a failure. It raises if the device is lost."""
        self.do(self.executor.state.reset)
        self._buffers.reset()
        self._requests.clear()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _add_request(self, request: NewRequest) -> None:
        self._requests[request.req_index] = request
        self._compute.submit(partial(self.executor.state.add_request, request))
        if self.executor.limits.recurrent:
            self._compute.submit(partial(self.executor.cache.start, request.req_index, request.snapshot))

    def _launch_round(self, scheduled: ScheduledRound) -> Callable[[], list[StepOutput]]:
        plan = scheduled.plan
        drafter = self.executor.drafter
        if plan.drafts is not None:
            assert isinstance(drafter, HostDrafter)
            self._compute.submit(partial(drafter.set_drafts, self.executor.state, plan.drafts))
        self._set_grammars(scheduled.grammars)
        layout = self.executor.output_layout(plan.shape.nodes, plan.shape.sampler_mode, plan.shape.ngram_only)
        run = partial(self.run_round, scheduled.req_indices, plan.shape, plan.draft_prices)
        wait = self._buffers.launch(run, len(scheduled.req_indices), layout.width)

        def read() -> list[StepOutput]:
            outputs, features = layout.read(wait())
            if layout.feature_width:
                self._calibrate(scheduled, outputs, features)
            return _mark_overruns(outputs, scheduled.grammars)

        return read

    def _launch_prefill(self, scheduled: ScheduledPrefill) -> Callable[[], list[StepOutput]]:
        self._set_grammars(scheduled.grammars)
        layout = self.executor.output_layout(1, scheduled.sampler_mode)
        run = partial(self.run_prefill, scheduled.chunks, scheduled.sampler_mode, bool(scheduled.grammars))
        wait = self._buffers.launch(run, len(scheduled.chunks), layout.width)
        for chunk in scheduled.chunks:
            if chunk.snapshot is not None:
                self._compute.submit(partial(self.executor.cache.save, chunk.req_index, chunk.snapshot))
        return lambda: _mark_overruns(layout.read(wait())[0], scheduled.grammars)

    def _set_grammars(self, grammars: Sequence[Grammar | None]) -> None:
        if grammars:
            self._compute.submit(partial(self.executor.grammar_masker.set_grammars, grammars))

    def _calibrate(self, scheduled: ScheduledRound, outputs: Sequence[StepOutput], features: np.ndarray) -> None:
        """Teach the drafter which of its drafts were accepted. A grammar's choices say little about the drafter."""
        drafter = self.executor.drafter_for(scheduled.plan.shape.ngram_only)
        assert drafter and drafter.calibration
        calibration = drafter.calibration
        for req_index, output, request_features in zip(scheduled.req_indices, outputs, features):
            request = self._requests[req_index]
            if output.tokens and request.params.speculation and not request.guided and not output.draft_failed:
                is_sampled = request.params.effective_temperature > 0
                if update := calibration.learn(request_features, len(output.tokens), is_sampled):
                    self._compute.submit(update)

    def _warm_up_prefill(self) -> None:
        """Load prefill's kernels for each size of chunk and each sampler mode, on the padding request."""
        limits = self.executor.limits
        largest = min(limits.max_num_tokens, limits.capacity)
        for halvings in range(max(largest.bit_length(), len(SamplerMode))):
            chunk = PrefillChunk(PADDING_REQ_INDEX, start=0, end=max(largest >> halvings, 1), is_last=False)
            self.executor.prefill([chunk], SamplerMode(halvings % len(SamplerMode)))


def _mark_overruns(outputs: list[StepOutput], grammars: Sequence[Grammar | None]) -> list[StepOutput]:
    for index, grammar in enumerate(grammars):
        if grammar and grammar.overran:
            outputs[index] = replace(outputs[index], grammar_overran=True)
    return outputs


def _wait_before_freeing(execution: Execution, executor: RoundExecutor) -> None:
    """Hold on to `executor` until the steps in flight are done.

    Its tensors were allocated on another stream, which would hand their memory out again while those steps use it.
    """
    with contextlib.suppress(RuntimeError):  # The device may be lost.
        if not torch.cuda.is_current_stream_capturing():
            execution.compute.record().synchronize()
            execution.transfer.record().synchronize()
