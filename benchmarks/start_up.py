"""Measures a CPU's start-up: the time to the first token, peak memory, and the planner's recovery from a busy start.

    python benchmarks/start_up.py [LARGE_MODEL]

Each first start has empty caches, so it compiles the kernels and times its rounds.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_trt import LLM, SamplingParams
from dspine_trt.tools.prompts import BUILT_IN

RECOVERY_ROUNDS = 200
PARAMS = SamplingParams(max_tokens=128)


def run_dspine(arguments: list[str], caches: str) -> tuple[float, int]:
    """Return the seconds and the peak resident bytes of one `dspine` command."""
    environment = os.environ | {"DSPINE_CACHE": caches, "NUMBA_CACHE_DIR": caches}
    command = [sys.executable, "-m", "dspine_trt", *arguments, "--device", "cpu"]
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"dspine {' '.join(arguments)} failed")
    return time.perf_counter() - began, 1024 * usage.ru_maxrss


def measure_first_token() -> None:
    with tempfile.TemporaryDirectory() as caches:
        first, *later = (run_dspine(["generate", "--max-tokens", "1", "Hi"], caches)[0] for _ in range(3))
    print(f"First token: {first:.1f} s the first time, and then {min(later):.1f} s", flush=True)


def measure_memory(model: str) -> None:
    checkpoint_bytes = sum(path.stat().st_size for path in Checkpoints.open(model, None).target.files.weight_files)
    arguments = ["generate", "--model", model, "--max-tokens", "32", "Explain the tides."]
    with tempfile.TemporaryDirectory() as caches:
        first, later = (run_dspine(arguments, caches)[1] / 1e9 for _ in range(2))
    peaks = f"{first:.2f} GB the first time, and then {later:.2f}"
    print(f"Peak memory for a checkpoint of {checkpoint_bytes / 1e9:.2f} GB: {peaks}", flush=True)


@contextlib.contextmanager
def every_core_busy() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(torch.get_num_threads()):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def first_start() -> LLM:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DSPINE_CACHE"] = cache
        return LLM(device="cpu", max_batch_size=1, prefix_cache_tokens=0)


def serve_rounds(llm: LLM, rounds: int) -> None:
    for messages in BUILT_IN:
        # A round emits at least one token, so this limit keeps the total within `rounds`.
        params = SamplingParams(max_tokens=min(PARAMS.max_tokens, rounds + 1))
        rounds -= len(llm.chat(messages, params).speculation.rounds)
        if rounds <= 0:
            return


def measure_recovery() -> None:
    quiet = first_start()
    with every_core_busy():
        busy = first_start()
    with quiet, busy:
        seconds = {quiet: 0.0, busy: 0.0}
        for llm in seconds:
            serve_rounds(llm, RECOVERY_ROUNDS)
        for messages in BUILT_IN:
            for llm in seconds:
                output = llm.chat(messages, PARAMS).outputs[0]
                seconds[llm] += (output.timing.time_per_token or 0) * (output.length - 1)
    ratio = seconds[quiet] / seconds[busy]
    print(f"After a busy start and {RECOVERY_ROUNDS} rounds: {ratio:.2f} of the speed after a quiet start")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    large_model = parser.parse_args().model
    measure_first_token()
    measure_memory(large_model)
    measure_recovery()
