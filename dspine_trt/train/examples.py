"""Conversations as tokens, and the user's files of them, checked in full before any work starts."""

import hashlib
import itertools
import tempfile
import zlib
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dspine_runtime.text.tokenizer import Tokenizer

from ..prompts import Conversation, parse_conversation, parse_prompt
from ..records import read_records


class Example(NamedTuple):
    tokens: np.ndarray  # int32
    answer: np.ndarray  # bool: the tokens that a drafter learns to predict. With none, this is a prompt to answer.

    @classmethod
    def of(cls, prompt: Sequence[int], answer: Sequence[int] = ()) -> "Example":
        return cls(np.array([*prompt, *answer], np.int32), np.arange(len(prompt) + len(answer)) >= len(prompt))

    @property
    def prompt(self) -> list[int]:
        """All that comes before the first answer."""
        return self.tokens[: self.answer.argmax() if self.answer.any() else None].tolist()

    @property
    def key(self) -> int:
        """The same for all with one prompt."""
        return zlib.crc32(np.array(self.prompt, np.int64).tobytes())


class Encoder:
    """A model with no chat template continues text instead of answering it."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], limit: int) -> None:
        self.tokenizer, self.end_tokens, self.limit = tokenizer, end_tokens, limit

    def prompt(self, messages: Conversation, **arguments: Any) -> list[int]:
        if self.tokenizer.has_template or len(messages) > 1 or not isinstance(messages[0].get("content"), str):
            return self.tokenizer.encode_chat(messages, arguments, self.limit)
        return self.tokenizer.encode(messages[0]["content"], self.limit)

    def opening(self, words: str) -> list[int]:
        """A user's turn, cut off after its first `words`."""
        first, second = (self.prompt([{"role": "user", "content": f"{words} {end}".lstrip()}]) for end in "AZ")
        return _shared(first, second) or [*self.end_tokens, 0][:1]

    def conversation(self, messages: Conversation, **arguments: Any) -> Example:
        """Each answer runs from where the template would have the model begin, up to an end token."""
        example = Example.of(
            self.tokenizer.encode_chat(messages, arguments | {"add_generation_prompt": False}, self.limit)
        )
        self.check_length(example)
        tokens, ends = example.tokens.tolist(), np.flatnonzero(np.isin(example.tokens, [*self.end_tokens]))
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                start = len(_shared(tokens, self.prompt(messages[:turn], **arguments)))
                example.answer[start : min(ends[ends >= start], default=len(tokens)) + 1] = True
        return example

    def check_template(self, thinking: bool | None) -> None:
        """Fail at once if the target cannot be asked this way."""
        if thinking and not self.tokenizer.has_template:
            raise ValueError("thinking needs a chat template, and the target has none")
        self.check_length(Example.of(self.prompt([{"role": "user", "content": "Hi"}], enable_thinking=thinking)))

    def check_length(self, example: Example) -> None:
        if len(example.tokens) >= self.limit:
            count = len(example.tokens)
            raise ValueError(f"{count} tokens are too many for max_seq_len ({self.limit}); shorten it, or raise that")


def _shared(first: list[int], second: list[int]) -> list[int]:
    """What both begin with."""
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))]


class OwnExamples:
    """The user's prompts and conversations, in a fixed random order. Their tokens wait in a temporary file."""

    def __init__(
        self, encoder: Encoder, prompts: Sequence[Path], conversations: Sequence[Path], thinking: bool | None
    ) -> None:
        self._encoder, self._thinking = encoder, thinking
        self._spool, self._offsets = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        self._digest, self._prompts = hashlib.sha256(), set[int]()
        for paths, parse in ((prompts, parse_prompt), (conversations, parse_conversation)):
            for path in paths:
                self._read(path, parse)
        self._order = np.random.default_rng(0).permutation(len(self._offsets) - 1)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Example:
        start, end = self._offsets[self._order[index] : self._order[index] + 2]
        self._spool.seek(start)
        tokens, answer = np.frombuffer(self._spool.read(end - start), np.int32).reshape(2, -1)
        return Example(tokens.copy(), answer > 0)

    @property
    def digest(self) -> str:
        """Of the tokens, so a file may move or be saved another way."""
        return self._digest.hexdigest()[:32]

    @property
    def varied(self) -> bool:
        """Whether there are two different prompts."""
        return len(self._prompts) > 1

    def close(self) -> None:
        self._spool.close()

    def _read(self, path: Path, parse: Callable[[Any, str], Conversation]) -> None:
        for where, record in read_records(path):
            messages, tools = parse(record, where), record.get("tools")
            arguments = {
                "tools": tools if isinstance(tools, list) and tools else None,
                "enable_thinking": self._thinking,
            }
            try:
                if not any(message.get("content") or message.get("tool_calls") for message in messages):
                    raise ValueError("every message is empty")
                if any(message["role"] == "assistant" for message in messages[1:]) and parse is parse_conversation:
                    example = self._encoder.conversation(messages, **arguments)
                    if not (example.answer[:-1] & example.answer[1:]).any():
                        raise ValueError("the assistant says nothing")
                else:
                    self._encoder.check_length(example := Example.of(self._encoder.prompt(messages, **arguments)))
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            data = np.array(example, np.int32).tobytes()
            self._digest.update(data)
            if len(self._prompts) < 2:
                self._prompts.add(example.key)
            self._offsets.append(self._offsets[-1] + self._spool.write(data))
