"""The hybrid models with Qwen3.5's architecture, such as Qwen3.8-27B and Qwen3.5-35B-A3B."""

from dataclasses import replace

from torch import nn

from dspine_runtime.config.decoder import DecoderConfig, read_decoder
from dspine_runtime.config.gdn import read_gdn
from dspine_runtime.config.moe import MOE_KEYS, MoEConfig, read_moe
from dspine_runtime.layers.attention import GatedAttention
from dspine_runtime.layers.gated_delta_net import GatedDeltaNet
from dspine_runtime.layers.weight_loader import WeightLoader
from dspine_runtime.utils.json_config import Settings

from .causal_lm import CausalLM


class Qwen3_5ForCausalLM(CausalLM):
    """Most layers are Gated DeltaNet. The others have gated attention, with query and key norms and partial RoPE."""

    model_type = "qwen3_5_text"
    transformers_config = "Qwen3_5TextConfig"

    @classmethod
    def read_config(cls, config: Settings) -> DecoderConfig:
        config.forbid("mlp_only_layers", "attention_bias", "use_sliding_window")
        config.require("attn_output_gate", True)
        gdn = read_gdn(config)
        no_windows = (0,) * config.positive("num_hidden_layers")
        decoder = read_decoder(config, windows=no_windows, partial_rope=True, moe=cls.read_experts(config))
        return replace(decoder, gdn=gdn, qk_norm=True, gated_attention=True, zero_centered_norms=True)

    @classmethod
    def read_experts(cls, config: Settings) -> MoEConfig | None:
        return None

    def make_mixer(self, weights: WeightLoader, index: int) -> nn.Module:
        gdn = self.config.gdn
        if gdn and index in gdn.layers:
            return GatedDeltaNet(weights.under("linear_attn"), gdn.sizes)
        return GatedAttention(weights.under("self_attn"), window=0)


class Qwen3_5ForConditionalGeneration(Qwen3_5ForCausalLM):
    """The multimodal checkpoint. Only its language model is loaded, whose settings are in `text_config`."""

    model_type = "qwen3_5"


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    """Every MLP is a mixture of experts, with one more expert that all tokens share."""

    model_type = "qwen3_5_moe_text"
    transformers_config = "Qwen3_5MoeTextConfig"
    extra_keys = (*MOE_KEYS, "shared_expert_intermediate_size")

    @classmethod
    def read_experts(cls, config: Settings) -> MoEConfig:
        return replace(read_moe(config), shared_intermediate=config.positive("shared_expert_intermediate_size"))


class Qwen3_5MoeForConditionalGeneration(Qwen3_5MoeForCausalLM):
    """The multimodal checkpoint of a mixture of experts."""

    model_type = "qwen3_5_moe"
