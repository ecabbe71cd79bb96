"""One `IPluginV3` adapter for every operator.

It takes its shapes from the operator, wraps TensorRT's pointers as tensors, and calls `Operator.launch` on
TensorRT's stream. Under CUDA graph capture this Python runs once, and replays run only the kernels.
"""

import contextlib
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import block_attention, gemm, gemm_add_norm, gemm_rope, gemm_swiglu, injection, rope, top_k, transition
from ..operator import NAMESPACE, PLUGIN_VERSION, Operator

PLUGINS: tuple[Operator[..., Any], ...] = (
    gemm.linear,
    gemm_rope.linear_rope,
    gemm_swiglu.linear_swiglu,
    gemm_add_norm.linear_add_norm,
    rope.norm_rope,
    block_attention.block_attention,
    injection.gated_injection,
    top_k.top_k,
    transition.transition_cache,
)
TORCH_DTYPES = {"FLOAT": torch.float32, "BF16": torch.bfloat16, "INT32": torch.int32}
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_ALIGNMENT = 256  # Each workspace tensor starts at a multiple of this many bytes, as a CUDA allocation does.


def register_plugins(trt: Any, building: threading.Event) -> dict[str, Any]:
    """Register a creator for each operator with the library `trt`. Return them by operator name.

    The caller must keep the creators alive. While `building` is set the plugins launch nothing, because the builder
    times layers on made-up inputs, and a made-up page table or token id would send a kernel out of bounds.
    """
    plugin_class = _plugin_class(trt, building)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self, operator: Operator[..., Any]) -> None:
            super().__init__()
            self.operator = operator
            self.name = operator.plugin
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = NAMESPACE
            self.arrays = _as_arrays(operator, dict.fromkeys(operator.attributes, 0))
            self.field_names = _as_fields(trt, self.arrays)

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            given = {field.name: field.data for field in fields}
            return self.create({key: kind(given[key][0]) for key, kind in self.operator.attributes.items()})

        def create(self, attributes: dict[str, Any]) -> Any:
            return plugin_class(self.operator, attributes)

    creators = {operator.name: Creator(operator) for operator in PLUGINS}
    for creator in creators.values():
        trt.get_plugin_registry().register_creator(creator, NAMESPACE)
    return creators


def _plugin_class(trt: Any, building: threading.Event) -> type:
    """Define the plugin class. Its base classes come from `trt`, which differs between the two libraries."""

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        def __init__(self, operator: Operator[..., Any], attributes: dict[str, Any]) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name = operator.plugin
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = NAMESPACE
            self.num_outputs = len(operator.dtypes)
            self.operator = operator
            self.attributes = attributes
            self.arrays = _as_arrays(operator, attributes)  # The serialised fields point into these arrays.

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.operator, self.attributes)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return _as_fields(trt, self.arrays)

        def get_output_data_types(self, types: Sequence[Any]) -> list[Any]:
            return [getattr(trt.DataType, _DTYPE_NAMES[kind]) if kind else types[0] for kind in self.operator.dtypes]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            input_shapes = [_as_shape(dims) for dims in inputs]
            outputs = []
            for shape in self.operator.shapes(*input_shapes, **self.attributes):
                outputs.append(trt.DimsExprs(len(shape)))
                for axis, size in enumerate(shape):
                    outputs[-1][axis] = builder.constant(size) if isinstance(size, int) else size
            return outputs

        def supports_format_combination(self, position: int, tensors: Sequence[Any], inputs: int) -> bool:
            """Networks are strongly typed, so TensorRT has only the memory layout left to choose."""
            described = tensors[position].desc
            return described.format == trt.TensorFormat.LINEAR and described.type.name in TORCH_DTYPES

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            largest = [torch.empty(tuple(x.max), dtype=TORCH_DTYPES[x.desc.type.name], device="meta") for x in inputs]
            return sum(_aligned(size, dtype) for size, dtype in self.operator.scratch(largest, self.attributes))

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            pass

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            pass

        def set_tactic(self, tactic: int) -> None:
            pass

        def enqueue(
            self,
            input_descriptions: Sequence[Any],
            output_descriptions: Sequence[Any],
            input_addresses: Sequence[int],
            output_addresses: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            if building.is_set():
                return
            on_gpu = torch.cuda.is_available()
            device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

            def wrap(descriptions: Sequence[Any], addresses: Sequence[int]) -> list[Tensor]:
                pairs = zip(descriptions, addresses)
                return [tensor_at(address, tuple(x.dims), TORCH_DTYPES[x.type.name], device) for x, address in pairs]

            inputs = wrap(input_descriptions, input_addresses)
            outputs = wrap(output_descriptions, output_addresses)
            scratch = []
            for size, dtype in self.operator.scratch(inputs, self.attributes):
                scratch.append(tensor_at(workspace, (size,), dtype, device))
                workspace += _aligned(size, dtype)
            with torch.cuda.stream(torch.cuda.get_stream_from_external(stream)) if on_gpu else contextlib.nullcontext():
                self.operator.launch(inputs, outputs, scratch, self.attributes)

    return Plugin


def tensor_at(address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Wrap the memory at `address` as a tensor, without owning or copying it."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape)


def _aligned(size: int, dtype: torch.dtype) -> int:
    return -(-size * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _as_shape(dims: Any) -> tuple[Any, ...]:
    """Turn TensorRT's dimension expressions into a shape, with an integer wherever the size is static."""
    sizes = [dims[axis] for axis in range(len(dims))]
    return tuple(size.get_constant_value() if size.is_constant() else size for size in sizes)


def _as_arrays(operator: Operator[..., Any], attributes: dict[str, Any]) -> dict[str, np.ndarray]:
    kinds = operator.attributes.items()
    return {name: np.array([attributes[name]], np.float32 if kind is float else np.int32) for name, kind in kinds}


def _as_fields(trt: Any, arrays: dict[str, np.ndarray]) -> Any:
    kinds = {"f": trt.PluginFieldType.FLOAT32, "i": trt.PluginFieldType.INT32}
    return trt.PluginFieldCollection([trt.PluginField(name, x, kinds[x.dtype.kind]) for name, x in arrays.items()])
