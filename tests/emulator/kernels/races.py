"""Conflicts between the programs of one launch, which a GPU runs in any order.

Two programs conflict if they write different values to one element, or if one reads an element that the other writes.
Programs may write the same value to an element, and each of them may then read it back. Programs may also
count their arrivals with an atomic, after which each may read what those that arrived earlier had written.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tests.emulator.faults import Race, Unsupported


class Access(NamedTuple):
    place: str
    buffer: Any
    offsets: np.ndarray
    owners: np.ndarray  # The program behind each offset, in one or more rows.
    bits: np.ndarray | None  # What was written, or None for a read.
    time: int  # The value of `Arrivals.clock` when it ran.

    def addresses(self):
        """Of each of `owners.ravel()`, in elements, so that overlapping arguments can be compared."""
        return self.for_each_owner(self.offsets + self.buffer.start // self.buffer.bits.itemsize)

    def for_each_owner(self, values):
        return values if self.owners.ndim == 1 else np.tile(values, len(self.owners))


class Arrivals:
    """For each program: the counter that it added to, what it found there, and when. Each may arrive once."""

    def __init__(self, programs):
        self.clock = 0
        self._counters = np.full(programs, -1)
        self._ranks = np.zeros(programs, int)
        self._barriers = np.zeros(programs, int)  # The time of its last barrier before it arrived.
        self._times = np.zeros(programs, int)

    def note_barrier(self, ids):
        self.clock += 1
        self._barriers[ids[self._counters[ids] < 0]] = self.clock

    def note_arrival(self, place, ids, counters, ranks):
        if (self._counters[ids] >= 0).any():
            raise Unsupported(f"{place}: a program may count its arrival only once")
        self.clock += 1
        self._counters[ids] = counters
        self._ranks[ids] = ranks
        self._times[ids] = self.clock

    def orders(self, writers, write_times, readers, read_time):
        """Whether each write is certain to be seen by the read of the same index."""
        same_counter = (self._counters[writers] == self._counters[readers]) & (self._counters[readers] >= 0)
        arrived_earlier = same_counter & (self._ranks[writers] < self._ranks[readers])
        return arrived_earlier & (write_times < self._barriers[writers]) & (read_time >= self._times[readers])


def check_races(accesses, grid, arrivals):
    """`accesses` are all of those to one stretch of memory, in the order in which they ran."""
    if math.prod(grid) == 1 or all(access.bits is None for access in accesses):
        return
    if len({access.buffer.bits.itemsize for access in accesses}) > 1:
        raise Unsupported(f"{accesses[0].place}: arguments overlap, and their elements differ in size")
    writes = _Writes([access for access in accesses if access.bits is not None], grid)
    writes.check_each_other()
    earlier_writes = 0
    for access in accesses:
        if access.bits is None:
            writes.check_read(access, earlier_writes, arrivals)
        else:
            earlier_writes += 1


class _Writes:
    """Every written lane, sorted by address."""

    def __init__(self, accesses, grid):
        self.accesses = accesses
        self.grid = grid
        addresses = np.concatenate([access.addresses() for access in accesses])
        self.order = addresses.argsort(kind="stable")
        self.addresses = addresses[self.order]
        self.owners = self._sorted([access.owners.ravel() for access in accesses])
        self.repeats = self.addresses[1:] == self.addresses[:-1]
        self.shared = self.addresses[1:][self.repeats & (self.owners[1:] != self.owners[:-1])]

    def check_each_other(self):
        if not len(self.shared):
            return
        bits = self._sorted([access.for_each_owner(access.bits) for access in self.accesses])
        changed = self.addresses[1:][self.repeats & (bits[1:] != bits[:-1])]
        contested = np.intersect1d(changed, self.shared)
        if len(contested):
            lane = self.addresses.searchsorted(contested[0])
            access = self.accesses[self._access_indices[lane]]
            self._fail(access, self.owners[lane], "writes", contested[0], "writes another value")

    def check_read(self, access, earlier_writes, arrivals):
        addresses = access.addresses()
        readers = access.owners.ravel()
        lanes = self.addresses.searchsorted(addresses).clip(max=len(self.addresses) - 1)
        has_other_writer = self.owners[lanes] != readers
        if len(self.shared):
            has_other_writer |= np.isin(addresses, self.shared)
        (suspects,) = ((self.addresses[lanes] == addresses) & has_other_writer).nonzero()
        if not len(suspects):
            return

        last_lanes = self.addresses.searchsorted(addresses[suspects], side="right") - 1
        write_times = np.array([write.time for write in self.accesses])[self._access_indices[last_lanes]]
        is_ordered = arrivals.orders(self.owners[last_lanes], write_times, readers[suspects], access.time)
        suspects = suspects[~is_ordered | np.isin(addresses[suspects], self.shared)]
        if not len(suspects):
            return

        # An address is known by its first lane, and a program's write to it by the pair of the two.
        programs = math.prod(self.grid)
        earlier = self._access_indices < earlier_writes
        own_writes = self.addresses.searchsorted(self.addresses[earlier]) * programs + self.owners[earlier]
        racing = suspects[~np.isin(lanes[suspects] * programs + readers[suspects], own_writes)]
        if len(racing):
            self._fail(access, readers[racing[0]], "reads", addresses[racing[0]], "writes")

    def _sorted(self, parts):
        return np.concatenate(parts)[self.order]

    @functools.cached_property
    def _access_indices(self):
        return self._sorted([np.full(access.owners.size, index) for index, access in enumerate(self.accesses)])

    def _fail(self, access, program, verb, address, other_verb):
        lane = np.flatnonzero((self.addresses == address) & (self.owners != program))[0]
        other = self.accesses[self._access_indices[lane]]
        offset = address - access.buffer.start // access.buffer.bits.itemsize
        raise Race(
            f"{access.place}: program {self._coordinates(program)} {verb} element {offset} of `{access.buffer.name}`, "
            f"where program {self._coordinates(self.owners[lane])} {other_verb} in {other.place}"
        )

    def _coordinates(self, program):
        return tuple(int(index) for index in np.unravel_index(program, self.grid, order="F"))
