"""Refusing the keys of a config that nothing here reads, since ignoring one could run the wrong model."""

import re
from collections.abc import Collection

from dspine_runtime.utils.json_config import Settings

CAUSAL_KEYS = ("is_causal", "causal", "causal_head", "draft_block_causal")
"""The keys by which the configs of z-lab, JetSpec and DSpine say that a draft block is causal."""

_DECODER = (
    *("architectures", "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "attention_bias"),
    *("mlp_bias", "tie_word_embeddings", "max_position_embeddings", "quantization_config", "is_causal"),
    *("rope_theta", "rope_parameters", "rope_scaling", "rope_interleaved", "partial_rotary_factor"),
    *("layer_types", "use_sliding_window", "sliding_window", "max_window_layers", "dual_chunk_attention_config"),
)
_HYBRID = (
    *("linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim"),
    *("linear_conv_kernel_dim", "full_attention_interval", "attn_output_gate", "output_gate_type"),
    *("mamba_ssm_dtype", "mlp_only_layers"),
)
_DRAFTER = (
    *("dflash_config", "block_size", "num_target_layers", "draft_vocab_size", "target_hidden_size"),
    *("has_embed_tokens", "speculators_config", "speculators_model_type", *CAUSAL_KEYS),
)

# Transformers 4 or 5 may save these keys in any config. None of them affects a forward pass.
_SAVED_BY_TRANSFORMERS = (
    *("dtype", "torch_dtype", "use_bfloat16", "auto_map", "use_cache", "initializer_range", "pretraining_tp"),
    *("return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward", "torchscript"),
    *("id2label", "label2id", "problem_type", "finetuning_task", "task_specific_params", "tokenizer_class", "prefix"),
    *("is_decoder", "is_encoder_decoder", "tie_encoder_decoder", "add_cross_attention", "pruned_heads"),
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "temperature"),
    *("top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty", "diversity_penalty", "output_scores"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences", "return_dict_in_generate"),
    *("remove_invalid_values", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)
_INERT = re.compile(
    r"^_|^(mtp|vision|transformers|unsloth)[_.]|^is_llama_config$|^num_anchors$|^layer_norm_eps$"
    r"|(?<!mask)_token_id$|_implementation$|flash_att(n|ention)"
    r"|(^|_)(dropout|pdrop|loss|checkpointing|train|trained|training)(_|$)"
    r"|(^|_)(name|version|date|author|license|description|comment|notes?)$"
)
"""Matches the names of labels, of settings that only training uses, and of parts that are never loaded."""
_ARITHMETIC = re.compile(
    r"multiplier|scal(e|ing|ar)|softcap|logit|(^|_)m?rope|rotary|alibi|position_embedding|sink|window|causal|att(n|ention)"
    r"|qk|clip|norm|residual|activation|expert|moe"
)
"""Matches the names under which other architectures keep settings that change a forward pass."""


def is_inert(key: str) -> bool:
    """Whether a key's name shows that it cannot change what the model computes."""
    return _INERT.search(key) is not None


def check_target_keys(config: Settings, family_keys: Collection[str]) -> None:
    """Refuse any unknown key in `text_config`. `family_keys` are those that only the target's family reads.

    Tools leave notes at the top level, so an unknown key there is refused only if its name suggests arithmetic.
    """
    known = {*_DECODER, *_HYBRID, *_SAVED_BY_TRANSFORMERS, *family_keys}
    text = config.section("text_config", {})
    refuse_unknown(text, known)
    suspects = {key: value for key, value in config.values.items() if value and _ARITHMETIC.search(key)}
    refuse_unknown(config.with_values(suspects), known)
    for section in (config, text):
        section.require("is_causal", True)


def check_drafter_keys(config: Settings, top_keys: Collection[str], section_keys: Collection[str]) -> None:
    """Refuse any unknown key, at the top level or in `dflash_config`.

    The families disagree on which of the two places holds a key, so a key may stand in both with one value.
    """
    section = config.section("dflash_config", {})
    repeated = [key for key in section.values if key in section and key in config]
    for key in repeated:
        if section.values[key] != config.values[key]:
            section.refuse(key, f"disagrees with the {key} at the top level")
    top = {*_DECODER, *_HYBRID, *_SAVED_BY_TRANSFORMERS, *_DRAFTER, *top_keys}
    inner = {*CAUSAL_KEYS, *section_keys}
    refuse_unknown(config, top | inner.intersection(repeated))
    refuse_unknown(section, inner | top.intersection(repeated))


def check_speculators_keys(config: Settings, top_keys: Collection[str]) -> None:
    """Refuse any unknown key at the top level of a speculators config, or in the config of its layers."""
    refuse_unknown(config, {*_SAVED_BY_TRANSFORMERS, "architectures", "model_type", "tie_word_embeddings", *top_keys})
    refuse_unknown(config.section("transformer_layer_config"), {*_DECODER, *_SAVED_BY_TRANSFORMERS})


def refuse_unknown(section: Settings, known: Collection[str]) -> None:
    for key in section.values:
        if key in section and key not in known and not is_inert(key):
            section.refuse(key, "is unknown here, and could change what the model computes")
