"""DSpark drafters in DeepSpec's and SpecForge's formats.

DeepSpec saves its DFlash drafters as DSpark with no Markov head.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from dspine_runtime.config.decoder import HEAD, Shapes
from dspine_runtime.utils.json_config import Settings

from .block import BlockConfig, read_backbone
from .dflash import CANDIDATES, MAX_BLOCK, read_causal, read_dflash_section, read_shifted

MARKOV = "markov_head."
CONFIDENCE = "confidence_head.proj."
PARENT_TABLE = f"{MARKOV}markov_w1.weight"
CHILD_TABLE = f"{MARKOV}markov_w2.weight"
TARGET_COPIES = ("embed_tokens.weight", HEAD)
HEADS = {"vanilla": None, "gated": "gate_proj", "rnn": "joint_proj"}
"""The kinds of Markov head, and the name of each one's projection."""


@dataclass(frozen=True)
class DSparkConfig(BlockConfig):
    """DSpark is DFlash plus a Markov head, which conditions each position on its parent, and a confidence head."""

    family = "DSpark"
    architecture = "Qwen3DSparkModel"
    top_keys = (
        *BlockConfig.section_keys,
        *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
        *("sample_from_anchor", "confidence_head_alpha"),
    )
    section_keys: ClassVar[tuple[str, ...]] = ()

    rank: int  # The rank of the Markov head, or 0 if there is no such head.
    head: str  # The kind of Markov head, as a key of `HEADS`.
    confidence: int  # The input size of the confidence head, or 0 if there is no such head.

    @classmethod
    def read(cls, config: Settings) -> Self:
        return cls._read(config, config, sliding_is_causal=False)

    @classmethod
    def _read(cls, config: Settings, options: Settings, *, sliding_is_causal: bool) -> Self:
        """`options` is the part of `config` that holds DSpark's own keys."""
        backbone = read_backbone(config, options, MAX_BLOCK, reducible=True)
        decoder = backbone["decoder"]
        rank = options.get("markov_rank", int)
        head = options.get("markov_head_type", str).lower() if rank else "vanilla"
        if rank < 0:
            options.refuse("markov_rank", f"must not be negative, not {rank}")
        if head not in HEADS:
            options.refuse("markov_head_type", f"is {head!r}; the supported types are {', '.join(HEADS)}")
        shifted = read_shifted(config, default=True)
        if head == "rnn" and not shifted:
            # Speculators then takes a step of the RNN at the anchor's position, which the model here leaves out.
            options.refuse("markov_head_type", "is 'rnn', which is supported only with sample_from_anchor")
        confidence = 0
        if options.get("enable_confidence_head", bool, False):
            confidence = decoder.hidden
            if options.get("confidence_head_with_markov", bool, False):
                confidence += rank
        return cls(
            **backbone,
            candidates=CANDIDATES,
            causal=read_causal(config, decoder, sliding=sliding_is_causal),
            shifted=shifted,
            rank=rank,
            head=head,
            confidence=confidence,
        )

    @property
    def table_widths(self) -> dict[str, int]:
        return {"parent_table": self.rank, "child_table": self.rank} if self.rank else {}

    @property
    def table_shapes(self) -> dict[str, tuple[int, int]]:
        """A parent may be any token, since the anchor is one. The child table has the rows of the LM head."""
        shapes = super().table_shapes
        if self.rank:
            shapes["child_table"] = self.head_rows, self.rank
        return shapes

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.decoder.hidden
        rank = self.rank
        shapes = super().tensor_shapes()
        if rank:
            shapes |= dict(zip((PARENT_TABLE, CHILD_TABLE), self.table_shapes.values()))
        name = HEADS[self.head]
        if name:
            matrix = (3 * rank, 2 * rank + hidden) if self.head == "rnn" else (rank, hidden + rank)
            shapes |= {f"{MARKOV}{name}.weight": matrix, f"{MARKOV}{name}.bias": matrix[:1]}
        if self.confidence:
            shapes |= {f"{CONFIDENCE}weight": (1, self.confidence), f"{CONFIDENCE}bias": (1,)}
        return shapes

    def optional_shapes(self) -> Shapes:
        """DeepSpec saves copies of the target's embedding and LM head. The target's tensors are used instead."""
        return {**super().optional_shapes(), **target_copies(self)}


def target_copies(config: BlockConfig) -> Shapes:
    """Return the shapes of a checkpoint's copies of the target's tensors. A reduced head is no such copy."""
    names = [name for name in TARGET_COPIES if name != HEAD or not config.reduced_vocabulary]
    return dict.fromkeys(names, (config.decoder.vocabulary, config.decoder.hidden))


@dataclass(frozen=True)
class SpecForgeDSparkConfig(DSparkConfig):
    """The same model as SpecForge saves it. Its keys stand in `dflash_config`, and its sliding layers are causal."""

    architecture = "DSparkDraftModel"
    top_keys = ("sample_from_anchor",)
    section_keys = (
        *DSparkConfig.top_keys,
        *("confidence_head_input", "confidence_head_bias", "pure_draft_prefix_len"),
        "shift_label",  # SpecForge trains DSpark on shifted labels whatever this says.
    )

    @classmethod
    def recognizes(cls, config: Settings) -> bool:
        """A checkpoint may be given another architecture name for serving, so its `projector_type` counts too."""
        options = config.get("dflash_config", dict, {})
        return super().recognizes(config) or options.get("projector_type") == "dspark"

    @classmethod
    def read(cls, config: Settings) -> Self:
        options = read_dflash_section(config)
        options.require("projector_type", "dspark")
        options.require("confidence_head_input", "post_norm")
        options.require("confidence_head_bias", True)
        options.forbid("pure_draft_prefix_len")
        defaults = {
            "markov_rank": 0,
            "markov_head_type": "vanilla",
            "enable_confidence_head": options.get("confidence_head_alpha", float, 0.0) > 0,
        }
        # The backbone would refuse any `projector_type`.
        given = {key: value for key, value in options.values.items() if key in options and key != "projector_type"}
        return cls._read(config, options.with_values(defaults | given), sliding_is_causal=True)
