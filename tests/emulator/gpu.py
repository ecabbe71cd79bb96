"""An emulated GPU, on which code that asks for `device="cuda"` runs unchanged.

Triton kernels run as the compiler's IR (`kernels/`), and PyTorch's operators as their CPU code (`operators.py`), in
memory from a model of the caching allocator (`allocator.py`). Graphs are recorded without running, and are replayed at
the addresses that they saw (`device.py`). Reading past a tensor, a race between programs or between streams, and a
replay over freed memory each raise an `EmulatorFault`. Memory that was never written holds NaN.

It shows logic, and never speed. It runs nothing of cuBLAS, Inductor, TensorRT or `ptxas`.
"""

import contextlib
import functools
import gc

import pytest
import torch

from dspine_plugins.kernels import synchronization
from dspine_plugins.operator import OPERATORS

from . import device_guard, kernels, operators, torch_cuda
from .device import Device
from .tensors import host_view

_cards = []


@contextlib.contextmanager
def emulated_gpu(memory=4 << 30, *, computes=True):
    """Give this process a new card of `memory` bytes. With `computes` off, only shapes and memory are followed."""
    _install()
    card = Device(memory, computes)
    _cards.append(card)
    with pytest.MonkeyPatch.context() as patch:
        for owner, values in torch_cuda.replacements(card).items():
            for name, value in values.items():
                patch.setattr(owner, name, value)
        # Dynamo traces and guards for real, but Inductor could generate no code for this card.
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
        for operator in OPERATORS.values():
            patch.setattr(operator, "fallback", None)
        try:
            yield card
        finally:
            if card.counts["graphs"]:  # An engine was started. It has cycles, and Dynamo holds on to its drafter.
                torch.compiler.reset()
                gc.collect()
            synchronization.counters_of_stream.cache_clear()
            card.allocator.empty_cache()
            _cards.remove(card)


@functools.cache
def _install():
    device_guard.register()
    operators.register(_current_card)
    kernels.install(_launch, lambda: _current_card().stream)


def _current_card():
    if not _cards:
        raise RuntimeError("there is no GPU outside `emulated_gpu`")
    return _cards[-1]


def _launch(kernel, grid, arguments):
    card = _current_card()
    tensors = {index: value for index, value in enumerate(arguments) if isinstance(value, torch.Tensor)}
    if not all(tensor.is_cuda for tensor in tensors.values()):
        raise ValueError(f"a pointer argument of {kernel.name} cannot be accessed from Triton (cpu tensor?)")
    on_host = [host_view(value) if index in tensors else value for index, value in enumerate(arguments)]
    card.counts["launches"] += 1
    written = [tensors[index] for index in kernel.writable]
    card.submit(kernel.name, functools.partial(kernel.run, grid, on_host), [*tensors.values()], written)
