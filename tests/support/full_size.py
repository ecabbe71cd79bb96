"""A published pair with no storage behind its weights, for checks that need only shapes."""

import torch

from dspine_runtime.backends.pytorch import torch_backend
from dspine_runtime.checkpoints.drafters.lm import LMDraftConfig
from dspine_runtime.checkpoints.target import TargetConfig
from dspine_runtime.config.decoder import HEAD
from dspine_runtime.core.limits import Limits
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.layers.linear import pack_weights
from dspine_runtime.models.drafters.registry import make_tables, read_block_config
from dspine_runtime.spec_decode.block_drafter import BlockDrafter, BlockPass
from dspine_runtime.spec_decode.lm_drafter import LMDrafter
from dspine_runtime.spec_decode.tree_builder import Drafting, TreeBuilder
from dspine_runtime.utils.json_config import Settings
from dspine_trt.tools.published_shapes import SHAPES


def full_size_executor(device, speculation="tree", drafts=63, fp8=None, shapes="qwen3-8b", **family):
    """`fp8` is the target's: "rows" as from quantization, or "blocks" as published. `family` edits the drafter."""
    target_values, draft_values = SHAPES[shapes][0], SHAPES[shapes][1] | family
    if fp8 == "blocks":
        target_values = target_values | {
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}
        }
    target_config, chain = TargetConfig.read(Settings(target_values, "")), speculation == "chain"
    draft_config = read_block_config(Settings(draft_values, "")).at("full" if chain else "int8")

    def reader(config):
        shapes, stored = config.tensor_shapes(), config.decoder.stored
        kinds = {"_proj.weight": torch.float8_e4m3fn, "_scale_inv": torch.float32} if stored else {}
        return lambda name: torch.empty(
            shapes[name], dtype=next((kinds[end] for end in kinds if name.endswith(end)), torch.bfloat16), device=device
        )

    window = draft_config.decoder.windows[0]
    limits, read = Limits(32, 40960, 2048, 4096, window=window, window_pages=window // 64), reader(draft_config)
    target = target_config.model_class(
        target_config.decoder.quantized("fp8") if fp8 else target_config.decoder, reader(target_config), HEAD
    )
    pack_weights(target, torch.bfloat16)
    tables = make_tables(draft_config, read, target.head_matrix, target.head.matrix)
    block = BlockPass(draft_config, torch_backend(draft_config, read), target.embedding, tables, limits)
    drafting = Drafting(speculation, drafts, copy_drafts=not chain, calibrate=not chain)
    tree_builder = TreeBuilder(draft_config, drafting, torch.device(device))
    return RoundExecutor(target, BlockDrafter(block, tree_builder), limits)


def lm_executor(device):
    """Qwen3-8B, drafting for itself."""
    target, limits = full_size_executor(device).target, Limits(32, 40960, 2048, 4096)
    config = LMDraftConfig(target.config)
    tree_builder = TreeBuilder(config, Drafting("tree", 63, copy_drafts=True, calibrate=True), torch.device(device))
    return RoundExecutor(target, LMDrafter(config, target, tree_builder, limits, target.config.vocabulary), limits)
