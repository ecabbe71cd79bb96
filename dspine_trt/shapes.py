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

SHAPES: dict[str, tuple[Config, Config]] = {
    "qwen3-8b": (
        _QWEN3_8B_LAYER | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36},
        _QWEN3_8B_LAYER
        | {
            "architectures": ["DFlashDraftModel"],
            "num_hidden_layers": 5,
            "num_target_layers": 36,
            "block_size": 16,
            "dflash_config": {
                "target_layer_ids": [1, 9, 17, 25, 33],
                "mask_token_id": 151669,
                "draft_block_causal": True,
                "selected_prefix_code_bridge": {"code_size": 1024, "rank": 512, "eps": 1e-6},
                "selected_prefix_feature_layers": [1, 2, 3, 4, 5],
                "selected_prefix_feature_writes": True,
                "selected_prefix_feature_write_mode": "independent",
                "selected_prefix_terminal": False,
                "selected_prefix_last_write_refine": {"head_topk": 16},
            },
        },
    ),
}
"""Each is (target, drafter)."""
