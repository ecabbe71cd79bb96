"""Timing rounds on dummy requests. Use it only while nothing is being served, and on the compute stream."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

from dspine_plugins.accept import MAX_NODES
from dspine_plugins.pack import NULL_PAGE
from dspine_runtime.core.round_shapes import RoundShape
from dspine_runtime.executor.model_runner import ModelRunner
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.utils.measurements import time_calls

CONTEXTS = (32, 256, 1024)
"""A short, a middling and a long context."""
_SMALL_BATCH = 8
_LARGEST_CPU_BATCH = 32
_CPU_CACHE_BYTES = 128 << 20  # A CPU's pages take memory from their first use, so the timed rounds use only this much.


@contextlib.contextmanager
def dummy_requests(
    executor: RoundExecutor, requests: int, context: int, max_pages: int | None = None
) -> Iterator[Callable[[], object]]:
    """Put greedy requests at indices 1 to `requests`. Gives a function that sets them back to `context` tokens."""
    state = executor.state
    limits = executor.limits
    num_pages = min(limits.pages, max_pages or limits.pages)
    indices = slice(1, requests + 1)
    width = min((context + executor.depth + MAX_NODES) // limits.page_size + 1, limits.table_width)
    # As in a live batch, the pages of several requests interleave. If there are too few pages, requests share the
    # pages that they only read, and those left without a page to write to use the null page.
    numbers = torch.arange(requests * width, device=state.device).view(width, requests).flip(0).T
    written = torch.arange(width, device=state.device) >= context // limits.page_size
    pages = (numbers % num_pages + 1).masked_fill(written & (numbers >= num_pages), NULL_PAGE)
    executor.clear(requests, min(requests * width, num_pages))

    def rewind() -> None:
        state.context_lens[indices].fill_(context)
        state.remaining[indices].fill_(limits.capacity)

    state.draft_table[indices, :width] = (pages - 1) % (limits.window_pages or limits.pages) + 1
    state.page_table[indices, :width] = pages
    generator = torch.Generator(state.device)
    # The text repeats, so that n-grams draft tokens that differ. In a mixture of experts, equal ones would cost less.
    period = context // 2 + 1
    phrases = state.tokens.new_empty(requests, period).random_(executor.target.config.vocabulary, generator=generator)
    state.tokens[indices, : context + 1] = phrases.repeat(1, 2)[:, : context + 1]
    state.max_tree_sizes[indices].fill_(limits.capacity)
    try:
        rewind()
        yield rewind
    finally:
        state.remaining[indices].zero_()


def time_rounds(runner: ModelRunner) -> list[tuple[float, ...]]:
    """The timings that `Costs` is fitted to."""
    return runner.do(partial(_time_rounds, runner))


def _time_rounds(runner: ModelRunner) -> list[tuple[float, ...]]:
    executor = runner.executor
    device = executor.state.device
    on_gpu = device.type == "cuda"
    largest = executor.limits.max_batch_size if on_gpu else min(executor.limits.max_batch_size, _LARGEST_CPU_BATCH)
    contexts = [max(min(length, executor.limits.capacity - runner.shapes.nodes), 1) for length in CONTEXTS]
    page_bytes = sum(kv_caches[:, 0].nbytes for kv_caches in executor.paged_caches)
    max_pages = None if on_gpu else max(_CPU_CACHE_BYTES // max(page_bytes, 1), 1)
    timings: list[tuple[float, ...]] = []
    for requests in sorted({1, min(_SMALL_BATCH, largest), largest}):
        for context, shapes in zip(contexts, _shapes_to_time(runner.shapes.for_batch(requests), on_gpu)):
            with dummy_requests(executor, requests, context, max_pages) as rewind:
                for shape in shapes:
                    run = partial(runner.run_round, range(1, requests + 1), shape)
                    seconds = median(time_calls(run, device, 3, rewind))
                    timings.append((requests, shape.num_tokens, shape.nodes > 1, context, seconds))
    return timings


def _shapes_to_time(shapes: list[RoundShape], on_gpu: bool) -> list[list[RoundShape]]:
    """For each of `CONTEXTS`, which of one batch size's shapes are timed.

    A CPU leaves out large rounds, which would take seconds. Its time grows in proportion well before those.
    """
    requests = shapes[0].requests
    if not on_gpu:
        shapes = [shape for shape in shapes if shape.num_tokens <= max(64, 4 * requests)]
    plain = shapes[:1]
    if on_gpu or requests == 1:
        return [plain, shapes, shapes[::2]]
    return [plain, shapes, plain if requests <= _SMALL_BATCH else []]
