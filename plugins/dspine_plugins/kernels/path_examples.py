"""Gathering the features and the labels along each accepted path."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import block_size
from .synchronization import wait_for_inputs


@triton.jit
def _label(
    candidates: tl.tensor, tokens: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr, STEPS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Return the index of a step's token among its candidates, or K if it is absent or there is no such step."""
    exists = (step >= 0) & (step < DEPTH)
    offs_k = tl.arange(0, K)
    token = tl.load(tokens + step, mask=exists & (step < STEPS), other=0)
    ids = tl.load(candidates + step * K + offs_k, mask=exists, other=-1)
    return tl.min(tl.where(ids == token, offs_k, K))


@Launchable
@triton.jit
def _path_examples(
    features: tl.tensor, candidates: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    DEPTH: tl.constexpr, STEPS: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one step of one request. WIDTH counts the features of all the outcomes of one parent."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    step = tl.program_id(1)
    candidates += request * DEPTH * K
    tokens += request * STEPS
    parent = _label(candidates, tokens, step - 1, DEPTH, STEPS, K) % K
    offs = tl.arange(0, BLOCK)
    pointers = features + ((request * DEPTH + step) * K + parent) * WIDTH + offs
    outcomes = tl.load(pointers, mask=(offs < WIDTH) & (step < DEPTH), other=0.0)
    out += request * tl.num_programs(1) * (WIDTH + 1)
    tl.store(out + step * WIDTH + offs, outcomes, mask=offs < WIDTH)
    label = tl.where(step < DEPTH, _label(candidates, tokens, step, DEPTH, STEPS, K), -1)
    tl.store(out + tl.num_programs(1) * WIDTH + step, label.to(tl.float32))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, max_depth: int) -> None:
    features, candidates, tokens = inputs
    num_requests, depth, k = candidates.shape
    width = features.shape[3:].numel()
    _path_examples[num_requests, max_depth](*inputs, *outputs, depth, tokens.shape[1], k, width, block_size(width))
