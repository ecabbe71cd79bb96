"""The emulated card: it takes work on streams, and either does it or records it in a graph."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from .allocator import Allocator
from .faults import EmulatorFault
from .ordering import Access, Ordering
from .tensors import device_tensor, extent

DEFAULT_STREAM = 0

# Events need some clock, and a repeatable one keeps tests repeatable. It predicts nothing about a card.
_LAUNCH_SECONDS = 2e-6
_BYTES_A_SECOND = 3e12


class StaleAddress(EmulatorFault):
    """A graph is replayed after a tensor that it uses was freed."""


@dataclass(eq=False)
class Recording:
    """The work of one CUDA graph."""

    pool: object
    steps: list = field(default_factory=list)
    accesses: set = field(default_factory=set)
    borrowed: set = field(default_factory=set)  # The blocks that it uses outside its pool.
    seconds: float = 0
    error: str | None = None


class Device:
    """With `computes` off, it only keeps account of shapes and memory, so that models of any size fit."""

    def __init__(self, memory, computes):
        self.allocator = Allocator(memory)
        self.ordering = Ordering()
        self.computes = computes
        self.captures = {}  # By stream, the recording that is under way.
        self.counts = Counter()  # Of graphs captured, replays, kernel launches, and waits of the host.
        self.seconds = 0.0
        self.lost = None  # A message, after an error that ends a CUDA context.
        self._current = threading.local()
        self._lock = threading.RLock()

    @property
    def stream(self):
        """Each thread has its own current stream."""
        return getattr(self._current, "stream", DEFAULT_STREAM)

    @stream.setter
    def stream(self, stream):
        self._current.stream = stream

    @property
    def recording(self):
        return self.captures.get(self.stream)

    @property
    def runs_now(self):
        return self.computes and self.recording is None

    def allocate(self, size):
        recording = self.recording
        return self.allocator.allocate(size, self.stream, recording.pool if recording else None)

    def new_like(self, model):
        """A device tensor with the shape, strides and dtype of a dense tensor."""
        return device_tensor(self.allocate(model.nbytes), model.shape, model.stride(), model.dtype)

    def submit(self, name, work, reads=(), writes=(), on_arrival=None):
        """Queue `work` on the current stream. It must hold host views only, and `reads` and `writes` are tensors."""
        self._check_alive()
        self.counts[f"work {name}"] += 1
        accesses = [Access(*extent(tensor), False) for tensor in reads]
        accesses += [Access(*extent(tensor), True) for tensor in writes]
        seconds = _LAUNCH_SECONDS + sum(access.end - access.first for access in accesses) / _BYTES_A_SECOND
        if recording := self.recording:
            self._record(recording, work, accesses, [*reads, *writes], seconds)
        else:
            self._run(name, [work], accesses, seconds, on_arrival)

    def replay(self, recording):
        self._check_alive()
        self.allocator.collect()
        for block in recording.borrowed:
            if not block.in_use:
                raise StaleAddress(f"a graph uses the {block.size} bytes at {block.address:#x}, which were freed")
        self.counts["replays"] += 1
        self._run("a graph", recording.steps, recording.accesses, recording.seconds)

    def synchronize(self, what, clock=None):
        """The host waits for the work in `clock`, or for the current stream."""
        self.forbid_in_capture(what)
        self._check_alive()
        self.counts["waits"] += 1
        with self._lock:
            self.ordering.host_waits(self.ordering.clock(self.stream) if clock is None else clock)

    def synchronize_all(self):
        self.forbid_in_capture("torch.cuda.synchronize")
        self._check_alive()
        with self._lock:
            self.ordering.host_waits_for_all()

    def forbid_in_capture(self, what):
        """As on a card, this is an ordinary error, and it spoils the capture."""
        if recording := self.recording:
            recording.error = f"CUDA error: operation not permitted when stream is capturing: {what}"
            raise RuntimeError(recording.error)

    def _check_alive(self):
        if self.lost:
            raise RuntimeError(f"CUDA error: {self.lost}")

    def _record(self, recording, work, accesses, tensors, seconds):
        recording.steps.append(work)
        recording.accesses.update(accesses)
        recording.seconds += seconds
        for tensor in tensors:
            block = self.allocator.blocks.get(tensor.untyped_storage().data_ptr())
            if block and block.segment.pool is None:
                recording.borrowed.add(block)

    def _run(self, name, steps, accesses, seconds, on_arrival=None):
        with self._lock:
            self.ordering.submit(self.stream, name, accesses, on_arrival)
            self.seconds += seconds
            if self.computes:
                for step in steps:
                    step()
