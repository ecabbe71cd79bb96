"""Compares plain decoding with llama.cpp's on the CPU: at short and long contexts, in prefill, and in batches.

    python benchmarks/llama_cpp_plain.py PATH/TO/llama-server [--model MODEL] [--loads 1x128,32x128] [--repeats N]

A load is a number of requests that start together, and the tokens in each one's prompt. Every type of llama.cpp's
weights runs with each of its attention kernels, or each of `--settings`.
The contenders take turns, and each figure is the best of its repeats.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf_conversion import write_gguf
from llama_server import (
    ATTENTION_SETTINGS,
    WEIGHTS,
    Generate,
    check_build,
    generate_with_llm,
    llama_server,
    ms_per_token,
    print_markdown_table,
)

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.utils.measurements import describe_hardware
from dspine_trt import LLM
from dspine_trt.bench.workload import random_prompts
from dspine_trt.defaults import TARGET

TOKENS = 32
# Each of our contenders runs if llama.cpp runs with one of the types of weights that are like its own.
OURS: dict[str, tuple[dict[str, Any], set[str]]] = {
    "dspine-trt": ({}, {"F16", "BF16"}),
    "dspine-trt, bfloat16": ({"dtype": "bfloat16"}, {"BF16"}),
    "dspine-trt, int8 (not the same weights)": ({"quantization": "int8"}, {"Q8_0"}),
}


class Load(NamedTuple):
    requests: int
    context: int


def measure(generate: Generate, prompts: Sequence[list[int]]) -> tuple[float, float, float]:
    """Return the milliseconds until the last first token, those for each later token, and the seconds in all."""
    began = time.perf_counter()
    answers = generate(prompts, TOKENS, True)
    seconds = time.perf_counter() - began
    return max(answer.prefill_ms for answer in answers), ms_per_token(answers), seconds


def compare(contenders: dict[str, Generate], prompts: Sequence[list[int]], repeats: int) -> None:
    for generate in contenders.values():
        generate([prompts[0][:16]], 2, True)
    runs = [{name: measure(generate, prompts) for name, generate in contenders.items()} for _ in range(repeats)]
    rows = []
    for name in contenders:
        prefill_ms, token_ms, seconds = map(min, zip(*(run[name] for run in runs)))
        speed = len(prompts[0]) / prefill_ms * 1000 if len(prompts) == 1 else len(prompts) * TOKENS / seconds
        rows.append([name, f"{speed:.1f}", f"{token_ms:.2f}"])
    columns = ["Prefill, tokens/s" if len(prompts) == 1 else "Output tokens/s, with prefill", "ms a token of a request"]
    print()
    print_markdown_table([f"{len(prompts)} x {len(prompts[0])}", *columns], rows)


def main(
    program: str,
    model: str,
    loads: Sequence[Load],
    weight_types: Sequence[str],
    all_settings: Sequence[str],
    repeats: int,
) -> None:
    print(f"{model} on {describe_hardware(torch.device('cpu'))}")
    vocabulary = Checkpoints.open(model, None).target.config.decoder.vocabulary
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as engines:
        files = {weights: Path(scratch, f"{weights}.gguf") for weights in weight_types}
        for weights, path in files.items():
            write_gguf(path, weights, model)
        check_build(program, files[weight_types[0]])
        ours: dict[str, Generate] = {}
        for name, (options, peers) in OURS.items():
            if peers.isdisjoint(weight_types):
                continue
            llm = LLM(model, device="cpu", speculation="off", prefix_cache_tokens=0, **options)
            ours[name] = partial(generate_with_llm, engines.enter_context(llm))

        for requests, context in loads:
            with contextlib.ExitStack() as servers:
                contenders = dict(ours)
                for weights, path in files.items():
                    for settings in all_settings:
                        server = llama_server(program, path, settings, requests, context + 2 * TOKENS)
                        name = f"llama.cpp, {WEIGHTS[weights]}, `{settings}`"
                        contenders[name] = servers.enter_context(server).generate
                compare(contenders, random_prompts(requests, context, vocabulary), repeats)


def parse_loads(text: str) -> list[Load]:
    return [Load(*map(int, load.split("x"))) for load in text.split(",")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="llama-server, built for this CPU")
    parser.add_argument("--model", default=TARGET, help="SmolLM2 or Granite MoE (default: the default target)")
    parser.add_argument("--loads", type=parse_loads, default="1x128,1x4096,8x32,32x32", help="default: %(default)s")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=[*WEIGHTS], help="llama.cpp's (default: all)")
    parser.add_argument(
        "--settings", action="append", help="llama-server's flags, as --settings='...'; repeat for more"
    )
    parser.add_argument("--repeats", type=int, default=2, help="default: %(default)s")
    arguments = parser.parse_args()
    main(
        arguments.program,
        arguments.model,
        arguments.loads,
        arguments.weights,
        arguments.settings or ATTENTION_SETTINGS,
        arguments.repeats,
    )
