"""The model families that can be a target."""

import importlib

from .causal_lm import CausalLM

ARCHITECTURES = {
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granite",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5",
}
"""For each name in a config's `architectures`, the module in this folder that defines a class of that name."""


def model_class(architecture: str) -> type[CausalLM]:
    module = importlib.import_module(f".{ARCHITECTURES[architecture]}", __package__)
    return getattr(module, architecture)
