"""The drafter's graphs as PyTorch modules."""

from ..checkpoints.block import BlockConfig
from ..checkpoints.files import Reader
from ..drafting import Backend
from ..models.block import ContextGraph
from ..models.families import make_block_graph
from ..models.linear import pack_weights


def torch_backend(config: BlockConfig, read: Reader) -> Backend:
    context, block = ContextGraph(config, read), make_block_graph(config, read)
    for module in (context, block):
        pack_weights(module, context.norm.dtype)
    return Backend("torch", context, block)
