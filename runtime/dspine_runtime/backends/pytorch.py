"""The drafter's graphs as PyTorch modules."""

import torch

from ..checkpoints.dspine import DSpineConfig
from ..checkpoints.files import Reader
from ..drafting import Backend
from ..models.dspine import BlockGraph, ContextGraph
from ..models.linear import pack_weights


def torch_backend(config: DSpineConfig, read: Reader, *, compiled: bool = False) -> Backend:
    """`compiled` fuses the glue between the block's kernels. The context graph has none."""
    context, block = ContextGraph(config, read), BlockGraph(config, read)
    pack_weights(context)
    pack_weights(block)
    return Backend("torch", context, torch.compile(block) if compiled else block)
