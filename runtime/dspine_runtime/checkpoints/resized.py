"""A block drafter's files, presented with the vocabulary of a fine-tune that has added tokens."""

from functools import cached_property
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from dspine_runtime.config.decoder import Shapes
from dspine_runtime.models.drafters.registry import read_block_config

from .files import Dtypes, ModelFiles

# Outside these multiples of the drafter's vocabulary, the target is taken to be another model. Adding tokens can shrink
# a vocabulary, because resizing it to the tokenizer's length drops the rows of padding.
_LEAST_RATIO = 0.95
_MOST_RATIO = 1.25


def fit_vocabulary(files: ModelFiles, vocabulary: int) -> ModelFiles:
    """Return a drafter's files for a target of this vocabulary, if that could be a fine-tune of its own target."""
    ratio = vocabulary / read_block_config(files.config).decoder.vocabulary
    return ResizedFiles(files, vocabulary) if ratio != 1 and _LEAST_RATIO <= ratio <= _MOST_RATIO else files


class ResizedFiles(ModelFiles):
    """Gives each of the drafter's tables a row for every token of the target. An added token's row is zero.

    The drafter can still read and propose added tokens, since it uses the target's embedding and head.
    """

    def __init__(self, files: ModelFiles, vocabulary: int) -> None:
        self.name = files.name
        self.folder = files.folder
        self._files = files
        self._saved = read_block_config(files.config)
        values = files.config.values
        if values.get("draft_vocab_size") == self._saved.decoder.vocabulary:
            values = values | {"draft_vocab_size": vocabulary}
        self.config = files.config.with_values(values | {"vocab_size": vocabulary})
        saved_shapes = self._saved.tensor_shapes()
        shapes = read_block_config(self.config).tensor_shapes()
        self._rows = {name: shape[0] for name, shape in shapes.items() if shape != saved_shapes[name]}

    @cached_property
    def weight_files(self) -> list[Path]:
        return self._files.weight_files

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def check(self, required: Shapes, optional: Shapes, dtypes: Dtypes | None = None) -> None:
        self._files.check(self._saved.tensor_shapes(), self._saved.optional_shapes())

    def tensor(self, name: str) -> Tensor:
        tensor = self._files.tensor(name)
        return F.pad(tensor, (0, 0, 0, self._rows[name] - len(tensor))) if name in self._rows else tensor

    def fingerprint(self) -> str:
        return self._files.fingerprint()
