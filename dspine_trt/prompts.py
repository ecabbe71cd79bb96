"""Prompts to check and measure with: a few built in, or a user's file."""

import json
from pathlib import Path
from typing import Any

from dspine_runtime.errors import check_integer
from dspine_runtime.text.template import Message

Conversation = list[Message]


def _asked(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


BUILT_IN = [
    _asked(text)
    for text in (
        "A baker fills 14 trays with 12 rolls each and sells all but 9 rolls. How many does she sell? Show your steps.",
        "A train covers 150 km in 2 hours and then 90 km in 1 hour. What is its average speed? Show your steps.",
        "Write a Python function that returns the two most common words in a text.",
        "Write a Python class for a stack with push, pop and peek, and show how to use it.",
        "Explain why the sky is blue to a child of ten.",
        "Write a short, polite email that moves Thursday's meeting to next week.",
    )
]


def choose_prompts(file: str | None, limit: int | None) -> list[Conversation]:
    conversations = read_prompts(Path(file)) if file else BUILT_IN
    return conversations if limit is None else conversations[: check_integer("limit", limit)]


def read_prompts(path: Path) -> list[Conversation]:
    """Each line is a prompt. If the first is a JSON object, each is one, with `turns`, `messages` or `prompt`."""
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise ValueError(f"{path} holds no prompts")
    if any("\0" in line for _, line in numbered):
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    if path.suffix.lower() not in (".jsonl", ".json") and not numbered[0][1].startswith("{"):
        return [_asked(line) for _, line in numbered]
    return [_parse(line, f"{path}, line {number}") for number, line in numbered]


def _parse(line: str, where: str) -> Conversation:
    try:
        row: Any = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}: each line must be one JSON object ({error.msg} at column {error.colno})") from None
    match row:
        case {"messages": [{"role": str()}, *_] as messages}:
            while len(messages) > 1 and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
                messages.pop()  # The answer is the model's to give.
            return messages
        case {"turns": [str(text), *_]} | {"prompt": str(text)} if text.strip():
            return _asked(text)
    raise ValueError(
        f"{where}: expected turns (a list of text), messages (a list of roles and contents) or prompt (text)"
    )
