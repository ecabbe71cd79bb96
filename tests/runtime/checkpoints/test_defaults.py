"""A config takes its defaults from Transformers, which sees only the keys that its class declares."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dspine_runtime.checkpoints.target import TargetConfig
from dspine_runtime.models.registry import ARCHITECTURES, model_class
from dspine_runtime.utils.errors import CheckpointError
from dspine_runtime.utils.json_config import Settings
from tests.support.kit import TARGET, edited

KEYS = ["hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers", "head_dim", "rms_norm_eps"]
KEYS += ["layer_types", "sliding_window", "use_sliding_window", "max_window_layers", "full_attention_interval"]
KEYS += ["partial_rotary_factor", "rope_scaling", "rope_parameters", "max_position_embeddings", "attention_bias"]
KEYS += ["dtype", "id2label", "__class__"]


def read(architecture, **values):
    return TargetConfig.read(Settings({"architectures": [architecture], "rope_theta": 1e4} | values, ""))


def test_each_family_has_the_defaults_of_its_transformers_class():
    llama = read("LlamaForCausalLM", hidden_size=64, num_attention_heads=4).decoder
    assert (llama.head_dim, llama.kv_heads, llama.eps) == (16, 4, 1e-6)
    assert read("Qwen3ForCausalLM", hidden_size=64, head_dim=None).decoder.head_dim == 128
    qwen2 = read("Qwen2ForCausalLM", num_hidden_layers=3, use_sliding_window=True, max_window_layers=1).decoder
    assert qwen2.windows == (0, 4096, 4096)
    hybrid = read("Qwen3_5ForCausalLM", num_hidden_layers=4, full_attention_interval=2).decoder
    assert (hybrid.recurrent_layers, hybrid.head_dim, len(hybrid.rope.frequencies)) == ((0, 2), 256, 32)


def test_a_scaling_that_is_added_to_a_saved_config_keeps_its_base():
    yarn = {"rope_type": "yarn", "factor": 4.0}
    added = read("Qwen3ForCausalLM", rope_theta=None, rope_parameters={"rope_theta": 1e6}, rope_scaling=yarn)
    assert added == read("Qwen3ForCausalLM", rope_theta=1e6, rope_parameters=yarn)


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(ARCHITECTURES)),
    st.dictionaries(
        st.sampled_from(KEYS),
        st.sampled_from([None, True, -1, 0, 1, 3, 64, 0.5, "x", [], ["x"], [[]], {}, {"type": "yarn", "factor": 2}]),
        max_size=3,
    ),
)
def test_any_config_is_read_or_refused_with_a_checkpoint_error(architecture, values):
    try:
        config = read(architecture, **values)
    except CheckpointError:
        return
    assert config.model_class is model_class(architecture)
    assert config.decoder.hidden == (values.get("hidden_size") or read(architecture).decoder.hidden)


def test_transformers_is_imported_only_the_first_time_that_a_config_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("DSPINE_CACHE", str(tmp_path / "cache"))
    yarn = {"rope_type": "yarn", "factor": 4.0}
    folder = edited(TARGET, tmp_path / "target", lambda config: config["rope_parameters"].update(yarn))
    script = f"""
import sys
import dspine_trt.cli, dspine_trt.llm
from dspine_runtime.checkpoints.pair import Checkpoints
assert "transformers" not in sys.modules
config = Checkpoints.open({str(folder)!r}, None).target.config
assert "transformers.modeling_utils" not in sys.modules
print("transformers" in sys.modules, config)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script], text=True).split(" ", 1) for _ in range(2))
    assert (first[0], second[0]) == ("True", "False")
    assert first[1] == second[1]


def test_a_window_that_llama_cannot_have_is_refused():
    with pytest.raises(CheckpointError, match="use_sliding_window"):
        read("LlamaForCausalLM", use_sliding_window=True, sliding_window=8)
