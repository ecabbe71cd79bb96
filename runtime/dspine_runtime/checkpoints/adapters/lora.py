"""A LoRA adapter's files, and what its tensors do to each of the base's."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from dspine_runtime.checkpoints.files import ADAPTER_CONFIG, ModelFiles, Source
from dspine_runtime.config.decoder import EMBEDDING, Shapes
from dspine_runtime.utils.errors import CheckpointError

from .config import LoraConfig

_WEIGHTS = "adapter_model.safetensors"
_ADDED_TOKENS = "added_tokens.json"
_PREFIX = "base_model.model."
_MAGNITUDE = "lora_magnitude_vector"
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # Despite the name, these rows replace the base's.
# PEFT wraps the modules that it adapts. It may save the tensors inside, as it does if the vocabulary was resized.
_WRAPPERS = ("base_layer", "token_adapter.base_layer", "original_module")


class LoraAdapter(ModelFiles):
    """An adapter's folder. Its methods take the name of one of the base's tensors, such as `lm_head.weight`."""

    config_name = ADAPTER_CONFIG

    def __init__(self, source: Source, *, revision: str | None = None) -> None:
        super().__init__(source, prefix=_PREFIX, revision=revision)
        self.lora = LoraConfig.read(self.config)
        if not (self.folder / "tokenizer.json").exists() and (self.folder / "tokenizer_config.json").exists():
            self._fetch([_ADDED_TOKENS])
            if (self.folder / _ADDED_TOKENS).exists():  # The base's tokenizer would not know these tokens.
                raise CheckpointError(f"{self.name} has {_ADDED_TOKENS}, but tokens are read only from tokenizer.json")

    @cached_property
    def weight_files(self) -> list[Path]:
        path = self.folder / _WEIGHTS
        self._fetch([_WEIGHTS])
        if not path.is_file():
            raise CheckpointError(f"{path} is missing; adapter_model.bin is a pickle, and is never loaded")
        return [path]

    def paths(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, *super().paths()]

    def check_against(self, base: Shapes) -> None:
        """Refuse a tensor that is missing or misshapen, or that belongs to none of the base's."""
        if not self._stored:
            raise CheckpointError(f"{self.weight_files[0]} has no tensors for a language model")
        required: dict[str, tuple[int, ...]] = {}
        optional: dict[str, tuple[int, ...]] = {}
        for name, shape in base.items():
            optional |= dict.fromkeys([*_trained_copies(name), *_wrapped_copies(name)], shape)
            if name.endswith(".weight") and len(shape) == 2:
                required |= self._update_shapes(name, *shape)
        for name in required:
            if name.endswith(".lora_B.bias") and name.replace(".lora_B", "") not in base:
                self.config.refuse("lora_bias", f"cannot be merged, since the base has no bias to add {name} to")
        self.check(required, optional)

    def changes(self, name: str) -> bool:
        """Whether the adapter holds any tensor for the module of `name`."""
        module = _module(name)
        return any(stored.startswith(f"{module}.") for stored in self._stored)

    def trained_copy(self, name: str) -> str | None:
        """The adapter's tensor that replaces `name` in its own module, as `modules_to_save` gives."""
        return next((copy for copy in _trained_copies(name) if copy in self), None)

    def wrapped_copy(self, name: str) -> str | None:
        """The adapter's copy of `name` from inside a wrapper, to which any update is still to be added."""
        return next((copy for copy in _wrapped_copies(name) if copy in self), None)

    def rows(self, stored: str) -> int:
        shape = self._slice(stored).get_shape()
        return shape[0] if shape else 0

    def has_token_rows(self, name: str) -> bool:
        return f"{_module(name)}.{_TOKEN_ROWS}" in self

    def with_token_rows(self, name: str, weight: Tensor) -> Tensor:
        """Return `weight` with the rows of the tokens that were trained in the module of `name`."""
        if not self.has_token_rows(name):
            return weight
        rows = self.tensor(f"{_module(name)}.{_TOKEN_ROWS}")
        return weight.float().index_copy(0, torch.tensor(self._tokens(name)), rows.float())

    def with_low_rank(self, name: str, weight: Tensor) -> Tensor:
        """Return `weight` plus its low-rank update, in float32. Without an update, it is returned as it is."""
        module = _module(name)
        down, up = _factors(name)
        if down not in self:
            return weight
        scale = self.lora.scale(self._trained_name(down, module))
        if name.endswith(".bias"):
            return weight.float() + scale * self.tensor(f"{module}.lora_B.bias").float() if self.lora.biased else weight
        merged = weight.to(torch.float32, copy=True)
        matrix = merged.T if name == EMBEDDING else merged  # This view is [outputs, inputs].
        matrix.addmm_(self.tensor(up).float(), self.tensor(down).float(), alpha=scale)
        if self.lora.dora:
            magnitudes = self.tensor(f"{module}.{_MAGNITUDE}").float()
            matrix *= (magnitudes / matrix.norm(dim=1))[:, None]
        return merged

    def _update_shapes(self, name: str, rows: int, columns: int) -> Shapes:
        """The tensors that the adapter must hold for one matrix, given that it holds any of them."""
        module = _module(name)
        shapes: dict[str, tuple[int, ...]] = {}
        if self.has_token_rows(name):
            tokens = self._tokens(name)
            if not tokens or not all(0 <= token < rows for token in tokens):
                self.config.refuse("trainable_token_indices", f"must list rows of {module}, which has {rows}")
            shapes[f"{module}.{_TOKEN_ROWS}"] = len(tokens), columns
        down, up = _factors(name)
        if down not in self and up not in self:
            return shapes
        outputs, inputs = (columns, rows) if name == EMBEDDING else (rows, columns)
        rank = self.lora.rank(self._trained_name(down if down in self else up, module))
        shapes |= {down: (rank, inputs), up: (outputs, rank)}
        if self.lora.dora:
            shapes[f"{module}.{_MAGNITUDE}"] = (outputs,)
        if self.lora.biased:
            shapes[f"{module}.lora_B.bias"] = (outputs,)
        return shapes

    def _tokens(self, name: str) -> tuple[int, ...]:
        """A head that has no list of its own is tied to the embedding, and shares that one's list."""
        module = _module(name)
        own = self.lora.tokens(self._trained_name(f"{module}.{_TOKEN_ROWS}", module))
        return own or self.lora.tokens(_module(EMBEDDING))

    def _trained_name(self, stored: str, module: str) -> str:
        """The name that the config knows `module` by. In a multimodal model, it includes `language_model`."""
        _, key, _ = self._stored[stored]
        return key.removeprefix(_PREFIX).removesuffix(stored.removeprefix(module))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _factors(name: str) -> tuple[str, str]:
    """The names of the two low-rank factors, which are [rank, inputs] and [outputs, rank]."""
    module = _module(name)
    if name == EMBEDDING:
        return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _trained_copies(name: str) -> list[str]:
    module, _, parameter = name.rpartition(".")
    return [name, f"{module}.modules_to_save.{parameter}"]


def _wrapped_copies(name: str) -> list[str]:
    module, _, parameter = name.rpartition(".")
    return [f"{module}.{wrapper}.{parameter}" for wrapper in _WRAPPERS]
