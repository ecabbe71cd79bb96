"""Running a kernel on PyTorch's own OpenMP threads.

A second pool of threads would compete with those, which spin between operators. So each kernel is a C function that
OpenMP calls on every thread, with a pointer to one array of int64 arguments. The threads take tasks from a shared
counter until none is left, so a thread that the system has paused holds up at most one task.
"""

import contextlib
import ctypes
import hashlib
import struct
from array import array
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray, cfunc, types
from torch import Tensor

from .intrinsics import fetch_and_increment, inline

COUNTER, NUM_TOKENS, REQUESTS, OTHERS = range(4)
"""The places in the array of arguments. Kernels over requests or draft positions count those in `NUM_TOKENS`."""

_LEAST_PARALLEL_WORK = 1 << 15  # Waking other threads costs about as much as this many multiplications.

_TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
try:
    _parallel = _TORCH_LIBRARY.GOMP_parallel
    BARRIER = ctypes.cast(_TORCH_LIBRARY.GOMP_barrier, ctypes.c_void_p).value or 0
    """The address of the C function that waits for all the threads."""
except AttributeError as error:
    raise ImportError("this build of PyTorch has no OpenMP threads to run CPU kernels on") from error
_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
_parallel.restype = None


class Launch(NamedTuple):
    """One call of a kernel. `work` is roughly its number of multiplications."""

    function: int
    arguments: tuple[int, ...]
    work: int

    def run(self) -> None:
        shared = array("q", self.arguments)
        threads = torch.get_num_threads() if self.work >= _LEAST_PARALLEL_WORK else 1
        _parallel(self.function, shared.buffer_info()[0], threads, 0)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("launch_handler", default=Launch.run)


@contextlib.contextmanager
def intercept_launches(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Within this context, and on this thread, `handler` receives each launch in place of `Launch.run`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]


class Kernel:
    """Decorates a function of the array of arguments. It is compiled when it is first run, and cached on disk."""

    def __init__(self, function: Callable[[Any], None], variant: str = "") -> None:
        """`variant` tells apart the kernels that one factory makes."""
        # Numba notices a change only to a kernel's own file. With the digest, one to a helper compiles it again too.
        function.__qualname__ += f"_{variant}_{_sources_digest()}"
        self._function = function
        self._compiled: Any = None
        self._address = 0

    def run(self, *others: int, num_tokens: int, work_per_token: int, requests: int = 0) -> None:
        """The kernel finds `others` from entry `OTHERS` on. None of them may depend on the two counts."""
        handler = _handler.get()
        handler(self.prepare(*others, num_tokens=num_tokens, work_per_token=work_per_token, requests=requests))

    def prepare(self, *others: int, num_tokens: int, work_per_token: int, requests: int = 0) -> Launch:
        if not self._address:
            self._compile()
        return Launch(self._address, (0, num_tokens, requests, *others), work_per_token * num_tokens)

    def _compile(self) -> None:
        signature = types.void(types.CPointer(types.int64))
        try:
            compiled = cfunc(signature, cache=True, error_model="numpy")(self._function)
        except (RuntimeError, OSError):  # Numba found no folder for its cache, or could not write to it.
            compiled = cfunc(signature, error_model="numpy")(self._function)
        # If two threads compile at once, the first result is kept, since the other thread may be running it.
        if self._compiled is None:
            self._compiled = compiled
        self._address = self._compiled.address


def addresses(*tensors: Tensor | None) -> list[int]:
    """Turn tensors into a kernel's arguments. One that is left out has the address 0."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


@inline
def take_arguments(arguments: Any, count: int) -> Any:
    """The first `count` of a kernel's own arguments, for it to unpack."""
    return carray(arguments, OTHERS + count)[OTHERS:]


@inline
def next_task(arguments: Any) -> int:
    return fetch_and_increment(arguments)


@cache
def float_argument(value: float) -> int:
    """Encode a float as an argument, for `as_float` to decode."""
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


@inline
def as_float(argument: int) -> Any:
    return np.int32(argument).view(np.float32)
