"""Every block drafter through the real Torch-TensorRT's lowering and converters, and TensorRT-RTX's builder."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import nn

from dspine_build.graphs import Axis, Graph, Input, block_graph, context_graph
from dspine_runtime.backends.parity import check_parity
from dspine_runtime.backends.pytorch import torch_backend
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.config.decoder import EMBEDDING
from dspine_runtime.config.drafters import block as block_config
from dspine_runtime.layers.quantization import as_matrix
from dspine_runtime.models.drafters.registry import make_tables
from dspine_runtime.spec_decode.block_drafter import Backend
from dspine_runtime.utils.errors import BuildError
from tests.support import torch_tensorrt
from tests.support.families import make_variant
from tests.support.kit import DRAFTER, TARGET
from tests.support.tensorrt import real_library
from tests.support.tensorrt_layers import TensorInfo

pytestmark = [pytest.mark.no_gpu, pytest.mark.xdist_group("torch_tensorrt")]

CPU = torch.device("cpu")
FAMILIES = ("dspine", "dflash sliding", "dflash2", "deepspec dflash", "dspark", "dspark gated", "dspark rnn")


class Case(NamedTuple):
    family: str
    dtype: torch.dtype
    precision: str
    max_batch_size: int = 4
    large_tables: bool = False  # An int8 drafter then searches the target's own head, as the 27B's does.

    @property
    def limits(self):
        return {"max_batch_size": self.max_batch_size, "max_seq_len": 1024, "max_num_tokens": 128}

    def __str__(self):
        return "-".join(map(str, self))


CASES = [
    *(Case(family, torch.float32, "full") for family in FAMILIES),
    Case("dspine", torch.float32, "int8"),
    Case("dspine", torch.bfloat16, "int8"),
    Case("dflash", torch.bfloat16, "int8"),
    Case("dspark rnn", torch.bfloat16, "int8"),
    Case("dspark", torch.bfloat16, "full", max_batch_size=1),
    Case("dflash2", torch.bfloat16, "int8", large_tables=True),
    Case("dspark reduced as speculators", torch.float32, "full"),
    Case("dflash reduced as speculators", torch.bfloat16, "int8"),
]


class Built(NamedTuple):
    """One graph: the inputs that it declares, and what came of converting it."""

    declared: list[Input]
    inputs: list[TensorInfo]
    profiles: list[tuple]
    outputs: list[TensorInfo]
    plugins: dict[str, int]
    plan: bytes


@pytest.fixture(scope="module")
def converter():
    """Calls a function in a process that has Torch-TensorRT."""
    real_library()
    if not torch_tensorrt.INSTALLED_AT.exists():
        pytest.skip("Torch-TensorRT is not installed for the tests; `make test` installs it")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch_tensorrt.set_up) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def build_case(case, folder):
    """The drafter's config, both graphs as built, and how far their networks are from the modules."""
    draft = DRAFTER if case.family == "dspine" else make_variant(case.family, folder / "draft")
    checkpoints = Checkpoints.open(TARGET, draft)
    max_table_bytes = 0 if case.large_tables else block_config._MAX_TABLE_BYTES
    with mock.patch.object(block_config, "_MAX_TABLE_BYTES", max_table_bytes):
        config = checkpoints.draft.config.at(case.precision)
        read = checkpoints.draft.files.reader(CPU, case.dtype)
        networks, built = [], []
        for describe in (context_graph, block_graph):
            graph = describe(config, read, case.limits)
            path = folder / f"{graph.name}.plan"
            network = torch_tensorrt.convert(graph, path)
            profiles = list(network.profiles.values())
            plugins = Counter(layer.plugin.plugin_name for layer in network.layers if layer.plugin)
            built.append(Built(graph.inputs, network.inputs, profiles, network.outputs, plugins, path.read_bytes()))
            networks.append(network)
        return config, *built, compare(case, checkpoints, config, *networks)


def compare(case, checkpoints, config, context, block):
    """The runtime calls the networks with its own tensors, as it would call their plans. A mismatch raises."""
    read_target = checkpoints.target.files.reader(CPU, case.dtype)
    embedding, head = read_target(EMBEDDING), read_target(checkpoints.target.head_name)
    read = checkpoints.draft.files.reader(CPU, case.dtype)
    tables = make_tables(config, read, head)
    tables = tables._replace(search=as_matrix(tables.head, "int8" if config.coarse_head else None))
    converted = Backend("torch-tensorrt", lambda *inputs: context(*inputs)[0], block)
    with mock.patch("dspine_runtime.backends.pytorch.pack_weights"):  # Packing would round int8 weights again.
        reference = torch_backend(config, read)
    return check_parity(config, converted, reference, embedding, tables, case.limits)


def check_inputs(built, leading):
    """`RoundPlan` binds by position. It copies the `leading` inputs, and reads the rest in place."""
    resident = [f"resident_{index}" for index in range(len(built.declared) - leading)]
    assert [x.name for x in built.inputs] == [x.name for x in built.declared[:leading]] + resident
    assert [x.dtype for x in built.inputs] == [x.dtype for x in built.declared]
    assert built.profiles == [x.profile for x in built.declared]


def expected_plugins(case, config):
    layers = config.decoder.layers
    plugins = {"NormRope": layers, "BlockAttention": layers, "VocabularyTopK": 1}
    if case.family == "dspine":
        plugins |= {"GatedInjection": layers, "TransitionCache": 1}
    if case.family.startswith("dspark"):
        plugins["VocabularyTopK"] = config.depth
    if case.precision == "int8":
        # An output projection takes the residual, unless an injection or a convolution comes first.
        adding = {"dspine": layers, "dflash2": 0}.get(case.family, 2 * layers)
        plugins |= {"NormRope": 0, "LinearRope": layers, "LinearSwiGLU": layers, "LinearAddNorm": adding}
        plugins["Linear"] = 2 * layers - adding + (0 if case.large_tables else 1)
    return {name: count for name, count in plugins.items() if count}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_drafter_converts_to_the_plans_that_the_runtime_binds(converter, tmp_path, case):
    config, context, block, parity = converter(build_case, case, tmp_path)

    check_inputs(context, leading=2)
    check_inputs(block, leading=5)

    decoder = config.decoder
    assert context.outputs == [("output0", case.dtype, (-1, 2, decoder.layers, decoder.kv_heads, decoder.head_dim))]
    shape = (1 if case.max_batch_size == 1 else -1, -1 if config.has_short_blocks else config.depth, config.candidates)
    outputs = [("output0", torch.int32, shape), ("output1", torch.float32, (*shape, config.candidates))]
    if case.family.startswith("dspark"):
        outputs.append(("output2", torch.float32, shape))
    assert block.outputs == outputs

    assert context.plugins == {"NormRope": 1}
    assert block.plugins == expected_plugins(case, config)
    for built in (context, block):
        assert all(name.encode() in built.plan for name in built.plugins)

    if case.dtype == torch.float32:
        assert max(parity.context_error, parity.transition_error) < 1e-4
        assert parity.shared_candidates == 1


class Unconvertible(nn.Linear):
    def forward(self, x):
        return super().forward(x).lgamma()


def build_unconvertible(path):
    inputs = [Input("x", torch.float32, (Axis("tokens", 2, 4), 8))]
    torch_tensorrt.convert(Graph("block", Unconvertible(8, 8), inputs, ["y"]), path)


def test_an_operator_with_no_converter_fails_the_build_by_name(converter, tmp_path):
    with pytest.raises(BuildError, match=r"^Torch-TensorRT could not build the block engine: .*lgamma.*$"):
        converter(build_unconvertible, tmp_path / "block.plan")
    assert list(tmp_path.iterdir()) == []
