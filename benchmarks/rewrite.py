"""Times n-gram drafts, for a target with no drafter, as it rewrites a file and as it chats.

    python benchmarks/rewrite.py [MODEL]

Plain decoding and `auto` take turns on each prompt, and must give the same tokens.
"""

import argparse
from pathlib import Path

from dspine_trt import LLM, SamplingParams
from dspine_trt.tools.prompts import BUILT_IN

SOURCE = Path(__file__).with_name("rewrite_input.txt").read_text(encoding="utf-8")  # An edit changes the figures.
REWRITE = f"Rewrite this file, with `task` renamed to `entry` and nothing else changed.\n```python\n{SOURCE}```"


def compare(name: str, llms: dict[str, LLM], prompts: list[list[int]], max_tokens: int) -> None:
    seconds = dict.fromkeys(llms, 0.0)
    num_tokens = 0
    for prompt in prompts:
        outputs = {
            mode: llm.generate(prompt, SamplingParams(max_tokens=max_tokens)).outputs[0] for mode, llm in llms.items()
        }
        if outputs["auto"].token_ids != outputs["off"].token_ids:
            raise SystemExit(f"{name}: the answers differ")
        decoded = outputs["off"].length - 1
        num_tokens += decoded
        for mode, output in outputs.items():
            seconds[mode] += decoded * (output.timing.time_per_token or 0)
    times = ", ".join(f"{mode} {1000 * total / num_tokens:.2f}" for mode, total in seconds.items())
    print(f"{name}, {num_tokens} tokens: {times} ms a token, {seconds['off'] / seconds['auto']:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    with LLM(model, max_batch_size=1) as auto, LLM(model, speculation="off", max_batch_size=1) as off:
        both = {"off": off, "auto": auto}
        for llm in both.values():
            llm.generate("Count to ten.", SamplingParams(max_tokens=4))
        compare("Chat", both, [off.encode_chat(messages) for messages in BUILT_IN[:8]], max_tokens=96)
        # So small a model would describe the file, so its answer is started for it.
        request = off.encode_chat([{"role": "user", "content": REWRITE}])
        answer_start = off.tokenizer.encode(f"```python\n{SOURCE.splitlines()[0]}", off.limits.max_seq_len)
        compare("Rewriting a file", both, [request + answer_start], max_tokens=600)
