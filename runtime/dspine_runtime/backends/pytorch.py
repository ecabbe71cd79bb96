"""The drafter's graphs as PyTorch modules."""

from ..checkpoints.dspine import DSpineConfig
from ..checkpoints.files import Reader
from ..drafting import Backend
from ..models.dspine import BlockGraph, ContextGraph
from ..models.linear import pack_weights


def torch_backend(config: DSpineConfig, read: Reader) -> Backend:
    context, block = ContextGraph(config, read), BlockGraph(config, read)
    for module in (context, block):
        pack_weights(module, context.norm.dtype)
    return Backend("torch", context, block)
