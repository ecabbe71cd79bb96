"""Attention from draft blocks, which is the kernel of `attention.py` with the same number of tokens in each request."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import launch_attention, workspace_sizes


def scratch(inputs: Sequence[Tensor], *, window: int, causal: bool) -> list[tuple[int, torch.dtype]]:
    return workspace_sizes(*inputs[:2], trees=False)


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, window: int, causal: bool
) -> None:
    launch_attention((*inputs, None, None), outputs[0], workspace, window=window, causal=causal)
