"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from dataclasses import replace

from dspine_runtime.config.decoder import DecoderConfig, read_decoder
from dspine_runtime.config.moe import MOE_KEYS, read_moe
from dspine_runtime.utils.json_config import Settings

from .causal_lm import CausalLM


class Qwen3MoeForCausalLM(CausalLM):
    """Qwen3's attention, and experts in all layers or in some."""

    model_type = "qwen3_moe"
    transformers_config = "Qwen3MoeConfig"
    extra_keys = (*MOE_KEYS, "decoder_sparse_step", "norm_topk_prob")

    @classmethod
    def read_config(cls, config: Settings) -> DecoderConfig:
        config.forbid("layer_types")
        moe = read_moe(config)
        step = config.positive("decoder_sparse_step")
        dense_layers = config.integers("mlp_only_layers", [])
        layers = tuple(index for index in moe.layers if (index + 1) % step == 0 and index not in dense_layers)
        moe = replace(moe, layers=layers, renormalize=config.get("norm_topk_prob", bool), stacked=False)
        return replace(read_decoder(config, moe=moe), qk_norm=True)
