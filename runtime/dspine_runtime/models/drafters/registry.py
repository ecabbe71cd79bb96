"""The families of block drafters."""

import torch
from torch import Tensor

from dspine_runtime.config.decoder import HEAD
from dspine_runtime.config.drafters.block import DRAFT_TO_TARGET, BlockConfig
from dspine_runtime.config.drafters.dflash import DFlash2Config, DFlashConfig
from dspine_runtime.config.drafters.dspark import DSparkConfig, SpecForgeDSparkConfig
from dspine_runtime.config.drafters.dspine import DSpineConfig
from dspine_runtime.layers.quantization import DenseMatrix, WeightMatrix, as_matrix
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.models.registry import ARCHITECTURES
from dspine_runtime.utils.json_config import Settings

from .block import BlockGraph, Tables
from .dflash import DFlash2Graph, DFlashGraph
from .dspark import DSparkGraph
from .dspine import DSpineGraph

BLOCK_DRAFTERS: dict[type[BlockConfig], type[BlockGraph]] = {
    SpecForgeDSparkConfig: DSparkGraph,
    DSparkConfig: DSparkGraph,
    DSpineConfig: DSpineGraph,
    DFlash2Config: DFlash2Graph,
    DFlashConfig: DFlashGraph,
}
"""Each family's config class and model. The first family that recognises a config reads it.

DFlash comes last, because the checkpoints of other families may carry its architecture name.
"""


def read_block_config(config: Settings) -> BlockConfig:
    config.forbid("speculators_config", "speculators_model_type")
    names = config.get("architectures", list)
    known = [family.architecture for family in BLOCK_DRAFTERS]
    if len(names) == 1 and names[0] in known:
        for family in BLOCK_DRAFTERS:
            if family.recognizes(config):
                return family.read(config)
    config.refuse("architectures", f"is {names}, but a drafter must be one of {', '.join([*known, *ARCHITECTURES])}")


def make_block_graph(config: BlockConfig, read: Reader) -> BlockGraph:
    return BLOCK_DRAFTERS[type(config)](config, read)


def make_tables(config: BlockConfig, read: Reader, head: Tensor, packed_head: WeightMatrix | None = None) -> Tables:
    """`head` is the target's plain LM head, and `packed_head` is any faster form of it that the target already has.

    A drafter with a reduced vocabulary uses its own head instead of both.
    """
    token_ids = None
    if config.reduced_vocabulary:
        head = read(HEAD)
        token_ids = read_token_ids(read).int()[:, None]
    if config.coarse_head:
        search = as_matrix(head, config.decoder.quantization).packed(head.dtype)
    elif config.reduced_vocabulary:
        search = DenseMatrix(head).packed(head.dtype)
    else:
        search = packed_head or DenseMatrix(head)
    return Tables(head, BLOCK_DRAFTERS[type(config)].read_tables(config, read, head), search, token_ids)


def read_token_ids(read: Reader) -> Tensor:
    """Return the target's token id for each row of a reduced head."""
    offsets = read(DRAFT_TO_TARGET)
    return offsets + torch.arange(len(offsets), device=offsets.device)
