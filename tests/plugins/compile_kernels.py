"""Compile every kernel that the published pairs launch, for a GPU that is not here, and print what each one needs.

    python -m tests.plugins.compile_kernels ARCHITECTURE

It has a process of its own because Triton keeps one target, and the kernels compiled for it, for the life of a process.
The passes really run, on tensors with no storage, so each kernel is specialised just as it would be when serving.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from dspine_plugins import operator
from dspine_plugins.gemm import TILINGS, linear
from dspine_plugins.launching import compile_only
from dspine_plugins.sample import Adjustments, sample
from dspine_runtime.core.round_shapes import RoundShape, SamplerMode
from dspine_runtime.core.scheduler_output import PrefillChunk
from tests.emulator.kernels import AbsentGpu
from tests.support.full_size import full_size_executor


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(kernel):
    usage = dict(re.findall(r"(\w+):(\d+)", cuobjdump(kernel, "--dump-resource-usage")))
    spilled = int(usage["STACK"]) + int(usage["LOCAL"])
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": spilled,
        "spills_in_loop": spills_between_products(kernel) if spilled else 0,
        "launched_early": kernel.metadata.launch_pdl,
        "before_wait": accesses_before_wait(kernel.asm["ptx"]),
        "copies_in_flight": copies_in_flight(kernel.asm["ptx"]),
    }


def spills_between_products(kernel):
    """The number of stores to local memory from the first instruction of a tensor core to the last."""
    products = re.search(r"H[G]?MMA.*H[G]?MMA", cuobjdump(kernel, "--dump-sass"), re.DOTALL)
    return len(re.findall(r"\bSTL\b", products[0])) if products else 0


def accesses_before_wait(ptx):
    """The instructions on global memory that come before the wait for the previous kernel, or None if it has none."""
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    instructions = re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*\.global\b[\w.:]*|bra\b|ret\b)", before, re.MULTILINE)
    return sorted(set(instructions)) if wait else None


def copies_in_flight(ptx):
    """How many groups of copies to shared memory are still under way when a loop begins to multiply a tile."""
    for block in re.split(r"^\$L__BB\w+:", ptx, flags=re.MULTILINE):
        if wait := re.search(r"cp\.async\.wait_group\s+(\d+).*\b(?:wgmma\.mma_async|mma\.sync)", block, re.DOTALL):
            return int(wait[1])
    return 0


def sample_with_a_grammar(state):
    """Launch the sampler at its largest. A round with a grammar cannot run here, because the host reads its trees."""
    per_token = state.context_lens
    logits = state.bias
    allowed = logits.new_empty(len(per_token), logits.shape[1] // 8, dtype=torch.uint8)
    adjustments = Adjustments(per_token, per_token, state.bias, state.counts, state.prompt_mask, state.stop_mask)
    sample(logits, per_token, per_token, state.sampling_metadata, state.seeds, allowed, *adjustments, greedy=False)


def run_passes():
    trees, rows, blocks = (full_size_executor("meta", fp8=kind) for kind in (None, "rows", "blocks"))
    hybrid = full_size_executor("meta", shapes="qwen3.8-27b")
    experts = full_size_executor("meta", fp8="blocks", shapes="qwen3-30b-a3b")
    hybrid_experts = full_size_executor("meta", shapes="qwen3.5-35b-a3b")
    int4 = full_size_executor("meta", int4=True)
    for executor, shape in (
        (int4, RoundShape(1, 64, 64)),
        (experts, RoundShape(1, 32, 64)),
        (hybrid_experts, RoundShape(1, 1, 1)),
        (hybrid, RoundShape(1, 1, 1)),
        (hybrid, RoundShape(1, 32, 64)),
        (trees, RoundShape(1, 1, 1)),
        (trees, RoundShape(1, 64, 64)),
        (trees, RoundShape(64, 256, 64)),
        (rows, RoundShape(1, 64, 64, SamplerMode.SAMPLED)),
        (blocks, RoundShape(8, 128, 64)),
        (full_size_executor("meta", drafts=127), RoundShape(2, 256, 128)),
        (full_size_executor("meta", "chain", 15), RoundShape(32, 512, 16, SamplerMode.FULL)),
    ):
        executor.round(torch.zeros(shape.requests, dtype=torch.int32, device="meta"), shape)
    for executor in (trees, blocks, int4, hybrid, experts, hybrid_experts):
        executor.prefill([PrefillChunk(1, 0, 2048, True)], SamplerMode.GREEDY)
    # GEMM autotuning launches every tiling.
    for executor, count, tiling in itertools.product((trees, rows), (128, 2048), range(len(TILINGS))):
        if executor is trees or TILINGS[tiling].is_batch_invariant:
            executor.target.layers[0].mixer.out.run_fused(linear, executor.target.embedding[:count], tiling=tiling)
    sample_with_a_grammar(trees.state)


def compile_for(architecture):
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    operator.Operator.choose = lambda *_, **__: "triton"
    with compile_only() as kernels:
        run_passes()
    return list({kernel.hash: kernel for kernel in kernels}.values())


def main(architecture):
    compiled = compile_for(architecture)
    used = [name for name, each in operator.OPERATORS.items() if "kernel" in vars(each)]
    print(json.dumps({"operators": used, "kernels": [resources(kernel) for kernel in compiled]}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
