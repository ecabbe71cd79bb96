"""`dspine bench`."""

import importlib.util
import json
import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.loader.engine_args import EngineArgs
from dspine_runtime.sampling_params import PrefixVerification, SamplingParams
from dspine_runtime.text.tokenizer import Tokenizer
from dspine_runtime.utils.device import choose_device
from dspine_runtime.utils.errors import GenerationError, check_choice, check_integer
from dspine_trt.bench import prefix_verification, presentation, synthetic, workload
from dspine_trt.bench.benchmark import Benchmark
from dspine_trt.bench.peers import PEERS
from dspine_trt.defaults import open_checkpoints
from dspine_trt.llm import LLM
from dspine_trt.tools.prompts import choose_prompts

from .arguments import BENCH_ENGINE, MODEL, SAMPLER, given

MODES: tuple[str, ...] = ("off", "chain", "tree", "auto")


def run(arguments: Namespace) -> None:
    benchmark = _plan(arguments)
    output = Path(arguments.output).expanduser() if arguments.output else None
    if output:
        output.mkdir(parents=True, exist_ok=True)
    if arguments.prefix_thresholds:
        return _bench_prefix_verification(arguments, benchmark, output)
    batches = sum(len(workload.waves(prompts, concurrency)) for concurrency, prompts in benchmark.points)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as progress:
        # The bar is redrawn only between batches, so it does not affect their timings.
        task = progress.add_task("Loading", total=batches + 1)
        report = benchmark.run(lambda point: progress.update(task, description=point, advance=1, refresh=True))
    report.settings |= {"prompts": arguments.prompts, "enable_thinking": arguments.thinking}

    text = presentation.as_text(report)
    print(text, end="")
    if output:
        (output / "bench.txt").write_text(text, encoding="utf-8")
        presentation.write_json(report, output / "bench.json")
        if _has("matplotlib", "no plot was drawn"):
            presentation.write_plot(report, output / "bench.png")
    if any(result.wrong for result in report.results):
        raise GenerationError("speculation changed the output, and rounding does not explain it")


def _bench_prefix_verification(arguments: Namespace, benchmark: Benchmark, output: Path | None) -> None:
    if unused := [name for name in ("shapes", "modes", "peers") if getattr(arguments, name)]:
        raise ValueError(f"--prefix-thresholds takes no --{unused[0]}")
    for threshold in arguments.prefix_thresholds:
        PrefixVerification(full=threshold)
    texts = []
    points = []
    with LLM(**given(arguments, MODEL), max_batch_size=max(arguments.concurrency), **benchmark.options) as llm:
        for concurrency, prompts in benchmark.points:
            trades = prefix_verification.measure(
                llm, prompts, benchmark.params, arguments.prefix_thresholds, concurrency
            )
            texts.append(f"{len(prompts)} prompts, concurrency {concurrency}\n{prefix_verification.as_text(trades)}")
            points += [{"concurrency": concurrency, **trade._asdict()} for trade in trades]
            print(texts[-1], flush=True)
    if output:
        (output / "bench.txt").write_text("\n".join(texts), encoding="utf-8")
        (output / "bench.json").write_text(json.dumps({"results": points}, indent=2) + "\n")


def _plan(arguments: Namespace) -> Benchmark:
    """Check the arguments, open the checkpoints, and encode one set of prompts for each context length."""
    options = given(arguments, BENCH_ENGINE)
    limit = check_integer("max_tokens", arguments.max_tokens, 2)
    params = SamplingParams(**given(arguments, SAMPLER), max_tokens=limit)
    tokenizer: Tokenizer
    if arguments.shapes:
        if unused := [name for name in (*MODEL, "prompts", "thinking") if getattr(arguments, name)]:
            raise ValueError(f"--shapes uses random weights and tokens, so it takes no --{unused[0].replace('_', '-')}")
        checkpoints = synthetic.random_pair(arguments.shapes)
        tokenizer = synthetic.NoText()
        offered = MODES[:3]
        count = check_integer("limit", 1 if arguments.limit is None else arguments.limit)
        vocabulary = checkpoints.target.config.decoder.vocabulary
        sets = [workload.random_prompts(count, context, vocabulary) for context in arguments.context or [1024]]
    else:
        conversations = choose_prompts(arguments.prompts, arguments.limit)
        checkpoints = open_checkpoints(EngineArgs(**given(arguments, MODEL)))
        tokenizer = checkpoints.target.tokenizer
        positions = checkpoints.target.config.max_positions
        offered = MODES if checkpoints.draft else ("off", "auto")
        contexts = arguments.context or [None]
        if max(context or 0 for context in contexts) > positions:
            raise ValueError(f"--context goes past the {positions} tokens that the model holds")
        sets = [
            workload.encode_prompts(tokenizer, conversations, context, arguments.thinking, positions)
            for context in contexts
        ]
        if len({sum(map(len, prompts)) for prompts in sets}) < len(sets):
            raise ValueError("--context only lengthens prompts, and these are longer than more than one of its values")
    modes = [check_choice("each of --modes", mode, offered) for mode in arguments.modes or offered]
    points = [(concurrency, prompts) for prompts in sets for concurrency in arguments.concurrency]
    return Benchmark(checkpoints, tokenizer, modes, _peers(arguments, checkpoints), points, params, options)


def _peers(arguments: Namespace, checkpoints: Checkpoints) -> list[str]:
    """Return the ways of running Transformers that the benchmark compares with."""
    if arguments.peers == ["none"] or arguments.prefix_thresholds:
        return []
    if checkpoints.adapter:
        if arguments.peers:
            raise ValueError("--peers cannot be used with an adapter, since Transformers would run only its base")
        return []
    if arguments.peers:
        if not importlib.util.find_spec("transformers"):
            raise ValueError("--peers needs transformers; install dspine-trt with its `bench` extra")
        if "lookup" in arguments.peers and 1 not in arguments.concurrency:
            raise ValueError("--peers lookup runs only at concurrency 1")
        return [check_choice("each of --peers", kind, PEERS) for kind in arguments.peers]
    if arguments.shapes or checkpoints.target.config.decoder.stored or not _has("transformers", "no peer will run"):
        return []
    return [kind for kind in PEERS if kind != "static" or choose_device(arguments.device or "auto").type == "cuda"]


def _has(package: str, consequence: str) -> bool:
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"dspine: {consequence}, since {package} is missing; the `bench` extra has it", file=sys.stderr)
    return found
