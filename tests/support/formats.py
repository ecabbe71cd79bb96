"""Saving a drafter again as SpecForge or speculators would have saved it."""

import json

import torch
from safetensors.torch import load_file

from .kit import TARGET, as_specforge, edited

_MARKOV_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
_SELECTOR_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


def as_specforge_dspark(source, folder):
    """A drafter in DeepSpec's format, with the config that SpecForge saves."""

    def config(values):
        options = {key: values.pop(key) for key in ("mask_token_id", "target_layer_ids", *_MARKOV_KEYS)}
        values["dflash_config"] = options | {"projector_type": "dspark", "attention_mode": "gqa"}
        values |= {"architectures": ["DSparkDraftModel"], "auto_map": {"AutoModel": "dspark.DSparkDraftModel"}}

    def weights(tensors):
        tensors.pop("embed_tokens.weight", None)
        if "d2t" not in tensors:
            tensors.pop("lm_head.weight", None)

    return edited(source, folder, config, weights)


def as_speculators(source, folder):
    """A DFlash, DFlash2 or DSpark drafter, or the kit's DSpine, with the config and the tensors of speculators."""
    if "selected_prefix_bridge.codebook" in load_file(source / "model.safetensors"):
        source = as_specforge(folder.with_name(f"{folder.name}-specforge"))
    layers = json.loads((source / "config.json").read_text())
    options = layers | layers.pop("dflash_config", {})
    if "dspine_config" in layers:
        sizes = layers.pop("dspine_config")
        own = {"transfer_dim": sizes["transfer_rank"], "message_dim": sizes["message_size"]}
        name, own = "dspine", own | {"transition_top_k": sizes["top_k"], "curriculum_layers": 2}
    else:
        name = "dspark" if "markov_rank" in options else "dflash2" if "selector_rank" in options else "dflash"
        own = {key: options[key] for key in (*_MARKOV_KEYS, *_SELECTOR_KEYS) if key in options}
    own |= {
        "block_size": options["block_size"],
        "mask_token_id": options["mask_token_id"],
        "draft_vocab_size": options.get("draft_vocab_size", 272),
        "sample_from_anchor": options.get("sample_from_anchor", name == "dspark"),
    }
    dropped = (*own, "architectures", "target_layer_ids", "num_target_layers", "num_anchors", "is_causal")
    proposal = {"proposal_type": "greedy", "speculative_tokens": 7, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    saved = own | {
        "architectures": [f"{name.title()}Speculator"],
        "speculators_model_type": name,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": name,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": ["Qwen3ForCausalLM"], "name_or_path": "someone/target"},
        },
        "transformer_layer_config": {key: value for key, value in layers.items() if key not in dropped},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in options["target_layer_ids"]],
        "sliding_window_non_causal": not options.get("is_causal", True),
        "target_hidden_size": None,
        "max_anchors": 512,
    }

    def config(values):
        values.clear()
        values |= saved

    def weights(tensors):
        tensors["embed_tokens.weight"] = torch.zeros(272, 96)  # The target's embedding must be used, and not this.
        if name == "dspine":
            tensors["transfer_embeddings"] = tensors.pop("transfer_codes")
            tensors["injection.gate_bias"] = tensors.pop("injection.bias")
            del tensors["transfer_ready"]

    return edited(source, folder, config, weights)


def reduced_tensors(tensors, token_ids, scale=1.0):
    """The tensors that give a drafter a reduced vocabulary. Its head is `scale` times the target's rows."""
    head = load_file(TARGET / "model.safetensors")["lm_head.weight"]
    reduced = {
        "lm_head.weight": scale * head[token_ids],
        "d2t": token_ids - torch.arange(len(token_ids)),
        "t2d": torch.isin(torch.arange(len(head)), token_ids),
    }
    child_table = "markov_head.markov_w2.weight"
    return reduced | ({child_table: tensors[child_table][token_ids]} if child_table in tensors else {})
