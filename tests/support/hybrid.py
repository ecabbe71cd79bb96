"""A tiny random hybrid, saved by Transformers, with the kit target's sizes and tokenizer so that its drafters fit."""

import shutil

import pytest
import torch

from .kit import TARGET

LAYERS = {
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 64,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", *["linear_attention"] * 2],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.15,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}


def save_hybrid(folder, *, multimodal=False, experts=False, stacked=False, rope=None, **options):
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]} | (
        rope or {}
    )
    settings = LAYERS | options | {"rope_parameters": rope}
    family = "Qwen3_5Moe" if experts else "Qwen3_5"
    if experts:
        del settings["intermediate_size"]
        settings |= _EXPERTS
    torch.manual_seed(0)
    if multimodal:
        config = getattr(transformers, f"{family}Config")(text_config=settings, vision_config=_VISION)
        model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    else:
        model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}TextConfig")(**settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1:  # Some heads must remember for long, or a wrong state would not show.
                weight += torch.linspace(-7, -1, len(weight)) if "A_log" in name else 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, save_original_format=not stacked)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TARGET / name, folder)
    return model.eval()
