"""A model's tokenizer and chat template."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import tokenizers

from ..checkpoints.settings import Settings
from ..errors import CheckpointError
from .template import ChatTemplate, Message

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = self._open()
        self._settings = Settings.read(folder / "tokenizer_config.json", optional=True)
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: index for index, token in added.items() if token.special}
        self.markers = [token.content for token in added.values() if not token.special]
        """Added tokens that have text, such as `<think>`."""
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __len__(self) -> int:
        return self._size

    @property
    def has_template(self) -> bool:
        return (self._folder / "chat_template.jinja").exists() or "chat_template" in self._settings

    @cached_property
    def identity(self) -> str:
        """The same for two tokenizers if each id stands for the same piece in both."""
        return hashlib.sha256(ascii(sorted(self._tokenizer.get_vocab().items())).encode()).hexdigest()

    def encode(self, text: str, limit: int) -> list[int]:
        """A raw prompt, in which control tokens may be spelled out. Text that must exceed `limit` is not tokenized."""
        self._check(text, limit)
        return self._tokenizer.encode_batch_fast([text])[0].ids  # Unlike `encode`, this lets other threads run.

    def encode_chat(self, messages: Sequence[Message], arguments: Mapping[str, Any], limit: int) -> list[int]:
        """Only the template can write control tokens. One that the caller spells out stays text."""
        mark = secrets.token_hex(8)

        def escape(text: str) -> str:
            return self._control.sub(lambda match: f"{mark}{self._controls[match[0]]}{mark}", text)

        def restore(text: str) -> str:
            return re.sub(f"{mark}(\\d+){mark}", lambda match: str(self._tokenizer.id_to_token(int(match[1]))), text)

        rendered = self._template.render(messages, arguments, escape)
        self._check(restore(rendered), limit)
        if mark not in rendered:
            return self._tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids
        tokens = []
        for index, part in enumerate(self._control.split(rendered)):
            is_control = index % 2
            tokens += (
                [self._controls[part]] if is_control else self._literal.encode(restore(part), None, False, False).ids
            )
        return tokens

    def first_token(self, text: str) -> int:
        return self._tokenizer.encode(text, add_special_tokens=False).ids[0]

    def decode(self, tokens: Sequence[int]) -> str:
        """Control tokens have no text."""
        return self._tokenizer.decode(tokens)

    def reasoning_after(self, prompt: Sequence[int]) -> Literal["open", "possible", "over"]:
        """A template may open the reasoning itself, close it at once to turn it off, or leave it to the model."""
        tail = self.decode(prompt[-16:]).rstrip()
        if tail.endswith(THINK_OPEN):
            return "open"
        reasons = self.has_template and THINK_CLOSE in self._template.source
        return "possible" if reasons and not tail.endswith(THINK_CLOSE) else "over"

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def _open(self) -> tokenizers.Tokenizer:
        path = self._folder / "tokenizer.json"
        try:
            tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise CheckpointError(f"cannot read {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _check(self, text: str, limit: int) -> None:
        if len(text) > 4 * limit and len(text) > limit * self._longest_token:
            raise ValueError(f"the prompt has {len(text)} characters, too many for the limit of {limit} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: a lone surrogate at character {error.start}") from None

    @cached_property
    def _size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        tokenizer = self._open()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        path, source = self._folder / "chat_template.jinja", self._settings.values.get("chat_template")
        if path.exists():
            try:
                source = path.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError as error:
                raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error
        elif isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not isinstance(source, str):
            raise CheckpointError(f"{self._folder} has no chat template; give it a raw prompt instead")
        named = Settings.read(self._folder / "special_tokens_map.json", optional=True).values | self._settings.values
        tokens = {name: token for name, token in named.items() if name.endswith("_token") and token}
        return ChatTemplate(source, {name: t["content"] if isinstance(t, dict) else t for name, t in tokens.items()})
