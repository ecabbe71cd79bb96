"""Recording a sequence of CPU kernel launches and replaying it, as a CUDA graph does on a GPU.

For a small model, the Python around each operator takes a third as long as the kernels do. A replay skips it.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .intrinsics import call, longs
from .threads import BARRIER, COUNTER, NUM_TOKENS, REQUESTS, Kernel, Launch, intercept_launches, take_arguments

T = TypeVar("T")


class NotRecordable(Exception):
    """The work does something that a replay would leave out."""


class CpuGraph(Generic[T]):
    """A graph of nothing but CPU kernels. It owns their outputs' memory, and the caller must keep their inputs alive.

    One graph serves any number of tokens and requests up to those that it was recorded with, since every tensor has
    its tokens or requests on the first axis.
    """

    def __init__(self, work: Callable[[], T], num_tokens: int) -> None:
        """Record `work`, which handles `num_tokens` tokens, without running its kernels. Raises NotRecordable."""
        launches: list[Launch] = []
        self._memory = _ReusedMemory(on_operator=_refuse)
        with self._memory, intercept_launches(launches.append):
            self.result = work()
            """What `work` returned. Each replay fills the start of its tensors."""
        if any(launch.arguments[NUM_TOKENS] != num_tokens for launch in launches):
            raise NotRecordable("a kernel does not take each token once")
        self._launches = _LaunchSequence(launches)

    def replay(self, num_tokens: int, requests: int) -> None:
        self._launches.arguments[:, NUM_TOKENS] = num_tokens
        self._launches.arguments[:, REQUESTS] = requests
        self._launches.run()


class FixedShapeCpuGraph(Generic[T]):
    """A graph that may also have PyTorch operators, and whose tensors therefore keep their shapes."""

    def __init__(self, work: Callable[[], T]) -> None:
        """Run `work` and record it. It must not read a tensor's values into Python. Raises NotRecordable."""
        self._steps: list[Callable[[], object]] = []
        self._pending: list[Launch] = []
        self._memory = _ReusedMemory(on_operator=self._add_operator)
        with self._memory, intercept_launches(self._add_launch):
            self.result = work()
            """What `work` returned. Each replay fills its tensors."""
        self._end_sequence()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _add_launch(self, launch: Launch) -> None:
        self._pending.append(launch)
        launch.run()

    def _add_operator(self, operator: Any, compute: Callable[[], Any]) -> Tensor:
        result = compute()
        if operator._schema.is_mutable or not isinstance(result, Tensor):
            _refuse(operator)
        self._end_sequence()
        self._steps.append(lambda: result.copy_(compute()))
        return result

    def _end_sequence(self) -> None:
        if self._pending:
            self._steps.append(_LaunchSequence(self._pending).run)
            self._pending = []


def _refuse(operator: Any, *_: Any) -> NoReturn:
    raise NotRecordable(f"{operator} cannot be replayed")


class _LaunchSequence:
    """It owns a row of arguments for each launch. Rows are 64 bytes or more apart, so their counters share no line."""

    def __init__(self, launches: list[Launch]) -> None:
        width = 8 * math.ceil(max(len(launch.arguments) for launch in launches) / 8)
        self.arguments = np.zeros((len(launches), width), np.int64)
        for row, launch in zip(self.arguments, launches):
            row[: len(launch.arguments)] = launch.arguments
        self._functions = np.array([launch.function for launch in launches], np.int64)
        tables = self._functions.ctypes.data, self.arguments.ctypes.data, *self.arguments.shape
        work = sum(launch.work for launch in launches)
        self._launch = _run_in_order.prepare(*tables, BARRIER, num_tokens=1, work_per_token=work)

    def run(self) -> None:
        self._launch.run()


@Kernel
def _run_in_order(arguments: Any) -> None:
    """Every thread enters each kernel in turn, so a replay wakes the threads and releases the GIL only once."""
    functions, all_arguments, num_launches, width, barrier = take_arguments(arguments, 5)
    for launch in range(num_launches):
        call(longs(functions)[launch], all_arguments + 8 * launch * width)
        call(barrier, 0)
        longs(all_arguments)[launch * width + COUNTER] = 0


class _ReusedMemory(TorchDispatchMode):
    """Within this, new tensors take the memory of dead ones, so that a replay stays in the processor's cache.

    Any other PyTorch operator but a view is left to `on_operator`, which gets it and a function that runs it.
    """

    def __init__(self, on_operator: Callable[[Any, Callable[[], Any]], Tensor]) -> None:
        super().__init__()
        self._on_operator = on_operator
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
        compute = partial(operator, *arguments, **options)
        result = compute() if operator.is_view else None
        # Operators such as `reshape` count as views, but may copy.
        is_copy = isinstance(result, Tensor) and result.untyped_storage() is not arguments[0].untyped_storage()
        return result if operator.is_view and not is_copy else self._on_operator(operator, compute)

    def _allocate(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()  # PyTorch aligns it to a line.
        tensor = torch.frombuffer(buffer, dtype=dtype).view(shape)
        weakref.finalize(tensor.untyped_storage(), free.append, buffer).atexit = False
        return tensor
