"""Noticing on the host that a request is repeating earlier text, so that n-gram drafts are worth a round."""

from array import array
from weakref import WeakKeyDictionary

from dspine_runtime.core.running_request import RunningRequest

MATCH_TOKENS = 3  # After a shorter match, an n-gram draft is seldom accepted.
_TOKEN_BYTES = array("i").itemsize


class RepetitionWatcher:
    """It keeps each running request's tokens as bytes, which Python searches in microseconds."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[RunningRequest, bytearray] = WeakKeyDictionary()

    def is_repeating(self, running: RunningRequest) -> bool:
        """Whether the request's latest tokens also occur earlier in its prompt or its output."""
        request = running.request
        if running not in self._texts:
            self._texts[running] = bytearray(array("i", request.prompt))
        text = self._texts[running]
        num_known = len(text) // _TOKEN_BYTES - len(request.prompt)
        text += array("i", request.tokens[num_known:])
        suffix = text[-MATCH_TOKENS * _TOKEN_BYTES :]
        return text.find(suffix, 0, len(text) - _TOKEN_BYTES) >= 0
