"""One definition of an operator serves eager calls, `torch.compile`, export and TensorRT.

The operator in `NAME.py` is written as a PyTorch function, its reference. Its Triton kernel is `kernels/NAME.py`, and
it may also have a CPU kernel in `cpu_kernels/NAME.py`. `Operator.choose` decides which of the three runs.

Both kinds of kernel module define `launch(inputs, outputs, workspace, **attributes)`, which fills the outputs. Every
tensor that it receives is contiguous. A Triton kernel's `launch` is captured in CUDA graphs, so it must not allocate,
autotune or synchronise. A module that needs workspace also defines `scratch(inputs, **attributes)`, which returns the
number of elements and the dtype of each workspace tensor. Those sizes must not shrink as the inputs grow. A CPU
kernel's module also defines `accepts(inputs)`, and the reference runs on any inputs that it does not accept.
"""

import contextlib
import importlib
import importlib.util
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from types import ModuleType
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

NAMESPACE = "dspine"
PLUGIN_VERSION = "2"
"""TensorRT engines store this version. Raise it whenever a plugin's inputs, outputs or attributes change."""

P = ParamSpec("P")
R = TypeVar("R")
Shape = Sequence[Any]
"""Sizes may be symbolic, so a shape function passes them through and does arithmetic only on static ones."""

log = logging.getLogger(__name__)

OPERATORS: dict[str, "Operator[..., Any]"] = {}

Implementation = Literal["reference", "triton", "cpu_kernel", "fallback"]
"""With "fallback", the reference replaces a failed Triton kernel, but still as a `Call` that start-up intercepts."""


class Operator(Generic[P, R]):
    """A function of tensors (positional) and scalar attributes (keyword-only) that has several implementations.

    It owns its reference, its kernel modules and its `torch.ops.dspine` custom op.
    """

    def __init__(
        self,
        reference: Callable[P, R],
        shapes: Callable[..., Sequence[Shape]],
        dtypes: Sequence[torch.dtype | None],
        plugin: str | None,
        mutates: Sequence[str],
    ) -> None:
        self.name = reference.__name__
        self.__doc__ = reference.__doc__
        self.reference = reference
        self.shapes = shapes
        self.dtypes = dtypes
        self.plugin = plugin
        self.mutates = mutates
        self.fallback: str | None = None
        """Why the kernel failed at start-up. Once this is set, the reference runs for the rest of the process."""
        parameters = inspect.signature(reference).parameters.values()
        self.parameters = [parameter.name for parameter in parameters]
        self.attributes: dict[str, type] = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.node = self._register_custom_op()
        OPERATORS[self.name] = self

    def __call__(self, *inputs: P.args, **attributes: P.kwargs) -> R:
        first: Any = inputs[0]
        if is_traced(first):
            return self._trace(inputs, attributes)
        return self._run(inputs, attributes)

    def choose(self, inputs: Sequence[Any], on_gpu: bool = False) -> Implementation:
        """Decide which implementation runs on `inputs`. `on_gpu` skips the look at their device."""
        if _references_only.get() or _needs_gradient(inputs):
            return "reference"
        if on_gpu or inputs[0].is_cuda:
            return "triton" if self.fallback is None else "fallback"
        if (
            self.cpu_kernel is not None
            and self.fallback is None
            and inputs[0].is_cpu
            and self.cpu_kernel.accepts(inputs)
        ):
            return "cpu_kernel"
        return "reference"

    @cached_property
    def kernel(self) -> ModuleType:
        """The Triton kernel's module. It is imported on first use, so that the CPU needs no Triton."""
        return importlib.import_module(self._kernel_module_name("kernels"))

    @cached_property
    def cpu_kernel(self) -> ModuleType | None:
        """The CPU kernel's module, or None if there is no such file or this machine cannot run it."""
        name = self._kernel_module_name("cpu_kernels")
        folder = name.rpartition(".")[0]
        if importlib.util.find_spec(folder) and importlib.util.find_spec(name):
            try:
                return importlib.import_module(name)
            except ImportError as error:
                log.info("%s runs in PyTorch, which is slower than its CPU kernel: %s", self.name, error)
        return None

    def scratch(self, inputs: Sequence[Tensor], attributes: dict[str, Any]) -> list[tuple[int, torch.dtype]]:
        """Return the number of elements and the dtype of each workspace tensor of the Triton kernel."""
        return _scratch(self.kernel, inputs, attributes)

    def run_kernel(self, *inputs: Any, **attributes: Any) -> Any:
        """Allocate the outputs and the workspace, and make a `Call` of the Triton kernel."""
        tensors, outputs, workspace = self._prepare(self.kernel, inputs, attributes)
        self.launch(tensors, outputs, workspace, attributes)
        return _unwrap(outputs)

    def launch(
        self, inputs: Sequence[Any], outputs: Sequence[Tensor], workspace: Sequence[Tensor], attributes: dict[str, Any]
    ) -> None:
        """Fill `outputs` on the GPU. Eager calls, compiled graphs and TensorRT plugins all come through here."""
        handler = _handler.get()
        handler(Call(self, inputs, outputs, workspace, attributes))

    def _run(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        implementation = self.choose(inputs)
        if implementation == "reference":
            reference: Callable[..., Any] = self.reference
            return reference(*inputs, **attributes)
        if implementation == "cpu_kernel":
            return self._run_cpu_kernel(inputs, attributes)
        return self.run_kernel(*inputs, **attributes)

    def _run_cpu_kernel(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        assert self.cpu_kernel is not None
        tensors, outputs, workspace = self._prepare(self.cpu_kernel, inputs, attributes)
        self.cpu_kernel.launch(tensors, outputs, workspace, **attributes)
        return _unwrap(outputs)

    def _trace(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        """Record the call in a graph, as one node that chooses its implementation when the graph runs.

        The reference is traced instead where autograd needs it, and where TensorRT has no plugin for the operator.
        """
        while inputs[-1] is None:  # A TensorRT plugin can leave out inputs only at the end.
            inputs = inputs[:-1]
        exporting = torch.compiler.is_exporting()
        if _needs_gradient(inputs) or (exporting and not self.plugin):
            reference: Callable[..., Any] = self.reference
            return reference(*inputs, **attributes)
        if exporting and torch.onnx.is_in_onnx_export():
            return self._emit_onnx(inputs, attributes)
        return self.node(*inputs, **attributes)

    def _register_custom_op(self) -> Any:
        def run(*inputs: Any, **attributes: Any) -> Any:
            return self._run(inputs, attributes)

        def run_fake(*inputs: Any, **attributes: Any) -> Any:
            return _unwrap(self._allocate_outputs(inputs, attributes))

        schema = torch.library.infer_schema(self.reference, mutates_args=self.mutates)
        definition = torch.library.custom_op(f"{NAMESPACE}::{self.name}", run, mutates_args=self.mutates, schema=schema)
        definition.register_fake(run_fake)
        return getattr(getattr(torch.ops, NAMESPACE), self.name).default

    def _kernel_module_name(self, folder: str) -> str:
        *package, file = self.reference.__module__.split(".")
        return ".".join([*package, folder, file])

    def _prepare(
        self, kernel: ModuleType, inputs: Sequence[Any], attributes: dict[str, Any]
    ) -> tuple[list[Any], list[Tensor], list[Tensor]]:
        """Return the contiguous inputs, the outputs and the workspace for the `launch` of `kernel`."""
        tensors: list[Any] = [None if tensor is None else tensor.contiguous() for tensor in inputs]
        outputs = self._allocate_outputs(tensors, attributes)
        workspace = [tensors[0].new_empty(size, dtype=dtype) for size, dtype in _scratch(kernel, tensors, attributes)]
        return tensors, outputs, workspace

    def _describe_outputs(
        self, inputs: Sequence[Any], attributes: dict[str, Any]
    ) -> tuple[Sequence[Shape], list[torch.dtype]]:
        input_shapes = [None if tensor is None else tuple(tensor.shape) for tensor in inputs]
        dtypes = [dtype or inputs[0].dtype for dtype in self.dtypes]
        return self.shapes(*input_shapes, **attributes), dtypes

    def _allocate_outputs(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Tensor]:
        shapes, dtypes = self._describe_outputs(inputs, attributes)
        return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes)]

    def _emit_onnx(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        shapes, dtypes = self._describe_outputs(inputs, attributes)
        fields = {**attributes, "plugin_version": PLUGIN_VERSION, "plugin_namespace": NAMESPACE}
        name = f"{NAMESPACE}::{self.plugin}"
        return _unwrap(torch.onnx.ops.symbolic_multi_out(name, inputs, fields, dtypes=dtypes, shapes=shapes, version=1))


def operator(
    *,
    shapes: Callable[..., Sequence[Shape]],
    dtypes: Sequence[torch.dtype | None] = (None,),
    plugin: str | None = None,
    mutates: Sequence[str] = (),
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Make an operator whose reference is the decorated function.

    `shapes` maps the inputs' shapes and the attributes to the outputs' shapes. `dtypes` has an entry for each output,
    where None means the dtype of the first input. `plugin` is the operator's name in TensorRT engines, and `mutates`
    names the inputs that it writes to.
    """
    return lambda reference: Operator(reference, shapes, dtypes, plugin, mutates)


def like_first(first: Shape, *others: Shape, **attributes: Any) -> list[Shape]:
    """The `shapes` of an operator whose one output has the shape of its first input."""
    return [first]


class Call(NamedTuple):
    """One call of an operator on a GPU, with the tensors that it fills. Start-up intercepts these to check kernels."""

    operator: Operator[..., Any]
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]
    workspace: Sequence[Tensor]
    attributes: dict[str, Any]

    def argument(self, name: str) -> Any:
        """Return the input that the reference calls `name`, or None if it was left out."""
        return dict(zip(self.operator.parameters, self.inputs)).get(name)

    def run(self) -> None:
        if self.operator.choose(self.inputs, on_gpu=True) == "triton":
            self.launch_kernel()
            return
        if torch.cuda.is_current_stream_capturing() and self._reference_synchronises():
            # A synchronisation would invalidate the graph capture, and CUDA recovers from that less cleanly.
            raise RuntimeError(f"the reference of {self.operator.name} waits for the device")
        self.run_reference()

    def launch_kernel(self) -> None:
        self.operator.kernel.launch(self.inputs, self.outputs, self.workspace, **self.attributes)

    def run_reference(self) -> None:
        results = self.operator.reference(*self.inputs, **self.attributes)
        if isinstance(results, Tensor):
            results = (results,)
        for output, result in zip(self.outputs, results or ()):
            output.copy_(result)

    def _reference_synchronises(self) -> bool:
        """Meta tensors have no values, so a reference fails on them if it reads any value back to the host."""
        on_meta = [None if tensor is None else torch.empty_like(tensor, device="meta") for tensor in self.inputs]
        try:
            self.operator.reference(*on_meta, **self.attributes)
        except RuntimeError:
            return True
        return False


_references_only = ContextVar("references_only", default=False)
_handler: ContextVar[Callable[[Call], None]] = ContextVar("handler", default=Call.run)


@contextlib.contextmanager
def intercept_kernels(handler: Callable[[Call], None]) -> Iterator[None]:
    """Within this context, and on this thread, `handler` receives each `Call` in place of `Call.run`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """Within this context, and on this thread, every operator runs its reference."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or isinstance(tensor, FakeTensor)


def _needs_gradient(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def _scratch(kernel: ModuleType, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[tuple[int, torch.dtype]]:
    return kernel.scratch(inputs, **attributes) if hasattr(kernel, "scratch") else []


def _unwrap(outputs: Sequence[Tensor]) -> Any:
    """Return outputs as a Python function would: None, one tensor, or a tuple."""
    if len(outputs) == 1:
        return outputs[0]
    return tuple(outputs) or None
