"""Qwen3-8B and its drafter with no storage behind their weights, for checks that need only shapes."""

import torch

from dspine_runtime.backends.pytorch import torch_backend
from dspine_runtime.checkpoints.dspine import DSpineConfig
from dspine_runtime.checkpoints.settings import Settings
from dspine_runtime.checkpoints.target import HEAD, TargetConfig
from dspine_runtime.decoder import Decoder
from dspine_runtime.drafting import BlockDrafter
from dspine_runtime.limits import Limits
from dspine_runtime.models.dspine import Tables
from dspine_runtime.models.target import Target
from dspine_trt.shapes import SHAPES


def full_size_decoder(device, dtype=torch.bfloat16, chain=False):
    target_config, draft_config = (
        kind.read(Settings(values, "")) for kind, values in zip((TargetConfig, DSpineConfig), SHAPES["qwen3-8b"])
    )

    def reader(config):
        shapes = config.tensor_shapes()
        return lambda name: torch.empty(shapes[name], dtype=dtype, device=device)

    limits, read = Limits(32, 40960, 2048, 4096), reader(draft_config)
    target = Target(target_config.decoder, reader(target_config), HEAD)
    tables = Tables.build(draft_config, read, target.head.weight, target.head.weight)
    drafter = BlockDrafter(
        draft_config, torch_backend(draft_config, read), target.embedding, tables, limits, chain=chain
    )
    return Decoder(target, drafter, limits)
