"""Finding a checkpoint's classes among those that Transformers ships, and refusing the configs that cannot work."""

import copy
import re
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from dspine_runtime.utils.json_config import Settings

_LAYER_TYPES = ("full_attention", "sliding_attention")
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "quantization_config": "quantised weights",
}
_REFUSED_TYPES = {
    "paligemma": "whose prompts attend in both directions",
    "rwkv": "which is recurrent",  # Even to construct this model would fetch a kernel from the hub.
}
_ASKS_FOR_CODE = re.compile(r"_implementation|^(auto_map|fusion_config|transformers_weights)$")
"""Matches the keys that Transformers would take as requests to fetch or run something else."""


def find_family(config: Settings) -> tuple[Any, Any]:
    """Return the class of the checkpoint's language model, and that model's config. Both are Transformers' own."""
    (name,) = config.get("architectures", list)
    model_type = config.get("model_type", str)
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not any(name == mapping.get(model_type) for mapping in mappings):
        remote = "; the code that its auto_map names is never run" if "auto_map" in config else ""
        known = f"the causal language models that Transformers has for the model_type {model_type!r}"
        config.refuse("architectures", f"is {[name]}, but a target must be one of {known}{remote}")
    if model_type in _REFUSED_TYPES:
        config.refuse("model_type", f"is {model_type!r}, {_REFUSED_TYPES[model_type]}")
    try:
        values = transformers.PreTrainedConfig._decode_special_floats(_without_code(config.values))
        whole = transformers.CONFIG_MAPPING[model_type].from_dict(values)
        text = whole.get_text_config()
    except Exception as error:  # Each family validates its config in its own way.
        config.refuse("config", f"is refused by Transformers: {summarize(error)}")

    for section in (whole, text):
        _refuse_unsupported(config.with_values(section.to_dict()))
    if text is not whole and text.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config.refuse(
            "text_config", f"is of the type {text.model_type!r}, which Transformers cannot run for text alone"
        )
    text.tie_word_embeddings = any(getattr(section, "tie_word_embeddings", False) for section in (whole, text))
    text.output_hidden_states = text.output_attentions = text.output_router_logits = False
    text.return_dict = True
    text._attn_implementation = "eager"
    text._experts_implementation = "eager"
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type]), text


def freeze_rope(model: nn.Module) -> None:
    """Keep the frequencies of short contexts. Dynamic RoPE and LongRoPE would read the positions back to the host."""
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if isinstance(rope_type, str | dict):
            frozen = "default" if isinstance(rope_type, str) else dict.fromkeys(rope_type, "default")
            vars(module)["rope_type"] = frozen


def longest_context(config: Settings, text: Any) -> tuple[int, str]:
    """Return the most tokens in a context, and the reason if that is less than the model was made for."""
    limit = getattr(text, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        config.refuse("max_position_embeddings", "must be a positive integer")
    parameters = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [rope for rope in parameters.values() if isinstance(rope, dict)]
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < limit:
            return rope["original_max_position_embeddings"], "longrope changes every cached key in a longer one"
    return limit, ""


def summarize(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _without_code(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not _ASKS_FOR_CODE.search(key)}
    return {key: _without_code(value) if isinstance(value, dict) else copy.copy(value) for key, value in kept.items()}


def _refuse_unsupported(config: Settings) -> None:
    for key, feature in _UNSUPPORTED.items():
        if config.values.get(key):
            config.refuse(key, f"asks for {feature}, which the Transformers backend does not support")
    config.require("is_causal", True)
    for kind in config.get("layer_types", list, []):
        if kind not in _LAYER_TYPES:
            config.refuse("layer_types", f"has {kind} layers, but only {' and '.join(_LAYER_TYPES)} are supported")
