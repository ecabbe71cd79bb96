"""DFlash and DFlash2 drafters, in z-lab's format. JetSpec saves its drafters as DFlash with a causal block."""

from dataclasses import dataclass, replace
from typing import Self

from dspine_runtime.config.decoder import DecoderConfig
from dspine_runtime.config.keys import CAUSAL_KEYS
from dspine_runtime.utils.json_config import Settings

from .block import BlockConfig, read_backbone, read_candidates

CANDIDATES = 16  # These formats name no number of candidates, so DSpine's published number is used.
MAX_BLOCK = 32
SELECTOR = "candidate_selector."
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DSPARK_KEYS = ("shift_label", "markov_rank")
_SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")


@dataclass(frozen=True)
class DFlashConfig(BlockConfig):
    """DFlash drafts each position of the block independently of the tokens drafted before it."""

    family = "DFlash"
    architecture = "DFlashDraftModel"
    top_keys = ("sample_from_anchor", *_DSPARK_KEYS)
    section_keys = (*BlockConfig.section_keys, *top_keys, *_DFLASH2_KEYS, *_SCALES)

    @classmethod
    def read(cls, config: Settings) -> Self:
        options = _read_options(config)
        options.forbid(*_DFLASH2_KEYS, "final_logit_softcapping")
        options.require("input_embedding_scale", 1.0)
        options.require("output_multiplier", 1.0)
        backbone = read_backbone(config, options, MAX_BLOCK, reducible=True)
        causal = read_causal(config, backbone["decoder"])
        return cls(**backbone, candidates=CANDIDATES, causal=causal, shifted=read_shifted(config, default=False))


@dataclass(frozen=True)
class DFlash2Config(BlockConfig):
    """DFlash2 convolves over the block around each sublayer, and has a selector that scores pairs of candidates."""

    family = "DFlash2"
    architecture = "DFlash2DraftModel"
    top_keys = DFlashConfig.top_keys
    section_keys = DFlashConfig.section_keys

    kernel: int  # The number of positions that a convolution covers.
    group: int  # The number of channels that share one input-dependent convolution weight.
    rank: int  # The width of the selector's codebooks.
    input_scale: float
    output_scale: float
    softcap: float  # The cap on the logits, or 0 for no cap.

    @classmethod
    def recognizes(cls, config: Settings) -> bool:
        """A DFlash2 checkpoint may carry DFlash's architecture name, so its keys count too."""
        options = config.get("dflash_config", dict, {})
        return super().recognizes(config) or any(options.get(key) for key in _DFLASH2_KEYS)

    @classmethod
    def read(cls, config: Settings) -> Self:
        options = _read_options(config)
        backbone = read_backbone(config, options, MAX_BLOCK)
        group = options.positive("conv_group_size")
        decoder = backbone["decoder"]
        if decoder.hidden % group:
            options.refuse("conv_group_size", f"({group}) must divide hidden_size ({decoder.hidden})")
        if options.positive("conv_kernel_size") > backbone["block"]:
            options.refuse("conv_kernel_size", "must not exceed block_size")
        return cls(
            **backbone,
            candidates=read_candidates(options, "selector_top_k", decoder.vocabulary),
            causal=read_causal(config, decoder),
            shifted=read_shifted(config, default=False),
            kernel=options.positive("conv_kernel_size"),
            group=group,
            rank=options.positive("selector_rank"),
            input_scale=options.positive("input_embedding_scale", float, 1.0),
            output_scale=options.positive("output_multiplier", float, 1.0),
            softcap=options.get("final_logit_softcapping", float, 0.0),
        )

    @property
    def table_widths(self) -> dict[str, int]:
        return {"parent_table": self.rank, "child_table": self.rank}

    def at(self, precision: str | None) -> Self:
        """The number of candidates never changes, because the selector was trained on exactly that many."""
        return replace(super().at(precision), candidates=self.candidates)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.decoder.hidden
        shapes = super().tensor_shapes()
        for layer in range(self.decoder.layers):
            for sublayer in ("attention", "mlp"):
                conv = f"layers.{layer}.{sublayer}_conv"
                shapes[f"{conv}.base_kernel"] = 2, self.kernel, hidden
                shapes[f"{conv}.kernel_projection.weight"] = 2 * self.kernel * hidden // self.group, hidden
        for side in ("predecessor", "successor"):
            shapes[f"{SELECTOR}{side}_codebook"] = self.decoder.vocabulary, self.rank
        return shapes | {f"{SELECTOR}hidden_projection.weight": (self.rank, hidden)}


def read_causal(config: Settings, decoder: DecoderConfig, *, sliding: bool = True) -> tuple[bool, ...]:
    """Return whether each layer is causal. Where the config does not say, only sliding layers are, if `sliding`."""
    sections = config, config.section("dflash_config", {})
    given = [(section, key) for section in sections for key in CAUSAL_KEYS if key in section]
    if not given:
        return tuple(sliding and window > 0 for window in decoder.windows)
    first_section, first_key = given[0]
    causal = first_section.get(first_key, bool)
    for section, key in given:
        if section.get(key, bool) != causal:
            first_section.refuse(first_key, f"disagrees with {section.name_of(key)}")
    return (causal,) * decoder.layers


def read_shifted(config: Settings, *, default: bool) -> bool:
    """Return whether the anchor's position drafts too."""
    options = config.section("dflash_config", {})
    section = options if "sample_from_anchor" in options else config
    return section.get("sample_from_anchor", bool, default)


def _read_options(config: Settings) -> Settings:
    options = read_dflash_section(config)
    for section in (config, options):
        section.forbid(*_DSPARK_KEYS)
    return options


def read_dflash_section(config: Settings) -> Settings:
    """Return `dflash_config`. Its default `target_layer_ids` run evenly from the second layer to the third last."""
    options = config.section("dflash_config", {})
    if "target_layer_ids" in options:
        return options
    draft_layers = config.positive("num_hidden_layers")
    target_layers = config.positive("num_target_layers")
    if draft_layers == 1:
        layer_ids = [target_layers // 2]
    else:
        layer_ids = [round(1 + index * (target_layers - 4) / (draft_layers - 1)) for index in range(draft_layers)]
    return options.with_values(options.values | {"target_layer_ids": layer_ids})
