"""The checkpoint of an ordinary language model that is used as a drafter."""

from dataclasses import dataclass, replace
from typing import Self

from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.decoder import DecoderConfig
from dspine_runtime.utils.errors import CheckpointError

MAX_DEPTH = 15
"""The longest chain that a language model may draft."""


@dataclass(frozen=True)
class LMDraftConfig:
    """How a language model drafts."""

    decoder: DecoderConfig
    depth: int = 4  # Each level of a draft costs a forward pass, so the default is small.
    candidates: int = 8  # The number of tokens that are proposed for each position.

    def at(self, precision: str | None) -> Self:
        """Return the config for running at a `draft_precision`. Weights that are stored quantised keep their format."""
        if precision == "int8" and not self.decoder.stored:
            return replace(self, decoder=self.decoder.quantized("int8"))
        return self

    def drafting(self, drafts: int, *, chain: bool) -> Self:
        """Return the config for drafting `drafts` tokens a round, as one chain or as a tree."""
        return replace(self, depth=drafts if chain else min(drafts, self.depth))


class LMCheckpoint:
    """A drafting language model's checkpoint. Making one checks that it has the target's tokenizer."""

    def __init__(self, files: ModelFiles, target: TargetCheckpoint) -> None:
        self.files = files
        self.model = TargetCheckpoint(files)
        self.config = LMDraftConfig(self.model.config.decoder)
        if self.config.decoder.recurrent_layers:
            files.config.refuse("layer_types", "has recurrent layers, which a drafter cannot have")
        if self.model.tokenizer.identity != target.tokenizer.identity:
            raise CheckpointError(f"{files.name} cannot draft for {target.files.name}: their tokenizers differ")

    def check_keys(self) -> None:
        """Reading a language model's config has already refused any unknown key."""

    def check_weights(self) -> None:
        self.model.check_weights()
