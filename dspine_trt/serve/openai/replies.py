"""Sorting a reply's text, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
from typing import Any

from dspine_runtime.text.tokenizer import THINK_CLOSE, THINK_OPEN

from .tools import CALL_CLOSE, CALL_OPEN, Tools


class Reply:
    """However the text is cut into pieces, the deltas add up to the same. Space beside a marker belongs to it."""

    def __init__(self, reasoning: str, tools: Tools | None) -> None:
        """`reasoning` is from `Tokenizer.reasoning_after`."""
        self._state = {"open": self._reasoning, "possible": self._opening, "over": self._content}[reasoning]
        self._tools, self._text, self._after_marker, self._searched = tools, "", reasoning == "open", 0
        self._delta: dict[str, Any] = {}
        self.calls = 0

    def feed(self, text: str, *, last: bool) -> dict[str, Any]:
        """The delta: any of `reasoning_content`, `content` and `tool_calls`."""
        self._text += text
        while self._text:
            if self._after_marker:
                self._text = self._text.lstrip("\n")
                self._after_marker = not self._text
            if not self._state(last):
                break
        delta, self._delta = self._delta, {}
        return delta

    # Each state takes what it can of the text, and says whether it has handed over to another.

    def _opening(self, last: bool) -> bool:
        start = self._text.lstrip()
        if start.startswith(THINK_OPEN):
            self._state, self._text, self._after_marker = self._reasoning, start.removeprefix(THINK_OPEN), True
        elif last or not THINK_OPEN.startswith(start):
            self._state = self._content
        return self._state != self._opening

    def _reasoning(self, last: bool) -> bool:
        if found := self._emit_until(THINK_CLOSE, "reasoning_content", last):
            self._state, self._text, self._after_marker = self._content, self._text[len(THINK_CLOSE) :], True
        return found

    def _content(self, last: bool) -> bool:
        if not self._tools:
            self._emit("content", len(self._text))
        elif self._emit_until(CALL_OPEN, "content", last):
            self._state, self._searched = self._call, 0
        return self._state != self._content

    def _call(self, last: bool) -> bool:
        """A closing marker may lie inside a string. What never becomes a call is given as content."""
        while (end := self._text.find(CALL_CLOSE, self._searched)) >= 0:
            self._searched = end + 1
            try:
                call = json.loads(self._text[len(CALL_OPEN) : end], strict=False)
            except (ValueError, RecursionError) as error:
                if "Unterminated string" in str(error):
                    continue
                call = self._tools and self._tools.read_tagged(self._text[len(CALL_OPEN) : end])
            if self._emit_call(call):
                self._text, self._after_marker = self._text[end + len(CALL_CLOSE) :], True
            else:
                self._emit("content", end + len(CALL_CLOSE))
            self._state = self._content
            return True
        self._searched = max(self._searched, len(self._text) - len(CALL_CLOSE))
        self._emit("content", len(self._text) * last)
        return False

    def _emit_call(self, call: Any) -> bool:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return False
        if not self.calls or (self._tools and self._tools.several):
            arguments = call.get("arguments", {})
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            entry = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            self._delta.setdefault("tool_calls", []).append(
                entry | {"function": {"name": call["name"], "arguments": text}}
            )
            self.calls += 1
        return True

    def _emit_until(self, marker: str, field: str, last: bool) -> bool:
        """Up to `marker`, which then starts the text. Without one, what may yet begin it is held back."""
        if (at := self._text.find(marker)) >= 0:
            self._emit(field, len(self._text[:at].rstrip("\n")))
            self._text = self._text.lstrip("\n")
            return True
        begun = next(size for size in reversed(range(len(marker))) if self._text.endswith(marker[:size]))
        self._emit(field, len(self._text if last else self._text[: len(self._text) - begun].rstrip("\n")))
        return False

    def _emit(self, field: str, count: int) -> None:
        if count:
            self._delta[field], self._text = self._delta.get(field, "") + self._text[:count], self._text[count:]
