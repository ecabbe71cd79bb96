"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT = 8
_MAX_PENDING = 64


class Segment(NamedTuple):
    text: str
    drafted: bool  # Whether the token that completed this text was an accepted draft.


class TextStream:
    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.segments: list[Segment] = []
        """The text that is safe to show. It only grows."""
        self._decode, self._stops = decode, stops
        # New tokens are decoded behind some old ones, because a tokenizer may drop the space that starts a text.
        tails = (list(prompt[-count:]) for count in range(1, _MAX_CONTEXT + 1))
        self._window = next((tail for tail in tails if decode(tail)[:1] not in ("", _BROKEN)), [])
        self._old = len(self._window)
        self._taken = len(decode(self._window).rstrip(_BROKEN))  # Characters of the window that were handed on.
        self._held: list[Segment] = []  # May be the start of a stop string.

    def push(self, token: int, drafted: bool, *, may_stop: bool = True) -> str | None:
        """Add a token, and return the stop string that it completes, if any. The stream has then ended."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN) if len(self._window) - self._old < _MAX_PENDING else text
        piece, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if whole == text and piece:
            self._window = self._window[self._old :]
            self._old, self._taken = len(self._window), len(self._decode(self._window))
        elif whole == text and len(self._window) > _MAX_CONTEXT:  # A run of tokens that have no text.
            self._window.pop()
        self._held.append(Segment(piece, drafted))

        held = "".join(segment.text for segment in self._held)
        found = [(at + len(stop), at, stop) for stop in self._stops if may_stop and (at := held.find(stop)) >= 0]
        if found:
            _, at, stop = min(found)
            self._release(at)
            self._held, self._window = [], []
            return stop
        self._release(next((at for at in range(len(held)) if self._may_start_stop(held[at:])), len(held)))
        return None

    def finish(self) -> None:
        """Release what was held back."""
        self._held.append(Segment(self._decode(self._window)[self._taken :], False))
        self.segments += [segment for segment in self._held if segment.text]
        self._held, self._window = [], []

    def _may_start_stop(self, text: str) -> bool:
        return any(len(text) < len(stop) and stop.startswith(text) for stop in self._stops)

    def _release(self, count: int) -> None:
        held = []
        for text, drafted in self._held:
            if text[:count]:
                self.segments.append(Segment(text[:count], drafted))
            if text[count:]:
                held.append(Segment(text[count:], drafted))
            count = max(count - len(text), 0)
        self._held = held
