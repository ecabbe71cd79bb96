"""Measures GPU speed on random weights, and prints each figure beside its goal. Nothing is downloaded.

    python benchmarks/gpu_targets.py [OUTPUT FOLDER [PART ...]]

The parts are those of `PARTS`, and all run by default. None is begun after six and a half minutes, so that the script
ends in about eight. It then names the rest, to be run next with the kernels already compiled and tuned.

Unless a line says otherwise, the goals are for one H100, Qwen3-8B's shapes in bfloat16, a context of 1,024 tokens and
one request. A floor is a projection and not a measurement: the bytes to be read, over the card's peak of 3.35 TB/s.
"""

import gc
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gpu_load
import torch

from dspine_build.engines import EngineBuild
from dspine_build.toolchain import choose_toolchain, obstacle
from dspine_plugins.injection import gated_injection
from dspine_plugins.sample import SamplingMetadata, sample
from dspine_runtime.backends.tensorrt import tensorrt_backend
from dspine_runtime.checkpoints.bundle import GRAPHS
from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.config.decoder import EMBEDDING, HEAD
from dspine_runtime.core.request import Request
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.loader.load import load_engine
from dspine_runtime.loader.resolve import ResolvedArgs, resolve_config
from dspine_runtime.models.drafters.dspine import DSpineGraph
from dspine_runtime.models.drafters.registry import make_tables
from dspine_runtime.planner.profile_run import dummy_requests
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.spec_decode.block_drafter import BlockPass
from dspine_runtime.startup.kv_sizing import size_of
from dspine_runtime.utils.device import choose_device
from dspine_runtime.utils.errors import BuildError
from dspine_runtime.utils.streams import side_stream
from dspine_trt.bench import presentation, synthetic, workload
from dspine_trt.bench.benchmark import Benchmark
from dspine_trt.bench.results import Report
from dspine_trt.bench.stages import time_stage

SHAPES = "qwen3-8b"
HYBRID = "qwen3.8-27b"
EXPERTS = ("qwen3-30b-a3b", "qwen3.5-35b-a3b")
CONTEXT = 1024
LONG = 16384
BATCH = 32
TOKENS = 256
LAST_START_SECONDS = 390


def show(label: str, value: float, goal: float | None = None, unit: str = "ms", floor: float | None = None) -> None:
    line = f"{label:<60}{value:9.3f} {unit}"
    if goal is not None:
        line += f"  goal {goal:g} {unit}: {'met' if value <= goal else 'MISSED'}"
    if floor is not None:
        line += f"  (projected floor {floor:g} {unit})"
    print(line, flush=True)


def run_benchmark(
    modes: list[str], points: list[tuple[int, int]], output: Path, shapes: str, **options: object
) -> Report:
    """Run `dspine bench` on random weights at each (concurrency, context) point, and write its JSON to `output`."""
    pair = synthetic.random_pair(shapes)
    vocab_size = pair.target.config.decoder.vocabulary
    sweep = [(concurrency, workload.random_prompts(1, context, vocab_size)) for concurrency, context in points]
    params = SamplingParams(max_tokens=TOKENS)
    report = Benchmark(pair, synthetic.NoText(), modes, [], sweep, params, options).run()
    presentation.write_json(report, output)
    free_memory()
    return report


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def whole_rounds(output: Path) -> None:
    points = [(1, CONTEXT), (1, LONG)]
    report = run_benchmark(["off", "tree"], points, output / "bfloat16.json", SHAPES, max_draft_tokens=63)
    print(presentation.as_text(report))
    results = {(result.name, result.concurrency, result.context): result for result in report.results}
    tree = results["tree", 1, CONTEXT]
    show("plain step", 1000 * results["off", 1, CONTEXT].time_per_round, goal=5.6, floor=4.6)
    show("round of 64 tokens", 1000 * tree.time_per_round, goal=6.2, floor=5.1)
    show("its draft", 1000 * tree.stages["draft"], goal=0.7, floor=0.5)
    long_context_cost = results["tree", 1, LONG].time_per_round - tree.time_per_round
    show(f"added by a context of {LONG}", 1000 * long_context_cost, goal=1.5, floor=0.8)


def under_load(output: Path) -> None:
    """Time each workload of `gpu_load.py` with batch invariance, and then without, which changes only the GEMMs."""
    pair = synthetic.random_pair(SHAPES)
    invariant = {}
    for row in gpu_load.engine_rows(pair, batch_invariant=True):
        show(row.label, 1000 * row.seconds)
        invariant[row.label] = row.seconds
    free_memory()
    for row in gpu_load.engine_rows(pair, batch_invariant=False):
        show(f"{row.label}, without invariance", 1000 * row.seconds)
        show("  invariance adds", 100 * (invariant[row.label] / row.seconds - 1), row.invariance_goal, unit="%")


def transformers(output: Path) -> None:
    try:
        for row in gpu_load.peer_rows(synthetic.random_pair(SHAPES)):
            show(f"{row.label}, Transformers", 1000 * row.seconds)
    except torch.OutOfMemoryError:
        print("Transformers ran out of memory, so its other rows are not measured")


def fp8_round(output: Path) -> None:
    report = run_benchmark(
        ["tree"], [(1, CONTEXT)], output / "fp8.json", SHAPES, max_draft_tokens=63, quantization="fp8"
    )
    show("round of 64 tokens, FP8 target", 1000 * report.results[0].time_per_round, goal=4.2, floor=3.1)


def hybrid_round(output: Path) -> None:
    report = run_benchmark(["tree"], [(1, CONTEXT)], output / "hybrid.json", HYBRID, max_draft_tokens=31)
    print(presentation.as_text(report))
    pair = synthetic.random_pair(HYBRID)
    shapes = pair.target.config.tensor_shapes()
    weight_bytes = 2 * sum(math.prod(shape) for name, shape in shapes.items() if name != EMBEDDING)
    ratio = report.results[0].time_per_round / (weight_bytes / report.bandwidth)
    show("27B round of 32 tokens over reading its weights", ratio, goal=1.25, unit="x")
    pair.check_weights()
    device = choose_device("auto")
    matrix = pair.target.files.reader(device, torch.bfloat16)(HEAD)
    read = pair.draft.files.reader(device, torch.bfloat16)
    tables = make_tables(pair.draft.config.at("int8"), read, matrix)
    show("its tables", (size_of(tables.inputs) - size_of([matrix])) / 1e9, goal=1.5, unit="GB")


def expert_rounds(output: Path) -> None:
    """Random routers spread a tree's tokens evenly, so they wake more experts than trained ones would."""
    for shapes in EXPERTS:
        report = run_benchmark(["off", "tree"], [(1, CONTEXT)], output / f"{shapes}.json", shapes, max_draft_tokens=15)
        plain, tree = report.results
        show(f"{shapes}, plain step", 1000 * plain.time_per_round)
        show(f"{shapes}, round of 16 tokens", 1000 * tree.time_per_round)


def idle_fraction(engine: EngineCore, device: torch.device) -> float:
    """Return the fraction of a request's decoding time in which the GPU is between two rounds."""
    run_round = engine.runner.run_round
    starts = []
    ends = []

    def timed_round(*args: object) -> torch.Tensor:
        starts.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        output = run_round(*args)
        ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        return output

    engine.runner.run_round = timed_round
    params = SamplingParams(max_tokens=TOKENS)
    engine.add(Request([1] * CONTEXT, params, index=0, end_tokens=(), capacity=CONTEXT + TOKENS, decode=lambda _: ""))
    while engine.busy:
        engine.step()
    torch.cuda.synchronize(device)
    idle_ms = sum(end.elapsed_time(next_start) for end, next_start in zip(ends, starts[1:]))
    return idle_ms / starts[0].elapsed_time(ends[-1])


def time_injections(module: DSpineGraph, device: torch.device) -> float:
    """Return the seconds that all the gated injections of one draft take."""
    config = module.config
    hidden = module.bias.new_ones(1, config.block, config.decoder.hidden)
    anchors = torch.zeros(1, dtype=torch.int32, device=device)
    parent_table = module.bias.new_ones(1, 2 * config.rank)
    weights_by_layer = [
        (layer.read, module.mix, module.bias, layer.write, module.layers.first_norm)
        for layer in module.injections.values()
    ]

    def inject_all() -> None:
        for weights in weights_by_layer:
            gated_injection(hidden, hidden, anchors, parent_table, *weights, eps=1e-6)

    # In a real round, the decoder layers evict these weights from the L2 cache. Clearing a large buffer does the same.
    eviction_buffer = torch.empty(1 << 25, device=device)
    return time_stage(inject_all, device, eviction_buffer.zero_)


def top_p_cost(vocab_size: int, device: torch.device) -> float:
    """Return the seconds that top-p adds to greedy sampling, on logits so flat that they are the worst case."""
    logits = 3 * torch.randn(64, vocab_size, device=device)
    positions = torch.arange(64, device=device).int()
    token_to_req = torch.zeros_like(positions)
    metadata = torch.tensor([SamplingMetadata(temperature=1, top_p=0.95)], device=device)
    seeds = torch.tensor([[0, 1]], dtype=torch.int32, device=device)
    run = partial(sample, logits, positions, token_to_req, metadata, seeds)
    return time_stage(partial(run, greedy=False), device) - time_stage(partial(run, greedy=True), device)


def drafter_passes(engine: EngineCore, draft: ModelFiles, options: ResolvedArgs) -> None:
    """Time the drafter's forward pass on each backend that this machine can build."""
    executor = engine.executor
    device = options.device
    torch_pass = executor.drafter.block
    blocks = {"torch": torch_pass}
    for name in ("tensorrt", "torch-tensorrt"):
        try:
            problem = obstacle(name, device)
            if problem or device.type != "cuda":
                raise BuildError(problem or "it needs a GPU")
            engines = EngineBuild(
                choose_toolchain(name, None, device), torch_pass.config, draft, options.dtype, options.sizes
            )
            with tempfile.TemporaryDirectory() as scratch:
                for graph in GRAPHS:
                    engines.write_plan(graph, Path(scratch, graph))
                context_path, block_path = (Path(scratch, graph) for graph in GRAPHS)
                backend = tensorrt_backend(name, engines.toolchain.tensorrt, context_path, block_path, device)
            blocks[name] = BlockPass(
                torch_pass.config, backend, executor.target.embedding, torch_pass.tables, executor.limits
            )
            blocks[name].kv_caches.zero_()
        except BuildError as error:
            print(f"drafter's pass, {name} backend: not measured: {error}")
    with side_stream(device), dummy_requests(executor, 1, CONTEXT):
        batch = executor.state.gather(torch.ones(1, dtype=torch.int32, device=device))
        for name, block in blocks.items():
            draft_block = partial(block.draft, batch.anchors, batch.context_lens, batch.page_table)
            show(f"drafter's pass, {name} backend", 1000 * time_stage(draft_block, device))


@torch.inference_mode()
def overheads(output: Path) -> None:
    """Measure the engine's overheads and single operators, which a whole round's time does not show."""
    device = choose_device("auto")
    pair = synthetic.random_pair(SHAPES)
    options = resolve_config(
        pair, max_batch_size=BATCH, prefix_cache_tokens=0, kv_cache_tokens=pair.target.config.max_positions
    )
    engine, _ = load_engine(pair, options)
    executor = engine.executor
    block = executor.drafter.block
    if device.type == "cuda":
        weights = [
            *executor.target.parameters(),
            *block.backend.block.parameters(),
            *block.backend.context.parameters(),
        ]
        free_memory()
        torch.cuda.reset_peak_memory_stats(device)
        show("time between graph launches", 100 * idle_fraction(engine, device), goal=1, unit="%")
        extra = torch.cuda.max_memory_reserved(device) - size_of([*weights, executor.cache.kv_caches, block.kv_caches])
        show(f"memory beyond weights and KV, {BATCH} requests", extra / 1e9, goal=2, unit="GB")
    with side_stream(device):
        show("all injections", 1000 * time_injections(block.backend.block, device), goal=0.08, floor=0.02)
        show("added by top-p sampling", 1000 * top_p_cost(executor.target.config.vocabulary, device), goal=0.2)
    drafter_passes(engine, pair.draft.files, options)


PARTS = {
    part.__name__: part
    for part in (whole_rounds, under_load, transformers, overheads, fp8_round, hybrid_round, expert_rounds)
}


def main(output: Path, names: Sequence[str] = ()) -> None:
    started = time.perf_counter()
    output.mkdir(parents=True, exist_ok=True)
    waiting = [PARTS[name] for name in names or PARTS]
    while waiting and time.perf_counter() - started < LAST_START_SECONDS:
        waiting.pop(0)(output)
        free_memory()
    if waiting:
        print("out of time; not measured:", *(part.__name__ for part in waiting))
    show("this script", (time.perf_counter() - started) / 60, goal=8, unit="min")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("gpu_targets.py needs a GPU")
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "gpu-targets"), sys.argv[2:])
