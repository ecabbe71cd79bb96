"""The steps from loaded weights to an engine that has proved itself on its GPU. On a CPU there is none to take."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from dspine_runtime.core.limits import PAGE_SIZE, Limits, full_cache_tokens
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.utils.errors import BuildError
from dspine_runtime.utils.streams import side_stream

from .dummy_batch import CONTEXTS, DummyBatch, Pass
from .generation_check import check_generation
from .invariance_check import find_variance
from .kernel_checks import KernelChecker
from .kv_sizing import size_of, usable_gpu_bytes
from .results import Check

_TRIAL_CACHE_TOKENS = 1440

log = logging.getLogger(__name__)

MakeExecutor = Callable[[Limits], RoundExecutor]
FitCache = Callable[[float | None], Limits]
"""From the bytes that a GPU has for the caches to the limits. On a CPU it is given None."""


class Startup:
    """It takes one engine through its checks, and keeps their results.

    A trial executor with a small cache is built first. Its kernels are checked and its peak memory is measured. The
    real executor's caches then get the memory that is left.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._checker = KernelChecker(device) if device.type == "cuda" else None
        self._checks: list[Check] = []
        self.eager_bytes = 0
        """GPU memory that looks free between steps, but that the engine needs for its eager passes."""

    @property
    def checks(self) -> tuple[Check, ...]:
        return (*self._checker.results(), *self._checks) if self._checker else ()

    def note(self, check: Check) -> None:
        self._checks.append(check)

    def check_kernels(self, make: MakeExecutor, sizes: dict[str, int], shapes: RoundShapes) -> None:
        """Check the kernels early. A drafter's must be known to work before its backends can be compared."""
        if self._checker:
            with self._refusing_what_does_not_fit(sizes):
                self._check(make(_for_rounds(_trial_limits(sizes), shapes)), shapes, scores_prefixes=False)

    def build_executor(
        self,
        make: MakeExecutor,
        fit: FitCache,
        sizes: dict[str, int],
        shapes: RoundShapes,
        *,
        scores_prefixes: bool = False,
    ) -> RoundExecutor:
        if not self._checker:
            return make(fit(None))
        with self._refusing_what_does_not_fit(sizes):
            trial = make(_for_rounds(_trial_limits(sizes), shapes))
            self._check(trial, shapes, scores_prefixes)
            cache_bytes = self._bytes_for_caches(trial, shapes)
        del trial
        torch.cuda.empty_cache()
        executor = make(_for_rounds(fit(cache_bytes), shapes))
        self._check(executor, shapes, scores_prefixes)  # A large cache can change a kernel's integer types.
        return executor

    def check_engine(self, engine: EngineCore) -> None:
        """Run a short generation through the engine's graphs."""
        graphs = engine.runner.graphs
        if not self._checker or not graphs:
            return
        generation = check_generation(engine.runner)
        if graphs.eager:
            reason = next(iter(graphs.eager.values()))
            capture = Check("CUDA graphs", "fallback", f"{len(graphs.eager)} shapes run eagerly: {reason}")
        else:
            capture = Check("CUDA graphs", "passed", f"{len(graphs.shapes)} shapes captured")
        self._checks += [capture, generation]

    def check_invariance(self, engine: EngineCore, *, required: bool) -> bool:
        """Whether the target is batch-invariant on its device. If it is not, this warns, or refuses if `required`."""
        problem = engine.executor.target.variance
        if not problem and not self._checker:
            return True
        problem = problem or engine.runner.do(partial(find_variance, engine.executor, engine.runner.shapes))
        if not problem:
            self.note(Check("batch invariance", "passed", "steps, trees and prefill give the same bits"))
            return True
        if required:
            raise BuildError(f"batch_invariant was asked for, but does not hold on {self._device}: {problem}")
        log.warning("an answer may change with speculation or batching where tokens nearly tie, since %s", problem)
        self.note(Check("batch invariance", "fallback", problem))
        return False

    @contextlib.contextmanager
    def _refusing_what_does_not_fit(self, sizes: dict[str, int]) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            batch = f"max_batch_size {sizes['max_batch_size']} and max_num_tokens {sizes['max_num_tokens']}"
            raise ValueError(f"{batch} do not fit on {self._device} beside the weights; lower them") from error

    def _check(self, executor: RoundExecutor, shapes: RoundShapes, scores_prefixes: bool) -> None:
        assert self._checker is not None
        batch = DummyBatch(executor)
        with side_stream(self._device):
            self._checker.check(batch, batch.every_pass(shapes, scores_prefixes=scores_prefixes))

    def _bytes_for_caches(self, trial: RoundExecutor, shapes: RoundShapes) -> float:
        """The graphs keep their memory in their own pool, while eager passes take theirs beside it."""
        with side_stream(self._device), DummyBatch(trial) as batch:
            *graph_bytes, prefill_bytes = (self._peak_bytes(run) for run in batch.largest_passes(shapes))
        pool_bytes = sum(graph_bytes)  # A prefill's tensors may not fit the blocks that a round leaves in the pool.
        gc.collect()  # An engine that was dropped earlier may still hold memory.
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self._device)
        caches = [*trial.paged_caches, trial.cache.states]
        self.eager_bytes = max(*graph_bytes, prefill_bytes)
        return usable_gpu_bytes(free + size_of(caches)) - pool_bytes - self.eager_bytes

    def _peak_bytes(self, run: Pass) -> int:
        """What the allocator takes from the driver for one pass, which includes what fragmentation wastes."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        reserved = torch.cuda.memory_reserved(self._device)
        allocated = torch.cuda.memory_allocated(self._device)
        run()
        return max(
            torch.cuda.max_memory_reserved(self._device) - reserved,
            torch.cuda.max_memory_allocated(self._device) - allocated,
        )


def _for_rounds(limits: Limits, shapes: RoundShapes) -> Limits:
    return replace(limits, max_round_tokens=shapes.largest(limits.max_batch_size).num_tokens)


def _trial_limits(sizes: dict[str, int]) -> Limits:
    """The cache holds every live request of a `DummyBatch`, or one of them with the largest prefill pass."""
    longest = min(sizes["max_seq_len"], CONTEXTS[0] + sizes["max_num_tokens"])
    cache_tokens = max(_TRIAL_CACHE_TOKENS, longest + PAGE_SIZE)
    cache_tokens = min(cache_tokens, full_cache_tokens(sizes))  # A TensorRT engine is built for no more.
    return Limits(sizes["max_batch_size"], sizes["max_seq_len"], sizes["max_num_tokens"], cache_tokens)
