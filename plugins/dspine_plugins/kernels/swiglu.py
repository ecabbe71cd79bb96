"""The gated activation of an MLP, SiLU(gate) * up."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import block_size, load_vector
from .synchronization import wait_for_inputs


@triton.jit
def gated_activation(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@Launchable
@triton.jit
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes BLOCK features of one token."""
    wait_for_inputs(PDL)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = load_vector(gate_up + 2 * start, offs, WIDTH)
    up = load_vector(gate_up + 2 * start + WIDTH, offs, WIDTH)
    tl.store(out + start + offs, gated_activation(gate, up).to(out.dtype.element_ty), mask=offs < WIDTH)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    width = outputs[0].shape[-1]
    num_tokens = outputs[0].numel() // width
    block = block_size(width, 1024)
    _swiglu[num_tokens, triton.cdiv(width, block)](*inputs, *outputs, width, block)
