"""A model's tokenizer and chat template."""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.utils.errors import CheckpointError
from dspine_runtime.utils.json_config import Settings

from .chat_template import ChatTemplate
from .detokenizer import OutputFormat
from .messages import Arguments, Message, normalise
from .reply import Reasoning
from .segments import CALL_CLOSE, CALL_OPEN, MARKERS, THINK_CLOSE, THINK_OPEN
from .template_files import find_template, read_template
from .tool_calls import Schemas, read_schemas


class ChatPrompt(list[int]):
    """A conversation's token ids. What is generated from them is read as the assistant's reply."""

    def __init__(self, tokens: Iterable[int], tools: Schemas | None = None) -> None:
        super().__init__(tokens)
        self.tools = tools


class Tokenizer:
    """Encodes prompts and conversations, and decodes tokens. It owns a model's `tokenizer.json` and its chat template.

    A control token, such as `<|im_start|>`, structures a conversation and is never shown. A marker, such as `<think>`,
    divides a reply and is part of its text.
    """

    def __init__(self, *folders: Path, template: Path | None = None) -> None:
        """Each file comes from the first of `folders` that has it. `template` outranks any template of theirs."""
        self._folders = folders
        self._given_template = template
        self.folder = find_file(folders, "tokenizer.json").parent
        self._tokenizer = self._open()
        self._settings = Settings.read(find_file(folders, "tokenizer_config.json"), optional=True)
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: index for index, token in added.items() if token.special}
        self._hidden = {index for text, index in self._controls.items() if text not in MARKERS}
        self.markers = [token.content for index, token in added.items() if index not in self._hidden]
        """Added tokens that have text. Markers such as `<think>` are among them, even if flagged as special."""
        self._marker_tokens = {text: token for text in MARKERS if (token := self._id_of(text)) is not None}
        self._special = {token: text for text, token in (self._controls | self._marker_tokens).items()}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        if template and "messages" not in self._template.names:  # This also refuses a broken file before its first use.
            raise CheckpointError(f"{template} is not a chat template, since it never reads messages")

    def __len__(self) -> int:
        return self._size

    @property
    def has_template(self) -> bool:
        return self._template_file is not None

    @cached_property
    def identity(self) -> str:
        """A hash of the vocabulary. It is equal for two tokenizers if each id stands for the same piece in both."""
        return hashlib.sha256(ascii(sorted(self._tokenizer.get_vocab().items())).encode()).hexdigest()

    @cached_property
    def end_tokens(self) -> list[int]:
        """The end tokens that the config names, and the control token with which the template ends an answer."""
        names = [named.get(key) for named in self._named_tokens for key in ("eos_token", "eot_token")]
        with contextlib.suppress(ValueError):  # A missing or broken template must not prevent raw prompts.
            ending = self._control.match(self._template.text_after_answer().lstrip())
            if ending and ending[0] not in MARKERS:
                names.append(ending[0])
        return [token for name in names if name and (token := self._id_of(name)) is not None]

    def encode(self, text: str, limit: int) -> list[int]:
        """Encode a raw prompt, in which control tokens may be spelled out.

        Text that is certain to exceed `limit` tokens is refused without being tokenized.
        """
        self._check(text, limit)
        encoding = self._tokenizer.encode_batch_fast([text])[0]  # Unlike `encode`, this lets other threads run.
        tokens = encoding.ids
        # The tokenizer adds a BOS token even if the text already begins with one.
        has_two_bos = encoding.special_tokens_mask[:2] == [1, 0] and tokens[0] == tokens[1]
        return tokens[1:] if has_two_bos else tokens

    def encode_chat(self, messages: Sequence[Message], arguments: Mapping[str, Any], limit: int) -> list[int]:
        """Render a conversation with the chat template, and encode it as a `ChatPrompt`.

        Only the template can write control tokens. One that the caller spells out is replaced by its id between two
        random marks while the template runs, and is then encoded as plain text.
        """
        if isinstance(messages, list | tuple) and len(messages) > limit:
            raise ValueError(f"the conversation has {len(messages)} messages, too many for the limit of {limit} tokens")
        tools = read_schemas(arguments["tools"]) if arguments.get("tools") else None
        mark = secrets.token_hex(8)

        def escape(value: Any, keep: Sequence[str] = ()) -> Any:
            def hide(match: re.Match[str]) -> str:
                return match[0] if match[0] in keep else f"{mark}{self._controls[match[0]]}{mark}"

            return _map_text(value, lambda text: self._control.sub(hide, text))

        try:
            # The assistant's earlier replies hold real markers, so those are not escaped.
            escaped = [
                escape(message, MARKERS if message["role"] == "assistant" else ())
                for message in normalise(messages, self._template.roles)
            ]
            rendered = self._template.render(escaped, escape(arguments))
        except RecursionError:
            raise ValueError("the messages or the template's arguments are too deeply nested") from None
        return ChatPrompt(self._encode_escaped(rendered, mark, limit), tools)

    def first_token(self, text: str) -> int:
        return self._tokenizer.encode(text, add_special_tokens=False).ids[0]

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, without any control tokens."""
        shown = [token for token in tokens if token not in self._hidden]
        return self._tokenizer.decode(shown, skip_special_tokens=False)

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """Say where `prompt` leaves the model's reasoning.

        A template may open the reasoning itself, close it at once to turn it off, or leave the choice to the model.
        """
        tail = self._tokenizer.decode(prompt[-16:], skip_special_tokens=False).rstrip()
        if tail.endswith(THINK_OPEN):
            return "open"
        reasons = self.has_template and THINK_CLOSE in self._template.source
        return "possible" if reasons and not tail.endswith(THINK_CLOSE) else "over"

    def output_format(self, prompt: Sequence[int], params: SamplingParams) -> OutputFormat:
        """Say how to parse the output that follows `prompt`. After a `ChatPrompt`, it is parsed as a reply."""
        special_stops = [
            stop for stop in params.stop or () if self._control.search(stop) or any(text in stop for text in MARKERS)
        ]
        if not isinstance(prompt, ChatPrompt):
            return OutputFormat(self._special, special_stops)

        reasoning = self.reasoning_after(prompt)
        if reasoning == "over" and THINK_OPEN in self._marker_tokens:
            # A model may reason without being told to, and its dedicated token for that is unambiguous.
            reasoning = "possible"
        expected = [THINK_OPEN, THINK_CLOSE] if reasoning != "over" else []
        if prompt.tools is not None:
            expected += [CALL_OPEN, CALL_CLOSE]
        guided = params.guided_decoding
        is_exact = bool(guided and (guided.regex or guided.choice))  # A leading space is then part of the match.
        return OutputFormat(
            self._special,
            special_stops,
            continues_prompt=is_exact,
            reasoning=reasoning,
            tools=prompt.tools,
            spelled_markers=[text for text in expected if text not in self._marker_tokens],
            prefix_space="" if is_exact else self._prefix_space,
        )

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def _encode_escaped(self, rendered: str, mark: str, limit: int) -> list[int]:
        """Encode a rendered template. A token's id between two copies of `mark` is encoded as that token's spelling."""

        def restore(text: str) -> str:
            return re.sub(f"{mark}(\\d+){mark}", lambda match: str(self._tokenizer.id_to_token(int(match[1]))), text)

        self._check(restore(rendered), limit)
        if mark not in rendered:
            return self._tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids
        tokens = []
        for index, part in enumerate(self._control.split(rendered)):
            if index % 2:  # `split` puts the control tokens that it matched at the odd indices.
                tokens.append(self._controls[part])
            else:
                tokens += self._plain_text_tokenizer.encode(restore(part), add_special_tokens=False).ids
        return tokens

    def _id_of(self, text: str) -> int | None:
        return self._tokenizer.token_to_id(text)

    def _open(self) -> tokenizers.Tokenizer:
        path = self.folder / "tokenizer.json"
        try:
            tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # The library raises a plain Exception.
            raise CheckpointError(f"cannot read {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _check(self, text: str, limit: int) -> None:
        # The first comparison saves most prompts the cost of finding the longest token.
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
    def _prefix_space(self) -> str:
        """A space, if the decoder drops one from the start of a text."""
        word = self._tokenizer.encode(" a", add_special_tokens=False).ids
        return " " if self.decode(word) == "a" and self.decode(word * 2) == "a a" else ""

    @cached_property
    def _named_tokens(self) -> list[dict[str, str]]:
        """The tokens such as `bos_token` that each of two files names. The second file outranks the first."""
        token_map = Settings.read(find_file(self._folders, "special_tokens_map.json"), optional=True)
        return [_read_named_tokens(settings) for settings in (token_map, self._settings)]

    @cached_property
    def _plain_text_tokenizer(self) -> tokenizers.Tokenizer:
        """A second tokenizer, which encodes the spelling of a control token as ordinary text."""
        tokenizer = self._open()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _template_file(self) -> Path | None:
        return self._given_template or find_template(self._folders)

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_file is None:
            raise CheckpointError(f"{self.folder} has no chat template; give it a raw prompt, or set chat_template")
        source = read_template(self._template_file)
        older, newer = self._named_tokens
        try:
            return ChatTemplate(source, older | newer)
        except CheckpointError as error:
            raise CheckpointError(f"{self._template_file}: {error}") from error


def find_file(folders: Sequence[Path], name: str) -> Path:
    """Return the file in the first folder that has it, or else the path that it would have in the last."""
    return next((folder / name for folder in folders if (folder / name).exists()), folders[-1] / name)


def _read_named_tokens(settings: Settings) -> dict[str, str]:
    extra = settings.values.get("extra_special_tokens")
    entries = settings.values | (extra if isinstance(extra, dict) else {})
    spellings = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
    return {name: text for name, text in spellings.items() if name.endswith("_token") and isinstance(text, str)}


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in a nested value, including the keys of mappings."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        changed = {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
        return Arguments(changed) if isinstance(value, Arguments) else changed
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
