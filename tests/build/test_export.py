"""Both routes from the drafter's modules to plans."""

from collections import Counter

import pytest
import torch

from dspine_build import torch_tensorrt_route
from dspine_build.builder import build
from dspine_build.graphs import block_graph, context_graph
from dspine_build.onnx_route import Network, export_onnx
from dspine_plugins.operator import NAMESPACE
from dspine_runtime.backends.parity import check_parity
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.layers.quantization import DenseMatrix
from dspine_runtime.spec_decode.block_drafter import Backend
from tests.support.fakes import drain, submit
from tests.support.families import KEPT_TOKENS, make_variant
from tests.support.kit import (
    ACCEPTED,
    DRAFTER,
    END_TOKENS,
    PROMPTS,
    TARGET,
    check_draft,
    kit_engine,
    open_kit,
    record_drafts,
    unpacked_drafter,
)
from tests.support.tensorrt import onnx_evaluator, real_library

onnx = pytest.importorskip("onnx")

LIMITS = {"max_batch_size": 4, "max_seq_len": 1024, "max_num_tokens": 128}
PLUGIN_NODES = {
    "context": {"NormRope": 1},
    "block": {"NormRope": 3, "BlockAttention": 3, "GatedInjection": 3, "VocabularyTopK": 1, "TransitionCache": 1},
}
QUANTIZED_NODES = {"LinearRope": 3, "LinearAddNorm": 3, "LinearSwiGLU": 3, "Linear": 3 + 1, "NormRope": 0}


def graphs(dtype=torch.float32, precision="full", draft=DRAFTER):
    draft = Checkpoints.open(TARGET, draft).draft
    read = draft.files.reader(torch.device("cpu"), dtype)
    return [describe(draft.config.at(precision), read, LIMITS) for describe in (context_graph, block_graph)]


def check_conformance(context, block):
    """Two requests run together, and then the longer one alone, so the exported sizes really vary."""
    engine, replacements = kit_engine(**LIMITS), iter([context, block])
    unpacked_drafter(engine, lambda module: next(replacements))
    drafts, requests = record_drafts(engine), [submit(engine, prompt, eos=END_TOKENS) for prompt in PROMPTS[:2]]
    drain(engine)
    for case in (0, 1):
        for round_ in (0, 1):
            check_draft(case, round_, *(tensor[case] for tensor in drafts[round_]))
    assert [[round_.accepted for round_ in request.rounds] for request in requests] == ACCEPTED[:2]


def as_function(model):
    """An ONNX model, to be called like the module that it came from."""
    evaluator = onnx_evaluator(model)

    def run(*inputs):
        feeds = {name: tensor.numpy() for name, tensor in zip(evaluator.input_names, inputs, strict=True)}
        outputs = [torch.from_numpy(output) for output in evaluator.run(None, feeds)]
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def test_the_onnx_graphs_match_the_conformance_tensors(tmp_path):
    def exported(graph):
        export_onnx(graph, tmp_path / f"{graph.name}.onnx")
        model = onnx.load(tmp_path / f"{graph.name}.onnx")
        assert (
            Counter(node.op_type for node in model.graph.node if node.domain == NAMESPACE) == PLUGIN_NODES[graph.name]
        )
        assert not any(272 in weight.dims for weight in model.graph.initializer), "nothing of vocabulary size"
        return as_function(model)

    check_conformance(*map(exported, graphs()))


@pytest.mark.parametrize(
    ("dtype", "precision", "k"), [(torch.bfloat16, "int8", 32), (torch.float32, "full", 16)], ids=str
)
def test_the_real_builder_makes_plans_that_hold_the_plugins(tmp_path, dtype, precision, k):
    library = real_library()
    shapes = {"kv": (-1, 2, 3, 2, 32), "candidates": (-1, -1, k), "transitions": (-1, -1, k, k)}
    for graph in graphs(dtype, precision):
        plugins = PLUGIN_NODES[graph.name] | (QUANTIZED_NODES if (graph.name, precision) == ("block", "int8") else {})
        export_onnx(graph, tmp_path / "graph.onnx")
        network = Network(library, tmp_path / "graph.onnx")
        parsed = network.definition
        layers = Counter(parsed.get_layer(index).type.name for index in range(parsed.num_layers))
        assert layers["PLUGIN_V3"] == sum(plugins.values())
        assert [parsed.get_input(index).name for index in range(parsed.num_inputs)] == [
            spec.name for spec in graph.inputs
        ]
        outputs = [parsed.get_output(index) for index in range(parsed.num_outputs)]
        assert [(x.name, tuple(x.shape)) for x in outputs] == [(name, shapes[name]) for name in graph.outputs]
        for capability in (None, "SM89"):
            plan = bytes(network.build(graph, capability))
            assert all(name.encode() in plan for name, count in plugins.items() if count)


@pytest.mark.parametrize(
    "name",
    [
        "dflash sliding",
        "dspark",
        "dspark gated",
        "dspark rnn",
        "dflash2",
        "dflash2 shifted",
        "jetspec",
        "dflash reduced as speculators",
        "dspark reduced as specforge",
    ],
)
def test_each_familys_onnx_graph_matches_its_reference(tmp_path, name):
    def exported(graph):
        export_onnx(graph, tmp_path / f"{graph.name}.onnx")
        model = onnx.load(tmp_path / f"{graph.name}.onnx")
        vocabulary_sizes = {272, len(KEPT_TOKENS)}
        assert all(vocabulary_sizes.isdisjoint(weight.dims) for weight in model.graph.initializer)
        return as_function(model)

    draft = make_variant(name, tmp_path / "draft")
    engine = kit_engine(draft=draft, **LIMITS)
    block, embedding = engine.executor.drafter.block, engine.executor.target.embedding
    backend, tables = Backend("onnx", *map(exported, graphs(draft=draft))), block.tables
    parity = check_parity(
        block.config, backend, block.backend, embedding, tables._replace(search=DenseMatrix(tables.head)), LIMITS
    )
    assert max(parity.context_error, parity.transition_error) < 1e-4 and parity.shared_candidates == 1


@pytest.mark.parametrize("name", ["dflash", "dspark", "dspark rnn", "dflash2", "dspark reduced as speculators"])
def test_each_family_builds_to_plans(tmp_path, name):
    real_library()
    manifest = build(TARGET, make_variant(name, tmp_path / "draft"), tmp_path / "bundle", backend="tensorrt").manifest
    plan = (tmp_path / "bundle/engines/block.plan").read_bytes()
    assert manifest.engines and all(name in plan for name in (b"BlockAttention", b"VocabularyTopK", b"LinearRope"))
    with open_kit(tmp_path / "bundle", None, speculation="tree") as llm:
        assert llm.generate(PROMPTS[0]).speculation.acceptance_length > 1.5


def test_the_exported_programs_match_the_conformance_tensors():
    check_conformance(*(torch_tensorrt_route.export_program(graph).module() for graph in graphs()))
