"""What an adapter's `adapter_config.json` decides."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from dspine_runtime.config.decoder import EMBEDDING
from dspine_runtime.utils.json_config import Settings

_Number = TypeVar("_Number", int, float)

_READ = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights", "r", "lora_alpha"),
    *("rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "trainable_token_indices"),
)
# These say which tensors were trained, and the adapter's own list of tensors says the same.
_SELECTING = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    "ensure_weight_tying",
)
# These are labels, settings of training, or details of a feature that another key switches on.
_INERT = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config", "megatron_core", "qalora_group_size"),
)
# Others, such as PiSSA and LoftQ, also rewrite the base's weights.
_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")


@dataclass(frozen=True)
class LoraConfig:
    """The settings that a merge needs. Modules have the names under which the adapter was trained."""

    default_rank: int
    default_alpha: float
    ranks: Mapping[str, int]  # This and `alphas` are keyed by patterns for the end of a module's name.
    alphas: Mapping[str, float]
    rank_stabilized: bool
    dora: bool
    biased: bool  # Each `lora_B` has a bias.
    trainable_tokens: Mapping[str, tuple[int, ...]]  # The rows that were trained, by the end of their module's name.

    @classmethod
    def read(cls, config: Settings) -> Self:
        """Refuse any other key that is switched on, since PEFT has a key for each variant of LoRA."""
        config.require("peft_type", "LORA", optional=False)
        config.require("task_type", "CAUSAL_LM")
        config.forbid(*(key for key in config.values if key not in (*_READ, *_SELECTING, *_INERT)))
        initialization = config.values.get("init_lora_weights")
        if initialization not in _INITIALIZATIONS:
            cure = "save the adapter as a plain LoRA, or merge it with PEFT"
            config.refuse("init_lora_weights", f"is {initialization!r}, which may have changed the base; {cure}")
        return cls(
            default_rank=config.positive("r", int, 8),
            default_alpha=config.positive("lora_alpha", float, 8.0),
            ranks=_read_patterns(config.section("rank_pattern", {}), int),
            alphas=_read_patterns(config.section("alpha_pattern", {}), float),
            rank_stabilized=config.get("use_rslora", bool, False),
            dora=config.get("use_dora", bool, False),
            biased=config.get("lora_bias", bool, False),
            trainable_tokens=_read_trainable_tokens(config),
        )

    def rank(self, module: str) -> int:
        return _first_match(self.ranks, module, self.default_rank)

    def scale(self, module: str) -> float:
        """The factor of the module's low-rank product."""
        alpha = _first_match(self.alphas, module, self.default_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.rank_stabilized else rank)

    def tokens(self, module: str) -> tuple[int, ...]:
        """The tokens whose rows of the module were trained."""
        return next((tokens for end, tokens in self.trainable_tokens.items() if module.endswith(end)), ())


def _read_patterns(section: Settings, kind: type[_Number]) -> dict[str, _Number]:
    for pattern in section.values:
        try:
            re.compile(_anchored(pattern))
        except re.error as error:
            section.refuse(pattern, f"is not a regular expression: {error.msg}")
    return {pattern: section.positive(pattern, kind) for pattern in section.values}


def _read_trainable_tokens(config: Settings) -> dict[str, tuple[int, ...]]:
    """PEFT takes a list for each module, or one list for the embedding."""
    key = "trainable_token_indices"
    if isinstance(config.values.get(key), dict):
        section = config.section(key)
        return {module: section.integers(module) for module in section.values}
    return {EMBEDDING.split(".")[-2]: config.integers(key, [])}


def _first_match(patterns: Mapping[str, _Number], module: str, default: _Number) -> _Number:
    return next((value for pattern, value in patterns.items() if re.match(_anchored(pattern), module)), default)


def _anchored(pattern: str) -> str:
    return rf"(.*\.)?({pattern})$"
