"""Queues of device work, and the way that results return without holding up the next pass."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_on_host: ContextVar[Callable[[Callable[[], object]], object]] = ContextVar("on_host", default=operator.call)


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def submit(self, work: Callable[[], object]) -> None:
        """Queue `work`, which may run later, so it must not read anything that the host goes on to change."""

    def record(self) -> Event: ...

    def wait(self, event: Any) -> None: ...


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)

    def submit(self, work: Callable[[], object]) -> None:
        with torch.cuda.stream(self.stream):
            work()

    def record(self) -> Event:
        return self.stream.record_event()

    def wait(self, event: Any) -> None:
        self.stream.wait_event(event)


class InlineStream:
    """The CPU: work is done as it is submitted."""

    def submit(self, work: Callable[[], object]) -> None:
        work()

    def record(self) -> Event:
        return self

    def wait(self, event: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Mailboxes:
    """A pass's report is staged on the compute stream, then copied to pinned memory on the transfer stream.

    A mailbox is reused only after the host has emptied it, so the compute stream never has to wait for a copy.
    """

    def __init__(self, compute: Stream, transfer: Stream, device: torch.device, count: int, size: int) -> None:
        self._compute, self._transfer = compute, transfer
        staged = torch.zeros(count, size, dtype=torch.int32, device=device)
        self._free = list(zip(staged, torch.zeros(count, size, dtype=torch.int32, pin_memory=staged.is_cuda)))

    def send(self, run: Callable[[], Tensor], rows: int, width: int) -> Callable[[], np.ndarray]:
        """Queue `run`. Returns a function, to be called once, that waits for its [rows, width] result."""
        mailbox = self._free.pop()
        staged, landed = (buffer[: rows * width].view(rows, width) for buffer in mailbox)
        self._compute.submit(lambda: staged.copy_(run()[:rows]))
        self._transfer.wait(self._compute.record())
        self._transfer.submit(lambda: landed.copy_(staged, non_blocking=True))
        arrived = self._transfer.record()

        def receive() -> np.ndarray:
            arrived.synchronize()
            result = landed.numpy().copy()
            self._free.append(mailbox)
            return result

        return receive


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """For set-up work that cannot use the default stream. All else is done before it starts, and it is done at exit."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        yield
    torch.cuda.synchronize(device)


def on_host(step: Callable[[], object]) -> None:
    """Do `step` here, each time. Under `capture`, that ends one graph and begins another."""
    _on_host.get()(step)


def capture(run: Callable[[], T], device: torch.device, memory: Any = None) -> Callable[[], T]:
    """`run` as CUDA graphs on the current stream, in the pool `memory`. Each replay fills the same result."""
    if device.type != "cuda":
        return run
    run()  # Compiles the kernels and sets up the engines, which cannot be done during capture.
    steps: list[Callable[[], object]] = []
    memory = memory or torch.cuda.graph_pool_handle()
    with contextlib.ExitStack() as capturing:

        def begin_after(step: Callable[[], object] | None) -> None:
            capturing.close()
            graph = torch.cuda.CUDAGraph()
            steps.extend((step, graph.replay) if step else (graph.replay,))
            stream = torch.cuda.current_stream()
            capturing.enter_context(torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"))
            capturing.callback(_on_host.reset, _on_host.set(begin_after))

        begin_after(None)
        result = run()

    def replay() -> T:
        for step in steps:
            step()
        return result

    return replay
