import json

import pytest

from benchmarks import gpu_targets
from dspine_runtime.executor.round import RoundExecutor
from dspine_trt.bench import machine, workload
from dspine_trt.tools import published_shapes
from tests.runtime.models.test_causal_lm import EXPERTS
from tests.support.hybrid import LAYERS
from tests.support.kit import ACCEPTED, DRAFTER, TARGET, asked, with_thinking

from .test_cli import PAIR


@pytest.fixture(autouse=True)
def quick_bandwidth(monkeypatch):
    monkeypatch.setattr(machine, "measure_bandwidth", lambda device: 1e9)


@pytest.fixture
def tiny_shapes(monkeypatch):
    configs = [
        json.loads((folder / "config.json").read_text()) | {"eos_token_id": None} for folder in (TARGET, DRAFTER)
    ]
    monkeypatch.setitem(published_shapes.SHAPES, "tiny", configs)
    hybrid = LAYERS | {"architectures": ["Qwen3_5ForCausalLM"], "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    monkeypatch.setitem(published_shapes.SHAPES, "tiny hybrid", (hybrid | {"linear_conv_kernel_dim": 4}, configs[1]))
    experts = configs[0] | EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    experts.pop("layer_types", None)
    monkeypatch.setitem(published_shapes.SHAPES, "tiny experts", (experts, configs[1]))


def results_in(folder):
    return {(x["name"], x["concurrency"]): x for x in json.loads((folder / "bench.json").read_text())["results"]}


def test_every_mode_and_peer_runs_and_is_written_up(dspine, tmp_path, questions):
    pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    sweep = ["--concurrency", "1,2", "--peers", "generate,lookup,static", "--output", tmp_path / "out"]
    status, out, _ = dspine("bench", *PAIR, "--prompts", questions, *sweep)
    results = results_in(tmp_path / "out")

    assert (status, (tmp_path / "out/bench.txt").read_text()) == (0, out)
    assert (tmp_path / "out/bench.png").read_bytes().startswith(b"\x89PNG")
    assert [x["agreement"] for x in results.values()] == [None, *["same"] * 6, None, *["same"] * 5]
    chain, accepted = results["chain", 1], [count for case in ACCEPTED[:3] for count in case]
    assert chain["acceptance_length"] == (51 + 114 + 97) / len(accepted)
    assert chain["acceptance_by_position"][0] == sum(count > 0 for count in accepted) / len(accepted)
    assert chain["time_per_round"] == pytest.approx(chain["time_per_token"] * chain["acceptance_length"])
    assert [seconds > 0 for seconds in results["off", 1]["stages"].values()] == [False, True, True, True, False]
    assert all(chain[key] > 0 for key in ("time_to_first_token", "tokens_per_second", "peak_bytes", "bandwidth_share"))


@pytest.mark.parametrize("sampling", [[], ["--temperature", 1]])
def test_a_mode_that_changes_the_tokens_fails_the_run(dspine, monkeypatch, sampling):
    # The accepted K and V are never moved into place.
    monkeypatch.setattr(RoundExecutor, "commit", lambda *arguments: None)
    status, out, err = dspine("bench", *PAIR, "--modes", "off,tree", "--peers", "none", "--max-tokens", 40, *sampling)
    assert (status, "DIFFERS" in out, "changed the output" in err) == (1, True, True)


def test_the_report_records_the_thinking_mode(dspine, tmp_path, questions):
    model = ["--model", with_thinking(tmp_path / "target"), "--prompts", questions, "--limit", 1, "--peers", "none"]
    for flag, length in (("--thinking", 48), ("--no-thinking", 48 + len("<think></think>"))):
        dspine("bench", *model, "--max-tokens", 2, flag, "--output", tmp_path)
        report = json.loads((tmp_path / "bench.json").read_text())
        assert (report["enable_thinking"], report["results"][0]["context"]) == (flag == "--thinking", length)


def test_prompts_are_padded_to_the_context_and_keep_their_question(kit):
    (prompt,) = workload.encode_prompts(kit.tokenizer, [asked("Why?")], 500, False, 1024)
    assert (len(prompt), kit.tokenizer.decode(prompt).endswith("\n\nWhy?\nassistant\n")) == (500, True)


def test_shapes_that_cannot_fit_are_refused_at_once(dspine, monkeypatch):
    monkeypatch.setattr("dspine_runtime.startup.kv_sizing.host_memory", lambda: 16e9)
    assert "need 61 GB in bfloat16" in dspine("bench", "--shapes", "qwen3.8-27b", "--device", "cpu")[2]


@pytest.mark.parametrize("name", ["tiny", "tiny hybrid"])
def test_shapes_force_eight_accepted_drafts_and_report_only_times(dspine, tmp_path, tiny_shapes, name):
    options = ["--context", 50, "--max-tokens", 28, "--max-draft-tokens", 63, "--output", tmp_path, "--device", "cpu"]
    assert dspine("bench", "--shapes", name, *options)[0] == 0
    results = results_in(tmp_path)
    assert [results[mode, 1]["rounds"] for mode in ("off", "chain", "tree")] == [27, 3, 3]
    assert all(x["time_per_round"] and not (x["acceptance_length"] or x["tokens_per_second"]) for x in results.values())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["--modes", "fast"], "--modes"), (["--peers", "vllm"], "--peers"), (["--concurrency", "1,0"], "--concurrency"),
     (["--context", 5000], "--context"), (["--context", 1000], "max_tokens"), (["--shapes", "qwen3-8b"], "--model"),
     (["--modes", "off,chain", "--max-draft-tokens", 99], "max_draft_tokens")],
)  # fmt: skip
def test_a_bad_option_is_named(dspine, arguments, named):
    status, _, err = dspine("bench", *PAIR, *arguments)
    assert (bool(status), named in err.splitlines()[-1]) == (True, True)


def test_the_script_for_the_gpu_targets_runs_on_tiny_shapes(tiny_shapes, monkeypatch, tmp_path, capsys):
    for name, value in {
        "SHAPES": "tiny",
        "HYBRID": "tiny hybrid",
        "EXPERTS": ("tiny experts",),
        "CONTEXT": 32,
        "LONG": 300,
        "BATCH": 2,
        "TOKENS": 20,
    }.items():
        monkeypatch.setattr(gpu_targets, name, value)
    load = {"PREFILLS": (8, 300), "BATCHES": (2, 4), "CONTEXT": 32, "BATCH_CONTEXT": 16, "UNEVEN_BATCH": 4}
    for name, value in load.items():
        monkeypatch.setattr(gpu_targets.gpu_load, name, value)
    monkeypatch.setattr(gpu_targets, "obstacle", lambda *_: "left out")
    gpu_targets.main(tmp_path)
    out = capsys.readouterr().out
    assert "27B round" in out and "its tables" in out and "tiny experts, round of 16" in out
    assert all(what in out for what in ("plain step", "FP8 target", "all injections", "top-p", "pass, torch backend"))
    for workload_name in ("prefill of 300", "plain step, 4 requests"):
        assert all(f"{workload_name}{way}" in out for way in (" ", ", without invariance", ", Transformers"))
    assert "with one context of 300" in out
