"""Chat templates, rendered in a sandbox with the conventions of Transformers."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from ..errors import CheckpointError

Message = Mapping[str, Any]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """`variables` are the tokenizer's named tokens, such as `bos_token`."""
        self.source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = environment.from_string(source, dict(variables))
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template is not valid Jinja: {error}") from error
        names = environment.parse(source).find_all(jinja2.nodes.Name)
        self._arguments = ({name.name for name in names} | {"add_generation_prompt"}) - {"messages"}

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any], escape: Callable[[str], str]) -> str:
        """`escape` is applied to all text that the caller gave."""
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError("messages must be a non-empty list of {'role': ..., 'content': ...}")
        for name, value in arguments.items():
            honoured = value is None or (name, value) == ("enable_thinking", False)  # Such a model never thinks.
            if name not in self._arguments and not honoured:
                raise ValueError(f"this model's chat template takes no argument {name}")
        given = {name: value for name, value in arguments.items() if value is not None}
        given["messages"] = [_normalise(message, f"messages[{index}]") for index, message in enumerate(messages)]
        try:
            return self._template.render({"add_generation_prompt": True} | _map_text(given, escape))
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _normalise(message: Message, where: str) -> Message:
    """Make the content one string, however it was given."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{where} must be a mapping with a role")
    if not message["role"].isidentifier():
        raise ValueError(f"{where}.role must be one word, such as user, not {message['role']!r:.40}")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    elif isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where}.content must be text, or a list of {{'type': 'text', 'text': ...}} parts")
    return {**message, "role": message["role"].lower(), "content": content}  # A template may skip a role of User.


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
