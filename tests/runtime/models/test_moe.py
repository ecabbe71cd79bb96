"""Mixtures of experts with the features around them. `test_causal_lm.py` compares their logits with Transformers'."""

import shutil

import pytest
import torch

from dspine_build.builder import build
from dspine_runtime.layers.moe import MixtureOfExperts
from dspine_runtime.models.cpu_graph import LayersGraph
from dspine_runtime.utils.errors import CheckpointError
from dspine_trt import SamplingParams
from tests.support.adapters import save_adapter
from tests.support.fakes import run
from tests.support.kit import DRAFTER, PROMPTS, TARGET, edited, ids, kit_engine, open_kit

from .test_causal_lm import EXPERTS, KIT_SIZES, saved_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a model that the kit's drafter fits, and Transformers' model."""
    folder = tmp_path_factory.mktemp("experts")
    model = saved_model(folder, "Qwen3Moe", **KIT_SIZES, **EXPERTS)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TARGET / name, folder)
    return folder, model


def plain_engine(folder, **options):
    return kit_engine(folder, None, speculation="off", **options)


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def test_a_bundle_with_a_block_drafter_gives_transformers_tokens(saved, tmp_path):
    folder, model = saved
    build(folder, DRAFTER, tmp_path / "bundle", backend="torch", dtype="float32")
    with open_kit(tmp_path / "bundle", None, speculation="tree") as llm:
        result = llm.generate(PROMPTS[0], SamplingParams(max_tokens=12, ignore_eos=True))
    assert ids(result) == greedy(model, PROMPTS[0], 12)


def test_it_can_draft_for_itself_and_is_then_always_right(saved):
    folder, _ = saved
    with open_kit(folder, folder, speculation="chain", max_draft_tokens=3) as llm:
        result = llm.generate(PROMPTS[0], SamplingParams(max_tokens=13, ignore_eos=True))
    assert result.speculation.acceptance_length == 4


def test_experts_that_are_stacked_in_the_checkpoint_give_the_same_bits(saved, tmp_path):
    folder, model = saved
    model.save_pretrained(tmp_path, save_original_format=False)
    apart, stacked = (run(plain_engine(each), PROMPTS[0], max_tokens=5, logprobs=2) for each in (folder, tmp_path))
    assert stacked.logprobs == apart.logprobs


def test_an_adapter_of_its_attention_is_merged(saved, tmp_path):
    model = save_adapter(saved[0], tmp_path, target_modules=["q_proj", "o_proj"], noise=0.2)
    tokens = run(plain_engine(tmp_path), PROMPTS[0], max_tokens=8).tokens
    assert tokens == greedy(model, PROMPTS[0], 8) != greedy(saved[1], PROMPTS[0], 8)


@pytest.mark.parametrize(("kind", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_quantization_shrinks_the_experts_and_leaves_the_router(saved, kind, dtype):
    exact, quantized = (plain_engine(saved[0], quantization=each).executor.target for each in (None, kind))
    layer = quantized.layers[0].mlp
    assert isinstance(layer, MixtureOfExperts)
    assert (layer.gate_up.dtype, layer.down.dtype, layer.router.weight.dtype) == (dtype, dtype, torch.float32)
    x = torch.randn(9, 96, generator=torch.Generator().manual_seed(0))
    expected = exact.layers[0].mlp(x)
    assert 0 < (layer(x) - expected).norm() < 0.08 * expected.norm()


def test_experts_that_are_published_in_fp8_equal_their_dequantized_weights(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_attention_heads": 8, "num_hidden_layers": 1}
    saved_model(tmp_path / "sharded", "Qwen3Moe", **EXPERTS | sizes).save_pretrained(tmp_path / "plain")
    fp8 = {}

    def dequantized(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            rows, columns = weights[name].shape
            fp8[f"{name}_scale_inv"] = scales = 0.004 * (1 + torch.rand(-(-rows // 128), columns // 128))
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows]
            fp8[name] = (weights[name] / spread).to(torch.float8_e4m3fn)
            weights[name] = fp8[name].float() * spread

    options = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    exact = edited(tmp_path / "plain", tmp_path / "exact", weights=dequantized)
    stored = edited(exact, tmp_path / "fp8", lambda config: config.update(options), lambda weights: weights.update(fp8))
    found, expected = (run(plain_engine(each), range(30), max_tokens=1, logprobs=5) for each in (stored, exact))
    assert found.logprobs[0].top == pytest.approx(expected.logprobs[0].top, abs=1e-3)


def test_a_cpu_replays_its_layers_from_a_graph(saved):
    engine = plain_engine(saved[0])
    run(engine, PROMPTS[0], max_tokens=3)
    (graphs,) = engine.executor.target._cpu_graphs.values()
    assert [type(graph) for graph in graphs.values()] == [LayersGraph]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ({"moe_intermediate_size": 24}, "experts.0.gate_proj.weight has shape"),
        ({"n_shared_experts": 1}, "n_shared_experts"),
    ],
)
def test_a_config_that_does_not_fit_is_named(saved, tmp_path, change, named):
    with pytest.raises(CheckpointError, match=named):
        plain_engine(edited(saved[0], tmp_path / "target", lambda config: config.update(change)))
