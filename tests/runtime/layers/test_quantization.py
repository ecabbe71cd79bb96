"""FP8 targets, quantising as a model loads, and the choice of matrix kernel."""

import pytest
import torch

from dspine_plugins.quantization import dequantize, quantize
from dspine_runtime.layers import linear
from dspine_runtime.utils.errors import CheckpointError
from tests.runtime.models.test_causal_lm import saved_model
from tests.support.fakes import run
from tests.support.kit import J_ANSWER, TARGET, J, edited, ids, kit_engine, open_kit


def compressed(strategy):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FORMATS = {
    "qwen": (QWEN, "weight_scale_inv", lambda weight: (-(-len(weight) // 128), weight.shape[1] // 128)),
    "channel": (compressed("channel"), "weight_scale", lambda weight: (len(weight), 1)),
    "tensor": (compressed("tensor"), "weight_scale", lambda weight: (1,)),
}


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.012), ("fp8", 0.04), ("int4", 0.14)])
def test_quantizing_keeps_each_row_close_whatever_its_size(kind, error):
    weight = torch.randn(9, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 4, 9)[:, None]
    assert ((dequantize(*quantize(weight, kind), kind) - weight).norm(dim=1) < error * weight.norm(dim=1)).all()


@pytest.mark.parametrize("packed", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_published_fp8_checkpoint_equals_its_dequantized_weights(tmp_path, monkeypatch, name, packed):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: packed)
    options, scale_name, scale_shape = FORMATS[name]
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "head_dim": 32,
        "num_hidden_layers": 2,
    }
    model = saved_model(tmp_path / "sharded", "Qwen3", **sizes, initializer_range=0.05)
    model.save_pretrained(tmp_path / "plain")

    def to_fp8(weights):
        for key in [key for key in weights if key.endswith("_proj.weight")]:
            scales = 0.001 * (1 + torch.rand(scale_shape(weights[key])))
            spread = (
                scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weights[key])]
                if name == "qwen"
                else scales
            )
            weights[key], weights[key.removesuffix("weight") + scale_name] = (
                (weights[key] / spread).to(torch.float8_e4m3fn),
                scales,
            )
            model.get_parameter(key).data = weights[key].float() * spread

    folder = edited(
        tmp_path / "plain", tmp_path / "fp8", lambda config: config.update(quantization_config=options), to_fp8
    )
    request = run(kit_engine(folder, None, speculation="off"), range(30), max_tokens=1, logprobs=5)
    right = model(torch.arange(30)[None]).logits[0, -1].log_softmax(0).topk(5)
    assert request.logprobs[0].top == pytest.approx(dict(zip(right.indices.tolist(), right.values.tolist())), abs=2e-4)
    with pytest.raises(ValueError, match="quantization int8 cannot be applied"):
        kit_engine(folder, None, speculation="off", quantization="int8")


@pytest.mark.parametrize(
    ("options", "named"),
    [(QWEN, "does not divide"), (QWEN | {"fmt": "e5m2"}, "fmt"), (compressed("group"), "strategy"),
     (compressed("channel"), "missing tensor .*weight_scale")],
)  # fmt: skip
def test_an_fp8_config_that_does_not_fit_is_named(tmp_path, options, named):
    with pytest.raises(CheckpointError, match=named):
        kit_engine(edited(TARGET, tmp_path / "target", lambda config: config.update(quantization_config=options)))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_quantization_is_never_a_default_and_changes_the_logits_a_little(kind):
    logprobs = [
        run(kit_engine(**options), J, max_tokens=9, logprobs=2).logprobs[-1].top
        for options in ({}, {"quantization": kind})
    ]
    assert logprobs[0] != pytest.approx(logprobs[1], abs=1e-3)
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.5)
    with open_kit(quantization=kind) as llm, open_kit() as default:
        assert (ids(llm.generate(J)), llm.setup.quantization, default.setup.quantization) == (J_ANSWER, kind, None)


def test_a_fused_layer_takes_the_tiling_that_was_tuned_for_its_number_of_tokens():
    layer = linear.Linear(torch.randn(4, 32))
    layer.tilings = [5, 4, 3, 2, 1, 7]
    chosen = [
        layer.run_fused(lambda *inputs, tiling, **attributes: tiling, torch.zeros(tokens, 32))
        for tokens in (1, 16, 17, 64, 65, 256, 257, 5000)
    ]
    assert chosen == [5, 5, 4, 3, 2, 1, 7, 7]
