"""TensorRT for tests with no GPU: the real builder, and a stand-in runtime whose plans are the exported ONNX files."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dspine_plugins.operator import NAMESPACE
from dspine_plugins.tensorrt import library
from dspine_plugins.tensorrt.plugin import PLUGINS, tensor_at


def real_library():
    if library.RTX not in library.installed():
        pytest.skip("TensorRT-RTX is not installed")
    return library.load(library.RTX)


def onnx_evaluator(model):
    """Evaluates an exported graph, with each plugin node mapped to its operator's reference."""
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    def node_class(operator):
        def run(self, *arrays, **fields):
            attributes = {name: kind(fields[name]) for name, kind in operator.attributes.items()}
            outputs = operator.reference(
                *(torch.from_numpy(np.require(array, requirements="W")) for array in arrays), **attributes
            )
            return tuple(x.numpy() for x in (outputs if isinstance(outputs, tuple) else (outputs,)))

        return type(operator.plugin, (OpRun,), {"op_domain": NAMESPACE, "_run": run})

    return ReferenceEvaluator(model, new_ops=[node_class(operator) for operator in PLUGINS])


class OnnxEngine:
    """As much of `ICudaEngine` as the runtime uses, over host memory. It enforces the profile, as TensorRT does."""

    def __init__(self, model, profiles):
        self.evaluator, self.profiles, self.contexts = onnx_evaluator(model), profiles, 0
        self.values = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.device_memory_size_v2 = len(self.values), 16

    def create_execution_context(self, options):
        return OnnxContext(self)

    def get_tensor_name(self, index):
        return list(self.values)[index]

    def get_tensor_mode(self, name):
        return "input" if name in self.profiles else "output"

    def get_tensor_profile_shape(self, name, profile):
        return self.profiles[name]

    def get_tensor_shape(self, name):
        return [axis.dim_value or -1 for axis in self.values[name].shape.dim]

    def get_tensor_dtype(self, name):
        return {1: torch.float32, 6: torch.int32}[self.values[name].elem_type]


class OnnxContext:
    def __init__(self, engine):
        self.engine, self.shapes, self.addresses = engine, {}, {}
        engine.contexts += 1

    def set_device_memory(self, address, size):
        assert size >= self.engine.device_memory_size_v2

    def set_input_shape(self, name, shape):
        least, _, most = self.engine.profiles[name]
        self.shapes[name] = shape
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        assert name not in self.addresses, "a captured graph would miss this change"
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        def view(name, shape):
            return tensor_at(self.addresses[name], shape, self.engine.get_tensor_dtype(name), torch.device("cpu"))

        results = self.engine.evaluator.run(
            None, {name: view(name, shape).numpy() for name, shape in self.shapes.items()}
        )
        for name, result in zip(self.engine.evaluator.output_names, results):
            view(name, result.shape).copy_(torch.from_numpy(result))
        return True


class OnnxLibrary:
    """Stands in for `TensorRT`. Its `build_plan` is a route to the plans that it loads."""

    name, version = library.RTX, "9.2.0.5"
    building = contextlib.nullcontext
    api = SimpleNamespace(TensorIOMode=SimpleNamespace(INPUT="input"))

    def __init__(self):
        self.profiles, self.opened = {}, []

    def build_plan(self, graph, _library, capability, path):
        import onnx

        from dspine_build.onnx_route import export_onnx

        export_onnx(graph, path.with_suffix(".onnx"))
        path.write_bytes(onnx.load(path.with_suffix(".onnx")).SerializeToString())
        for scratch in path.parent.glob("*.onnx*"):
            scratch.unlink()
        self.profiles[graph.inputs[0].name] = {spec.name: spec.profile for spec in graph.inputs}

    def load_engine(self, plan):
        import onnx

        model = onnx.load_from_string(plan)
        self.opened.append(OnnxEngine(model, self.profiles[model.graph.input[0].name]))
        return self.opened[-1]

    def context_options(self, engine):
        return None

    def torch_dtype(self, dtype):
        return dtype

    def take_errors(self):
        return "outside the profile"
