"""Recording a sequence of CPU kernel launches and replaying it, as a CUDA graph does on a GPU.

For a small model, the Python around each operator takes a third as long as the kernels do. A replay skips it.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .intrinsics import call, longs
from .threads import BARRIER, COUNTER, NUM_TOKENS, REQUESTS, Kernel, Launch, recording_launches, take_arguments

T = TypeVar("T")


class NotRecordable(Exception):
    """The work does something besides launching CPU kernels on all of its tokens."""


class CpuGraph(Generic[T]):
    """It owns the launches' arguments and the memory of their outputs. The caller must keep their inputs alive.

    One graph serves any number of tokens and requests up to those that it was recorded with, since every tensor has
    its tokens or requests on the first axis.
    """

    def __init__(self, work: Callable[[], T], num_tokens: int) -> None:
        """Record `work`, which handles `num_tokens` tokens, without running its kernels. Raises NotRecordable."""
        self._memory = _ReusedMemory()
        with self._memory, recording_launches() as launches:
            self.result = work()
            """What `work` returned. Each replay fills the start of its tensors."""
        if any(launch.arguments[NUM_TOKENS] != num_tokens for launch in launches):
            raise NotRecordable("a kernel does not take each token once")
        self._arguments = _as_matrix(launches)
        self._functions = np.array([launch.function for launch in launches], np.int64)
        self._work_per_token = sum(launch.work_per_token for launch in launches)

    def replay(self, num_tokens: int, requests: int) -> None:
        self._arguments[:, COUNTER] = 0
        self._arguments[:, NUM_TOKENS] = num_tokens
        self._arguments[:, REQUESTS] = requests
        tables = self._functions.ctypes.data, self._arguments.ctypes.data, *self._arguments.shape
        _run_in_order.run(*tables, BARRIER, num_tokens=num_tokens, work_per_token=self._work_per_token)


@Kernel
def _run_in_order(arguments: Any) -> None:
    """Every thread enters each kernel in turn, so a replay wakes the threads and releases the GIL only once."""
    functions, all_arguments, num_launches, width, barrier = take_arguments(arguments, 5)
    for launch in range(num_launches):
        call(longs(functions)[launch], all_arguments + 8 * launch * width)
        call(barrier, 0)


class _ReusedMemory(TorchDispatchMode):
    """Within this, new tensors take the memory of dead ones, so that a replay stays in the processor's cache.

    Any other PyTorch operator but a view is refused, since a replay would leave it out.
    """

    def __init__(self) -> None:
        super().__init__()
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # By size in bytes.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled within this mode. PyTorch's default would import Dynamo and Triton, which is slow."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operator is torch.ops.aten.new_empty.default:
            like, shape = arguments
            return self._allocate(shape, options.get("dtype") or like.dtype)
        if not operator.is_view:
            raise NotRecordable(f"{operator} is not a CPU kernel")
        result = operator(*arguments, **options)
        if isinstance(result, Tensor) and result.untyped_storage() is not arguments[0].untyped_storage():
            raise NotRecordable(f"{operator} made a copy")
        return result

    def _allocate(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()  # PyTorch aligns it to a line.
        tensor = torch.frombuffer(buffer, dtype=dtype).view(shape)
        weakref.finalize(tensor.untyped_storage(), free.append, buffer).atexit = False
        return tensor


def _as_matrix(launches: list[Launch]) -> np.ndarray:
    """One row of arguments for each launch. Rows start 64 bytes apart or more, so their counters share no line."""
    width = 8 * math.ceil(max(len(launch.arguments) for launch in launches) / 8)
    matrix = np.zeros((len(launches), width), np.int64)
    for row, launch in zip(matrix, launches):
        row[: len(launch.arguments)] = launch.arguments
    return matrix
