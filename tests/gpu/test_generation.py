"""Graph replay and each backend on a GPU. The kernels' own GPU tests are in `plugins/test_kernels.py`."""

import itertools
from functools import partial

import pytest
import torch

from dspine_runtime.core.round_shapes import RoundShape, RoundShapes
from dspine_runtime.executor.model_runner import ModelRunner
from dspine_runtime.startup import gemm_autotune
from dspine_runtime.utils.device import upload
from dspine_trt import PrefixVerification, SamplingParams
from dspine_trt.cli import main
from tests.support.fakes import drain, submit
from tests.support.hybrid import save_hybrid
from tests.support.kit import ANSWERS, DRAFTER, PROMPTS, TARGET, ids, kit_engine, open_kit

from .support import ON_GPU, SMALLEST, assert_answers

pytestmark = pytest.mark.gpu


def test_a_language_model_drafts_in_replayed_graphs():
    with open_kit(draft=TARGET, speculation="chain", **ON_GPU) as llm:
        results = llm.generate(PROMPTS)
    assert [ids(result) for result in results] == ANSWERS
    assert {count for result in results for count in result.speculation.accepted[:-1]} == {4}


def test_ngram_drafts_give_the_cpus_tokens_and_are_accepted():
    params = SamplingParams(max_tokens=40, logit_bias={5: 100})
    with open_kit(draft=None, **ON_GPU | {"speculation": "auto", "max_batch_size": 2}) as llm:
        answer, repetition = llm.generate(PROMPTS[:2], [SamplingParams(), params])
    assert ids(answer) == ANSWERS[0]
    assert ids(repetition) == [5] * 40
    assert max(repetition.speculation.accepted) > 2


def test_prefix_verification_starts_its_engine_while_serving_and_keeps_what_the_cpu_keeps():
    params = SamplingParams(max_tokens=20, prefix_verification=PrefixVerification(full=2, prefix=0, spacing=8))
    outputs = []
    for options in (ON_GPU | {"max_batch_size": 1}, {}):
        with open_kit(draft=TARGET, speculation="chain", **options) as llm:
            outputs.append(llm.generate(PROMPTS[0], params).outputs[0])
    on_gpu, on_cpu = outputs
    assert (on_gpu.token_ids, on_gpu.prefix_verification.kept) == (on_cpu.token_ids, 16)
    assert on_gpu.prefix_verification.scores == pytest.approx(on_cpu.prefix_verification.scores, abs=1e-3)


@pytest.mark.quick
def test_under_load_the_block_is_shorter_and_drafts_the_same_as_far_as_it_goes(no_compiler):
    engine = kit_engine(**SMALLEST)
    executor = engine.executor
    request = submit(engine, PROMPTS[0], max_tokens=50)
    while not request.tokens:
        engine.step()

    def draft(depth):
        batch = executor.state.gather(upload([1], executor.state.device))
        return [
            tensor.cpu()
            for tensor in executor.drafter.block.draft(batch.anchors, batch.context_lens, batch.page_table, depth)
        ]

    light, loaded = RoundShape(16, 64, 64), RoundShape(24, 96, 64)
    (candidates, transitions), short = (engine.runner.do(partial(draft, x.useful_depth)) for x in (light, loaded))
    assert (candidates.shape[1], short[0].shape[1]) == (15, 7)
    assert torch.equal(short[0], candidates[:, :7])
    torch.testing.assert_close(short[1], transitions[:, :7], atol=1e-3, rtol=0)


def test_a_large_batch_with_short_blocks_gives_the_right_tokens_and_is_accepted(no_compiler, monkeypatch):
    monkeypatch.setattr(RoundShapes, "budgets", lambda shapes, requests: [4 * requests])
    engine = kit_engine(**ON_GPU | {"max_batch_size": 17, "max_num_tokens": 512}, speculation="tree")
    requests = [submit(engine, PROMPTS[0], max_tokens=24) for _ in range(17)]
    drain(engine)
    assert [request.tokens for request in requests] == [ANSWERS[0][:24]] * 17
    assert max(len(request.rounds) for request in requests) < 12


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


@pytest.mark.parametrize("quantization", [None, "fp8", "int8", "int4"])
def test_the_planner_and_tuned_products_give_the_cpus_tokens(monkeypatch, quantization):
    monkeypatch.setattr(gemm_autotune, "LEAST_BYTES", 36_000)  # In FP8, only the largest two shapes.
    monkeypatch.setattr(gemm_autotune, "_PREFILL_TOKENS", 300)
    answers = []
    for options in (ON_GPU | {"speculation": "auto"}, {"speculation": "off"}):
        with open_kit(**options, quantization=quantization) as llm:
            answers.append([ids(result) for result in llm.generate(PROMPTS, SamplingParams(max_tokens=60))])
    assert answers[0] == answers[1]


@pytest.mark.quick
def test_requests_resume_in_the_same_graphs_after_a_failed_round(failures, no_compiler):
    run_round, calls = ModelRunner.run_round, itertools.count()

    def failing(*arguments):
        report = run_round(*arguments)
        if next(calls) == 2:
            raise RuntimeError("a round failed after it had been launched")
        return report

    with open_kit(**SMALLEST) as llm:
        failures.setattr(ModelRunner, "run_round", failing)
        assert_answers(llm, tokens=40)
    assert next(calls) > 3


def test_the_benchmark_times_captured_stages(capsys):
    options = ["--modes", "off,tree", "--peers", "none", "--limit", "1", "--max-tokens", "16", "--dtype", "float32"]
    assert main(["bench", "--model", str(TARGET), "--draft", str(DRAFTER), *options]) == 0
    assert "ms by stage" in capsys.readouterr().out


@pytest.mark.real_gpu("the autograd engine needs real CUDA streams")
@pytest.mark.parametrize("compiled", ["--no-compile", "--compile"])
def test_a_drafter_trains(tmp_path, compiled):
    budget = "--tokens=30000", "--steps=150", "--max-tokens=192", "--block=4"
    assert main(["train", f"--target={TARGET}", f"--output={tmp_path}", "--device=cuda", compiled, *budget]) == 0
    with open_kit(draft=tmp_path, speculation="chain") as llm:
        assert min(result.speculation.acceptance_length for result in llm.generate(PROMPTS[:2])) > 2
