"""A base model and its adapter, presented as one checkpoint."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from dspine_runtime.checkpoints.files import Dtypes, ModelFiles
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.decoder import EMBEDDING, HEAD, Shapes
from dspine_runtime.utils.errors import CheckpointError

from .lora import LoraAdapter

_TOKEN_TABLES = (EMBEDDING, HEAD)


class MergedFiles(ModelFiles):
    """Merges each tensor as it is read, and keeps none. Its `folder` and `paths` are the base's.

    The result is the model that was trained. So a tied head is untied if the adapter changed only one side of the tie.
    """

    def __init__(self, base: ModelFiles, adapter: LoraAdapter, *, name: str | None = None) -> None:
        for section in (base.config, base.config.section("text_config", {})):
            if "quantization_config" in section:
                cure = "give the unquantised base as the model, with this adapter beside it"
                section.refuse("quantization_config", f"is set, so {adapter.name} cannot be merged; {cure}")
        super().__init__(base.folder)
        self.name = name or base.name
        self.adapter = adapter
        self._base = TargetCheckpoint(base)
        if self._base.config.table_names != _TOKEN_TABLES:
            base.config.refuse("architectures", f"names a model without {EMBEDDING}, so no adapter can be merged")
        self.config = base.config.with_values(self._merged_config(base.config.values))

    @property
    def folders(self) -> tuple[Path, ...]:
        return self.adapter.folder, self.folder

    @cached_property
    def weight_files(self) -> list[Path]:
        return self._base.files.weight_files

    def __contains__(self, name: str) -> bool:
        may_be_untied = name == HEAD and any(map(self.adapter.changes, _TOKEN_TABLES))
        return may_be_untied or super().__contains__(name)

    def check(self, required: Shapes, optional: Shapes, dtypes: Dtypes | None = None) -> None:
        self._base.check_weights()
        self.adapter.check_against({HEAD: required[EMBEDDING], **required})
        if self._vocabulary == self._base.config.decoder.vocabulary:
            return
        for name in _TOKEN_TABLES:
            if not self._copy_of(name):
                raise CheckpointError(
                    f"{self.adapter.name} resizes the vocabulary to {self._vocabulary}, but does not hold {name}; "
                    "train it with that module in modules_to_save"
                )

    def tensor(self, name: str) -> Tensor:
        adapter = self.adapter
        copy = self._copy_of(name)
        weight = adapter.tensor(copy) if copy else super().tensor(self._base_head if name == HEAD else name)
        # PEFT gives a tied head the embedding's trainable tokens, unless the head was trained in some way of its own.
        shares_rows = (
            name == HEAD and self._is_tied and not (adapter.has_token_rows(HEAD) or adapter.trained_copy(HEAD))
        )
        weight = adapter.with_token_rows(EMBEDDING if shares_rows else name, weight)
        return adapter.with_low_rank(name, weight)

    def fingerprint(self) -> str:
        parts = self._base.files.fingerprint(), self.adapter.fingerprint(), self.adapter.config.values
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def _merged_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """Merged weights need all of float32's bits, which the estimates of memory must know."""
        changes = {"dtype": "float32", "torch_dtype": None}
        if values.get("text_config"):
            return values | changes | {"text_config": self._merged_config(values["text_config"])}
        return values | changes | {"vocab_size": self._vocabulary}

    def _copy_of(self, name: str) -> str | None:
        """The adapter's tensor that takes the place of `name`. One wrapped copy serves both sides of a tie."""
        own = self.adapter.trained_copy(name) or self.adapter.wrapped_copy(name)
        if own or name not in _TOKEN_TABLES or not self._is_tied:
            return own
        return self.adapter.wrapped_copy(EMBEDDING) or self.adapter.wrapped_copy(HEAD)

    @cached_property
    def _vocabulary(self) -> int:
        """An adapter's config does not record that tokens were added. Only its copies of the tables show that."""
        for name in _TOKEN_TABLES:
            if copy := self.adapter.trained_copy(name) or self.adapter.wrapped_copy(name):
                return self.adapter.rows(copy)
        return self._base.config.decoder.vocabulary

    @cached_property
    def _base_head(self) -> str:
        return self._base.head_name

    @property
    def _is_tied(self) -> bool:
        return self._base_head == EMBEDDING
