"""Graph replay and each backend on a real GPU. The kernels' own GPU tests are in `plugins/test_kernels.py`."""

import pytest
import torch

from dspine_build.builder import build
from dspine_build.toolchain import obstacle
from dspine_runtime import tuning
from dspine_runtime.backends.parity import Parity
from dspine_trt import LLM, SamplingParams
from dspine_trt.cli import main
from dspine_trt.comparison import first_difference
from tests.support.fakes import drain, run, submit
from tests.support.families import make_variant
from tests.support.hybrid import save_hybrid
from tests.support.kit import ACCEPTED, ANSWERS, DRAFTER, END_TOKENS, PROMPTS, TARGET, ids, kit_engine, open_kit

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "dtype": "float32", "max_batch_size": 4, "max_num_tokens": 64}


@pytest.mark.parametrize("backend", ["torch", "tensorrt", "torch-tensorrt"])
def test_a_backend_drafts_as_the_authors_do(tmp_path, backend):
    if backend != "torch" and (problem := obstacle(backend, torch.device("cuda"))):
        pytest.skip(problem)
    build(TARGET, DRAFTER, tmp_path / "bundle", backend=backend, dtype="float32", max_batch_size=4, max_num_tokens=64)
    with open_kit(tmp_path / "bundle", None, backend=backend, speculation="chain", **ON_GPU) as llm:
        assert llm.setup.backend == backend
        for results in (llm.generate(PROMPTS), [llm.generate(prompt) for prompt in PROMPTS]):
            assert [ids(result) for result in results] == ANSWERS
            assert [result.speculation.accepted for result in results] == ACCEPTED


@pytest.mark.parametrize("backend", ["torch", "tensorrt", "torch-tensorrt"])
def test_a_default_bundle_matches_the_reference_and_accepts_well(tmp_path, backend):
    if backend != "torch" and (problem := obstacle(backend, torch.device("cuda"))):
        pytest.skip(problem)
    build(TARGET, DRAFTER, tmp_path / "bundle", backend=backend, max_batch_size=1, max_num_tokens=64)
    with LLM(tmp_path / "bundle", backend=backend) as llm:
        assert isinstance(llm.setup.parity, Parity), llm.setup.parity
        result = llm.generate(PROMPTS[0])
    assert (ids(result), result.speculation.acceptance_length > 8) == (ANSWERS[0], True)


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
@pytest.mark.parametrize("name", ["dflash", "dspark", "dspark rnn", "dflash2"])
def test_each_family_drafts_as_on_the_cpu(tmp_path, name, backend):
    if backend != "torch" and (problem := obstacle(backend, torch.device("cuda"))):
        pytest.skip(problem)
    draft, accepted = make_variant(name, tmp_path / "draft"), []
    build(TARGET, draft, tmp_path / "bundle", backend=backend, dtype="float32", max_batch_size=4, max_num_tokens=64)
    for models, options in (((tmp_path / "bundle", None), ON_GPU | {"backend": backend}), ((TARGET, draft), {})):
        with open_kit(*models, speculation="chain", **options) as llm:
            accepted.append([result.speculation.accepted for result in llm.generate(PROMPTS)])
    assert accepted[0] == accepted[1]


def test_a_language_model_drafts_in_replayed_graphs():
    with open_kit(draft=TARGET, speculation="chain", **ON_GPU) as llm:
        results = llm.generate(PROMPTS)
    assert [ids(result) for result in results] == ANSWERS
    assert {count for result in results for count in result.speculation.accepted[:-1]} == {4}


def test_a_hybrids_trees_give_the_cpus_tokens(tmp_path):
    save_hybrid(tmp_path)
    answers, params = [], SamplingParams(max_tokens=40)
    for draft, options in ((DRAFTER, ON_GPU | {"speculation": "tree"}), (None, {})):
        with open_kit(tmp_path, draft, **options) as llm:
            answers.append([ids(result) for result in llm.generate([[5] * 300, *PROMPTS, [5] * 310], params)])
    assert answers[0] == answers[1]


def test_replayed_trees_give_the_cpus_tokens_through_preemption_and_every_sampler():
    kinds = [
        {},
        {"temperature": 1.2, "top_k": 9, "top_p": 0.9},
        {"temperature": 1, "frequency_penalty": 0.4, "logprobs": 2},
    ]
    answers = []
    for options in (ON_GPU | {"speculation": "tree", "kv_cache_tokens": 320}, {"speculation": "off"}):
        engine = kit_engine(**options)
        requests = [submit(engine, prompt, max_tokens=80, seed=3, **kind) for kind in kinds for prompt in PROMPTS]
        drain(engine)
        answers.append([request.tokens for request in requests])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_the_planner_and_tuned_products_give_the_cpus_tokens(monkeypatch, quantization):
    monkeypatch.setattr(tuning, "LEAST_BYTES", 36_000)  # In FP8, only the largest two shapes.
    answers = []
    for options in (ON_GPU | {"speculation": "auto"}, {"speculation": "off"}):
        with open_kit(**options, quantization=quantization) as llm:
            answers.append([ids(result) for result in llm.generate(PROMPTS, SamplingParams(max_tokens=60))])
    assert answers[0] == answers[1]


def test_the_benchmark_times_captured_stages(capsys):
    options = ["--modes", "off,tree", "--peers", "none", "--limit", "1", "--max-tokens", "16", "--dtype", "float32"]
    assert main(["bench", "--model", str(TARGET), "--draft", str(DRAFTER), *options]) == 0
    assert "ms by stage" in capsys.readouterr().out


@pytest.mark.parametrize("compiled", ["--no-compile", "--compile"])
def test_a_drafter_trains(tmp_path, compiled):
    budget = "--tokens=30000", "--steps=150", "--max-tokens=192", "--block=4"
    assert main(["train", f"--target={TARGET}", f"--output={tmp_path}", "--device=cuda", compiled, *budget]) == 0
    with open_kit(draft=tmp_path, speculation="chain") as llm:
        assert min(result.speculation.acceptance_length for result in llm.generate(PROMPTS[:2])) > 2


def test_a_steady_round_is_a_replay_that_allocates_nothing():
    engine = kit_engine(**ON_GPU, speculation="off")
    run(engine, PROMPTS[1], eos=END_TOKENS)
    reserved, calls = torch.cuda.memory_reserved(), []
    engine.decoder.target.head.register_forward_hook(lambda module, inputs, logits: calls.append(len(logits)))
    assert run(engine, PROMPTS[1], eos=END_TOKENS).tokens == ANSWERS[1]
    assert (torch.cuda.memory_reserved(), calls) == (reserved, [1]), "only prefill runs Python"


def test_bfloat16_differs_from_plain_decoding_only_at_near_ties():
    options, params = ON_GPU | {"dtype": "bfloat16"}, SamplingParams(max_tokens=160)
    with open_kit(**options, speculation="tree") as fast, open_kit(**options, speculation="off") as plain:
        results = fast.generate(PROMPTS, params)
        differences = [
            first_difference(plain, x, ids(plain.generate(x, params)), ids(y)) for x, y in zip(PROMPTS, results)
        ]
    assert [str(difference) for difference in differences if difference and not difference.is_rounding] == []
    assert sum(len(result.speculation.accepted) for result in results) < 100
