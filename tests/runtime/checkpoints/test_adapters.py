"""LoRA adapters, against PEFT."""

import json
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.config.decoder import EMBEDDING, HEAD
from dspine_runtime.utils.errors import CheckpointError
from tests.runtime.models.test_causal_lm import saved_model
from tests.support.adapters import edit_adapter_config, save_adapter
from tests.support.fakes import run
from tests.support.hybrid import save_hybrid
from tests.support.kit import TARGET, edited, kit_engine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TABLES = ["embed_tokens", "lm_head"]
VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"layers.1.mlp.up_proj": 2, "up_proj": 3, "proj": 7},
        "alpha_pattern": {r"^model\.layers\.0\..*_proj": 20, "down_proj": 1},
    },
    "one layer": {"target_modules": ["k_proj"], "layers_to_transform": [1]},
    "dora": {"use_dora": True},
    "biases": {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True},
    "saved norms": {"modules_to_save": ["input_layernorm"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "dora tables": {"target_modules": TABLES, "use_dora": True},
    "tokens": {"trainable_token_indices": [7, 3]},
    "tokens of each table": {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}},
    "added tokens": {"vocabulary": 93, "trainable_token_indices": [91, 92]},
    "added and frozen": {"vocabulary": 99},
    "padding dropped": {"vocabulary": 85},
    "added and saved": {"vocabulary": 99, "modules_to_save": TABLES},
    "added, saved embedding": {"vocabulary": 99, "modules_to_save": ["embed_tokens"]},
    "added and adapted": {"vocabulary": 99, "target_modules": TABLES},
}
TIED_VARIANTS = {
    "kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added, adapted head": {"vocabulary": 99, "target_modules": ["lm_head"]},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {tied: tmp_path_factory.mktemp("base") for tied in (False, True)}
    for tied, folder in folders.items():
        saved_model(folder, "Qwen2", tie_word_embeddings=tied)
    return folders


@pytest.fixture
def adapter(tmp_path):
    save_adapter(TARGET, tmp_path / "adapter")
    return tmp_path / "adapter"


def assert_matches_peft(model, folder):
    """The engine gives the logprobs of the model as it was trained, and reads the weights that PEFT merges."""
    prompt = [7, 3, 5, model.get_input_embeddings().weight.shape[0] - 1, *range(10, 20)]
    request = run(kit_engine(folder, None, speculation="off", max_seq_len=64), prompt, max_tokens=4, logprobs=5)
    with torch.no_grad():
        logprobs = model(torch.tensor([prompt + request.tokens[:-1]])).logits[0, -4:].log_softmax(-1)
    found = torch.tensor([[*entry.top.values()] for entry in request.logprobs])
    torch.testing.assert_close(found, logprobs.topk(5).values, atol=5e-4, rtol=0)

    # PEFT merges in place, so it would add one side's update to both sides of a tie, unlike its forward pass.
    for module in model.get_output_embeddings().modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(module.weight.clone())
    merged = {name.replace("language_model.", ""): x for name, x in model.merge_and_unload().state_dict().items()}
    checkpoint = Checkpoints.open(folder, None).target
    for name in {*checkpoint.config.tensor_shapes(), HEAD}:
        tensor = checkpoint.files.tensor(checkpoint.head_name if name == HEAD else name)
        torch.testing.assert_close(tensor, merged[name], atol=1e-6, rtol=1e-5, msg=name)


@pytest.mark.parametrize(
    ("tied", "name"), [*((False, name) for name in VARIANTS), *((True, name) for name in VARIANTS | TIED_VARIANTS)]
)
def test_an_adapter_matches_peft(bases, tmp_path, tied, name):
    assert_matches_peft(save_adapter(bases[tied], tmp_path, **(VARIANTS | TIED_VARIANTS)[name]), tmp_path)


@pytest.mark.parametrize("multimodal", [False, True])
def test_an_adapter_of_a_hybrid_matches_peft(tmp_path, multimodal):
    """In the multimodal model, the vision tower is adapted too, and a pattern names the module as it was trained."""
    save_hybrid(tmp_path / "base", multimodal=multimodal)
    options = {"alpha_pattern": {"language_model.layers.0.linear_attn.in_proj_qkv": 30}, "use_dora": True}
    model = save_adapter(tmp_path / "base", tmp_path / "adapter", vocabulary=275, modules_to_save=TABLES, **options)
    assert_matches_peft(model, tmp_path / "adapter")


@pytest.mark.parametrize(("name", "head"), [("plain", EMBEDDING), ("added tokens", EMBEDDING), ("head", HEAD)])
def test_a_tied_head_takes_memory_of_its_own_only_if_it_differs(bases, tmp_path, name, head):
    save_adapter(bases[True], tmp_path, **VARIANTS[name])
    assert Checkpoints.open(tmp_path, None).target.head_name == head


def test_a_merge_keeps_no_tensor_and_leaves_the_others_in_their_16_bits(tmp_path, monkeypatch):
    save_adapter(TARGET, tmp_path, target_modules=["q_proj"])
    files, read, tensor = Checkpoints.open(tmp_path, None).target.files, [], ModelFiles.tensor

    def recording(files, name):
        read.append(weakref.ref(result := tensor(files, name)))
        return result

    monkeypatch.setattr(ModelFiles, "tensor", recording)
    dtypes = [files.tensor(f"model.layers.0.self_attn.{name}_proj.weight").dtype for name in "qk"]
    assert dtypes == [torch.float32, torch.bfloat16]
    assert [reference() for reference in read] == [None] * 4


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("alora_invocation_tokens", [5]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("use_qalora", True),
        ("fan_in_fan_out", True),
        ("use_next_years_lora", True),
        ("r", 0),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 2}),
        ("base_model_name_or_path", None),
        ("base_model_name_or_path", "/a/folder/on/the/trainer"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(adapter, key, value):
    edit_adapter_config(adapter, **{key: value})
    with pytest.raises(CheckpointError, match=f"adapter_config.json: {key}"):
        Checkpoints.open(adapter, None)


@pytest.mark.parametrize(
    ("settings", "edit", "problem"),
    [
        ({}, lambda x: x.pop(f"{QUERY}.lora_A.weight"), "missing tensor model.layers.0.self_attn.q_proj.lora_A"),
        ({}, lambda x: x.update({"base_model.model.score.weight": torch.ones(2)}), "unknown tensor score.weight"),
        ({}, lambda x: x.update({f"{QUERY}.lora_magnitude_vector": torch.ones(2)}), "unknown tensor .*magnitude"),
        ({}, lambda x: x.clear(), "has no tensors"),
        ({"use_dora": True}, len, "missing tensor .*lora_magnitude_vector"),
        ({"r": 8}, len, r"lora_A.weight has shape \[4, 96\], but the config implies \[8, 96\]"),
        ({"lora_bias": True}, len, "lora_bias cannot be merged"),
        (
            {},
            lambda x: x.update({f"base_model.model.{EMBEDDING}": torch.ones(280, 96)}),
            "resizes the vocabulary to 280, but does not hold lm_head.weight",
        ),
        (
            {"trainable_token_indices": [272]},
            lambda x: x.update({"base_model.model.lm_head.token_adapter.trainable_tokens_delta": torch.ones(1, 96)}),
            "trainable_token_indices must list rows of lm_head, which has 272",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(adapter, settings, edit, problem):
    tensors = {name: x.clone() for name, x in load_file(adapter / "adapter_model.safetensors").items()}
    edit(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_adapter_config(adapter, **settings)
    with pytest.raises(CheckpointError, match=problem):
        Checkpoints.open(adapter, None).check_weights()


def test_a_pickle_a_quantised_base_and_a_second_adapter_are_refused(adapter, tmp_path):
    quantised = edited(TARGET, tmp_path / "base", lambda x: x.update(quantization_config={"quant_method": "fp8"}))
    with pytest.raises(CheckpointError, match="quantization_config is set, so .* cannot be merged"):
        Checkpoints.open(quantised, None, adapter=adapter)
    with pytest.raises(ValueError, match="is itself an adapter"):
        Checkpoints.open(adapter, None, adapter=shutil.copytree(adapter, tmp_path / "second"))
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="adapter_model.bin is a pickle"):
        Checkpoints.open(adapter, None)


def test_only_whole_weights_make_a_folder_with_an_adapter_a_model(adapter, caplog):
    shutil.copy(TARGET / "config.json", adapter)
    assert Checkpoints.open(adapter, None).adapter
    shutil.copy(TARGET / "model.safetensors", adapter)
    assert not Checkpoints.open(adapter, None).adapter
    assert "its adapter is left out" in caplog.text
    assert Checkpoints.open(adapter, None, adapter=adapter).adapter


def test_each_of_the_adapters_text_files_outranks_the_bases(adapter):
    def opened():
        return Checkpoints.open(adapter, None).target

    messages = [{"role": "user", "content": "hi"}]
    assert opened().tokenizer.encode_chat(messages, {}, 99) != opened().tokenizer.encode("hi", 99)
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    assert opened().tokenizer.encode_chat(messages, {}, 99) == opened().tokenizer.encode("hi", 99)

    (adapter / "added_tokens.json").write_text("{}")
    with pytest.raises(CheckpointError, match="added_tokens.json"):
        opened()
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(TARGET / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|done|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    assert opened().tokenizer.encode("<|done|>", 99) == [tokenizer.token_to_id("<|done|>")]

    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert opened().end_tokens[0] == 7
