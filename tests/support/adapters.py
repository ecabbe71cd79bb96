"""Adapters that PEFT itself makes and saves."""

import json
import warnings

import pytest
import torch


def load_base(folder):
    transformers = pytest.importorskip("transformers")
    is_multimodal = "vision_config" in json.loads((folder / "config.json").read_text())
    auto_model = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return auto_model.from_pretrained(folder, dtype=torch.float32)


def save_adapter(base, folder, *, vocabulary=None, noise=0.05, **options):
    """Save an adapter of the model in `base` with noise in place of training, and return PEFT's model."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = load_base(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
        model = peft.get_peft_model(model, config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight += noise * torch.randn_like(weight)
        model.save_pretrained(folder)
    return model.eval()


def edit_adapter_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
