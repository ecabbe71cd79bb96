"""Each family of target against Transformers, on small random models that Transformers itself saves."""

import pytest
import torch

from dspine_runtime.startup import kv_sizing
from dspine_runtime.utils.errors import CheckpointError
from tests.support.fakes import make_engine, right_for, run
from tests.support.kit import DRAFTER, TARGET, edited, kit_engine

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 90, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 3, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": None}
KIT_SIZES = {"vocab_size": 272, "hidden_size": 96, "num_hidden_layers": 4, "max_position_embeddings": 1024}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 32}
EXPERTS = {"head_dim": 16, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.5}
FAMILIES = {
    "qwen3 moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3 moe in some layers": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "qwen3 moe in every other layer": ("Qwen3Moe", EXPERTS | {"decoder_sparse_step": 2}),
    "granite": ("Granite", GRANITE | {"rms_norm_eps": 0.01, "attention_bias": True}),
    "granite moe": (
        "GraniteMoe",
        GRANITE | {"intermediate_size": 36, "num_local_experts": 5, "tie_word_embeddings": True},
    ),
    "qwen3": ("Qwen3", {"head_dim": 16}),
    "qwen3 tied": ("Qwen3", {"head_dim": 12, "tie_word_embeddings": True, "attention_bias": True}),
    "qwen3 yarn": ("Qwen3", {"head_dim": 16, "rope_parameters": SCALED | {"rope_type": "yarn", "factor": 8.0}}),
    "qwen2": ("Qwen2", {}),
    "qwen2 window": ("Qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "Llama",
        {
            "rope_parameters": SCALED
            | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
}


def saved_model(folder, family, **options):
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SIZES | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # Norms start at 1 and biases at 0, which would hide a mix-up.
                weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="60KB")
    assert (folder / "model.safetensors.index.json").exists()
    return model.eval()


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers_through_prefill_and_verification(tmp_path, name):
    family, options = FAMILIES[name]
    model, prompt = saved_model(tmp_path, family, **options), torch.randint(90, (45,)).tolist()
    target = kit_engine(tmp_path, None, speculation="off").executor.target
    answer = run(make_engine(target), prompt, max_tokens=20).tokens
    request = run(
        make_engine(target, right_for(2, prompt + answer, 90), max_num_tokens=16), prompt, max_tokens=20, logprobs=5
    )

    with torch.no_grad():
        logprobs = model(torch.tensor([prompt + answer[:-1]])).logits[0, 44:].log_softmax(-1)
    assert request.tokens == answer == logprobs.argmax(-1).tolist()
    found = torch.tensor([[*entry.top.values()] for entry in request.logprobs])
    torch.testing.assert_close(found, logprobs.topk(5).values, atol=2e-4, rtol=0)


def test_an_untied_target_must_have_its_head(tmp_path):
    with pytest.raises(CheckpointError, match="missing tensor lm_head.weight"):
        kit_engine(edited(TARGET, tmp_path / "target", weights=lambda w: w.pop("lm_head.weight")))


def test_target_layer_j_gives_the_residual_after_layer_j_the_last_included(tmp_path):
    draft = edited(DRAFTER, tmp_path / "draft", lambda config: config["dflash_config"].update(target_layer_ids=[3, 0]))
    engine, found, outputs = kit_engine(draft=draft), [], []
    engine.executor.drafter.update_context = lambda state, hidden: found.append(torch.cat(hidden.aux_hidden_states, 1))
    run(engine, range(9), max_tokens=1)

    model = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    model(torch.arange(9)[None])
    torch.testing.assert_close(found[0], torch.cat((outputs[3], outputs[0]), -1), atol=1e-4, rtol=1e-4)


def test_the_cache_budget_counts_the_drafters_weights_and_its_cache(monkeypatch):
    executor = kit_engine().executor
    drafter, token_bytes = executor.drafter.block, (4 + 3) * 2 * 2 * 32 * 4
    modules = executor.target, drafter.backend.context, drafter.backend.block
    tensors = {*drafter.tables.inputs, *(x for module in modules for x in module.parameters())}
    weights = sum(x.numel() * x.element_size() for x in tensors)
    monkeypatch.setattr(kv_sizing, "host_memory", lambda: (weights + 320 * token_bytes) / kv_sizing.HOST_SHARE)
    assert kit_engine().limits.kv_cache_tokens == 320
    assert kit_engine(speculation="off").limits.kv_cache_tokens > 320 * 7 / 4
