"""A language model's checkpoint: its config, its tokenizer and the checks of its tensors."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from dspine_runtime.config.decoder import EMBEDDING, HEAD, DecoderConfig, Shapes
from dspine_runtime.config.defaults import with_defaults
from dspine_runtime.config.keys import check_target_keys
from dspine_runtime.config.quantization import read_quantization
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.models.generic.config import GenericConfig
from dspine_runtime.models.registry import ARCHITECTURES, model_class
from dspine_runtime.text.tokenizer import Tokenizer, find_file
from dspine_runtime.utils.json_config import Settings

from .files import ModelFiles
from .quantized import check_quantized


@dataclass(frozen=True)
class TargetConfig:
    """Everything that a language model's `config.json` decides."""

    model_class: type[CausalLM] | None  # It is None for a family that runs through Transformers' own modules.
    decoder: DecoderConfig
    tied: bool  # The LM head is the embedding.
    max_positions: int

    @classmethod
    def read(cls, config: Settings) -> "TargetConfig":
        names = config.get("architectures", list)
        if len(names) != 1:
            config.refuse("architectures", f"is {names}, but must name one model")
        if str(names[0]) not in ARCHITECTURES:
            generic = GenericConfig.read(config)
            return cls(None, generic, generic.tied, generic.max_positions)
        family = model_class(names[0])
        config.require("model_type", family.model_type)
        text = with_defaults(_text_settings(config), family.transformers_config)
        if not family.loads_quantized:
            config.forbid("quantization_config")
            text.forbid("quantization_config")
        decoder = family.read_config(text)
        if stored := read_quantization(config) or read_quantization(text):
            decoder = replace(decoder, quantization=stored.kind, stored=stored)
        check_target_keys(config, family.extra_keys)
        tied = any(section.get("tie_word_embeddings", bool, False) for section in (config, text))
        max_positions = max(text.positive("max_position_embeddings"), decoder.rope.extended_length)
        return cls(family, decoder, tied, max_positions)

    @property
    def table_names(self) -> tuple[str, str]:
        """The names of the embedding's tensor, and of an untied head's."""
        if isinstance(self.decoder, GenericConfig):
            return self.decoder.layouts[0].embedding, self.decoder.layouts[0].head
        return EMBEDDING, HEAD

    def tensor_shapes(self) -> Shapes:
        embedding, head = self.table_names
        shapes = self.decoder.tensor_shapes("model.")
        shapes[embedding] = self.decoder.vocabulary, self.decoder.hidden
        if not self.tied:
            shapes[head] = shapes[embedding]
        return shapes


class TargetCheckpoint:
    """A language model on disk. It owns the files, the configs and the tokenizer, and loads no weights itself."""

    def __init__(self, files: ModelFiles, chat_template: Path | None = None) -> None:
        self.files = files
        self.chat_template = chat_template  # This file takes the place of the model's own template.
        self.config = TargetConfig.read(files.config)
        self.generation = Settings.read(find_file(files.folders, "generation_config.json"), optional=True)
        sources = self.generation, files.config, _text_settings(files.config)
        self._declared_end_tokens = [token for source in sources for token in source.integers("eos_token_id", [])]
        # Only the source with the highest priority must be valid. Bad ids in the others are dropped.
        primary = next((source for source in sources if "eos_token_id" in source), files.config)
        if not all(self._is_token(token) for token in primary.integers("eos_token_id", [])):
            primary.refuse("eos_token_id", f"lies outside the vocabulary of {self.config.decoder.vocabulary}")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(*self.files.folders, template=self.chat_template)

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The end tokens of every file that declares any, since a fine-tune often updates only one of the files."""
        tokens = list(self._declared_end_tokens)
        if find_file(self.files.folders, "tokenizer.json").exists():
            tokens += self.tokenizer.end_tokens
        return tuple(dict.fromkeys(token for token in tokens if self._is_token(token)))

    def check_weights(self) -> None:
        config = self.config_as_stored()
        decoder = config.decoder
        required = config.tensor_shapes()
        embedding, head = config.table_names
        optional = {head: required[embedding]}
        if isinstance(decoder, GenericConfig):
            ignored = self.files.shapes_matching("|".join(decoder.ignored_tensors))
            self.files.check(required, {**ignored, **required, **optional})
            return
        for layer in range(decoder.layers):  # Old versions of Transformers saved the RoPE frequencies.
            optional[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = (decoder.head_dim // 2,)
        if decoder.stored:
            check_quantized(self.files, decoder.stored, required, optional)
        else:
            self.files.check(required, optional)

    @property
    def declared_dtype(self) -> torch.dtype:
        """The weights' dtype according to the config, which is known before they are downloaded."""
        sections = self.files.config, _text_settings(self.files.config)
        names = [section.values.get(key) for section in sections for key in ("dtype", "torch_dtype")]
        if "float16" in names:
            return torch.float16
        return torch.bfloat16 if "bfloat16" in names else torch.float32

    @property
    def embedding_name(self) -> str:
        return self.config_as_stored().table_names[0]

    @property
    def head_name(self) -> str:
        """The name of the LM head's tensor. As in Transformers, a tied model uses a stored head if that differs."""
        files = self.files
        embedding, head = self.config_as_stored().table_names
        is_shared = self.config.tied and (head not in files or files.tensor(head).equal(files.tensor(embedding)))
        return embedding if is_shared else head

    def config_as_stored(self) -> TargetConfig:
        """Only the tensors' names show whether experts are stacked, since each family is published both ways."""
        decoder = self.config.decoder
        if isinstance(decoder, GenericConfig):
            layout = max(decoder.layouts, key=lambda layout: sum(name in self.files for name in layout.shapes))
            return replace(self.config, decoder=replace(decoder, layouts=(layout,)))
        moe = self.config.decoder.moe
        if not moe or not moe.layers:
            return self.config
        stored = self.config.decoder.stored
        tensor_names = ("weight", stored.scale_name) if stored else ("weight",)
        unstacked = [f"mlp.experts.0.gate_proj.{name}" for name in tensor_names]
        other_layout = unstacked if moe.stacked else [moe.stacked_gate_up]
        if not any(f"model.layers.{moe.layers[0]}.{name}" in self.files for name in other_layout):
            return self.config
        return replace(self.config, decoder=replace(self.config.decoder, moe=replace(moe, stacked=not moe.stacked)))

    def _is_token(self, token: int) -> bool:
        return 0 <= token < self.config.decoder.vocabulary


def _text_settings(config: Settings) -> Settings:
    """A multimodal checkpoint keeps its language model's settings in `text_config`."""
    return config.section("text_config") if "text_config" in config else config
