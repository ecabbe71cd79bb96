"""Log-sum-exp with an online softmax, which reads the logits once."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import INF, block_size
from .synchronization import wait_for_inputs

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@Launchable
@triton.jit
def _log_sum_exp(
    logits: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program reduces one token's logits."""
    wait_for_inputs(PDL)
    token_logits = logits + tl.program_id(0).to(tl.int64) * VOCABULARY
    m_i = -_LARGEST  # The running maximum stays finite, so that subtracting it from an infinite logit gives no NaN.
    l_i = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(token_logits + ids, mask=ids < VOCABULARY, other=-INF).to(tl.float32)
        m_new = tl.minimum(tl.maximum(m_i, tl.max(values)), _LARGEST)
        l_i = l_i * tl.exp(m_i - m_new) + tl.exp(values - m_new)
        m_i = m_new
    tl.store(out + tl.program_id(0), m_i + tl.log(tl.sum(l_i)))


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    num_tokens, vocabulary = inputs[0].shape
    _log_sum_exp[(num_tokens,)](*inputs, *outputs, vocabulary, block_size(vocabulary, 8192), num_warps=8)
