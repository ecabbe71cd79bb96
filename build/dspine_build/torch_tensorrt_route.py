"""A graph to a plan through `torch.export` and Torch-TensorRT. It needs a GPU and standard TensorRT.

This route has not run on a GPU. Its converters are tested against a recording network.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dspine_plugins.tensorrt.library import TensorRT

from .graphs import Graph


def export_program(graph: Graph) -> torch.export.ExportedProgram:
    examples, dynamic_shapes = graph.tracing_arguments()
    return torch.export.export(graph.module, examples, dynamic_shapes=dynamic_shapes)


def build_plan(graph: Graph, library: TensorRT, capability: str | None, path: Path) -> None:
    """Builds for the current GPU, whatever `capability` says."""
    import torch_tensorrt

    _register_converters(library)
    inputs = [
        torch_tensorrt.Input(min_shape=least, opt_shape=usual, max_shape=most, dtype=spec.dtype)
        if least != most
        else torch_tensorrt.Input(most, dtype=spec.dtype)
        for spec in graph.inputs
        for least, usual, most in [spec.profile]
    ]
    plan = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
        export_program(graph), arg_inputs=inputs, require_full_compilation=True, disable_tf32=True
    )
    path.write_bytes(plan)


@functools.cache
def _register_converters(library: TensorRT) -> None:
    from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter
    from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor

    for creator in library.creators.values():
        dynamo_tensorrt_converter(creator.operator.node, supports_dynamic_shapes=True)(
            _converter(creator, get_trt_tensor)
        )


def _converter(creator: Any, as_tensor: Callable[..., Any]) -> Callable[..., Any]:
    plugins = []  # The network holds only their C++ halves.

    def convert(context: Any, target: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], name: str) -> Any:
        inputs = [as_tensor(context, value, f"{name}_{index}") for index, value in enumerate(arguments)]
        plugins.append(creator.create(dict(attributes)))
        layer = context.net.add_plugin_v3(inputs, [], plugins[-1])
        layer.name = name
        outputs = tuple(layer.get_output(index) for index in range(layer.num_outputs))
        return outputs[0] if len(outputs) == 1 else outputs

    return convert
