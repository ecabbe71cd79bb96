"""Reading a user's data file one record at a time, each with the place to name in an error."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SPACE = re.compile(r"\s*")


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Lines of text, JSON Lines, or the items of one JSON array. Only the array is held in memory."""
    lines = _lines(path)
    number, line = first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not number:
        raise ValueError(f"{path}, line 1: the file is empty")
    is_json = path.suffix.lower() in (".jsonl", ".json") or line.lstrip().startswith("{")
    if re.match(r"\s*\[\s*([{\]]|$)", line):
        yield from _items(path, "\n" * (number - 1) + line + "".join(rest for _, rest in lines))
        return
    for number, line in itertools.chain([first], lines):
        where, text = f"{path}, line {number}", line.strip()
        try:
            if text:
                yield where, json.loads(text) if is_json else {"prompt": text}
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}"
            raise ValueError(f"{where}: each line must be one JSON object ({problem})") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.expanduser().open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError(f"{path}, line {number} is not UTF-8 text; save the file as UTF-8")
            yield number, line


def _items(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    decoder, start, at, line = json.JSONDecoder(), 0, skip(0), 1
    try:
        while not start or text.startswith(",", at):
            line, start = line + text.count("\n", start, skip(at + 1)), skip(at + 1)
            item, end = decoder.raw_decode(text, start)
            yield f"{path}, line {line}", item
            at = skip(end)
        if text[at:].rstrip() != "]":
            raise json.JSONDecodeError("Expecting ',' or a final ']'", text, at)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ValueError(f"{path}, line {error.lineno}: expected an array of JSON objects ({problem})") from None
