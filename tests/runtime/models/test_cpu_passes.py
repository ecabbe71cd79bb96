"""A model on the CPU kernels: its weights stay small, and its graphs replay."""

import gc
from pathlib import Path

import pytest
import torch

from dspine_plugins.operator import OPERATORS, references_only
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.layers.linear import Linear
from dspine_runtime.layers.quantization import DenseMatrix, Fp8Matrix, OneDnnMatrix, PanelMatrix
from dspine_runtime.loader.load import load_target
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.models import cpu_graph
from dspine_runtime.spec_decode import block_drafter
from dspine_runtime.startup import kv_sizing
from tests.support.fakes import drain, run, submit
from tests.support.kit import ANSWERS, END_TOKENS, KIT, PROMPTS, edited, kit_engine, record_drafts
from tests.support.kit import TARGET as KIT_TARGET


def formats(model):
    return {(module.format, module.weight.dtype) for module in model.modules() if isinstance(module, Linear)}


def graphs_of(engine):
    return [graph for graphs in engine.executor.target._cpu_graphs.values() for graph in graphs.values()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_keep_the_size_that_the_checkpoint_gave_them_and_lose_no_bit(dtype):
    weight = torch.randn(2100, 40).to(dtype).float()
    matrix = DenseMatrix(weight).packed(torch.float32)
    assert (type(matrix), matrix.tensors[0].dtype) == (PanelMatrix, dtype)
    assert matrix.multiply(torch.eye(40)).equal(weight.T)


def test_one_weight_that_needs_float32_keeps_the_whole_matrix_in_float32():
    weight = torch.randn(2100, 40).bfloat16().float()
    weight[-1, -1] = 1 + 2**-20
    assert DenseMatrix(weight).packed(torch.float32).multiply(torch.eye(40)).equal(weight.T)


def test_an_int8_target_reads_int8_and_answers_alike_with_speculation_on_or_off():
    engines = [kit_engine(quantization="int8", speculation=mode) for mode in ("off", "tree")]
    assert formats(engines[0].executor.target) == {(PanelMatrix, torch.int8)}
    plain, speculative = (run(engine, PROMPTS[0], max_tokens=60).tokens for engine in engines)
    assert plain == speculative


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_drafter_still_drafts_well_for_an_int8_target(dtype):
    request = run(kit_engine(quantization="int8", draft_precision="full", dtype=dtype), PROMPTS[0], max_tokens=40)
    assert len(request.rounds) < 15


@pytest.mark.parametrize("default_dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_pytorchs_default_dtype_changes_no_token(default_dtype, speculation):
    torch.set_default_dtype(default_dtype)
    try:
        request = run(kit_engine(dtype="float32", speculation=speculation), PROMPTS[0], eos=END_TOKENS, logprobs=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert request.tokens == ANSWERS[0]


def test_a_nan_among_fp8_weights_stays_nan():
    weight = torch.ones(2, 4).to(torch.float8_e4m3fn)
    weight[1, 2] = -torch.nan
    matrix = Fp8Matrix(weight.view(torch.int32), torch.ones(2, 1)).packed(torch.float32)
    assert matrix.multiply(torch.ones(1, 4)).nan_to_num(-1).tolist() == [[4, -1]]


def test_an_fp8_target_reads_fp8():
    assert formats(kit_engine(quantization="fp8").executor.target.layers) == {(PanelMatrix, torch.float8_e4m3fn)}


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"dtype": "bfloat16"}])
def test_a_model_is_refused_only_if_its_weights_do_not_fit_as_they_are_kept(options, monkeypatch):
    checkpoints = Checkpoints.open(KIT_TARGET, None)
    resolved = resolve_config(checkpoints, device="cpu", **options)
    needed = kv_sizing.size_of([*load_target(checkpoints, resolved).parameters()])
    monkeypatch.setattr(kv_sizing, "host_memory", lambda: needed)
    load_target(checkpoints, resolved)
    monkeypatch.setattr(kv_sizing, "host_memory", lambda: 0.9 * needed)
    with pytest.raises(ValueError, match="the model's weights need"):
        load_target(checkpoints, resolved)


def test_loading_leaves_no_weights_file_mapped(tmp_path):
    engine = kit_engine(edited(KIT_TARGET, tmp_path / "target"), None, speculation="off", dtype="bfloat16")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert run(engine, PROMPTS[0], max_tokens=5).tokens == ANSWERS[0][:5]


def test_the_layers_are_packed_as_they_are_read(monkeypatch):
    monkeypatch.setattr("dspine_runtime.loader.load.pack_weights", lambda model, dtype: None)
    assert formats(kit_engine(speculation="off").executor.target.layers) == {(PanelMatrix, torch.bfloat16)}


def test_the_drafter_reads_int8():
    block = kit_engine(speculation="tree").executor.drafter.block
    assert (PanelMatrix, torch.int8) in formats(block.backend.block)
    assert block.tables.search.tensors[0].dtype == torch.int8


def test_rounds_replay_one_graph_which_gives_the_bits_of_eager_passes(monkeypatch):
    engine, calls = kit_engine(speculation="tree"), []
    engine.executor.target.layers[0].register_forward_hook(lambda *_: calls.append(1))
    requests = [submit(engine, prompt, max_tokens=30, logprobs=3) for prompt in PROMPTS[:3]]
    drain(engine)
    assert len(graphs_of(engine)) == 1 and None not in graphs_of(engine)
    assert len(calls) == 2, "only the prefill pass and the recording run Python"

    monkeypatch.setattr(cpu_graph, "MOST_TOKENS", 0)
    eager = kit_engine(speculation="tree")
    assert [run(eager, prompt, max_tokens=30, logprobs=3).logprobs for prompt in PROMPTS[:3]] == [
        request.logprobs for request in requests
    ]
    assert graphs_of(eager) == []


@pytest.mark.parametrize("draft", ["dspine", "dflash", "dspark"])
def test_a_drafter_replays_a_graph_for_each_batch_size_which_gives_the_bits_of_eager_passes(draft, monkeypatch):
    def serve():
        engine = kit_engine(draft=KIT / draft, speculation="tree")
        drafts = record_drafts(engine)
        for length, prompt in zip((12, 40), PROMPTS):
            submit(engine, prompt, max_tokens=length)
        drain(engine)
        return drafts, [graph for _, graph in engine.executor.drafter.block._cpu_graphs._graphs.values()]

    replayed, graphs = serve()
    assert len(graphs) == 2 and None not in graphs
    monkeypatch.setattr(block_drafter, "MOST_TOKENS", 0)
    eager, graphs = serve()
    assert graphs == []
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


def test_a_graph_goes_with_its_kv_cache():
    engine = kit_engine(speculation="off")
    run(engine, PROMPTS[0], max_tokens=3)
    target = engine.executor.target
    del engine
    gc.collect()
    assert not target._cpu_graphs


def test_true_float32_weights_stay_float32(tmp_path):
    def nudge(weights):
        weights.update({name: tensor.float() * (1 + 2**-20) for name, tensor in weights.items()})

    engine = kit_engine(edited(KIT_TARGET, tmp_path / "target", weights=nudge), None, speculation="off")
    assert run(engine, PROMPTS[0], eos=END_TOKENS).tokens == ANSWERS[0]
    assert formats(engine.executor.target) == {(PanelMatrix, torch.float32)}


def test_without_cpu_kernels_the_references_give_the_same_tokens(monkeypatch):
    with references_only():
        assert run(kit_engine(speculation="tree"), PROMPTS[0], eos=END_TOKENS).tokens == ANSWERS[0]
    for operator in OPERATORS.values():
        monkeypatch.setattr(operator, "cpu_kernel", None)
    engine = kit_engine(speculation="tree")
    assert run(engine, PROMPTS[0], eos=END_TOKENS).tokens == ANSWERS[0]
    assert formats(engine.executor.target) == {(OneDnnMatrix, torch.float32)}
