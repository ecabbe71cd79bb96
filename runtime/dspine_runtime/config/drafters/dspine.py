"""DSpine drafters in the official format."""

from dataclasses import dataclass
from typing import Any, Self

from dspine_runtime.config.decoder import DecoderConfig, Shapes
from dspine_runtime.config.keys import CAUSAL_KEYS, refuse_unknown
from dspine_runtime.utils.json_config import Settings

from .block import BlockConfig, read_backbone, read_candidates

BRIDGE = "selected_prefix_bridge."
MAX_BLOCK = 16
_REQUIRED_VERSIONS = (f"{BRIDGE}independent_write_version", f"{BRIDGE}terminal_disabled_version")
_OPTIONAL_VERSIONS = ("draft_block_causal_version", "last_write_refine_version")
VERSIONS = _REQUIRED_VERSIONS + _OPTIONAL_VERSIONS
_OTHER_FAMILIES = (
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
    "selected_prefix_terminal_residual_rank",
)
_SHIFT_KEYS = ("selected_prefix_feature_next_token_rows", "shift_label", "sample_from_anchor")
_OFFICIAL_KEYS = (
    *("selected_prefix_code_bridge", "selected_prefix_feature_layers", "selected_prefix_feature_writes"),
    *("selected_prefix_feature_write_mode", "selected_prefix_terminal", "selected_prefix_decode_mode"),
    *("selected_prefix_last_write_refine", "code_bridge_second_pass"),
    *(
        "selected_prefix_feature_teacher_layers",
        "selected_prefix_feature_teacher_schedule",
    ),  # Only training reads these.
)
_SPECFORGE_KEYS = (
    *("transfer_rank", "message_size", "top_k"),
    *(
        "ce_weight",
        "alignment_weight",
        "alignment_warmup_steps",
        "candidate_mass_threshold",
    ),  # Only training reads these.
    *("replacement_layers", "replacement_probability", "replacement_hold_ratio", "replacement_end_ratio"),
)


@dataclass(frozen=True)
class DSpineConfig(BlockConfig):
    """DSpine is DFlash plus gated injections, which pass each position a message from the position before it."""

    family = "DSpine"
    architecture = "DSpineDraftModel"
    has_short_blocks = True
    version_tensors = VERSIONS
    zero_tensors = (f"{BRIDGE}out.weight",)
    top_keys = ("code_bridge_second_pass", "dspine_config", *_SHIFT_KEYS)
    section_keys = (*BlockConfig.section_keys, *_OFFICIAL_KEYS, *_OTHER_FAMILIES, *_SHIFT_KEYS)

    code: int  # The size of a token's code, which is its row of the codebook.
    rank: int  # The size of a message.
    eps: float
    writes: frozenset[int]  # The layers that are followed by an injection, counted from 0.

    @classmethod
    def recognizes(cls, config: Settings) -> bool:
        """The official checkpoints carry DFlash's architecture name, so any one DSpine key counts too.

        A config that has lost some of its keys is then refused, and is never run as DFlash.
        """
        options = config.get("dflash_config", dict, {})
        return super().recognizes(config) or any(key.startswith("selected_prefix_") for key in options)

    @classmethod
    def read(cls, config: Settings) -> Self:
        options = config.section("dflash_config", {})
        bridge = options.section("selected_prefix_code_bridge")
        _refuse_variants(config, options)
        backbone = read_backbone(config, options, MAX_BLOCK)
        decoder = backbone["decoder"]
        if len(set(decoder.windows)) > 1:
            config.refuse("layer_types", "mixes sliding and full layers")
        writes = frozenset(layer - 1 for layer in options.integers("selected_prefix_feature_layers"))
        if decoder.layers - 1 not in writes or not writes <= set(range(decoder.layers)):
            options.refuse("selected_prefix_feature_layers", f"must lie in 1..{decoder.layers} and include the last")
        return cls(
            **backbone,
            candidates=_read_candidates(config, options, decoder),
            causal=(True,) * decoder.layers,
            shifted=False,
            code=bridge.positive("code_size"),
            rank=bridge.positive("rank"),
            eps=bridge.positive("eps", float),
            writes=writes,
        )

    @property
    def table_widths(self) -> dict[str, int]:
        return {"parent_table": 2 * self.rank, "child_table": self.rank}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        layers = self.decoder.layers
        hidden = self.decoder.hidden
        code = self.code
        rank = self.rank
        bridge = {
            "codebook": (self.decoder.vocabulary, code),
            "early_read_weights": (layers - 1, code, hidden),
            "read_weight": (code, hidden),
            "feature_write_weights": (layers, hidden, rank),
            **dict.fromkeys(("gate.weight", "predecessor_gate.weight", "prev.weight"), (rank, code)),
            "gate.bias": (rank,),
            "out.weight": (code, rank),
        }
        return {
            **super().tensor_shapes(),
            **{BRIDGE + name: shape for name, shape in bridge.items()},
            **dict.fromkeys(_REQUIRED_VERSIONS, ()),
        }

    def optional_shapes(self) -> Shapes:
        return dict.fromkeys(_OPTIONAL_VERSIONS, ())

    def check_keys(self, config: Settings) -> None:
        super().check_keys(config)
        bridge = config.section("dflash_config").section("selected_prefix_code_bridge")
        refuse_unknown(bridge, ("code_size", "rank", "eps", "kappa"))  # The reference engine ignores kappa too.
        refuse_unknown(config.section("dspine_config", {}), _SPECFORGE_KEYS)


def official_options(layers: int, code: int, rank: int, candidates: int, eps: float = 1e-6) -> dict[str, Any]:
    """Return the keys of `dflash_config` that describe a DSpine drafter with an injection after every layer."""
    return {
        "draft_block_causal": True,
        "selected_prefix_code_bridge": {"code_size": code, "rank": rank, "eps": eps},
        "selected_prefix_feature_layers": [*range(1, layers + 1)],
        "selected_prefix_feature_writes": True,
        "selected_prefix_feature_write_mode": "independent",
        "selected_prefix_terminal": False,
        "selected_prefix_decode_mode": "serial",
        "selected_prefix_last_write_refine": {
            "kind": "exact_sender",
            "version": 1,
            "head_topk": candidates,
            "weight": 1.0,
        },
    }


def _refuse_variants(config: Settings, options: Settings) -> None:
    for key in CAUSAL_KEYS:
        config.require(key, True)
        options.require(key, True)
    config.forbid("tie_word_embeddings", *_SHIFT_KEYS)
    options.forbid(*_OTHER_FAMILIES, *_SHIFT_KEYS)
    if "selected_prefix_feature_reliability" in options:
        options.refuse("selected_prefix_feature_reliability", "is not supported")
    options.require("draft_block_causal", True, optional=False)
    options.require("selected_prefix_terminal", False, optional=False)
    options.require("selected_prefix_feature_writes", True, optional=False)
    options.require("selected_prefix_feature_write_mode", "independent", optional=False)
    options.require("selected_prefix_decode_mode", "serial")


def _read_candidates(config: Settings, options: Settings, decoder: DecoderConfig) -> int:
    """Read `head_topk`, which may stand in up to three sections that must agree."""
    refine = options.section("selected_prefix_last_write_refine", {})
    refine.allow_only("kind", "version", "head_topk", "weight")
    refine.require("kind", "exact_sender")
    refine.require("version", 1)
    if refine.get("weight", float, 0.0) < 0:
        refine.refuse("weight", "must not be negative")
    passes = [parent.section("code_bridge_second_pass", {}) for parent in (config, options)]
    for second in passes:
        second.allow_only("mode", "first_exact", "head_topk")
        second.require("mode", "serial_table")
        second.require("first_exact", decoder.layers - 1)

    given = [section for section in (refine, *passes) if "head_topk" in section] or [refine]
    k = read_candidates(given[0], "head_topk", decoder.vocabulary)
    for section in given:
        if section.get("head_topk", int) != k:
            section.refuse("head_topk", f"disagrees with the {k} given elsewhere in the file")
    return k
