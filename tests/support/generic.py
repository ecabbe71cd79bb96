"""Small random models of families that run through the Transformers backend, with the kit's sizes and tokenizer."""

import shutil

import torch
import transformers

from .kit import TARGET

VOCABULARY = 272
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 96, "intermediate_size": 72, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SLIDING = {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA_4 = SLIDING | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "gemma 2": (
        "gemma2",
        SLIDING | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma 3": ("gemma3_text", SLIDING),
    "gemma 3 with vision": ("gemma3", SLIDING),
    "gemma 4 with shared keys": (
        "gemma4_text",
        GEMMA_4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
    ),
    "gemma 4 with experts": (
        "gemma4_text",
        GEMMA_4
        | {"global_head_dim": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "phi-3": ("phi3", {"sliding_window": 9}),
    "phi-3 longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
    "olmo 2": ("olmo2", {}),
    "gpt-oss": ("gpt_oss", SLIDING | EXPERTS | {"swiglu_limit": 1.0}),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 9}),
    "qwen2 moe": ("qwen2_moe", {"num_experts": 5, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28}),
    "cohere": ("cohere", {"logit_scale": 0.3}),
    "gpt-2": ("gpt2", {}),
}


def save_family(folder, name):
    model_type, options = FAMILIES[name]
    return save_model(folder, model_type, **options)


def save_model(folder, model_type, **options):
    torch.manual_seed(0)
    options = SIZES | options
    if model_type == "gemma3":
        vision = VISION | {"image_size": 8, "patch_size": 4}
        options = {"text_config": options, "vision_config": vision, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Norms start at 1 and biases at 0, which would hide a mix-up.
            if weight.dim() == 1 or name.endswith("bias"):
                weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TARGET / name, folder)
    return model.eval()
