"""Rounds as CUDA graphs: what is captured, and when."""

import gc

import pytest
import torch

from dspine_runtime.core.round_shapes import SamplerMode
from dspine_runtime.utils.graph_capture import capture, on_host
from dspine_runtime.utils.streams import side_stream
from dspine_trt import GuidedDecodingParams, SamplingParams
from tests.support.fakes import drain, run, submit
from tests.support.kit import ANSWERS, END_TOKENS, PROMPTS, ids, kit_engine, open_kit

from .support import ON_GPU, SMALLEST

pytestmark = pytest.mark.gpu


@pytest.mark.quick
def test_a_short_prefill_and_a_steady_round_are_replays_that_allocate_nothing():
    engine = kit_engine(**ON_GPU, speculation="off")
    run(engine, PROMPTS[1], max_tokens=20)
    reserved, calls = torch.cuda.memory_reserved(), []
    engine.executor.target.head.register_forward_hook(lambda module, inputs, logits: calls.append(len(logits)))
    assert run(engine, PROMPTS[1], max_tokens=20, eos=END_TOKENS).tokens == ANSWERS[1][:20]
    assert (torch.cuda.memory_reserved(), calls) == (reserved, [])


@pytest.mark.quick
def test_prompts_share_a_prefill_graph_unless_they_are_too_long_or_need_the_full_sampler():
    engine, calls = kit_engine(**ON_GPU | {"max_num_tokens": 300}, speculation="off", prefix_cache_tokens=0), []
    on_cpu = kit_engine(speculation="off")
    engine.executor.target.register_forward_pre_hook(lambda module, inputs: calls.append(len(inputs[0])))
    for lengths, params in (([5, 1, 70], {"temperature": 1, "seed": 2}), ([257], {}), ([9], {"logit_bias": {3: 2}})):
        answers = []
        for each in (engine, on_cpu):
            requests = [submit(each, (PROMPTS[0] * 9)[:length], max_tokens=1, **params) for length in lengths]
            drain(each)
            answers.append([request.tokens for request in requests])
        assert answers[0] == answers[1]
    assert calls == [257, 9]


@pytest.mark.quick
def test_a_graph_for_logprobs_is_captured_when_first_needed_in_memory_that_was_set_aside(no_compiler):
    engine, on_cpu = kit_engine(**SMALLEST), kit_engine(speculation="off")
    graphs = engine.runner.graphs
    run(engine, PROMPTS[0], max_tokens=2)
    before, reserved = graphs.shapes, torch.cuda.memory_reserved()

    found, right = (run(each, PROMPTS[0], max_tokens=30, logprobs=2, presence_penalty=0.3) for each in (engine, on_cpu))
    assert found.tokens == right.tokens
    assert [x.logprob for x in found.logprobs] == pytest.approx([x.logprob for x in right.logprobs], abs=1e-3)
    assert [shape.sampler_mode for shape in graphs.shapes if shape not in before] == [SamplerMode.FULL]
    assert graphs.eager == {}
    assert torch.cuda.memory_reserved() <= reserved


def test_a_grammar_breaks_the_graphs_for_the_host_and_gives_the_cpus_tokens(no_compiler):
    pytest.importorskip("llguidance")
    params = SamplingParams(max_tokens=30, guided_decoding=GuidedDecodingParams(regex=r'\{"[a-f]{9}": [0-9]{4,9}\}'))
    answers = []
    for options in (SMALLEST | {"max_batch_size": 2}, {"speculation": "off"}):
        with open_kit(**options) as llm:
            answers.append([ids(llm.generate(PROMPTS[0], params)), *map(ids, llm.generate(PROMPTS[1:3], params))])
    assert answers[0] == answers[1]


@pytest.mark.quick
def test_an_engine_that_is_dropped_with_a_round_in_flight_cannot_write_to_later_tensors():
    engine = kit_engine(**ON_GPU | {"max_batch_size": 1}, speculation="off")
    submit(engine, PROMPTS[0][:5], max_tokens=9)
    for _ in range(3):
        engine.step()
    del engine
    gc.collect()
    later = [torch.zeros(128, dtype=torch.int32, device="cuda") for _ in range(200)]
    assert not torch.cat(later).any()


@pytest.mark.quick
def test_each_step_of_the_host_runs_between_two_graphs_at_every_replay():
    device, seen = torch.device("cuda", 0), []
    total = torch.zeros(1, device=device)

    def work():
        total.add_(1)
        on_host(lambda: seen.append(total.item()))
        total.add_(10)

    with side_stream(device):
        replay = capture(work, device)
        replay()
        replay()
    assert (seen, total.item()) == ([1, 12, 23], 33)


@pytest.mark.quick
def test_the_stages_of_a_round_carry_nvtx_ranges(monkeypatch):
    engine, names = kit_engine(**ON_GPU | {"max_batch_size": 1}, speculation="off"), []
    push = torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: (names.append(name), push(name))[1])
    engine.runner.graphs.disable("ranges are not replayed")
    run(engine, PROMPTS[0][:5], max_tokens=2)
    assert names[:7] == ["prefill", "round", "draft", "select", "verify", "accept", "commit"]
