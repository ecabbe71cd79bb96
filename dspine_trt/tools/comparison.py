"""Telling a changed answer from a near-tie that rounding flipped."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dspine_plugins.noise import gumbel
from dspine_runtime.core.request import sampling_seeds
from dspine_runtime.sampling_params import SamplingParams
from dspine_trt.llm import LLM

ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.5}
"""The largest gap between two logits that kernels of different shapes may reverse.

A bfloat16 logit from 16 to 32 moves in steps of 0.125, and each of the two can be a couple of steps off.
"""


class Difference(NamedTuple):
    """The first position at which two answers have different tokens."""

    position: int
    expected: int
    found: int
    margin: float  # The gap between the two tokens' logits.
    is_rounding: bool

    def __str__(self) -> str:
        cause = "a near-tie" if self.is_rounding else "not explained by rounding"
        change = f"token {self.position} is {self.found}, not {self.expected}"
        return f"{change}; their logits are {self.margin:.3g} apart: {cause}"


def first_difference(
    llm: LLM,
    prompt: Sequence[int],
    right: Sequence[int],
    other: Sequence[int],
    params: SamplingParams | None = None,
    *,
    other_may_round: bool = False,
) -> Difference | None:
    """Find where two answers to one prompt first differ, and have `llm` score the two tokens there.

    If the answers were sampled, `params` must be the parameters that both used. With batch invariance, no difference
    counts as rounding, unless `other_may_round`, because it is from a peer or from an engine without invariance.
    """
    if right == other:
        return None
    at = next((at for at, pair in enumerate(zip(right, other)) if pair[0] != pair[1]), None)
    if at is None:
        at = min(len(right), len(other))
        return Difference(at - 1, right[at - 1], other[at - 1], math.inf, False)

    pair = (right[at], other[at])
    context = [*prompt, *right[:at]]
    # The bias forces each token in turn. Logprobs are taken before the bias, so they are the model's own.
    forced = [SamplingParams(max_tokens=1, logprobs=0, logit_bias={token: 100}) for token in pair]
    scores = torch.tensor([result.outputs[0].cumulative_logprob for result in llm.generate([context] * 2, forced)])
    filtered = False
    if params and params.effective_temperature:
        seeds = torch.tensor(sampling_seeds(params.seed, 0)).int()
        position = torch.tensor(len(context)).int()
        scores += params.effective_temperature * gumbel(seeds, position, torch.tensor(pair).int())
        filtered = bool(params.top_k or params.min_p or (params.top_p or 1) < 1)
    margin = float((scores[0] - scores[1]).abs())
    # Rounding can also move a token across the edge of a filter, which no margin between the two would show.
    is_rounding = margin <= ROUNDING[llm.setup.dtype] or (filtered and llm.setup.dtype == torch.bfloat16)
    may_round = other_may_round or not llm.setup.batch_invariant
    return Difference(at, *pair, margin, is_rounding and may_round)
