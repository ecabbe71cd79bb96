"""Chat templates, rendered in a sandbox with the conventions of Transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from dspine_runtime.utils.errors import CheckpointError

from .messages import Message, arrangements, function_of, with_calls_apart, with_calls_as_text, with_function

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_GREETING = [{"role": "user", "content": "Hi"}]
# This label is put into trial messages to see whether a template shows them. Digits survive any filter on text.
_LABEL = "9027461853"
_LABELS = re.compile(f"{_LABEL}([0-9]+){_LABEL}")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A model's compiled Jinja template. It checks the template's arguments, and that no message is left out."""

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
        tree = environment.parse(source)
        self.names = {name.name for name in tree.find_all(jinja2.nodes.Name)}
        """The variables that the template mentions."""
        self._arguments = (self.names | {"add_generation_prompt"}) - {"messages"}
        self._literals = _literals(tree)
        role_comparisons = filter(_mentions_role, tree.find_all(jinja2.nodes.Compare))
        self.roles = {text for comparison in role_comparisons for text in _literals(comparison)}
        """The role names that the template tests for."""

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        """Render normalised messages. They are rearranged if the template would otherwise refuse or skip some."""
        arguments = self._check_arguments(arguments)
        refusals = []
        for arranged in arrangements(messages):
            try:
                return self._render_all(arranged, arguments)
            except ValueError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def text_after_answer(self) -> str:
        """Return what the template writes to end the assistant's turn."""
        answered = [*_GREETING, {"role": "assistant", "content": _LABEL}]
        return self._render(answered, {"add_generation_prompt": False}).partition(_LABEL)[2]

    def _render_all(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        """Render the messages, or raise ValueError if the template would leave one out.

        Templates skip what they do not know, so a trial with a label in each message shows what would be lost.
        """
        with_calls = {index for index, message in enumerate(messages) if "tool_calls" in message}
        if with_calls and self._hidden(messages, arguments, "tool_calls"):
            messages = with_calls_as_text(messages)
            with_calls = set()
        hidden = self._hidden(messages, arguments, "content")
        if hidden and with_calls.issuperset(hidden):
            messages = with_calls_apart(messages)
            hidden = self._hidden(messages, arguments, "content")
        if hidden:
            role = messages[hidden[0]]["role"]
            raise ValueError(f"this model's chat template leaves out messages[{hidden[0]}], whose role is {role:.40}")
        return self._render(messages, arguments)

    def _hidden(self, messages: Sequence[Message], arguments: Mapping[str, Any], field: str) -> list[int]:
        """Return the indices of the messages that have something in `field` which the template does not show."""
        label = _with_labelled_content if field == "content" else _with_labelled_calls
        labelled = [label(message, index) for index, message in enumerate(messages)]
        shown = set(_LABELS.findall(self._render(labelled, arguments)))
        return [index for index, message in enumerate(messages) if message.get(field) and str(index) not in shown]

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        try:
            return self._template.render({"add_generation_prompt": True, **arguments, "messages": messages})
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def _check_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments to render with. One that the template ignores is refused, unless it is a no-op."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if given.get("reasoning_effort") in EFFORTS:
            given = self._with_effort(given.pop("reasoning_effort"), given)
        for name, value in given.items():
            is_no_op = (name, value) in (("enable_thinking", False), ("tools", []))
            if name == "reasoning_effort" and name not in self._arguments:
                raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {value!r:.40}")
            if name not in self._arguments and not is_no_op:
                raise ValueError(f"this model's chat template takes no argument {name}")
        return given

    def _with_effort(self, effort: str, given: dict[str, Any]) -> dict[str, Any]:
        """Add the template's nearest setting to `effort`. A template may have levels, only a switch, or neither."""
        if "enable_thinking" in self._arguments:
            if effort == "none":
                return given | {"enable_thinking": False}
            given = {"enable_thinking": True} | given
        if not self._efforts:
            return given
        rank = EFFORTS.index
        nearest = min(self._efforts, key=lambda level: (abs(rank(level) - rank(effort)), -rank(level)))
        return given | {"reasoning_effort": nearest}

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels of effort that the template supports, found by comparing each with an invalid level."""
        if "reasoning_effort" not in self._arguments:
            return []

        def attempt(level: str) -> str | None:
            try:
                return self._render(_GREETING, {"enable_thinking": True, "reasoning_effort": level})
            except ValueError:
                return None

        nonsense = attempt(_LABEL)
        rendered = {level: attempt(level) for level in EFFORTS}
        accepted = {level: text for level, text in rendered.items() if text is not None}
        # The template's default level renders as an ignored one does. It is medium, or one that the template names.
        usual = {"medium", *self._literals}
        return [level for level, text in accepted.items() if text != nonsense or level in usual]


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _literals(node: jinja2.nodes.Node) -> set[str]:
    return {constant.value for constant in node.find_all(jinja2.nodes.Const) if isinstance(constant.value, str)}


def _mentions_role(node: jinja2.nodes.Node) -> bool:
    """Say whether an expression uses `message.role`, `message['role']` or a variable named `role`."""
    attributes = {access.attr for access in node.find_all(jinja2.nodes.Getattr)}
    variables = {variable.name for variable in node.find_all(jinja2.nodes.Name)}
    return "role" in attributes | variables | _literals(node)


def _with_labelled_content(message: Message, index: int) -> Message:
    return {**message, "content": f"{message['content']}{_label(index)}"} if message["content"] else message


def _with_labelled_calls(message: Message, index: int) -> Message:
    calls = [
        with_function(call, name=function_of(call)["name"] + _label(index)) for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _label(index: int) -> str:
    return f" {_LABEL}{index}{_LABEL}"
