"""What the configs of all block drafters share.

A block drafter is a few Qwen3 layers. It reads the target's hidden states, and drafts a whole block in one pass.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from dspine_runtime.config.decoder import HEAD, DecoderConfig, Shapes, read_decoder
from dspine_runtime.config.defaults import with_defaults
from dspine_runtime.config.keys import check_drafter_keys
from dspine_runtime.utils.json_config import Settings

EMBEDDING_LAYER_ID = -1
"""In `target_layer_ids`, this stands for the output of the target's embedding."""
DRAFT_TO_TARGET = "d2t"
"""For each row of a reduced head, this tensor holds the row's token id less the row's index."""
TARGET_TO_DRAFT = "t2d"
"""For each token of the target, this tensor holds whether a reduced head has a row for it."""

# With vocabulary-sized tables larger than this, an int8 copy of the head is not worth the KV cache that it displaces.
_MAX_TABLE_BYTES = 2e9
# The table of transitions grows with the square of the candidates, so they are doubled only up to this many.
_MAX_DOUBLED_CANDIDATES = 32
SHORTEST_BLOCK = 4
_SECTION_KEYS = ("target_layer_ids", "mask_token_id", "block_size", "attention_mode", "target_hidden_size")
_UNSUPPORTED = ("projector_type", "attention_sink_bias", "use_swa")


@dataclass(frozen=True)
class BlockConfig:
    """The sizes and tensors of a block drafter. Each family subclasses this, and implements `read`."""

    family: ClassVar[str]  # The family's name, as users see it.
    architecture: ClassVar[str]  # The family's name in the `architectures` of a config.
    top_keys: ClassVar[tuple[str, ...]] = ()  # The keys that the family adds at the top level of a config.
    section_keys: ClassVar[tuple[str, ...]] = (*_SECTION_KEYS, *_UNSUPPORTED)  # The keys of its `dflash_config`.
    version_tensors: ClassVar[tuple[str, ...]] = ()  # These scalars must be 1 where a checkpoint has them.
    zero_tensors: ClassVar[tuple[str, ...]] = ()  # These tensors belong to an unsupported feature, and must be zero.
    has_short_blocks: ClassVar[bool] = False  # A shorter block gives the same drafts as far as it goes.

    decoder: DecoderConfig
    block: int  # The number of input tokens: the anchor, and then mask tokens.
    target_layer_ids: tuple[int, ...]  # The target layers whose hidden states the drafter reads, counted from 0.
    target_layers: int | None  # The number of layers that the target must have, if the config says.
    mask_token: int
    candidates: int  # The number of tokens that are proposed for each position.
    causal: tuple[bool, ...]  # Whether each layer's attention within the block is causal.
    shifted: bool  # Each position predicts the next token, so the anchor's position drafts too.
    # With a reduced vocabulary, the drafter has an LM head of its own with this many rows. Otherwise this is 0.
    reduced_vocabulary: int = field(default=0, kw_only=True)

    @classmethod
    def recognizes(cls, config: Settings) -> bool:
        """Whether `config` describes a drafter of this family."""
        return config.get("architectures", list) == [cls.architecture]

    @classmethod
    def read(cls, config: Settings) -> Self:
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """The number of draft tokens in a chain."""
        return self.block if self.shifted else self.block - 1

    @property
    def table_widths(self) -> dict[str, int]:
        """The name and width of each of the family's tables that has a row for every token in the vocabulary."""
        return {}

    @property
    def table_shapes(self) -> dict[str, tuple[int, int]]:
        return {name: (self.decoder.vocabulary, width) for name, width in self.table_widths.items()}

    @property
    def head_rows(self) -> int:
        """The number of tokens that the drafter can propose."""
        return self.reduced_vocabulary or self.decoder.vocabulary

    @property
    def coarse_head(self) -> bool:
        """Whether the drafter searches for candidates with a quantised copy of the LM head."""
        head_bytes = self.head_rows * self.decoder.hidden
        table_bytes = sum(2 * rows * width for rows, width in self.table_shapes.values())
        return bool(self.decoder.quantization) and head_bytes + table_bytes <= _MAX_TABLE_BYTES

    def at(self, precision: str | None) -> Self:
        """Return the config for running at a `draft_precision`.

        A quantised head may rank a good token too low, so it finds twice the candidates, which are then scored exactly.
        """
        if precision != "int8":
            return self
        quantized = replace(self, decoder=self.decoder.quantized("int8"))
        doubled = 2 * self.candidates
        if quantized.coarse_head and doubled <= min(_MAX_DOUBLED_CANDIDATES, self.decoder.vocabulary):
            return replace(quantized, candidates=doubled)
        return quantized

    @property
    def precision(self) -> str:
        return self.decoder.quantization or "full"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a checkpoint must hold."""
        hidden = self.decoder.hidden
        fusion = {"fc.weight": (hidden, len(self.target_layer_ids) * hidden), "hidden_norm.weight": (hidden,)}
        shapes = self.decoder.tensor_shapes("") | fusion
        if self.reduced_vocabulary:
            shapes |= {HEAD: (self.head_rows, hidden), DRAFT_TO_TARGET: (self.head_rows,)}
        return shapes

    def optional_shapes(self) -> Shapes:
        """The tensors that a checkpoint may also hold, and that are not loaded."""
        return {TARGET_TO_DRAFT: (self.decoder.vocabulary,)} if self.reduced_vocabulary else {}

    def check_keys(self, config: Settings) -> None:
        """Refuse any key of `config` that this family does not know."""
        check_drafter_keys(config, self.top_keys, self.section_keys)


def read_backbone(config: Settings, options: Settings, max_block: int, *, reducible: bool = False) -> dict[str, Any]:
    """Read the first five fields of `BlockConfig`, and `reduced_vocabulary`.

    `options` is the part of `config` that holds `target_layer_ids` and `mask_token_id`. A reduced vocabulary is refused
    unless the family is `reducible`.
    """
    config.forbid("quantization_config", "has_embed_tokens", "attention_bias", "mlp_bias")
    options.forbid(*_UNSUPPORTED)
    if "attention_value_scale" in options:
        options.refuse("attention_value_scale", "is not supported")
    has_sliding_layers = "sliding_attention" in config.get("layer_types", list, [])
    if config.get("use_sliding_window", bool, False) and not has_sliding_layers:
        config.refuse("use_sliding_window", "is true, but layer_types has no sliding layers")
    decoder = replace(read_decoder(with_defaults(config, "Qwen3Config")), qk_norm=True)
    # SpecForge says "mha" where each query head has its own KV head, which is a case of "gqa".
    is_mha = decoder.heads == decoder.kv_heads and options.get("attention_mode", str, "") == "mha"
    if not is_mha:
        options.require("attention_mode", "gqa")
    if not reducible:
        config.require("draft_vocab_size", decoder.vocabulary)
    for section in (config, options):
        section.require("target_hidden_size", decoder.hidden)

    block = (config if "block_size" in config else options).get("block_size", int)
    if not 2 <= block <= max_block:
        config.refuse("block_size", f"must be from 2 to {max_block}, not {block}")
    layer_ids = options.integers("target_layer_ids")
    if not layer_ids or len(set(layer_ids)) < len(layer_ids) or min(layer_ids) < EMBEDDING_LAYER_ID:
        options.refuse("target_layer_ids", f"must list distinct layers, not {list(layer_ids)}")
    mask_token = options.get("mask_token_id", int)
    if not 0 <= mask_token < decoder.vocabulary:
        options.refuse("mask_token_id", f"({mask_token}) lies outside the vocabulary of {decoder.vocabulary}")
    return {
        "decoder": decoder,
        "block": block,
        "target_layer_ids": layer_ids,
        "target_layers": config.positive("num_target_layers", int, None),
        "mask_token": mask_token,
        "reduced_vocabulary": _read_reduced_vocabulary(config, decoder.vocabulary),
    }


def _read_reduced_vocabulary(config: Settings, vocabulary: int) -> int:
    size = config.get("draft_vocab_size", int, vocabulary)
    if size == vocabulary:
        return 0
    if not _MAX_DOUBLED_CANDIDATES <= size < vocabulary:
        problem = f"must be from {_MAX_DOUBLED_CANDIDATES} to vocab_size ({vocabulary}), not {size}"
        config.refuse("draft_vocab_size", problem)
    return size


def read_candidates(section: Settings, key: str, vocabulary: int) -> int:
    count = section.get(key, int)
    if count not in (2, 4, 8, 16, 32, 64) or count > vocabulary:
        section.refuse(key, f"must be a power of two from 2 to 64, not {count}")
    return count
