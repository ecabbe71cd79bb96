"""llama.cpp as a benchmark's peer: starting its server, and checking its build."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import urllib3

from dspine_trt import LLM, SamplingParams

START_SECONDS = 60
# The checkpoint is in bfloat16. Q8_0 rounds its weights, so that is another model.
WEIGHTS = {"F16": "f16", "BF16": "bf16", "Q8_0": "Q8_0 (not the same weights)"}
ATTENTION_SETTINGS = ("--flash-attn on", "--flash-attn off")
# These are the vector instructions that llama.cpp's GEMMs use. Each maps from PyTorch's name to llama.cpp's name.
INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma3": "FMA",
    "f16c": "F16C",
    "avx512_f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "neon": "NEON",
    "dot": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


class Answer(NamedTuple):
    """The output tokens, the milliseconds until the first of them, and the milliseconds from then until the last."""

    tokens: list[int]
    prefill_ms: float
    decode_ms: float


Generate = Callable[[Sequence[list[int]], int, bool], list[Answer]]
"""It takes the prompts, the most tokens of an answer, and whether to ignore end tokens."""


class LlamaServer(NamedTuple):
    """A client of a running `llama-server`, with the path of that server's log."""

    url: str
    log: Path

    def is_ready(self) -> bool:
        try:
            return urllib3.request("GET", f"{self.url}/health", retries=False).status == 200
        except urllib3.exceptions.NewConnectionError:
            return False

    def generate(self, prompts: Sequence[list[int]], max_tokens: int, ignore_eos: bool) -> list[Answer]:
        """Send all the prompts at once, and decode them greedily."""
        body = {"prompt": prompts, "n_predict": max_tokens, "ignore_eos": ignore_eos}
        options = {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False, "return_tokens": True}
        response = urllib3.request("POST", f"{self.url}/completion", json=body | options, timeout=None)
        if response.status != 200:
            sys.exit(f"llama.cpp refused a request: {response.data.decode()}")
        replies = response.json() if len(prompts) > 1 else [response.json()]
        return [
            Answer(each["tokens"], each["timings"]["prompt_ms"], each["timings"]["predicted_ms"]) for each in replies
        ]


@contextlib.contextmanager
def llama_server(
    program: str, model: Path, settings: str, requests: int = 1, tokens: int = 2048
) -> Iterator[LlamaServer]:
    """Start a server with room for `requests` at once, of `tokens` each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = LlamaServer(f"http://127.0.0.1:{port}", model.with_name(f"{port}.log"))
    options = f"--host 127.0.0.1 --port {port} --device none --threads {torch.get_num_threads()} --cache-ram 0"
    sizes = f"--parallel {requests} --ctx-size {requests * tokens}"
    command = [program, "--model", str(model), *options.split(), *sizes.split(), *settings.split()]
    with server.log.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama.cpp did not start with {settings}:\n{server.log.read_text(errors='replace')}")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def missing_instructions(log: str, capabilities: Mapping[str, object]) -> list[str]:
    """Return the instructions that the CPU has but that the `system_info` line of llama.cpp's log does not enable."""
    system_info = log.partition("system_info:")[2].partition("\n")[0]
    used = re.findall(r"(\w+) = 1\b", system_info)
    return [name for capability, name in INSTRUCTIONS.items() if capabilities.get(capability) and name not in used]


def check_build(program: str, model: Path) -> None:
    with llama_server(program, model, "--verbose") as server:
        log = server.log.read_text(errors="replace")
    missing = missing_instructions(log, torch.cpu.get_capabilities())
    if missing:
        sys.exit(f"{program} does not use this CPU's {', '.join(missing)}; build it here with -DGGML_NATIVE=ON")


def generate_with_llm(llm: LLM, prompts: Sequence[list[int]], max_tokens: int, ignore_eos: bool) -> list[Answer]:
    """The counterpart of `LlamaServer.generate`."""
    answers = []
    for result in llm.generate([*prompts], SamplingParams(max_tokens=max_tokens, ignore_eos=ignore_eos)):
        output = result.outputs[0]
        decode_seconds = (output.timing.time_per_token or 0) * (output.length - 1)
        answers.append(Answer(output.token_ids, 1000 * output.timing.time_to_first_token, 1000 * decode_seconds))
    return answers


def ms_per_token(answers: Sequence[Answer]) -> float:
    return sum(answer.decode_ms for answer in answers) / sum(len(answer.tokens) - 1 for answer in answers)


def print_markdown_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)
