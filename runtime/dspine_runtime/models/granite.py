"""Granite, dense or with experts."""

import math
from dataclasses import replace

from dspine_runtime.config.decoder import DecoderConfig, read_decoder
from dspine_runtime.config.moe import MOE_KEYS, read_moe
from dspine_runtime.utils.json_config import Settings

from .causal_lm import CausalLM

_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


class GraniteForCausalLM(CausalLM):
    """Llama's layers with four constant factors, which are folded into factors that the kernels already apply."""

    model_type = "granite"
    transformers_config = "GraniteConfig"
    extra_keys = _MULTIPLIERS

    @classmethod
    def read_config(cls, config: Settings) -> DecoderConfig:
        return _with_multipliers(read_decoder(config), config)


class GraniteMoeForCausalLM(CausalLM):
    """Granite with experts in every layer."""

    model_type = "granitemoe"
    transformers_config = "GraniteMoeConfig"
    extra_keys = (*_MULTIPLIERS, *MOE_KEYS)
    loads_quantized = False

    @classmethod
    def read_config(cls, config: Settings) -> DecoderConfig:
        moe = replace(
            read_moe(config, width_key="intermediate_size"),
            router="block_sparse_moe.router.layer",
            stacked_gate_up="block_sparse_moe.input_linear.weight",
            stacked_down="block_sparse_moe.output_linear.weight",
        )
        return _with_multipliers(read_decoder(config, moe=moe), config)


def _with_multipliers(decoder: DecoderConfig, config: Settings) -> DecoderConfig:
    """Granite multiplies each sublayer's output by a factor. We divide the residual by it, which the norms undo."""
    attention, embedding, residual, logits = (config.positive(key, float) for key in _MULTIPLIERS)
    # RoPE's scale multiplies both queries and keys, and attention divides their product by the root of `head_dim`.
    rope_scale = decoder.rope.scale * math.sqrt(attention * math.sqrt(decoder.head_dim))
    return replace(
        decoder,
        rope=replace(decoder.rope, scale=rope_scale),
        eps=decoder.eps / residual**2,
        embedding_scale=embedding / residual,
        logit_scale=1 / logits,
    )
