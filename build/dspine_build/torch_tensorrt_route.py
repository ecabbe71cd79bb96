"""Building a TensorRT plan through `torch.export` and Torch-TensorRT. This needs a GPU and standard TensorRT.

The tests run this route's lowering and converters with TensorRT-RTX's builder, which needs no GPU.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dspine_plugins.tensorrt.library import TensorRT
from dspine_runtime.utils.errors import BuildError

from .graphs import Graph, Input


def export_program(graph: Graph) -> torch.export.ExportedProgram:
    examples, dynamic_shapes = graph.tracing_arguments()
    # Export cannot prove some true statements about the strides of a block of dynamic length.
    return torch.export.export(
        graph.module, examples, dynamic_shapes=dynamic_shapes, prefer_deferred_runtime_asserts_over_guards=True
    )


def build_plan(graph: Graph, library: TensorRT, capability: str | None, path: Path) -> None:
    """Builds for the current GPU, whatever `capability` says."""
    import torch_tensorrt

    _register_converters(library)
    program = export_program(graph)
    inputs = [_describe_input(spec) for spec in graph.inputs]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, warnings.catch_warnings(action="ignore"):
        try:
            plan = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
                program,
                arg_inputs=inputs,
                require_full_compilation=True,
                disable_tf32=True,
                timing_cache_path=str(Path(scratch, "timings")),  # By default, all users of a machine share one file.
            )
        except RuntimeError as error:
            # The library's own message can hold the whole graph. The first line of its cause names the operator.
            reason = str(error.__cause__ or error).partition("\n")[0] or "its log has the reason"
            raise BuildError(f"Torch-TensorRT could not build the {graph.name} engine: {reason}") from error
    path.write_bytes(plan)


def _describe_input(spec: Input) -> Any:
    import torch_tensorrt

    minimum, optimum, maximum = spec.profile
    if minimum == maximum:
        return torch_tensorrt.Input(maximum, dtype=spec.dtype)
    return torch_tensorrt.Input(min_shape=minimum, opt_shape=optimum, max_shape=maximum, dtype=spec.dtype)


@functools.cache
def _register_converters(library: TensorRT) -> None:
    from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter
    from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor

    for creator in library.creators.values():
        register = dynamo_tensorrt_converter(creator.operator.node, supports_dynamic_shapes=True)
        register(_converter(creator, get_trt_tensor))


def _converter(creator: Any, as_tensor: Callable[..., Any]) -> Callable[..., Any]:
    plugins = []  # This keeps the Python plugins alive, since the network holds only their C++ objects.

    def convert(context: Any, target: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], name: str) -> Any:
        inputs = [as_tensor(context, value, f"{name}_{index}") for index, value in enumerate(arguments)]
        plugins.append(creator.create(dict(attributes)))
        layer = context.net.add_plugin_v3(inputs, [], plugins[-1])
        layer.name = name
        outputs = tuple(layer.get_output(index) for index in range(layer.num_outputs))
        return outputs[0] if len(outputs) == 1 else outputs

    return convert
