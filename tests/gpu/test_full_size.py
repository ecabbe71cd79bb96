"""Qwen3-8B's start-up, on an emulated card that follows shapes and memory but computes nothing."""

import contextlib
import gc
import threading
import time

import pytest
import torch

from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_runtime.backends import selector
from dspine_runtime.backends.parity import Parity
from dspine_runtime.core.round_shapes import RoundShape, SamplerMode
from dspine_runtime.core.scheduler_output import PrefillChunk
from dspine_runtime.loader.load import load_engine
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.startup import kernel_checks, preparation
from dspine_runtime.startup.kv_sizing import DRIVER_BYTES
from dspine_runtime.startup.results import Check
from dspine_trt.bench.synthetic import random_pair
from dspine_trt.tools.published_shapes import SHAPES
from tests.support.full_size import AWQ, empty_reader, full_size_executor

pytestmark = [pytest.mark.gpu, pytest.mark.no_gpu]

CONTEXT_BYTES = 600e6  # An allowance for what CUDA itself takes of a card.


@pytest.fixture
def start(monkeypatch, no_compiler):
    """Every comparison is taken as passed, since there are no values to compare."""
    from tests.emulator.gpu import emulated_gpu

    monkeypatch.setattr(kernel_checks.KernelChecker, "_needs_no_check", lambda checker, variant: True)
    monkeypatch.setattr(selector, "check_parity", lambda *arguments, **options: Parity(0, 0, 1))
    monkeypatch.setattr(preparation, "check_generation", lambda runner: Check("generation", "passed", ""))
    monkeypatch.setattr("dspine_runtime.loader.load.autotune_gemms", lambda model, device, **options: None)
    monkeypatch.setattr(preparation, "find_variance", lambda executor, shapes: None)

    def start(gigabytes, layers=None, shapes="qwen3-8b", quantization_config=None, **options):
        target, draft = SHAPES[shapes]
        layers = layers or target["num_hidden_layers"]
        target_layer_ids = draft["dflash_config"] | {"target_layer_ids": [0]} if layers < 36 else draft["dflash_config"]
        configs = (
            target | {"num_hidden_layers": layers, "quantization_config": quantization_config},
            draft | {"num_target_layers": layers, "dflash_config": target_layer_ids},
        )
        card = stack.enter_context(emulated_gpu(int(gigabytes * 1e9 - CONTEXT_BYTES), computes=False))
        pair = random_pair(shapes, configs)
        if quantization_config:
            monkeypatch.setattr(
                pair.target.files, "reader", lambda device, *_, **__: empty_reader(pair.target.config, device)
            )
        return card, load_engine(pair, resolve_config(pair, device="cuda", **options))[0]

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.quick
def test_the_default_start_up_captures_at_most_70_graphs_and_compiles_on_several_threads(start, monkeypatch):
    from tests.emulator.kernels import driver

    threads, collecting, compile_kernel = set(), [], driver.compile_kernel

    def compiling(*arguments):
        threads.add(threading.current_thread())
        collecting.append(gc.isenabled())
        time.sleep(0.05)  # As `ptxas` does, this lets other threads run.
        return compile_kernel(*arguments)

    monkeypatch.setattr(driver, "compile_kernel", compiling)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    card, engine = start(80, layers=2)  # The number of graphs does not depend on the number of layers.
    print(f"{card.counts['graphs']} graphs")
    assert engine.limits.max_batch_size == 256
    assert 50 < card.counts["graphs"] <= 70
    assert engine.runner.graphs.eager == {}
    assert len(threads) > 1 and threading.main_thread() not in threads
    assert not any(collecting) and gc.isenabled()


def count_launches(card, work):
    """Count the kernels that `work` runs, both ours and PyTorch's, and its copies."""
    work()
    card.counts.clear()
    work()
    return sum(count for name, count in card.counts.items() if name.startswith("work ") and name != "work empty")


@pytest.mark.quick
@torch.inference_mode()
def test_a_round_stays_within_its_number_of_launches():
    from tests.emulator.gpu import emulated_gpu

    with emulated_gpu(80 << 30, computes=False) as card:
        executor = full_size_executor("cuda")
        req_indices = torch.zeros(1, dtype=torch.int32, device="cuda")
        tree = RoundShape(1, 64, 64, SamplerMode.SAMPLED)
        plain = count_launches(card, lambda: executor.round(req_indices, RoundShape(1, 1, 1, SamplerMode.SAMPLED)))
        draft = count_launches(card, lambda: executor.draft(executor.state.gather(req_indices), tree))
        round_ = count_launches(card, lambda: executor.round(req_indices, tree))
    print(f"a plain step has {plain} launches, a draft {draft}, and a round of 64 tokens {round_}")
    assert 5 * 36 < plain <= 230
    assert 5 * 5 < draft <= 50
    assert plain < round_ <= 300


@pytest.mark.quick
@pytest.mark.parametrize(
    ("gigabytes", "options", "batch"),
    [(24, {}, 32), (40, {}, 96), (80, {}, 256), (80, {"speculation": "tree"}, 96), (24, {"quantization": "fp8"}, 64)],
)
def test_the_default_batch_size_follows_the_memory(gigabytes, options, batch):
    from tests.emulator.gpu import emulated_gpu

    with emulated_gpu(int(gigabytes * 1e9), computes=False):
        assert resolve_config(random_pair("qwen3-8b"), **options).sizes["max_batch_size"] == batch


@pytest.mark.quick
def test_the_default_batch_size_leaves_out_memory_that_is_already_taken():
    from tests.emulator.gpu import emulated_gpu

    with emulated_gpu(int(80e9), computes=False):
        taken = torch.empty(int(56e9), dtype=torch.uint8, device="cuda")
        assert resolve_config(random_pair("qwen3-8b"), device=taken.device).sizes["max_batch_size"] == 32


@pytest.mark.parametrize(("batch", "gigabytes"), [(None, 24), (None, 80), (256, 40)])
def test_a_large_batch_fits_beside_a_useful_cache_with_every_rare_graph_captured(start, batch, gigabytes):
    card, engine = start(gigabytes, max_batch_size=batch)
    runner, graphs, batch = engine.runner, engine.runner.graphs, engine.limits.max_batch_size
    card.allocator.reset_peaks()
    runner.do(lambda: engine.executor.prefill([PrefillChunk(PADDING_REQ_INDEX, 0, 2048, False)], SamplerMode.FULL))
    largest = runner.shapes.largest(batch)
    for shape in runner.shapes.for_batch(batch):
        runner.do(lambda shape=shape: runner.run_round([], shape._replace(sampler_mode=largest.sampler_mode)))
    peak = card.allocator.peak_reserved
    print(f"batch {batch}: {engine.limits.kv_cache_tokens} tokens of cache, and a peak of {peak / 1e9:.1f} GB")
    assert graphs.eager == {}
    assert engine.limits.kv_cache_tokens >= 128 * batch
    assert peak <= card.allocator.capacity - DRIVER_BYTES


@pytest.mark.parametrize("shapes", ["qwen3-30b-a3b", "qwen3.5-35b-a3b"])
def test_a_mixture_of_experts_fits_an_h100_and_every_round_is_captured(start, shapes):
    _, engine = start(85, shapes=shapes)
    print(f"batch {engine.limits.max_batch_size}: {engine.limits.kv_cache_tokens} tokens of cache")
    assert engine.runner.graphs.eager == {}
    assert engine.limits.kv_cache_tokens >= 32_768


def test_the_27b_in_4_bits_fits_24_gib_with_its_drafter(start):
    card, engine = start(24 * 2**30 / 1e9, shapes="qwen3.8-27b", quantization_config=AWQ)
    peak = card.allocator.peak_reserved
    print(f"batch {engine.limits.max_batch_size}: {engine.limits.kv_cache_tokens} tokens of cache, {peak / 1e9:.1f} GB")
    assert engine.executor.drafter is not None
    assert engine.runner.graphs.eager == {}
    assert engine.limits.kv_cache_tokens >= 4096
    assert peak <= card.allocator.capacity - DRIVER_BYTES


def test_a_batch_that_cannot_fit_is_refused_with_the_options_to_lower(start):
    with pytest.raises(ValueError, match="max_batch_size 1024 and max_num_tokens 2048 do not fit on cuda:0"):
        start(10, layers=2, max_batch_size=1024)
