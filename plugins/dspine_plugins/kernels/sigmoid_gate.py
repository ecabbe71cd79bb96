"""The output gate of gated attention, x * sigmoid(gate)."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import block_size, load_vector
from .synchronization import wait_for_inputs


@Launchable
@triton.jit
def _sigmoid_gate(
    x: tl.tensor, gate: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes BLOCK features of one token."""
    wait_for_inputs(PDL)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gated = load_vector(x + start, offs, WIDTH) * tl.sigmoid(load_vector(gate + start, offs, WIDTH))
    tl.store(out + start + offs, gated.to(out.dtype.element_ty), mask=offs < WIDTH)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    width = outputs[0].shape[-1]
    num_tokens = outputs[0].numel() // width
    block = block_size(width, 1024)
    _sigmoid_gate[num_tokens, triton.cdiv(width, block)](*inputs, *outputs, width, block)
