"""The part of `gpu_targets.py` that times prefill and large batches, with batch invariance on and off.

Each workload is also timed on Transformers with a static cache, which compiles its decoding step.
"""

import random
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.core.limits import PAGE_SIZE
from dspine_runtime.core.request import Request
from dspine_runtime.core.round_shapes import RoundShape
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.loader.load import load_engine
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.planner.profile_run import dummy_requests
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.utils.device import choose_device, choose_dtype
from dspine_runtime.utils.measurements import time_calls
from dspine_trt.bench.peers import answer_with_peer, load_peer

PREFILLS = (128, 2048, 32768)
BATCHES = (64, 256)
CONTEXT = 1024
BATCH_CONTEXT = 512  # At 256 requests, Transformers' cache and activations leave no room for longer ones.
UNEVEN_BATCH = 32
PEER_TOKENS = 32

ALONE_COST = 3
LOAD_COST = 15
"""The goals for what batch invariance adds, in percent: to one request's round, and to prefill or a full batch."""


class Row(NamedTuple):
    """The label of one workload, its time, and the most that batch invariance should add to that."""

    label: str
    seconds: float
    invariance_goal: float | None = None


def engine_rows(pair: Checkpoints, *, batch_invariant: bool) -> Iterator[Row]:
    """Start one engine with its planner's graphs, and time every workload on it."""
    longest = PREFILLS[-1] + 256
    cache_tokens = max(BATCHES[-1] * (BATCH_CONTEXT + 256), UNEVEN_BATCH * (CONTEXT + 256) + longest)
    sizes = {"max_batch_size": BATCHES[-1], "max_seq_len": longest, "kv_cache_tokens": cache_tokens}
    engine, _ = load_engine(pair, resolve_config(pair, batch_invariant=batch_invariant, prefix_cache_tokens=0, **sizes))
    shapes = engine.runner.shapes

    plain, *_, largest = shapes.for_batch(1)
    yield Row(_step_label(1), _time_round(engine, plain, CONTEXT), ALONE_COST)
    yield Row(f"round of {largest.num_tokens} tokens", _time_round(engine, largest, CONTEXT), ALONE_COST)
    for length in PREFILLS:
        yield Row(f"prefill of {length}", min(_time_prefill(engine, length) for _ in range(2)), LOAD_COST)
    for requests in BATCHES:
        plain, smallest, *_ = shapes.for_batch(requests)
        yield Row(_step_label(requests), _time_round(engine, plain, BATCH_CONTEXT), LOAD_COST)
        label = f"round of {smallest.num_tokens} tokens, {requests} requests"
        yield Row(label, _time_round(engine, smallest, BATCH_CONTEXT), LOAD_COST)
    plain = RoundShape.plain(UNEVEN_BATCH)
    yield Row(_step_label(UNEVEN_BATCH), _time_round(engine, plain, CONTEXT))
    yield Row(f"the same, with one context of {PREFILLS[-1]}", _time_round(engine, plain, CONTEXT, PREFILLS[-1]))


def peer_rows(pair: Checkpoints) -> Iterator[Row]:
    """Time the workloads that Transformers can run. It would pad an uneven batch to its longest request."""
    device = choose_device("auto")
    model = load_peer(pair.target, device, choose_dtype("auto", device), random_weights=True)
    vocabulary = pair.target.config.decoder.vocabulary

    def answer(requests: int, length: int, max_tokens: int) -> tuple[float, float]:
        prompts = [_random_prompt(length, vocabulary)] * requests
        for _ in range(2):  # The first call compiles.
            first, *_ = answer_with_peer(model, "static", prompts, SamplingParams(max_tokens=max_tokens))
        return first.time_to_first_token, first.decode_seconds / max(len(first.tokens) - 1, 1)

    yield Row(_step_label(1), answer(1, CONTEXT, PEER_TOKENS)[1])
    for length in PREFILLS:
        yield Row(f"prefill of {length}", answer(1, length, 1)[0])
    for requests in BATCHES:
        yield Row(_step_label(requests), answer(requests, BATCH_CONTEXT, PEER_TOKENS)[1])


def _step_label(requests: int) -> str:
    return "plain step" if requests == 1 else f"plain step, {requests} requests"


def _random_prompt(length: int, vocabulary: int) -> list[int]:
    return random.Random(0).choices(range(vocabulary), k=length)


def _time_prefill(engine: EngineCore, length: int) -> float:
    """Return the time to a request's first token, which includes the scheduler's work."""
    prompt = _random_prompt(length, engine.executor.target.config.vocabulary)
    params = SamplingParams(max_tokens=1)
    start = time.perf_counter()
    engine.add(Request(prompt, params, index=0, end_tokens=(), capacity=length + 1, decode=lambda _: ""))
    while engine.busy:
        engine.step()
    return time.perf_counter() - start


def _time_round(engine: EngineCore, shape: RoundShape, context: int, first_context: int | None = None) -> float:
    """Time a round on dummy requests. The first of them may have a context of its own."""
    executor = engine.executor
    state = executor.state

    def measure() -> float:
        with dummy_requests(executor, shape.requests, context) as rewind:
            if first_context:
                # It takes the last pages of the KV cache, which the other requests do not reach.
                width = first_context // PAGE_SIZE + 1
                pages = executor.limits.pages - torch.arange(width, device=state.device)
                state.page_table[1, :width] = pages
                for kv_caches in executor.paged_caches:
                    kv_caches[:, -width:].zero_()

            def reset() -> None:
                rewind()
                state.context_lens[1].fill_(first_context or context)

            run = partial(engine.runner.run_round, range(1, shape.requests + 1), shape)
            return statistics.median(time_calls(run, state.device, 9, reset))

    return engine.runner.do(measure)
