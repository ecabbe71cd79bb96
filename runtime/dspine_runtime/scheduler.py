"""Who runs next, in which slot, on which pages. It handles integers only.

A page number names that page in both the target's pool and the drafter's, unless the drafter has `WindowPages`.
Slot 0 and page 0 are kept for padding.
"""

import heapq
import operator
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from .limits import Limits
from .pages import PagePool, extend_keys
from .request import Request
from .snapshots import Snapshots
from .windows import WindowPages

_WORTH_WAITING = 4  # Pages of a prompt that another request is about to fill.


@dataclass(eq=False)
class Seat:
    """A request's hold on a slot and its pages, from admission until it ends or is preempted."""

    request: Request
    slot: int
    known: list[int]  # The tokens to prefill: the prompt, and after a preemption the output so far.
    pages: list[int] = field(default_factory=list)
    mapped: int = 0  # Pages that the device's page table has.
    prefilled: int = 0  # Tokens whose prefill has been launched.
    published: int = 0  # Pages that have been offered to the prefix cache.
    in_flight: int = 0  # Launched passes that name this seat and have not been recorded.
    unconfirmed: int = 0  # The most tokens that those passes can emit.
    draft_pages: list[int] = field(default_factory=list)  # If they differ from `pages`.
    snapshot: int | None = None  # The recurrent state that it starts from.
    cuts: list[int] = field(default_factory=list)  # Where its prefill is still to pause for a snapshot.


class Chunk(NamedTuple):
    seat: Seat
    start: int
    end: int
    snapshot: int | None = None  # Where its recurrent state is then saved.

    @property
    def is_last(self) -> bool:
        return self.end == len(self.seat.known)


class Scheduler:
    """First come, first served. When pages run out, the newest request gives its own back and starts over later."""

    def __init__(self, limits: Limits, nodes: int) -> None:
        """`nodes` is the most rows that one request can have in a round."""
        self.limits, self._nodes = limits, nodes
        self.waiting: deque[Request] = deque()
        self.seats: list[Seat] = []
        self.free_slots = list(range(1, limits.max_batch_size + 1))
        self.pages = PagePool(limits.pages, limits.prefix_cache_tokens // limits.page_size)
        self.window = WindowPages(limits) if limits.window else None
        self._snapshots = Snapshots(limits) if limits.recurrent else None
        self._favoured = 0  # Steps in a row that have passed someone over.

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.seats)

    def decoding(self) -> list[Seat]:
        """The seats that another round could advance."""
        return [
            seat
            for seat in self.seats
            if seat.prefilled == len(seat.known)
            and not seat.request.finished
            and len(seat.request.tokens) + min(seat.unconfirmed, 1) < seat.request.max_tokens
        ]

    def reserve(self) -> bool:
        """Give each decoding seat the pages for one more round, however those in flight turn out. False if short."""
        return all(self._grow(seat, self._pages_for(seat.request, seat.unconfirmed)) for seat in self.decoding())

    def preempt(self) -> None:
        """Nothing may be in flight."""
        seat = self.seats[-1]
        self._vacate(seat)
        self.waiting.appendleft(seat.request)

    def admit(self) -> list[Seat]:
        admitted = []
        while self.waiting and (self.free_slots or self.waiting[0].finished):
            if not self.waiting[0].finished:
                if not (seat := self._seat(self.waiting[0])):
                    break
                self.seats.append(seat)
                admitted.append(seat)
            self.waiting.popleft()
        return admitted

    def take_turn(self) -> dict[Seat, None]:
        """The seats that this step may advance: those with priority, for as many steps, and then all."""
        urgent = [seat for seat in self.seats if seat.request.priority > self._favoured and not seat.request.finished]
        self._favoured = self._favoured + 1 if 0 < len(urgent) < len(self.seats) else 0
        return dict.fromkeys(urgent or self.seats)

    def take_chunks(self, seats: Iterable[Seat]) -> list[Chunk]:
        """The next prefill pass."""
        chunks, budget = [], self.limits.max_num_tokens
        for seat in seats:
            start, end = seat.prefilled, min(len(seat.known), seat.prefilled + budget, *seat.cuts)
            if start < end and not seat.request.finished:
                snapshot = None
                if self._snapshots and end in seat.cuts:
                    pages = seat.cuts.pop(0) // self.limits.page_size
                    snapshot = self._snapshots.take(seat.request.page_keys[pages - 1])
                chunks.append(Chunk(seat, start, end, snapshot))
                seat.prefilled, budget = end, budget - (end - start)
        return chunks

    def publish(self, seat: Seat) -> None:
        """Let others use the full pages that the host has confirmed. A prompt's count once it has given a token."""
        request = seat.request
        if request.length == len(seat.known) or request.error:
            return
        full = max(request.length - 1 - self.limits.lag, len(seat.known)) // self.limits.page_size
        if full > seat.published:
            keys = self._keys(request)[seat.published : full]
            for page, key in zip(seat.pages[seat.published :], keys):
                self.pages.publish(page, key)
            if self.window:
                self.window.publish(seat.draft_pages[seat.published :], keys)
            seat.published = full
        if self.window:
            self.window.slide(seat.draft_pages, request.length)

    def drop_ended(self) -> None:
        """Of those that wait. Otherwise they go only as they reach the head of the queue."""
        self.waiting = deque(request for request in self.waiting if not request.finished)

    def retire(self) -> None:
        """Free what finished requests hold, once no pass in flight names it."""
        for seat in [seat for seat in self.seats if seat.request.finished and not seat.in_flight]:
            self._vacate(seat)

    def _seat(self, request: Request) -> Seat | None:
        """None if it must wait. Its last token is always prefilled, for the logits."""
        keys = self._keys(request)[: (request.length - 1) // self.limits.page_size]
        matched, needed = self.pages.find(keys), self._pages_for(request, 1)
        count = self.window.reusable(keys[: len(matched)], request.length) if self.window else len(matched)
        count, snapshot = self._snapshots.latest(keys[:count]) if self._snapshots else (count, None)
        found = matched[:count]
        shared = sum(page not in self.pages.idle for page in found)
        if needed - shared + len(self.seats) > self.pages.available:  # Leave the others a page each to grow into.
            return None
        if self._should_wait(keys, count):
            return None
        self.pages.hold(found)
        known, reused = [*request.prompt, *request.tokens], len(found) * self.limits.page_size
        seat = Seat(request, heapq.heappop(self.free_slots), known, found, prefilled=reused, published=len(found))
        if self.window:
            seat.draft_pages = self.window.start(keys[:count], request.length)
        if self._snapshots:
            seat.snapshot, seat.cuts = snapshot, self._snapshots.cuts(count, len(matched), request.length)
        self._grow(seat, needed)
        request.cached_tokens = reused if request.cached_tokens is None else request.cached_tokens
        return seat

    def _should_wait(self, keys: list[bytes], reusable: int) -> bool:
        """Whether a request that is prefilling will soon leave many more of these pages. It is made to, if it can."""
        for seat in (seat for seat in self.seats if seat.request.length == len(seat.known)):
            common = sum(1 for _ in takewhile(bool, map(operator.eq, keys, seat.request.page_keys)))
            if self._snapshots:
                if self._snapshots.promise(seat.cuts, seat.prefilled, keys[:common], reusable):
                    return True
            elif common >= reusable + _WORTH_WAITING:
                return True
        return False

    def _keys(self, request: Request) -> list[bytes]:
        size = self.limits.page_size
        if self.limits.prefix_cache_tokens and len(request.page_keys) < request.length // size:
            extend_keys(request.page_keys, [*request.prompt, *request.tokens], size, request.params.cache_salt)
        return request.page_keys

    def _pages_for(self, request: Request, unconfirmed: int) -> int:
        cached = min(request.length + unconfirmed, len(request.prompt) + request.max_tokens) - 1
        return -(-min(cached + self._nodes, self.limits.capacity) // self.limits.page_size)

    def _grow(self, seat: Seat, pages: int) -> bool:
        missing = pages - len(seat.pages)
        if missing > self.pages.available:
            return False
        seat.pages += self.pages.take(missing)
        if self.window:
            self.window.grow(seat.draft_pages, len(seat.pages))
        return True

    def _vacate(self, seat: Seat) -> None:
        self.seats.remove(seat)
        heapq.heappush(self.free_slots, seat.slot)
        self.pages.release(seat.pages)
        if self.window:
            self.window.release(seat.draft_pages)
