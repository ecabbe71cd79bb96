"""The default pair beside llama.cpp with 32-bit weights: CPU, greedy, one request at a time, turn and turn about.

    python benchmarks/llama_cpp.py PATH/TO/llama-server PROMPTS.jsonl [MORE.jsonl ...]

It needs the `gguf` package. Both sides get the same token ids and threads, and time only what follows the first token.
"""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_trt import LLM, SamplingParams
from dspine_trt.defaults import TARGET
from dspine_trt.prompts import read_prompts

PROMPTS, TOKENS = 10, 128


def write_gguf(path: Path) -> None:
    checkpoint, writer = Checkpoints.open(TARGET, None).target, gguf.GGUFWriter(path, "llama")
    config, folder = checkpoint.config.decoder, checkpoint.files.folder
    writer.add_context_length(checkpoint.config.max_positions)
    writer.add_embedding_length(config.hidden)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.intermediate)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(checkpoint.files.config.get("rope_theta", float))

    bpe = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])
    writer.add_eos_token_id(checkpoint.end_tokens[0])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in checkpoint.config.tensor_shapes():
        tensor = checkpoint.files.tensor(name).float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def llama_server(program: str, model: Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {torch.get_num_threads()} --parallel 1 --ctx-size 2048"
    with subprocess.Popen([program, "--model", model, *options.split()], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):
                with contextlib.suppress(OSError):
                    if "timings" in complete(port, [1]):
                        break
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def complete(port: int, prompt: list[int]) -> dict:
    body = {"prompt": prompt, "n_predict": TOKENS, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/completion", json.dumps(body), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())


def main(program: str, *files: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, LLM(device="cpu") as llm:
        write_gguf(Path(scratch, "model.gguf"))
        with llama_server(program, Path(scratch, "model.gguf")) as port:
            for file in files:
                totals, same = torch.zeros(2, 2, dtype=torch.float64), 0
                for messages in read_prompts(Path(file))[:PROMPTS]:
                    prompt = llm.encode_chat(messages)
                    theirs = complete(port, prompt)
                    ours = llm.generate(prompt, SamplingParams(max_tokens=TOKENS)).outputs[0]
                    totals[0] += torch.tensor([theirs["timings"]["predicted_ms"], theirs["timings"]["predicted_n"] - 1])
                    totals[1] += (ours.length - 1) * torch.tensor([1000 * ours.timing.time_per_token, 1])
                    same += theirs["tokens"] == ours.token_ids
                peer, own = (totals[:, 0] / totals[:, 1]).tolist()
                print(f"{Path(file).stem}: llama.cpp {peer:.2f} ms a token, auto {own:.2f}, {peer / own:.2f}x", end="")
                print(f"; {same} answers are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
