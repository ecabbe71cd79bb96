"""Compares dspine-trt with llama.cpp on the CPU. The contenders take turns at one greedy request at a time.

    python benchmarks/llama_cpp.py PATH/TO/llama-server PROMPTS... [--limit N] [--model MODEL]

Each of PROMPTS is a JSON Lines file, or a folder of them. llama.cpp must be built for this CPU (`-DGGML_NATIVE=ON`).
All contenders get the same token ids and the same number of threads. Short trials choose llama.cpp's settings first.
"""

import argparse
import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from gguf_conversion import write_gguf
from llama_server import (
    ATTENTION_SETTINGS,
    WEIGHTS,
    Answer,
    Generate,
    check_build,
    generate_with_llm,
    llama_server,
    ms_per_token,
    print_markdown_table,
)
from transformers import AutoModelForCausalLM

from dspine_runtime.utils.measurements import describe_hardware
from dspine_trt import LLM
from dspine_trt.bench.machine import measure_bandwidth
from dspine_trt.bench.stages import weight_bytes
from dspine_trt.defaults import TARGET
from dspine_trt.tools.prompts import Conversation, read_prompts

TOKENS = 128
TRIAL_PROMPTS = 3  # From each file.
CPU = torch.device("cpu")

OUR_OPTIONS: dict[str, dict[str, Any]] = {
    "`auto`": {},
    "`off`": {"speculation": "off"},
}
NGRAM_SETTINGS = (
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 5 --spec-ngram-simple-size-m 15",
    "--spec-type ngram-cache",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7",
    "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 7",
    "--spec-type ngram-map-k4v --spec-ngram-map-k4v-size-n 3 --spec-ngram-map-k4v-size-m 7",
)


@dataclass
class Contender:
    """One row of the table. One forward pass reads `weight_bytes`."""

    name: str
    generate: Generate
    weight_bytes: int
    answers: dict[Path, list[Answer]] = field(default_factory=dict)


def fastest_settings(program: str, model: Path, choices: Sequence[str], prompts: Sequence[list[int]]) -> str:
    """The settings take turns, since the machine's speed drifts by more than they differ."""
    answers: dict[str, list[Answer]] = {settings: [] for settings in choices}
    with contextlib.ExitStack() as stack:
        servers = {settings: stack.enter_context(llama_server(program, model, settings)) for settings in choices}
        for prompt in prompts:
            for settings, server in servers.items():
                answers[settings] += server.generate([prompt], TOKENS, False)
    times = {settings: ms_per_token(answers[settings]) for settings in choices}
    for settings, time in times.items():
        print(f"Trial: {time:.2f} ms a token for {model.stem} with {settings}", flush=True)
    return min(times, key=times.__getitem__)


def choose_settings(program: str, model: Path, prompts: Sequence[list[int]]) -> dict[str, str]:
    """Return llama.cpp's fastest settings without speculation, and with n-gram speculation if this build has it."""
    plain = fastest_settings(program, model, ATTENTION_SETTINGS, prompts)
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    if "--spec-ngram-mod-n-match" not in usage:
        print("This llama.cpp lacks the options for n-gram speculation.")
        return {"plain": plain}
    choices = [f"{plain} {settings}" for settings in NGRAM_SETTINGS]
    return {"plain": plain, "n-gram": fastest_settings(program, model, choices, prompts)}


def run_in_turns(contenders: Sequence[Contender], prompts: dict[Path, list[list[int]]], warm_up: list[int]) -> None:
    for contender in contenders:
        contender.generate([warm_up], 16, False)
    for file, file_prompts in prompts.items():
        for prompt in file_prompts:
            for contender in contenders:
                contender.answers.setdefault(file, []).extend(contender.generate([prompt], TOKENS, False))


def make_judge(model: str) -> Callable[[tuple[int, ...], tuple[int, ...]], bool]:
    """Make a function that says whether an answer to a prompt is the greedy one of Transformers in float32."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_safetensors=True)

    @cache
    @torch.inference_mode()
    def is_right(prompt: tuple[int, ...], answer: tuple[int, ...]) -> bool:
        logits = reference(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
        return tuple(logits[0].argmax(-1).tolist()) == answer

    return is_right


def print_table(contenders: Sequence[Contender], prompts: Sequence[list[int]], model: str, bandwidth: float) -> None:
    """Print a Markdown table that compares each contender with the first. The floor is one read of the weights."""

    def all_answers(contender: Contender) -> list[Answer]:
        return [answer for answers in contender.answers.values() for answer in answers]

    baseline = all_answers(contenders[0])
    is_right = make_judge(model)
    files = [file.stem for file in contenders[0].answers]
    heading = ["ms a token", *files, "All", "Time over `auto`'s", "Floor of a pass", "First token, ms", "Right answers"]
    rows = []
    for contender in contenders:
        answers = all_answers(contender)
        right = sum(is_right(tuple(prompt), tuple(answer.tokens)) for prompt, answer in zip(prompts, answers))
        rows.append(
            [
                contender.name,
                *(f"{ms_per_token(file_answers):.2f}" for file_answers in contender.answers.values()),
                f"{ms_per_token(answers):.2f}",
                f"{ms_per_token(answers) / ms_per_token(baseline):.2f}",
                f"{1000 * contender.weight_bytes / bandwidth:.2f}",
                f"{sum(answer.prefill_ms for answer in answers) / len(answers):.0f}",
                f"{right} of {len(answers)}",
            ]
        )
    print_markdown_table(heading, rows)


def evenly_spaced(conversations: Sequence[Conversation], count: int) -> Sequence[Conversation]:
    """A file may be sorted by topic, as MT-Bench is, so its first prompts would not stand for it."""
    step = max(len(conversations) // count, 1)
    return conversations[step // 2 :: step][:count]


def main(program: str, files: Sequence[Path], limit: int, model: str = TARGET) -> None:
    conversations = {file: evenly_spaced(read_prompts(file), limit) for file in files}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        models = {weights: Path(scratch, f"{weights}.gguf") for weights in WEIGHTS}
        sizes = {weights: write_gguf(path, weights, model) for weights, path in models.items()}
        check_build(program, models["BF16"])

        contenders = []
        for name, options in OUR_OPTIONS.items():
            llm = stack.enter_context(LLM(model, device="cpu", dtype="float32", prefix_cache_tokens=0, **options))
            bytes_read = weight_bytes(llm._engine_thread._engine.executor.target)
            contenders.append(Contender(name, partial(generate_with_llm, llm), bytes_read))
        prompts = {file: [llm.encode_chat(messages) for messages in conversations[file]] for file in files}

        # The trials use each file's first prompts, which are also measured. That can only favour llama.cpp.
        trial_prompts = [prompt for file_prompts in prompts.values() for prompt in file_prompts[:TRIAL_PROMPTS]]
        chosen = {weights: choose_settings(program, path, trial_prompts) for weights, path in models.items()}
        for weights, label in WEIGHTS.items():
            for kind, settings in chosen[weights].items():
                server = stack.enter_context(llama_server(program, models[weights], settings))
                contenders.append(Contender(f"llama.cpp, {label}, {kind}", server.generate, sizes[weights]))

        bandwidth = measure_bandwidth(CPU)
        run_in_turns(contenders, prompts, warm_up=llm.encode_chat([{"role": "user", "content": "Count to ten."}]))

    print(f"\n{describe_hardware(CPU)}, reads {bandwidth / 1e9:.0f} GB/s")
    for weights, settings_by_kind in chosen.items():
        for kind, settings in settings_by_kind.items():
            print(f"llama.cpp, {weights}, {kind}: {settings}")
    print()
    print_table(contenders, [prompt for file_prompts in prompts.values() for prompt in file_prompts], model, bandwidth)


def prompt_files(name: str) -> list[Path]:
    path = Path(name)
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    if not files or not path.exists():
        raise argparse.ArgumentTypeError(f"{name} is neither a file nor a folder with .jsonl files")
    return files


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="llama-server, built for this CPU")
    parser.add_argument("prompts", nargs="+", type=prompt_files, help="JSON Lines files, or folders of them")
    parser.add_argument("--limit", type=int, default=10, help="how many prompts to take from each file (default: 10)")
    parser.add_argument("--model", default=TARGET, help="SmolLM2 or Granite MoE (default: the default target)")
    arguments = parser.parse_args()
    if arguments.limit < 1:
        parser.error("--limit must be at least 1")
    main(arguments.program, [file for files in arguments.prompts for file in files], arguments.limit, arguments.model)
