"""Tools as a request gives them, and the grammar that holds a model to calling them in Qwen's format."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dspine_runtime.text.grammar import json_rule

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*)", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The template writes earlier calls so.


@dataclass(frozen=True)
class Tools:
    functions: Sequence[dict[str, Any]]  # Those that may be called.
    required: bool
    several: bool

    @classmethod
    def read(cls, tools: Any, choice: Any, parallel: bool) -> "Tools | None":
        """None if no call is wanted."""
        if not isinstance(tools or [], list):
            raise ValueError("tools must be a list")
        functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(tools or [])]
        match choice:
            case None | "auto" | "none":
                return cls(functions, False, parallel) if functions and choice != "none" else None
            case "required" if functions:
                return cls(functions, True, parallel)
            case {"type": "function", "function": {"name": name}} if any(x["name"] == name for x in functions):
                return cls([function for function in functions if function["name"] == name], True, False)
        raise ValueError(f"tool_choice must be none, auto, or with tools required or one of them, not {choice!r:.80}")

    def read_tagged(self, text: str) -> dict[str, Any] | None:
        """A call as Qwen3.5 and later write it, with a tag for the function and one for each parameter."""
        if not (call := _FUNCTION.fullmatch(text)):
            return None
        schema = next((x.get("parameters") or {} for x in self.functions if x["name"] == call[1]), {})
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        arguments = {}
        for piece in call[2].split("</parameter>")[:-1]:
            if not (parameter := _PARAMETER.fullmatch(piece)):
                return None
            name, value = parameter[1], parameter[2].removeprefix("\n").removesuffix("\n")
            arguments[name] = _typed(value, properties.get(name))
        return {"name": call[1], "arguments": arguments} if not call[2].rpartition("</parameter>")[2].strip() else None

    def grammar(self, literal: Callable[[str], str], answer: Any) -> str | None:
        """`answer` is the JSON schema of a reply that calls nothing, if it has one. None leaves the model free."""
        if not (self.required or answer is not None or any(function.get("strict") for function in self.functions)):
            return None
        opening, rules = literal(CALL_OPEN), []
        for index, function in enumerate(self.functions):
            start = json.dumps(f'{{"name": {json.dumps(function["name"])}, "arguments": ')
            schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
            rules += [f'f{index}: {start} a{index} "}}"', f"a{index}: {json_rule(schema)}"]
        calls = f'call ("\\n" {opening} call)*' if self.several else "call"
        if self.required:
            start = f"{opening} {calls}"
        elif answer is not None:
            start = f"{opening} {calls} | answer\nanswer: {json_rule(answer)}"
        else:
            lazy = "[lazy]" * opening.startswith('"')
            start = f"TEXT | before {calls}\nbefore{lazy}: TEXT {opening}\nTEXT: /(.|\\n)*/"
        choices = " | ".join(f"f{index}" for index in range(len(self.functions)))
        return "\n".join((f"start: {start}", f'call: "\\n" ({choices}) "\\n" {literal(CALL_CLOSE)}', *rules))


def _function(tool: Any, where: str) -> dict[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if name:
            if isinstance(function.get("parameters") or {}, dict):
                return function
    raise ValueError(f"{where} must have type function, and a function with a name and a JSON schema as parameters")


def _typed(text: str, schema: Any) -> Any:
    """Strings are written bare, so only the schema tells 7 from "7"."""
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kinds = _kinds(schema)
    return value if "string" not in kinds or (value is None and "null" in kinds) else text


def _kinds(schema: Any) -> list[Any]:
    """A parameter that the tool does not describe is text."""
    match schema:
        case {"type": list(kinds)}:
            return kinds
        case {"type": kind}:
            return [kind]
        case {"enum": list(values)}:
            return ["string" if isinstance(x, str) else "null" if x is None else "other" for x in values]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [kind for option in options for kind in _kinds(option)]
    return [] if isinstance(schema, dict) else ["string"]
