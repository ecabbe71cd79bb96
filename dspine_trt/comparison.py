"""Telling a changed answer from a near-tie that rounding flipped."""

import math
from typing import NamedTuple

import torch

from dspine_runtime.params import MAX_LOGPROBS, SamplingParams

from .llm import LLM
from .outputs import RequestOutput

ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.5}
"""The largest gap between two logits that kernels of different shapes may reverse.

A bfloat16 logit from 16 to 32 moves in steps of 0.125, and each of the two can be a couple of steps off.
"""


class Difference(NamedTuple):
    position: int
    expected: int
    found: int
    margin: float  # Between the two tokens' logits.
    is_rounding: bool

    def __str__(self) -> str:
        cause = "a near-tie" if self.is_rounding else "more than rounding"
        change = f"token {self.position} is {self.found}, not {self.expected}"
        return f"{change}; their logits are {self.margin:.3g} apart: {cause}"


def first_difference(llm: LLM, expected: RequestOutput, found: RequestOutput) -> Difference | None:
    """Where two greedy answers to one prompt part, as `llm` judges it."""
    right, other = expected.outputs[0].token_ids, found.outputs[0].token_ids
    if right == other:
        return None
    at = next((at for at, pair in enumerate(zip(right, other)) if pair[0] != pair[1]), None)
    if at is None:
        at = min(len(right), len(other))
        return Difference(at - 1, right[at - 1], other[at - 1], math.inf, False)
    probe = llm.generate([*expected.prompt_token_ids, *right[:at]], SamplingParams(max_tokens=1, logprobs=MAX_LOGPROBS))
    top = (probe.outputs[0].logprobs or [])[0].top
    margin = abs(top[right[at]] - top[other[at]]) if {right[at], other[at]} <= top.keys() else math.inf
    return Difference(at, right[at], other[at], margin, margin <= ROUNDING[llm.setup.dtype])
