"""Compares drafters for the default target by their greedy chain acceptance length on the same prompts.

    python benchmarks/drafters.py --drafts FOLDER... --prompts FILE...

A drafter is also measured at the chain length of each drafter with a shorter block, so that the two can be compared.
"""

import argparse
from pathlib import Path

from acceptance import CHAIN, NUM_PROMPTS, acceptance_length

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_trt.defaults import TARGET
from dspine_trt.tools.prompts import read_prompts


def main(drafts: list[str], files: list[Path]) -> None:
    depths = {draft: Checkpoints.open(TARGET, draft).draft.config.depth for draft in drafts}
    for file in files:
        prompts = read_prompts(file)[:NUM_PROMPTS]
        for draft, max_depth in depths.items():
            for depth in sorted({depth for depth in depths.values() if depth <= max_depth}):
                length = acceptance_length(prompts, **CHAIN, draft=draft, max_draft_tokens=depth)
                print(f"{file.stem}: {Path(draft).name}, chain of {depth}: {length:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--drafts", nargs="+", required=True)
    parser.add_argument("--prompts", nargs="+", type=Path, required=True)
    arguments = parser.parse_args()
    main(arguments.drafts, arguments.prompts)
