"""The configurations of published pairs, for measuring their shapes on random weights with no download."""

from typing import Any

Config = dict[str, Any]

_QWEN3_8B_LAYER: Config = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}

_QWEN3_8_27B: Config = {
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "rope_theta": 1e7,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
}
_HYBRID_LAYERS: Config = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_QWEN3_30B_LAYER: Config = _QWEN3_8B_LAYER | {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4}
_EXPERT_LAYERS: Config = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

_QWEN3_5_35B: Config = _QWEN3_8_27B | {"hidden_size": 2048, "intermediate_size": 6144}
_HYBRID_EXPERT_LAYERS: Config = _HYBRID_LAYERS | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_WINDOW: Config = {"layer_types": ["sliding_attention"] * 5, "use_sliding_window": True, "sliding_window": 8192}


def _dspine(target_layers: int, target_layer_ids: list[int], mask_token: int) -> Config:
    return {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5,
        "num_target_layers": target_layers,
        "block_size": 16,
        "dflash_config": {
            "target_layer_ids": target_layer_ids,
            "mask_token_id": mask_token,
            "draft_block_causal": True,
            "selected_prefix_code_bridge": {"code_size": 1024, "rank": 512, "eps": 1e-6},
            "selected_prefix_feature_layers": [1, 2, 3, 4, 5],
            "selected_prefix_feature_writes": True,
            "selected_prefix_feature_write_mode": "independent",
            "selected_prefix_terminal": False,
            "selected_prefix_last_write_refine": {"head_topk": 16},
        },
    }


SHAPES: dict[str, tuple[Config, Config]] = {
    "qwen3-8b": (
        _QWEN3_8B_LAYER | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36},
        _QWEN3_8B_LAYER | _dspine(36, [1, 9, 17, 25, 33], 151669),
    ),
    "qwen3.8-27b": (
        _QWEN3_8_27B | _HYBRID_LAYERS,
        _QWEN3_8B_LAYER | _QWEN3_8_27B | _WINDOW | _dspine(64, [1, 16, 31, 46, 61], 248070),
    ),
    "qwen3-30b-a3b": (
        _QWEN3_30B_LAYER | _EXPERT_LAYERS,
        _QWEN3_30B_LAYER | _dspine(48, [1, 12, 23, 34, 45], 151669),
    ),
    "qwen3.5-35b-a3b": (
        _QWEN3_5_35B | _HYBRID_EXPERT_LAYERS,
        _QWEN3_30B_LAYER | _QWEN3_5_35B | _dspine(40, [1, 10, 19, 28, 37], 248070),
    ),
}
"""Maps each pair's name to the configs of its target and its drafter.

No DSpine drafter is published for the mixtures of experts. Theirs have the 8B's layout at the target's width.
"""

_SMALL: Config = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 512}
_FEW_HEADS: Config = {"num_attention_heads": 4, "num_key_value_heads": 2}
_FEW_LAYERS: Config = {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_FEW_EXPERTS: Config = {"num_experts": 16, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_SMALL_LAYER: Config = _QWEN3_8B_LAYER | _SMALL | _FEW_HEADS
_SMALL_DRAFTER: Config = _SMALL_LAYER | _dspine(4, [0, 2], 1023)
SMALL_PAIRS = {
    "a small random model": (
        _SMALL_LAYER | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 4},
        _SMALL_DRAFTER,
    ),
    "a small random hybrid": (
        _QWEN3_5_35B | _HYBRID_EXPERT_LAYERS | _SMALL | _FEW_HEADS | _FEW_LAYERS | _FEW_EXPERTS,
        _SMALL_DRAFTER,
    ),
}
"""Pairs that load in a moment, and between them use every kind of layer."""
