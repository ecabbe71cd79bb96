"""Recurrent states kept for the prefix cache. A hybrid's cached pages serve only up to one of these."""

from collections.abc import Sequence

from .limits import Limits
from .pages import PagePool

SPACING = 16  # A snapshot costs a prefill pass, so it must save at least this many pages.
_TAIL = 8  # A prompt's last tokens open the answer, and a template may write them otherwise in the next turn.


class Snapshots:
    def __init__(self, limits: Limits) -> None:
        self._pool, self._limits = PagePool(limits.snapshots, limits.snapshots), limits

    def latest(self, keys: Sequence[bytes]) -> tuple[int, int | None]:
        """The most pages that a snapshot covers, and that snapshot."""
        for count in range(len(keys), 0, -1):
            if found := self._pool.find(keys[count - 1 : count]):
                self._pool.hold(found)
                self._pool.release(found)
                return count, found[0]
        return 0, None

    def cuts(self, reused: int, shared: int, length: int) -> list[int]:
        """After how many tokens to take one: where a prompt parts from those before it, and near its end.

        `reused` and `shared` count the pages that it skips, and those that it has in common with an earlier prompt.
        """
        cuts, size = [reused], self._limits.page_size
        for pages in (shared, (length - 1 - _TAIL) // size):
            if self._limits.snapshots and pages - cuts[-1] >= SPACING:
                cuts.append(pages)
        return [pages * size for pages in cuts[1:]]

    def take(self, key: bytes) -> int | None:
        """Where to save the state, unless it is kept already. It must be written before anything queued later."""
        if self._pool.find([key]):
            return None
        taken = self._pool.take(1)
        self._pool.publish(taken[0], key)
        self._pool.release(taken)
        return taken[0]
