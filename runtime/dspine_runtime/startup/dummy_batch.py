"""Dummy requests, and the passes over them that launch every kernel that real requests will."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.accept import MAX_NODES
from dspine_plugins.gemm import TOKEN_COUNTS
from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_plugins.sample import SamplingMetadata
from dspine_runtime.core.limits import Limits
from dspine_runtime.core.round_shapes import RoundShape, RoundShapes, SamplerMode, batch_buckets, short_prefills
from dspine_runtime.core.scheduler_output import PrefillChunk
from dspine_runtime.engine.prefix_verification.scoring import score_prefixes
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.sampling_params import PrefixVerification
from dspine_runtime.text.judge_prompt import JudgePrompt
from dspine_runtime.utils.device import upload

Pass = Callable[[], object]
"""It runs one round or one prefill pass."""

CONTEXTS = (700, 37, 5)
"""The cached tokens of each live request. They end within pages, and the first spans many tiles of keys."""
_CONTEXT_PAGES = 17  # A longer context goes round the same pages again, since they are only read.
_NEW_PAGES = 18  # Each live request has this many more to write to.
_SAMPLING = (
    SamplingMetadata(
        0.8, 20, 0.9, 0.01, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2, min_length=1e6
    ),
    SamplingMetadata(temperature=1.5, min_length=1e6),
    SamplingMetadata(repetition_penalty=2),
)
_PERIOD = 7  # The length of the phrase that each text repeats.
_LARGEST_TILE = TOKEN_COUNTS[-1] + 1  # All batches of this many tokens or more run the same kernels.


class DummyBatch:
    """It occupies the first request indices and pages of an idle executor. Use it as a context manager.

    Only a few requests are live, with noise in their caches. The rest of a large batch is padding, which the references
    pass over quickly.
    """

    def __init__(self, executor: RoundExecutor, contexts: Sequence[int] = CONTEXTS) -> None:
        """There are fewer and shorter `contexts` if the executor's limits demand it."""
        self.executor = executor
        limits = executor.limits
        free_pages = min(limits.pages, limits.window_pages or limits.pages)
        self.contexts: list[int] = []
        self._tables: list[list[int]] = []
        self._pages = 0
        for wanted in contexts[: limits.max_batch_size]:
            context = max(min(wanted, limits.capacity // 2), 1)
            full_pages = context // limits.page_size
            read = min(full_pages, _CONTEXT_PAGES)
            written = min(_NEW_PAGES, limits.table_width - full_pages, free_pages - read)
            if self._pages + read + written > free_pages:
                break
            pages = range(self._pages + read + written, self._pages, -1)  # Real pages are not in order either.
            self._tables.append([pages[index % read] for index in range(full_pages)] + [*pages[read:]])
            self.contexts.append(context)
            self._pages += len(pages)
        self.requests = len(self.contexts)
        self.capacities = [min(len(table) * limits.page_size, limits.capacity) for table in self._tables]
        """The longest sequence that each live request has pages for."""
        self._req_indices = slice(1, self.requests + 1)

    def __enter__(self) -> Self:
        executor = self.executor
        state = executor.state
        vocabulary = executor.target.config.vocabulary
        to_device = partial(upload, device=state.device)
        random = np.random.default_rng(0)
        for req_index, (table, context, capacity) in enumerate(zip(self._tables, self.contexts, self.capacities), 1):
            state.page_table[req_index, : len(table)] = to_device(table)
            state.draft_table[req_index, : len(table)] = to_device(table)
            state.tokens[req_index, :capacity] = to_device(_make_text(random, vocabulary, context, capacity))
        state.seeds[self._req_indices] = to_device(random.integers(1 << 31, size=(self.requests, 2)))
        state.sampling_metadata[self._req_indices] = to_device(_SAMPLING[: self.requests], dtype=np.float32)
        size = (self.requests, vocabulary)
        state.bias[self._req_indices] = to_device(random.normal(0, 2, size), dtype=np.float32)
        state.counts[self._req_indices] = to_device(random.integers(3, size=size))
        state.prompt_mask[self._req_indices] = to_device(random.random(size) < 0.3, dtype=np.bool_)
        state.stop_mask[self._req_indices] = to_device(random.random(size) < 0.5, dtype=np.bool_)

        executor.clear(executor.limits.max_batch_size, self._pages)
        generator = torch.Generator(state.device).manual_seed(0)
        executor.cache.states[:, self._req_indices].normal_(0, 0.1, generator=generator)
        for kv_caches in executor.paged_caches:
            self.live_part("kv_caches", kv_caches).normal_(generator=generator)
        self.rewind()
        return self

    def __exit__(self, *error: object) -> None:
        if not error[0]:  # After an error, the device may be lost.
            self.executor.state.reset()

    def rewind(self) -> None:
        """Take back whatever the live requests have generated."""
        state = self.executor.state
        context_lens = upload(self.contexts, state.device)
        state.context_lens[self._req_indices] = context_lens
        state.remaining[self._req_indices] = upload(self.capacities, state.device) - 1 - context_lens
        state.max_tree_sizes[self._req_indices].fill_(MAX_NODES)

    def every_pass(self, shapes: RoundShapes, *, scores_prefixes: bool) -> list[Pass]:
        """A kernel is checked in the first pass that launches it, so those with the most live requests come first."""
        limits = self.executor.limits
        buckets = batch_buckets(limits.max_batch_size)
        small = shapes.for_batch(next(size for size in buckets if size >= self.requests))
        kinds = [(SamplerMode.FULL, True), *((sampler_mode, False) for sampler_mode in reversed(SamplerMode))]
        rounds = [
            shape._replace(sampler_mode=sampler_mode, guided=guided)
            for sampler_mode, guided in kinds
            for shape in (small[-1], small[0])
        ]
        rounds += [shape for size in reversed(buckets) for shape in reversed(shapes.for_batch(size))]
        passes: list[Pass] = [partial(self.round, shape) for shape in dict.fromkeys(rounds)]

        for tokens in reversed(prefill_sizes(limits)):
            passes.append(partial(self.prefill, min(self.requests, tokens), tokens))
        for requests in _tile_sizes(min(limits.max_batch_size, limits.max_num_tokens))[1:]:
            passes.append(partial(self.prefill, requests, requests))
        if scores_prefixes:
            passes += [partial(self._score_prefixes, count) for count in reversed(_tile_sizes(_LARGEST_TILE))]
        return passes

    def largest_passes(self, shapes: RoundShapes) -> tuple[Pass, Pass, Pass]:
        """Those that need the most memory: the round, the prefill pass that has a graph, and any prefill pass."""
        limits = self.executor.limits
        requests = min(limits.max_batch_size, limits.max_num_tokens)
        round_ = partial(self.round, shapes.largest(limits.max_batch_size))
        short_prefill = partial(self.prefill, *short_prefills(limits)[-1])
        return round_, short_prefill, partial(self.prefill, requests, limits.max_num_tokens)

    def round(self, shape: RoundShape) -> None:
        """One live request takes the last place, which is the one that too small a grid would miss."""
        *first, last = range(1, min(self.requests, shape.requests) + 1)
        req_indices = [*first, *[PADDING_REQ_INDEX] * (shape.requests - len(first) - 1), last]
        self.executor.round(upload(req_indices, self.executor.state.device), shape)

    def prefill(self, requests: int, tokens: int) -> None:
        """Prefill `tokens` in all, or as many as fit, for at least `requests`. Only the live ones have pages."""
        capacity = self.executor.limits.capacity
        requests = min(max(requests, math.ceil(tokens / capacity)), self.executor.limits.max_batch_size)
        sizes = [tokens // requests + (index < tokens % requests) for index in range(requests)]
        if requests > 1 and 1 < sizes[-1] <= sizes[0] < capacity:  # Chunks of unequal sizes show more.
            sizes[0] += 1
            sizes[-1] -= 1
        chunks = []
        for req_index, (size, context) in enumerate(zip(sizes, [*self.contexts, *[0] * requests]), 1):
            start = max(min(context, capacity - size), 0)
            chunks.append(PrefillChunk(req_index, start, min(start + size, capacity), is_last=False))
        self.executor.prefill(chunks, SamplerMode.FULL)

    def live_part(self, name: str, tensor: Tensor) -> Tensor:
        """Of an input that an operator writes to, the part that holds the live requests. A whole cache is too large."""
        pages = slice(1, self._pages + 1)
        parts = {"kv_cache": (pages,), "kv_caches": (slice(None), pages), "states": (slice(None), self._req_indices)}
        return tensor[parts.get(name, ())]

    def _score_prefixes(self, count: int) -> None:
        context_lens = [max(self.contexts[0] - index, 1) for index in range(count)]
        score_prefixes(self.executor, 1, context_lens, JudgePrompt(PrefixVerification(), suffix=[0], yes=0, no=1))


def _make_text(random: np.random.Generator, vocabulary: int, context: int, length: int) -> np.ndarray:
    """It repeats a phrase, so that there are n-gram drafts. A long context ends in noise, so that its trees branch."""
    text = random.integers(vocabulary, size=_PERIOD)[np.arange(length) % _PERIOD]
    noise = text[CONTEXTS[1] + 1 : context - 1]
    noise[:] = random.integers(vocabulary, size=len(noise))
    return text


def prefill_sizes(limits: Limits) -> list[int]:
    """Sizes of prefill passes that between them launch every specialisation of every kernel."""
    return _tile_sizes(min(limits.max_num_tokens, _LARGEST_TILE))


def _tile_sizes(most: int) -> list[int]:
    """The powers of two and the sizes just past them, which between them reach every specialisation up to `most`."""
    powers = [1 << exponent for exponent in range(most.bit_length())]
    return sorted({most, *powers, *(power + 1 for power in powers if 16 <= power < most)})
