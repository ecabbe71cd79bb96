"""The drafter's graphs as TensorRT engines."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspine_plugins.tensorrt.library import TensorRT
from dspine_runtime.models.drafters.block import REQUEST_INPUTS
from dspine_runtime.spec_decode.block_drafter import Backend
from dspine_runtime.utils.errors import BuildError

from .runtime_cache import RuntimeCache


class TrtEngine:
    """Runs one TensorRT engine on the current CUDA stream. It owns the execution contexts and their buffers.

    A CUDA graph freezes an execution context's shapes and addresses. So each shape gets a context that is bound once,
    and all contexts share one scratch area and one set of buffers. The first `copied` inputs change from call to call,
    and are copied into those buffers. The other inputs are large and never move, so they are read in place.
    """

    def __init__(self, library: TensorRT, path: Path, device: torch.device, copied: int) -> None:
        self._library = library
        self._device = device
        self._copied = copied
        # Attributes are freed in this order, and the contexts must go before all that they were made from.
        self._contexts: dict[tuple[Any, ...], tuple[Any, list[Tensor], list[Tensor]]] = {}
        plan = path.read_bytes()
        self._engine = library.load_engine(plan)
        if self._engine is None:
            raise BuildError(f"{library.name} could not load {path.name}: {library.take_errors()}")
        self._options = library.context_options(self._engine)
        self._runtime_cache = RuntimeCache(library, self._options, plan, device)
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._inputs = [n for n in names if self._engine.get_tensor_mode(n) == library.api.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._scratch = torch.empty(self._engine.device_memory_size_v2, dtype=torch.uint8, device=device)
        largest = {name: self._engine.get_tensor_profile_shape(name, 0)[2] for name in self._inputs[:copied]}
        first = largest[self._inputs[0]]
        self.max_batch = first[0]
        for name in self._outputs:  # A dynamic axis of an output is no longer than the same axis of the first input.
            sizes = enumerate(self._engine.get_tensor_shape(name))
            largest[name] = [first[axis] if size < 0 else size for axis, size in sizes]
        self._buffers = {
            name: torch.zeros(
                tuple(shape), dtype=library.torch_dtype(self._engine.get_tensor_dtype(name)), device=device
            )
            for name, shape in largest.items()
        }

    def run(self, inputs: tuple[Tensor, ...], batch: int) -> tuple[Tensor, ...]:
        """Run with the first axis padded to `batch`. The padding holds stale values, whose results are dropped."""
        copied = inputs[: self._copied]
        resident = inputs[self._copied :]
        key = (batch, *(tensor.shape[1:] for tensor in copied), *((t.data_ptr(), t.shape) for t in resident))
        is_new = key not in self._contexts
        if is_new:
            self._contexts[key] = self._bind([(batch, *tensor.shape[1:]) for tensor in copied], resident)
        context, buffers, outputs = self._contexts[key]
        for buffer, tensor in zip(buffers, copied):
            buffer[: len(tensor)] = tensor
        stream = torch.cuda.current_stream(self._device).cuda_stream
        if not context.execute_async_v3(stream):
            raise BuildError(f"{self._library.name} could not run an engine: {self._library.take_errors()}")
        if is_new:  # A context's first run compiles kernels. That run is never inside a CUDA graph capture.
            self._runtime_cache.save()
        return tuple(output[: len(inputs[0])] for output in outputs)

    def _bind(
        self, shapes: list[tuple[int, ...]], resident: tuple[Tensor, ...]
    ) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Return a new execution context, and its views of the copied inputs and of the outputs."""
        context = self._engine.create_execution_context(self._options)
        if context is None:
            raise BuildError(f"{self._library.name} could not set up an engine: {self._library.take_errors()}")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        buffers = [self._view(name, shape) for name, shape in zip(self._inputs, shapes)]
        for name, tensor in zip(self._inputs, (*buffers, *resident), strict=True):
            if not (
                context.set_input_shape(name, tuple(tensor.shape))
                and context.set_tensor_address(name, tensor.data_ptr())
            ):
                raise BuildError(f"an engine refused {name} of shape {[*tensor.shape]}: {self._library.take_errors()}")
        for name in self._outputs:
            context.set_tensor_address(name, self._buffers[name].data_ptr())
        return context, buffers, [self._view(name, tuple(context.get_tensor_shape(name))) for name in self._outputs]

    def _view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._buffers[name].view(-1)[: torch.Size(shape).numel()].view(shape)


def tensorrt_backend(
    name: str, library: TensorRT, context_path: Path, block_path: Path, device: torch.device
) -> Backend:
    context = TrtEngine(library, context_path, device, copied=2)
    block = TrtEngine(library, block_path, device, copied=REQUEST_INPUTS)

    def run_context(*inputs: Tensor) -> Tensor:
        """A prefill has any number of tokens. Padding to a power of two bounds the number of execution contexts."""
        padded = 1 << (len(inputs[0]) - 1).bit_length()
        return context.run(inputs, min(padded, context.max_batch))[0]

    return Backend(name, run_context, lambda *inputs: block.run(inputs, len(inputs[0])))
