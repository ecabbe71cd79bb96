"""Quantised checkpoints, against Transformers on their dequantised weights."""

import pytest
import torch

from dspine_plugins.panel_gemm import INT4_PANELS
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.layers.linear import Linear
from dspine_runtime.utils.errors import CheckpointError
from tests.runtime.models.test_causal_lm import saved_model
from tests.support.fakes import run
from tests.support.hybrid import save_hybrid
from tests.support.kit import TARGET, edited, kit_engine
from tests.support.quantized import quantized_copies

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 2}
HYBRID_SIZES = {"hidden_size": 128, "linear_value_head_dim": 32, "initializer_range": 0.05}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
ASYMMETRIC = INT4 | {"symmetric": False}
INT8 = {"num_bits": 8, "strategy": "group", "group_size": 128}
FP8_BLOCKS = {"type": "float", "strategy": "block", "block_structure": [128, 128]}
FORMATS = {
    "int4": ("pack-quantized", INT4 | {"group_size": 128, "actorder": "weight"}),
    "int4 with zero points": ("pack-quantized", ASYMMETRIC),
    "int4 by channel": ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
    "packed int8": ("pack-quantized", INT8),
    "plain int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "awq": ("awq", ASYMMETRIC | {"group_size": 64}),
    "gptq": ("gptq", ASYMMETRIC),
    "gptq_v2": ("gptq_v2", ASYMMETRIC),
    "gptq int8": ("gptq", INT8),
}
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Qwen2 has biases, which no format quantises."""
    folder = tmp_path_factory.mktemp("dense")
    saved_model(folder / "sharded", "Qwen2", **SIZES, initializer_range=0.05).save_pretrained(folder / "plain")
    return folder / "plain"


def load_and_compare(quantized, dequantized):
    """Return the quantised model, once its log-probabilities have matched."""
    engine = kit_engine(quantized, None, speculation="off")
    request = run(engine, range(30), max_tokens=1, logprobs=5)
    model = transformers.AutoModelForCausalLM.from_pretrained(dequantized)
    right = model(torch.arange(30)[None]).logits[0, -1].log_softmax(0).topk(5)
    assert request.logprobs[0].top == pytest.approx(dict(zip(right.indices.tolist(), right.values.tolist())), abs=1e-3)
    return engine.executor.target


def dtypes(module):
    return [each.weight.dtype for each in module.modules() if isinstance(each, Linear)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_dequantized_weights_and_stays_small(dense, tmp_path, name):
    layout, options = FORMATS[name]
    target = load_and_compare(*quantized_copies(dense, tmp_path, layout, **options))
    assert set(dtypes(target.layers)) == {INT4_PANELS if options["num_bits"] == 4 else torch.int8}


def test_projections_that_are_left_unquantized_stay_so(dense, tmp_path):
    copies = quantized_copies(dense, tmp_path, "awq", ignore=r"0\.self_attn\.k_proj|0\.mlp\.down", **ASYMMETRIC)
    first, second = load_and_compare(*copies).layers
    assert dtypes(first) == [torch.float32, INT4_PANELS, INT4_PANELS, torch.float32]
    assert dtypes(second) == [INT4_PANELS] * 4


@pytest.mark.parametrize(
    ("layout", "options", "ignore", "expected"),
    [
        ("pack-quantized", ASYMMETRIC, "visual", [INT4_PANELS]),
        ("float-quantized", FP8_BLOCKS, r"visual|in_proj_[ab]", [torch.float8_e4m3fn, torch.float32]),
    ],
    ids=["int4", "fp8"],
)
def test_a_hybrid_matches_its_dequantized_weights(tmp_path, layout, options, ignore, expected):
    save_hybrid(tmp_path / "plain", multimodal=True, intermediate_size=128, **HYBRID_SIZES)
    target = load_and_compare(*quantized_copies(tmp_path / "plain", tmp_path, layout, ignore=ignore, **options))
    assert dtypes(target.layers[0].mixer.project) == expected


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    widths = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    save_hybrid(folder, experts=True, **HYBRID_SIZES, **widths)
    return folder


@pytest.mark.parametrize(
    ("layout", "options", "ignore", "routed", "shared"),
    [
        ("gptq", ASYMMETRIC, "attn|shared", INT4_PANELS, torch.float32),
        ("float-quantized", FP8_BLOCKS, "in_proj_[ab]", torch.float8_e4m3fn, torch.float8_e4m3fn),
    ],
    ids=["int4", "fp8"],
)
def test_experts_match_their_dequantized_weights(with_experts, tmp_path, layout, options, ignore, routed, shared):
    mlp = load_and_compare(*quantized_copies(with_experts, tmp_path, layout, ignore=ignore, **options)).layers[0].mlp
    assert [mlp.gate_up.dtype, mlp.down.dtype, *dtypes(mlp.shared_mlp)] == [routed, routed, shared, shared]


def test_a_layer_with_only_some_experts_quantized_is_named(with_experts, tmp_path):
    folder, _ = quantized_copies(with_experts, tmp_path, "gptq", ignore=r"attn|experts\.1\.", **INT4)
    with pytest.raises(CheckpointError, match="layers.0.mlp.experts must be all quantised"):
        kit_engine(folder, None, speculation="off")


@pytest.mark.gpu
@pytest.mark.quick
def test_a_gpu_gives_the_cpus_log_probabilities(with_experts, tmp_path):
    folder, _ = quantized_copies(with_experts, tmp_path, "awq", ignore="in_proj_[ab]|shared", **ASYMMETRIC)
    engines = [kit_engine(folder, None, speculation="off", device=x, dtype="float32") for x in ("cpu", "cuda")]
    on_cpu, on_gpu = (run(engine, range(9), max_tokens=2, logprobs=5).logprobs[1].top for engine in engines)
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)


def test_asking_for_int4_also_gives_a_4_bit_checkpoint_an_int8_head(dense, tmp_path):
    folder, _ = quantized_copies(dense, tmp_path, "gptq", **INT4)
    heads = [kit_engine(folder, None, speculation="off", quantization=x).executor.target.head for x in (None, "int4")]
    assert [head.weight.dtype for head in heads] == [torch.float32, torch.int8]


@pytest.mark.parametrize(
    ("options", "change", "named"),
    [
        (INT4, lambda x: x.update({f"{Q_PROJ}.g_idx": x[f"{Q_PROJ}.g_idx"].flip(0)}), "q_proj.g_idx permutes"),
        (INT4, lambda x: x.update({"model.layers.0.mlp.up_proj.bias": torch.ones(256)}), "up_proj.bias is not zero"),
        (INT4, lambda x: x.pop(f"{Q_PROJ}.qzeros"), "missing tensor .*q_proj.qzeros"),
        (INT4, lambda x: x.pop(f"{Q_PROJ}.scales"), "missing tensor .*q_proj.weight"),
        (INT4, lambda x: x.update({f"{Q_PROJ}.qweight": x[f"{Q_PROJ}.qweight"].float()}), "qweight is F32"),
        (INT8, lambda x: x[f"{Q_PROJ}.qzeros"].sub_(1), "q_proj has zero points other than 128"),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_named(dense, tmp_path, options, change, named):
    folder, _ = quantized_copies(dense, tmp_path, "gptq", **options)
    with pytest.raises(CheckpointError, match=named):
        kit_engine(edited(folder, tmp_path / "bad", weights=change), None, speculation="off")


def compressed(layout="pack-quantized", **options):
    groups = {"all": {"weights": {"type": "int", **INT4, **options}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quant_method": "mxfp4"}, "quant_method is 'mxfp4'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": 16}, "group_size is 16"),
        (GPTQ | {"bits": 8}, "group_size is 32"),
        (GPTQ | {"bits": 8, "sym": False}, "sym is false"),
        (GPTQ | {"desc_act": True}, "desc_act permutes"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"lm_head": True}, "lm_head is not"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic gives"),
        (GPTQ | {"surprise": 1}, "surprise is not"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point is false"),
        (compressed(actorder="group"), "actorder permutes"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed("int-quantized"), "format must be pack-quantized"),
        (compressed(num_bits=8, symmetric=False), "symmetric is false"),
        (compressed(type="float"), "num_bits is 4"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(tmp_path, options, named):
    with pytest.raises(CheckpointError, match=named):
        Checkpoints.open(edited(TARGET, tmp_path / "bad", lambda x: x.update(quantization_config=options)), None)
