"""DSpine drafters in the official format."""

from dataclasses import dataclass, replace
from typing import Any

from ..errors import CheckpointError, check_choice
from .decoder import DecoderConfig, read_decoder
from .files import ModelFiles, Shapes
from .settings import Settings
from .target import TargetConfig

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
    "projector_type",
    "attention_sink_bias",
    "selected_prefix_terminal_residual_rank",
)
_SHIFTED_ROWS = ("selected_prefix_feature_next_token_rows", "shift_label", "sample_from_anchor")


@dataclass(frozen=True)
class DSpineConfig:
    decoder: DecoderConfig
    block: int  # Rows: the anchor and `block - 1` drafts.
    taps: tuple[int, ...]  # The target layers whose output it reads, from 0.
    target_layers: int | None
    mask_token: int
    code: int
    rank: int
    eps: float
    candidates: int
    writes: frozenset[int]  # The layers that an injection follows, from 0.

    @classmethod
    def read(cls, config: Settings) -> "DSpineConfig":
        options = config.section("dflash_config", {})
        if "selected_prefix_code_bridge" not in options:
            options.refuse("selected_prefix_code_bridge", "is missing, so this is not a DSpine drafter")
        _refuse_variants(config, options)
        decoder, bridge = _read_backbone(config), options.section("selected_prefix_code_bridge")

        block = (config if "block_size" in config else options).get("block_size", int)
        if not 2 <= block <= MAX_BLOCK:
            config.refuse("block_size", f"must be from 2 to {MAX_BLOCK}, not {block}")
        taps, mask_token = options.integers("target_layer_ids"), options.get("mask_token_id", int)
        if not taps or len(set(taps)) < len(taps) or min(taps) < 0:
            options.refuse("target_layer_ids", f"must list distinct layers, not {[*taps]}")
        if not 0 <= mask_token < decoder.vocabulary:
            options.refuse("mask_token_id", f"({mask_token}) lies outside the vocabulary of {decoder.vocabulary}")
        writes = frozenset(layer - 1 for layer in options.integers("selected_prefix_feature_layers"))
        if decoder.layers - 1 not in writes or not writes <= set(range(decoder.layers)):
            options.refuse("selected_prefix_feature_layers", f"must lie in 1..{decoder.layers} and include the last")
        return cls(
            decoder=decoder,
            block=block,
            taps=taps,
            target_layers=config.positive("num_target_layers", int, None),
            mask_token=mask_token,
            code=bridge.positive("code_size"),
            rank=bridge.positive("rank"),
            eps=bridge.positive("eps", float),
            candidates=_read_candidates(config, options, decoder),
            writes=writes,
        )

    def at(self, precision: str | None) -> "DSpineConfig":
        """As run at a draft precision. In int8 the head is coarse too, so it is asked for twice the candidates.

        The Transition Cache then scores them all against the target's own head.
        """
        if precision != "int8":
            return self
        wider = 2 * self.candidates if 2 * self.candidates <= min(32, self.decoder.vocabulary) else self.candidates
        return replace(self, decoder=self.decoder.narrowed("int8"), candidates=wider)

    @property
    def precision(self) -> str:
        return self.decoder.narrow or "full"

    def tensor_shapes(self) -> Shapes:
        layers, hidden, code, rank = self.decoder.layers, self.decoder.hidden, self.code, self.rank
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
            **self.decoder.tensor_shapes(""),
            "fc.weight": (hidden, len(self.taps) * hidden),
            "hidden_norm.weight": (hidden,),
            **{BRIDGE + name: shape for name, shape in bridge.items()},
            **dict.fromkeys(_REQUIRED_VERSIONS, ()),
        }


class DSpineCheckpoint:
    def __init__(self, files: ModelFiles, target: TargetConfig) -> None:
        self.files = files
        self.config = DSpineConfig.read(self.files.config)
        if (self.files.folder / "mask_embedding.pt").exists():
            raise CheckpointError(f"{self.files.folder}: a drafter with its own mask_embedding.pt is not supported")
        own, theirs = self.config.decoder, target.decoder
        for key, expected, found in (
            ("hidden_size", own.hidden, theirs.hidden),
            ("vocab_size", own.vocabulary, theirs.vocabulary),
            ("num_target_layers", self.config.target_layers or theirs.layers, theirs.layers),
        ):
            if expected != found:
                self.files.config.refuse(key, f"is {expected}, not {found}: this drafter was made for another target")
        if max(self.config.taps) >= theirs.layers:
            problem = f"taps layer {max(self.config.taps)}, but the target's layers are 0 to {theirs.layers - 1}"
            self.files.config.refuse("dflash_config.target_layer_ids", problem)

    def check_weights(self) -> None:
        files = self.files
        files.check(self.config.tensor_shapes(), dict.fromkeys(_OPTIONAL_VERSIONS, ()))
        for name in VERSIONS:
            if name in files and files.tensor(name) != 1:
                raise CheckpointError(f"{files.folder}: {name} is {files.tensor(name).item()}, but must be 1")
        if files.tensor(f"{BRIDGE}out.weight").any():
            raise CheckpointError(f"{files.folder}: {BRIDGE}out.weight must be zero")


def official_options(layers: int, code: int, rank: int, candidates: int) -> dict[str, Any]:
    """The part of `dflash_config` that says a drafter is DSpine, with an injection after every layer."""
    return {
        "draft_block_causal": True,
        "selected_prefix_code_bridge": {"code_size": code, "rank": rank, "eps": 1e-6},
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


def choose_precision(name: str, config: DSpineConfig, *, exact: bool) -> str:
    """`auto` is int8, unless the drafter's `exact` numbers are what is wanted."""
    if check_choice("draft_precision", name, ("auto", "full", "int8")) == "auto":
        return "int8" if config.decoder.can_narrow and not exact else "full"
    return name


def _refuse_variants(config: Settings, options: Settings) -> None:
    if config.get("architectures", list) not in (["DFlashDraftModel"], ["DSpineDraftModel"]):
        config.refuse("architectures", "must be DFlashDraftModel or DSpineDraftModel")
    config.require("is_causal", True)
    config.forbid(
        "quantization_config", "has_embed_tokens", "tie_word_embeddings", "attention_bias", "mlp_bias", *_SHIFTED_ROWS
    )
    options.forbid(*_OTHER_FAMILIES, *_SHIFTED_ROWS)
    for key in ("attention_value_scale", "selected_prefix_feature_reliability"):
        if key in options:
            options.refuse(key, "is not supported")
    options.require("draft_block_causal", True, optional=False)
    options.require("selected_prefix_terminal", False, optional=False)
    options.require("selected_prefix_feature_writes", True, optional=False)
    options.require("selected_prefix_feature_write_mode", "independent", optional=False)
    options.require("selected_prefix_decode_mode", "serial")


def _read_backbone(config: Settings) -> DecoderConfig:
    sliding = "sliding_attention" in config.get("layer_types", list, [])
    if config.get("use_sliding_window", bool, False) and not sliding:
        config.refuse("use_sliding_window", "is true, but layer_types has no sliding layers")
    decoder = read_decoder(config, "qwen3")
    config.require("draft_vocab_size", decoder.vocabulary)
    if len(set(decoder.windows)) > 1:
        config.refuse("layer_types", "mixes sliding and full layers")
    return decoder


def _read_candidates(config: Settings, options: Settings, decoder: DecoderConfig) -> int:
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
    k = given[0].get("head_topk", int)
    if k not in (2, 4, 8, 16, 32, 64) or k > decoder.vocabulary:
        given[0].refuse("head_topk", f"must be a power of two from 2 to 64, not {k}")
    for section in given:
        if section.get("head_topk", int) != k:
            section.refuse("head_topk", f"disagrees with the {k} given elsewhere in the file")
    return k
