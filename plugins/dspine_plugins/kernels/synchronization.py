"""How a kernel waits for the kernel before it, and how its programs find out which of them finishes last."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

NUM_COUNTERS = 1 << 18


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch (PDL), a kernel starts while the one before it still runs.

    This waits for that one to end, and lets the next one start. Every program must call it, even one with no work.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, BYTES: tl.constexpr) -> None:
    """Start loading BYTES at each pointer into the L2 cache. It needs sm_90, and multiples of 16 bytes."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [pointers, BYTES], tl.int32, is_pure=False, pack=1)


@triton.jit
def finishes_last(counter: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Return whether this is the last of the `num_programs` that share `counter` to get here.

    That program sees all that the others have stored, so it can combine their results with no further launch.
    """
    tl.debug_barrier()  # One thread does the atomic, after all the program's threads have done their stores.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == num_programs - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


def arrival_counters(device: torch.device) -> Tensor:
    """Return the current stream's counters for `finishes_last`. They are all 0 between launches.

    Like cuBLAS's workspace, they are allocated at the stream's first launch, which precedes any graph capture.
    """
    return counters_of_stream(device, triton.runtime.driver.active.get_current_stream(device.index))


@functools.cache
def counters_of_stream(device: torch.device, stream: int) -> Tensor:
    return torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)
