"""Loads and stores, each checked against the tensor that its pointer came from.

A pointer counts elements from its argument's origin, and the origins lie so far apart that the pointer names its
argument even when it is far out of bounds. Running from one tensor into its neighbour is therefore caught too.
"""

import ctypes
import math

import numpy as np

from tests.emulator.faults import OutOfBounds, Race, Unsupported

from .operations import as_bits
from .races import Access, Arrivals, check_races

SPACING = 1 << 48
_ANY_LENGTH = ctypes.c_char * (1 << 46)


class Buffer:
    """The memory from a tensor's first element to its last, as unsigned integers of the elements' size."""

    def __init__(self, name, tensor, itemsize):
        self.name = name
        self.start = tensor.data_ptr()
        count = tensor.numel()
        if count and not tensor.is_contiguous():
            count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        if not self.start:  # It has no storage, so every access is out of bounds.
            count = 0
        self.end = self.start + count * itemsize
        self.bits = np.frombuffer(_ANY_LENGTH.from_address(self.start or 1), f"u{itemsize}", count)
        self.accesses = None  # Where a race is possible, a list that all buffers over this memory share.


class Memory:
    """The tensors of one launch, by their arguments' indices."""

    def __init__(self, grid, launched_early):
        """A kernel that is `launched_early` overlaps the one before it, until each program has waited for that."""
        self.grid = grid
        self.arrivals = Arrivals(math.prod(grid))
        self.prefetches = set()
        self.elements_read = None
        """If this is set to a dictionary, it gains for each argument the number of elements that each program reads."""
        self._must_wait = np.full(math.prod(grid), launched_early)
        self.buffers = {}
        self.loads = set()
        self.stores = set()
        self._logs = []

    def add(self, index, name, tensor, dtype):
        """Returns the pointer to its first element."""
        self.buffers[index] = Buffer(name, tensor, dtype.itemsize)
        return np.array([index * SPACING], np.int64)

    def watch(self, writable):
        """Record the accesses to these arguments, and to any that share memory with them."""
        groups = []
        end = 0
        for index, buffer in sorted(self.buffers.items(), key=lambda item: item[1].start):
            if buffer.start >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, buffer.end)
        for group in groups:
            if any(index in writable for index in group):
                self._logs.append([])
                for index in group:
                    self.buffers[index].accesses = self._logs[-1]

    def check_races(self):
        for accesses in self._logs:
            check_races(accesses, self.grid, self.arrivals)

    def note_wait(self, ids):
        self._must_wait[ids] = False

    def check_waited(self, place, verb, ids=slice(None)):
        if self._must_wait[ids].any():
            raise Race(f"{place} {verb} before it has waited for the kernel before it")

    def prefetch(self, place, lanes, size):
        """A prefetch of `size` bytes changes no value, so it may come before the wait."""
        for index, _, offsets in self._resolve(place, "prefetches", lanes.pointers):
            buffer = self.buffers[index]
            addresses = buffer.start + offsets * buffer.bits.itemsize
            if size % 16 or (addresses % 16).any() or addresses.max() + size > buffer.end:
                raise OutOfBounds(f"{place} prefetches bytes that are not aligned, or not all in `{buffer.name}`")
            self.prefetches.add(index)

    def count_arrivals(self, place, ids, pointers):
        """Each program adds 1 to its counter, in no particular order. Returns what each found there."""
        self.check_waited(place, "counts", ids)
        ((index, _, offsets),) = self._resolve(place, "counts in", np.broadcast_to(pointers, ids.shape))
        counters = self.buffers[index].bits
        found = np.empty(len(ids), np.int32)
        for row in np.random.default_rng(len(ids)).permutation(len(ids)):
            found[row] = counters[offsets[row]]
            counters[offsets[row]] += 1
        self.arrivals.note_arrival(place, ids, offsets, found)
        return found

    def read(self, place, lanes):
        self.check_waited(place, "reads", lanes.ids)
        parts = self._resolve(place, "reads", lanes.pointers)
        bits = np.empty(len(lanes.pointers), self.buffers[parts[0][0]].bits.dtype)
        for index, chosen, offsets in parts:
            buffer = self.buffers[index]
            self.loads.add(index)
            bits[chosen] = buffer.bits.take(offsets)
            if buffer.accesses is not None:
                owners = lanes.owners()[..., chosen]
                buffer.accesses.append(Access(place, buffer, offsets, owners, None, self.arrivals.clock))
            if self.elements_read is not None:
                counts = np.bincount(lanes.owners()[..., chosen].ravel(), minlength=len(self._must_wait))
                self.elements_read[buffer.name] = self.elements_read.get(buffer.name, 0) + counts
        return bits

    def write(self, place, lanes, bits):
        self.check_waited(place, "writes", lanes.ids)
        for index, chosen, offsets in self._resolve(place, "writes", lanes.pointers):
            buffer = self.buffers[index]
            self.stores.add(index)
            buffer.bits[offsets] = bits[chosen]
            owners = lanes.owners()[..., chosen]
            buffer.accesses.append(Access(place, buffer, offsets, owners, bits[chosen], self.arrivals.clock))
            lost = offsets[buffer.bits.take(offsets) != bits[chosen]]
            if len(lost):
                raise Race(f"{place} writes different values to element {lost[0]} of `{buffer.name}` at once")

    def _resolve(self, place, verb, pointers):
        """For each argument that is pointed into: its index, which of the pointers, and their offsets in it."""
        index = (pointers.item(0) + SPACING // 2) // SPACING
        offsets = pointers - index * SPACING
        if index in self.buffers and as_bits(offsets).max() < len(self.buffers[index].bits):
            return [(index, slice(None), offsets)]

        indices = (pointers + SPACING // 2) // SPACING
        parts = []
        for index in np.unique(indices).tolist():
            if index not in self.buffers:
                raise OutOfBounds(f"{place} {verb} far outside all of its arguments")
            buffer = self.buffers[index]
            chosen = indices == index
            offsets = pointers[chosen] - index * SPACING
            outside = offsets[as_bits(offsets) >= len(buffer.bits)]
            if len(outside):
                raise OutOfBounds(
                    f"{place} {verb} element {outside[0]} of `{buffer.name}`, which has {len(buffer.bits)}"
                )
            parts.append((index, chosen, offsets))
        return parts


def poison(dtype):
    """What a masked load gives where it names no other value: NaN, or an integer that makes a poor index."""
    if dtype.kind == "i":
        return np.array(np.iinfo(dtype).min // 3 * 2, dtype)
    return np.array(np.nan, dtype)


class Lanes:
    """The lanes of one load or store that its mask leaves on, in a row."""

    def __init__(self, programs, pointers, mask, *others):
        self.ids = programs.ids
        if mask is not None and np.count_nonzero(mask) == mask.size:
            mask = None
        operands = (pointers, *others) if mask is None else (pointers, mask, *others)
        self.shape = np.broadcast(*operands).shape
        self.mask = None if mask is None else self._spread(mask)
        self.pointers = self.take(pointers)

    def take(self, value):
        value = self._spread(value)
        return value.ravel() if self.mask is None else value[self.mask]

    def owners(self):
        """The program of each lane. If all programs have the same lanes, there is a row for each program."""
        rows = self.shape[0]
        if rows < len(self.ids):
            return np.broadcast_to(self.ids[:, None], (len(self.ids), len(self.pointers)))
        if self.mask is None:
            return self.ids.repeat(len(self.pointers) // rows)
        return self.ids.repeat(self.mask.reshape(rows, -1).sum(1))

    def _spread(self, value):
        if value.shape == self.shape:
            return value
        full = np.empty(self.shape, value.dtype)
        full[...] = value
        return full


def _load(operation):
    dtype = operation.types[0].dtype
    undefined = poison(dtype)

    def run(programs, pointers, mask=None, other=undefined):
        lanes = Lanes(programs, pointers, mask, other)
        if lanes.mask is None:
            return programs.memory.read(operation.place, lanes).view(dtype).reshape(lanes.shape)
        values = np.empty(lanes.shape, dtype)
        bits = as_bits(values)
        bits[...] = as_bits(other)
        if len(lanes.pointers):
            bits[lanes.mask] = programs.memory.read(operation.place, lanes)
        return values

    return run


def _store(operation):
    def run(programs, pointers, values, mask=None):
        lanes = Lanes(programs, pointers, mask, values)
        if len(lanes.pointers):
            programs.memory.write(operation.place, lanes, lanes.take(as_bits(values)))

    return run


def _atomic(operation):
    if not operation.text.strip().startswith("add, acq_rel, gpu") or operation.types[0].shape:
        raise Unsupported(f"{operation.place}: {operation.name} is emulated only as a count of arrivals")

    def run(programs, pointer, amount, mask):
        if not (amount == 1).all() or not mask.all():
            raise Unsupported(f"{operation.place}: a count of arrivals must add 1")
        return programs.memory.count_arrivals(operation.place, programs.ids, pointer)

    return run


def _assembly(operation):
    if "cp.async.bulk.prefetch.L2.global" not in operation.text:
        raise Unsupported(f"{operation.place}: a prefetch is the only inline assembly that is emulated")

    def run(programs, pointers, size):
        programs.memory.prefetch(operation.place, Lanes(programs, pointers, None), size.item())
        return size

    return run


ACCESSES = {"tt.atomic_rmw": _atomic, "tt.elementwise_inline_asm": _assembly, "tt.load": _load, "tt.store": _store}
