"""TensorRT-RTX's runtime on the emulated GPU. The real one needs a driver even to open a plan.

The builder is the real one, and an engine here is the network that its plan was built from, with that network's
tensors and profile. Its plugins are the real ones, called through `enqueue` with raw addresses in the caller's scratch
memory. TensorRT's own layers are evaluated one by one, so this shows nothing of the kernels that it would generate.
"""

import contextlib
import hashlib
import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from dspine_build import onnx_route
from dspine_plugins.tensorrt.plugin import TORCH_DTYPES, tensor_at
from tests.support.tensorrt_layers import Network

from .faults import EmulatorFault
from .gpu import _current_card
from .tensors import DEVICE, host_view

_ALIGNMENT = 256
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class Misuse(EmulatorFault):
    """A use of TensorRT that a card might not report, but would get wrong."""


@contextlib.contextmanager
def emulated_runtime(library):
    """Plans that `library` builds within this can be opened within it."""
    runtime = Runtime(library)
    real_build = onnx_route.Network.build
    real_add_profile = library.api.IBuilderConfig.add_optimization_profile
    profiles = []

    def add_profile(config, profile):
        profiles.append(profile)
        return real_add_profile(config, profile)

    def build(parsed, graph, capability):
        plan = real_build(parsed, graph, "SM89" if capability == "CURRENT" else capability)  # That would ask a driver.
        runtime.networks[_digest(plan)] = Network(library.api, parsed.definition, profiles.pop(), owner=parsed)
        return plan

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library.api.IBuilderConfig, "add_optimization_profile", add_profile)
        patch.setattr(onnx_route.Network, "build", build)
        patch.setitem(vars(library), "_runtime", runtime)
        yield runtime


def _digest(plan):
    return hashlib.sha256(plan).digest()


class Runtime:
    def __init__(self, library):
        self.library = library
        self.networks = {}  # By the digest of their plans.
        self.engines = []  # Those that were opened.

    def deserialize_cuda_engine(self, plan):
        if _digest(plan) not in self.networks:
            self.report("this is not a plan")
            return None
        self.engines.append(Engine(self, self.networks[_digest(plan)]))
        return self.engines[-1]

    def report(self, error):
        """TensorRT tells its logger, and returns False or None."""
        self.library.logger.log(self.library.api.ILogger.ERROR, error)


class Engine:
    def __init__(self, runtime, network):
        self.runtime = runtime
        self.network = network
        self.trt = runtime.library.api
        self.tensors = {tensor.name: tensor for tensor in (*network.inputs, *network.outputs)}
        self.num_io_tensors = len(self.tensors)
        self.contexts = 0
        self.compilations = 0  # Of shapes that were not in the runtime cache.

        # What passes into or out of a plugin is in scratch memory, after the plugins' workspace.
        largest = self.examples({name: profile[2] for name, profile in network.profiles.items()})
        plugin_layers = [layer for layer in network.layers if layer.plugin]
        size = max(self._workspace_size(layer, largest) for layer in plugin_layers)
        self.offsets = {}
        for layer in plugin_layers:
            for name in (*layer.inputs, *(output.name for output in layer.outputs)):
                if name not in self.tensors and name not in self.offsets:
                    self.offsets[name] = -(-size // _ALIGNMENT) * _ALIGNMENT
                    size = self.offsets[name] + largest[name].nbytes
        self.device_memory_size_v2 = size

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name in self.network.profiles else self.trt.TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name, profile_index):
        return [self.trt.Dims(shape) for shape in self.network.profiles[name]]

    def get_tensor_shape(self, name):
        return self.trt.Dims(self.tensors[name].shape)

    def get_tensor_dtype(self, name):
        return getattr(self.trt.DataType, _DTYPE_NAMES[self.tensors[name].dtype])

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, runtime_config):
        _current_card().forbid_in_capture("creating an execution context")
        if runtime_config.allocation_strategy != self.trt.ExecutionContextAllocationStrategy.USER_MANAGED:
            raise Misuse("the context would allocate scratch memory of its own")
        if runtime_config.dynamic_shapes_kernel_specialization_strategy.name == "LAZY":
            raise Misuse("the context would change its kernels after they were captured")
        self.contexts += 1
        return ExecutionContext(self, runtime_config.cache)

    def examples(self, input_shapes):
        """For each tensor of the network, by name, a meta tensor of its shape and type."""
        values = {name: torch.zeros((), dtype=self.tensors[name].dtype).expand(x) for name, x in input_shapes.items()}
        for layer in self.network.layers:
            if layer.plugin:
                shapes = [tuple(values[name].shape) for name in layer.inputs]
                layer.store(values, map(torch.zeros, layer.plugin.operator.shapes(*shapes, **layer.plugin.attributes)))
            else:
                layer.run(values)
        return {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in values.items()}

    def describe(self, tensor):
        description = self.trt.PluginTensorDesc()
        description.dims = self.trt.Dims(tuple(tensor.shape))
        description.type = getattr(self.trt.DataType, _DTYPE_NAMES[tensor.dtype])
        description.format = self.trt.TensorFormat.LINEAR
        return description

    def _workspace_size(self, layer, largest):
        def ranges(names):
            return [SimpleNamespace(desc=self.describe(largest[name]), max=largest[name].shape) for name in names]

        return layer.plugin.get_workspace_size(ranges(layer.inputs), ranges(output.name for output in layer.outputs))


class RuntimeConfig:
    allocation_strategy = None
    dynamic_shapes_kernel_specialization_strategy = SimpleNamespace(name="LAZY")
    cache = None

    def set_execution_context_allocation_strategy(self, strategy):
        self.allocation_strategy = strategy

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class RuntimeCache:
    """Where the real one holds kernels, this holds the input shapes that they were compiled for."""

    def __init__(self):
        self.shapes = set()

    def serialize(self):
        return memoryview(json.dumps(sorted(self.shapes)).encode())

    def deserialize(self, blob):
        self.shapes |= set(json.loads(blob))
        return True


class ExecutionContext:
    def __init__(self, engine, cache):
        self.engine = engine
        self.cache = cache or RuntimeCache()
        self.shapes = {}
        self.addresses = {}
        self.scratch = None
        self.steps = None  # Settled at the first run.

    def set_device_memory(self, memory, size):
        if memory % _ALIGNMENT or size < self.engine.device_memory_size_v2:
            raise Misuse(f"{size} bytes at {memory:#x} cannot be the scratch memory")
        self.scratch = memory

    def set_input_shape(self, name, shape):
        self._check_not_run(name)
        if not self.engine.network.allows(name, shape):
            self.engine.runtime.report(f"{name} is outside its profile, {self.engine.network.profiles[name]}")
            return False
        self.shapes[name] = shape
        return True

    def get_tensor_shape(self, name):
        return self.engine.trt.Dims(tuple(self.engine.examples(self.shapes)[name].shape))

    def set_tensor_address(self, name, memory):
        self._check_not_run(name)
        if memory % _ALIGNMENT:
            raise Misuse(f"{name} is not aligned")
        self.addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        card = _current_card()
        if self.steps is None:
            card.forbid_in_capture("the first run of an execution context")
            self._compile()
            self.steps = self._make_steps(card)
        try:
            for step in self.steps:
                step(stream_handle)
        except Exception as error:  # A plugin's exception ends at TensorRT's C++.
            self.engine.runtime.report(f"a plugin failed: {error}")
            return False
        return True

    def _check_not_run(self, name):
        if self.steps is not None:
            raise Misuse(f"a captured graph would miss this change to {name}")

    def _compile(self):
        shapes = repr(self.shapes)
        if shapes not in self.cache.shapes:
            self.cache.shapes.add(shapes)
            self.engine.compilations += 1

    def _make_steps(self, card):
        """Each plugin is a step. So are the layers before it, or after the last, as if they were one kernel."""
        engine = self.engine
        if self.scratch is None or self.addresses.keys() != engine.tensors.keys():
            raise Misuse("the scratch memory, or some input or output, has no address")
        examples = engine.examples(self.shapes)
        addresses = self.addresses | {name: self.scratch + offset for name, offset in engine.offsets.items()}
        on_card = {
            name: tensor_at(address, examples[name].shape, examples[name].dtype, DEVICE)
            for name, address in addresses.items()
        }
        values = {name: host_view(tensor) for name, tensor in on_card.items()}

        steps, waiting = [], []
        for layer in engine.network.layers:
            if layer.plugin:
                steps += [_fused_step(card, waiting, on_card, values), self._plugin_step(layer, on_card)]
                waiting = []
            else:
                waiting.append(layer)
        return [*steps, _fused_step(card, waiting, on_card, values)]

    def _plugin_step(self, layer, on_card):
        """As when a plan is opened, the plugin is made anew from its serialized fields."""
        built, trt = layer.plugin, self.engine.trt
        creator = trt.get_plugin_registry().get_creator(built.plugin_name, built.plugin_version, built.plugin_namespace)
        plugin = creator.create_plugin("layer", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
        inputs = [on_card[name] for name in layer.inputs]
        outputs = [on_card[output.name] for output in layer.outputs]
        descriptions = [[self.engine.describe(tensor) for tensor in tensors] for tensors in (inputs, outputs)]
        addresses = [[tensor.data_ptr() for tensor in tensors] for tensors in (inputs, outputs)]
        return partial(plugin.attach_to_context(None).enqueue, *descriptions, *addresses, self.scratch)


def _fused_step(card, layers, on_card, values):
    """`on_card` has the tensors with an address. `values` has host views of those, and gains all the others."""
    made = [output.name for layer in layers for output in layer.outputs if output.name in on_card]
    reads = [on_card[name] for layer in layers for name in layer.inputs if name in on_card]
    writes = [on_card[name] for name in made]
    destinations = {name: values[name] for name in made}

    def work():
        for layer in layers:
            layer.run(values)
        for name, destination in destinations.items():
            destination.copy_(values[name])

    def step(stream_handle):
        with torch.cuda.stream(torch.cuda.get_stream_from_external(stream_handle)):
            card.submit("TensorRT's layers", work, reads, writes)

    return step
