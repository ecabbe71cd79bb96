"""The Transformers backend against Transformers' eager forward pass, on small random models that it saves itself."""

import logging
import random

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dspine_build.builder import build
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.layers.linear import Linear
from dspine_runtime.models.generic.attention import ForwardPass
from dspine_runtime.utils.errors import BuildError, CheckpointError
from dspine_trt import SamplingParams
from dspine_trt.train.data.hidden_states import compute_hidden_states
from tests.runtime.test_batch_invariance import assert_invariant
from tests.support.adapters import save_adapter
from tests.support.fakes import make_engine, right_for, run
from tests.support.generic import FAMILIES, VOCABULARY, save_family, save_model
from tests.support.kit import DRAFTER, edited, ids, kit_engine, open_kit

PROMPT = list(range(30, 51))
ON_THE_CPU_ONLY = ("gemma 3", "phi-3 longrope", "qwen2 moe", "cohere", "gpt-2")


def assert_matches(folder, model):
    prompt = torch.randint(3, 200, (45,)).tolist()
    engine = kit_engine(folder, None, speculation="off", dtype="float32", max_batch_size=1)
    target = engine.executor.target
    answer = run(engine, prompt, max_tokens=12).tokens
    drafting = make_engine(target, right_for(2, prompt + answer, VOCABULARY), max_num_tokens=16)
    request = run(drafting, prompt, max_tokens=12, logprobs=5)

    with torch.no_grad():
        logprobs = model(torch.tensor([prompt + answer[:-1]])).logits[0, 44:].log_softmax(-1)
    assert request.tokens == answer == logprobs.argmax(-1).tolist()
    found = torch.tensor([[*entry.top.values()] for entry in request.logprobs])
    torch.testing.assert_close(found, logprobs.topk(5).values, atol=3e-4, rtol=0)
    assert target.variance is None


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers_through_chunked_prefill_and_trees(tmp_path, name):
    assert_matches(tmp_path, save_family(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gemma 2", "float32"), ("gemma 4 with experts", "bfloat16"), ("gpt-oss", "float32"), ("qwen2 moe", "float32")],
)
def test_logprobs_have_the_same_bits_however_a_token_is_computed(tmp_path, name, dtype):
    save_family(tmp_path, name)
    rng = random.Random(0)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in (70, 131, 3)]
    assert_invariant(Checkpoints.open(tmp_path, DRAFTER), dtype, prompts, 8, rng)


def greedy(model, prompt, answer):
    """The tokens that `model` chooses after the prompt and after each token of the answer but the last."""
    with torch.no_grad():
        return model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1).tolist()


def answer_of(llm):
    return ids(llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_family(folder, "gemma 3 with vision")


def test_a_drafter_gets_the_hidden_states_and_training_gets_the_last_norm(gemma):
    folder, model = gemma
    target = kit_engine(folder, None, speculation="off").executor.target
    found = compute_hidden_states(target, torch.tensor(PROMPT).numpy(), [-1, 1, 3])
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    found[:, 2] = target.copy_final_norm()(found[:, 2])
    torch.testing.assert_close(found, torch.stack([expected[index][0] for index in (0, 2, 4)], 1), atol=1e-4, rtol=1e-4)


def test_an_adapter_is_merged_and_goes_into_a_bundle(gemma, tmp_path):
    folder, base = gemma
    tuned = save_adapter(folder, tmp_path / "adapter", noise=0.2, target_modules=r".*language_model.*_proj")
    build(tmp_path / "adapter", DRAFTER, tmp_path / "bundle", backend="torch", max_seq_len=64)
    with open_kit(tmp_path / "bundle", None, speculation="tree") as llm:
        answer = answer_of(llm)
    assert greedy(tuned, PROMPT, answer) == answer != greedy(base, PROMPT, answer)


def test_such_a_model_can_be_the_drafter(gemma):
    folder, model = gemma
    with open_kit(folder, folder, speculation="chain", draft_precision="full") as llm:
        result = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=11))
    assert ids(result) == greedy(model, PROMPT, ids(result))
    assert len(result.speculation.drafted) <= 3


@pytest.mark.parametrize(("name", "quantization"), [("mixtral", "int8"), ("gpt-oss", "fp8")])
def test_quantization_changes_the_logprobs_a_little(tmp_path, name, quantization):
    save_family(tmp_path, name)
    engines = [kit_engine(tmp_path, None, speculation="off", quantization=each) for each in (None, quantization)]
    exact, rounded = (run(engine, PROMPT, max_tokens=1, logprobs=1).logprobs[0].logprob for engine in engines)
    assert 0 < abs(exact - rounded) < 0.3
    layers = [module for module in engines[1].executor.target.layers.modules() if isinstance(module, Linear)]
    assert {layer.weight.element_size() for layer in layers} == {1, 4}  # Only the routers are left exact.


def test_quantization_leaves_routing_and_experts_that_do_not_fill_its_blocks(tmp_path):
    save_model(tmp_path, "qwen2_moe", **FAMILIES["qwen2 moe"][1], intermediate_size=64)
    engine = kit_engine(tmp_path, None, speculation="off", quantization="int4")
    layer = engine.executor.target.layers[0]
    linears = {name: module for name, module in layer.named_modules() if isinstance(module, Linear)}
    exact = {name.split(".")[1] for name, module in linears.items() if module.weight.is_floating_point()}
    assert exact == {"gate", "shared_expert_gate", "shared_expert"}  # The last has a down projection of 28 inputs.
    assert layer.mlp.experts.down.is_floating_point()
    assert len(run(engine, PROMPT, max_tokens=2).tokens) == 2


def test_in_bfloat16_a_routers_bias_keeps_the_float32_that_its_family_asks_for(tmp_path):
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 24}
    model = save_model(tmp_path, "glm4_moe", **sizes)
    bias = model.model.layers[-1].mlp.gate.e_score_correction_bias
    bias.copy_(20 + torch.arange(8) / 100)
    model.save_pretrained(tmp_path)
    target = kit_engine(tmp_path, None, speculation="off", dtype="bfloat16").executor.target
    assert target.layers[-1].mlp.gate.router.e_score_correction_bias.equal(bias)


def test_longrope_limits_the_context_to_where_it_is_constant(tmp_path, caplog):
    save_family(tmp_path, "phi-3 longrope")
    with caplog.at_level(logging.WARNING), pytest.raises(ValueError, match="max_seq_len"):
        kit_engine(tmp_path, None, max_seq_len=257)
    assert "limited to 256 tokens, since longrope" in caplog.text


def test_an_operator_that_we_cannot_replace_ends_batch_invariance(tmp_path):
    save_model(tmp_path, "olmo2", hidden_act="mish")
    with open_kit(tmp_path, None, speculation="off") as llm:
        assert not llm.setup.batch_invariant
    with pytest.raises(BuildError, match="PyTorch runs mish in model.layers.0.mlp.act_fn"):
        kit_engine(tmp_path, None, speculation="off", batch_invariant=True)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("deepseek_v3", {}, "kv_lora_rank asks for latent attention"),
        ("qwen3_next", {}, "layer_types has linear_attention layers"),
        ("mamba", {}, "MambaForCausalLM, which never calls the attention function"),
        ("recurrent_gemma", {}, "do not call the attention function exactly once"),
        ("rwkv", {}, "model_type is 'rwkv', which is recurrent"),
        ("granitemoehybrid", {}, "layer_types has"),
        ("falcon", {"alibi": True}, "asks for ALiBi"),
        ("bloom", {}, "BloomForCausalLM, which cannot run with another attention function"),
        ("marian", {}, "asks for an encoder"),
        ("bert", {}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config asks for quantised"),
    ],
)
def test_what_cannot_work_is_refused_from_the_config_alone(tmp_path, model_type, options, message):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4, **options)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        Checkpoints.open(tmp_path, None)


def test_no_code_of_a_checkpoint_runs(gemma, tmp_path):
    def opened(name, **changes):
        changes["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        folder = edited(gemma[0], tmp_path / name, lambda config: config.update(changes))
        (folder / "own.py").write_text("raise SystemExit")
        return kit_engine(folder, None, speculation="off")

    opened("known", attn_implementation="./own")
    with pytest.raises(CheckpointError, match="the code that its auto_map names is never run"):
        opened("unknown", model_type="own", architectures=["OwnForCausalLM"])


def test_loading_is_strict(gemma, tmp_path):
    def rename(weights):
        norm = next(name for name in weights if name.endswith("model.norm.weight"))
        weights["model.extra.weight"] = weights.pop(norm)

    with pytest.raises(CheckpointError, match="unknown tensor model.extra.weight; missing tensor model.norm.weight"):
        kit_engine(edited(gemma[0], tmp_path / "target", weights=rename))


def test_a_model_that_differs_from_its_eager_self_is_refused(gemma, monkeypatch):
    attend = ForwardPass.attend
    monkeypatch.setattr(ForwardPass, "attend", lambda self, q, k, v, softmax: attend(self, -q, k, v, softmax))
    with pytest.raises(CheckpointError, match="differs from its own eager forward pass"):
        kit_engine(gemma[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ON_THE_CPU_ONLY])
def test_on_a_gpu_it_matches_transformers_and_passes_the_start_up_checks(tmp_path, name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    model = save_family(tmp_path, name)
    sizes = {"max_batch_size": 1, "max_num_tokens": 16, "max_seq_len": 64, "max_draft_tokens": 3}
    with open_kit(tmp_path, device="cuda", dtype="float32", speculation="tree", **sizes) as llm:
        answer = answer_of(llm)
        assert [check for check in llm.setup.checks if check.outcome == "fallback"] == []
        assert llm.setup.batch_invariant
    assert answer == greedy(model, PROMPT, answer)
