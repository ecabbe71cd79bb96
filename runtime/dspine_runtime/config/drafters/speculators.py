"""Translating a config of vLLM's speculators library to the format of its drafter's family.

A speculators config keeps the drafter's settings at the top level, and those of its layers in a section. The other
formats keep the layers' settings at the top level, and the drafter's in `dflash_config`.
"""

from typing import Any, NamedTuple, NoReturn

from dspine_runtime.config.defaults import with_defaults
from dspine_runtime.config.keys import check_speculators_keys, refuse_unknown
from dspine_runtime.utils.json_config import Settings

from .block import BlockConfig, read_candidates
from .dflash import DFlash2Config, DFlashConfig
from .dspark import SpecForgeDSparkConfig
from .dspine import DSpineConfig, official_options

_LAYERS = "transformer_layer_config"
_LAYER_IDS = "aux_hidden_state_layer_ids"
_NON_CAUSAL = "sliding_window_non_causal"
_LAYER_CONFIGS = {"qwen3": "Qwen3Config", "llama": "LlamaConfig"}
"""The classes that may describe the layers. Either way, speculators builds Qwen3's layers."""
_SIZES = ("block_size", "draft_vocab_size", "target_hidden_size")
_OPTIONS = ("mask_token_id", "sample_from_anchor")
_COMMON_KEYS = (
    *("speculators_model_type", "speculators_config", _LAYERS, _LAYER_IDS, _NON_CAUSAL, *_SIZES, *_OPTIONS),
    "max_anchors",  # Only training reads this.
)


class _Type(NamedTuple):
    """One value of `speculators_model_type`."""

    family: type[BlockConfig]
    defaults: dict[str, Any]  # The type's own settings, with the defaults that speculators gives them.
    training_keys: tuple[str, ...] = ()


_TYPES = {
    "dflash": _Type(DFlashConfig, {}),
    "dflash2": _Type(
        DFlash2Config, {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    ),
    "dspark": _Type(
        SpecForgeDSparkConfig,
        {
            "markov_rank": 256,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        },
    ),
    "dspine": _Type(
        DSpineConfig,
        {
            "transfer_dim": 1024,
            "message_dim": 512,
            "transition_top_k": 16,
            "transfer_space_eps": 1e-6,
            "block_causal_attention": True,
            "known_anchor_injection": True,  # vLLM always serves it so.
        },
        (
            *("curriculum_probability", "curriculum_hold_ratio", "curriculum_end_ratio", "curriculum_layers"),
            "transition_min_target_mass",
        ),
    ),
}


def translate_speculators(saved: Settings) -> Settings:
    """Return the config as its family reads it, and refuse any key that has no place there."""
    name = saved.get("speculators_model_type", str)
    if name not in _TYPES:
        saved.refuse("speculators_model_type", f"is {name!r}; the supported types are {', '.join(_TYPES)}")
    family, defaults, training_keys = _TYPES[name]
    check_speculators_keys(saved, (*_COMMON_KEYS, *defaults, *training_keys))
    _check_serving_settings(saved.section("speculators_config", {}), name)
    layers = _read_layers(saved.section(_LAYERS))

    options = defaults | _pick(saved, *defaults)
    if family is DSpineConfig:
        options = _dspine_options(saved.with_values(options), layers)
    elif saved.get(_NON_CAUSAL, bool, family is DFlash2Config):
        options["causal"] = False  # Otherwise only the sliding layers are causal, as the families assume.
    # Checkpoints from before `sample_from_anchor` existed never draft at the anchor, not even DSpark's.
    options |= {"sample_from_anchor": False, "target_layer_ids": _read_layer_ids(saved)} | _pick(saved, *_OPTIONS)
    values = layers.values | _pick(saved, *_SIZES) | {"architectures": [family.architecture], "dflash_config": options}
    return _Translated(values, saved, (*_COMMON_KEYS, *defaults))


def _pick(section: Settings, *keys: str) -> dict[str, Any]:
    return {key: section.values[key] for key in keys if key in section}


def _check_serving_settings(serving: Settings, name: str) -> None:
    """Refuse any rule of acceptance but the exact one. The engine's options say how many tokens are drafted."""
    refuse_unknown(serving, ("algorithm", "proposal_methods", "default_proposal_method", "verifier"))
    serving.require("algorithm", name)
    serving.require("default_proposal_method", "greedy")
    refuse_unknown(serving.section("verifier", {}), ("name_or_path", "architectures"))
    for values in serving.get("proposal_methods", list, []):
        method = serving.with_values({"proposal_methods": values}).section("proposal_methods")
        refuse_unknown(method, ("proposal_type", "speculative_tokens", "verifier_accept_k", "accept_tolerance"))
        method.require("proposal_type", "greedy")
        method.require("verifier_accept_k", 1)
        method.require("accept_tolerance", 0.0)


def _read_layers(layers: Settings) -> Settings:
    model_type = layers.get("model_type", str, "qwen3")
    if model_type not in _LAYER_CONFIGS:
        layers.refuse("model_type", f"is {model_type!r}; the supported types are {', '.join(_LAYER_CONFIGS)}")
    values = with_defaults(layers, _LAYER_CONFIGS[model_type]).values
    values |= {"model_type": "qwen3", "tie_word_embeddings": False}
    for key in ("rope_parameters", "rope_scaling"):
        if key in layers:
            # A multimodal target passes on its three axes of position. For text they coincide, and change nothing.
            values[key] = {
                name: value for name, value in layers.get(key, dict).items() if not name.startswith("mrope_")
            }
    return layers.with_values(values)


def _read_layer_ids(saved: Settings) -> list[int]:
    """Speculators numbers the hidden states from the embedding's, so the output of layer 0 has the id 1."""
    ids = list(saved.integers(_LAYER_IDS))
    if not ids or ids[0] < 0 or ids != sorted(set(ids)):
        saved.refuse(_LAYER_IDS, f"must list ascending ids, none of them negative, not {ids}")
    return [layer_id - 1 for layer_id in ids]


def _dspine_options(options: Settings, layers: Settings) -> dict[str, Any]:
    options.require("block_causal_attention", True)
    options.require("known_anchor_injection", True)
    return official_options(
        layers.positive("num_hidden_layers"),
        code=options.positive("transfer_dim"),
        rank=options.positive("message_dim"),
        candidates=read_candidates(options, "transition_top_k", layers.positive("vocab_size")),
        eps=options.positive("transfer_space_eps", float),
    )


class _Translated(Settings):
    """Translated values, whose errors name each key as the saved file does."""

    def __init__(self, values: dict[str, Any], saved: Settings, top_keys: tuple[str, ...]) -> None:
        """`top_keys` stand at the top level of `saved`. Any other key came from the section for the layers."""
        super().__init__(values, "")
        self._saved = saved
        self._top_keys = top_keys

    def with_values(self, values: dict[str, Any]) -> Settings:
        return _Translated(values, self._saved, self._top_keys)

    def section(self, key: str, *default: Any) -> Settings:
        return self.with_values(self.get(key, dict, *default))

    def name_of(self, key: str) -> str:
        saved_key = {"target_layer_ids": _LAYER_IDS, "causal": _NON_CAUSAL}.get(key, key)
        return saved_key if saved_key in self._top_keys else f"{_LAYERS}.{key}"

    def refuse(self, key: str, problem: str) -> NoReturn:
        self._saved.refuse(self.name_of(key), problem)
