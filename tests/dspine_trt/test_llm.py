import asyncio
import gc
import itertools
import json
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dspine_runtime.core.request import Progress
from dspine_trt import CompletionOutput, GenerationError, SamplingParams
from tests.support.fakes import counter, counting, make_engine, run
from tests.support.kit import ANSWERS, CASES, J_ANSWER, PROMPTS, TARGET, J, asked, edited, ids, open_kit, with_thinking

ENDLESS = SamplingParams(ignore_eos=True)


def test_one_prompt_gives_one_result_and_a_list_a_list(kit):
    text = "<|im_start|>user\nWhat is the capital of Japan?<|im_end|>\n<|im_start|>assistant\n"
    assert [ids(kit.generate(form)) for form in (text, J, tuple(J), np.array(J), torch.tensor(J))] == [J_ANSWER] * 5
    results = kit.generate([text, PROMPTS[1]], [SamplingParams(max_tokens=3), SamplingParams()])
    assert [(result.prompt, ids(result)) for result in results] == [(text, J_ANSWER[:3]), (None, ANSWERS[1])]
    assert [ids(result) for result in kit.chat([asked(case["user"]) for case in CASES])] == ANSWERS


def test_steps_add_up_to_the_answer_even_when_read_later(kit):
    generation = kit.generate_async(PROMPTS[2], streaming=True)
    steps = [step.outputs[0] for step in generation]
    assert "".join(step.text_diff for step in steps) == steps[-1].text == CASES[2]["text"]
    assert [token for step in steps for token in step.token_ids_diff] == ids(generation.result()) == ANSWERS[2]
    assert [step.finish_reason for step in steps] == [None] * (len(steps) - 1) + ["stop"]
    assert len(steps) > 1
    assert len(list(kit.generate_async(J))) == 1


def test_async_streams_share_an_event_loop(kit):
    async def stream(prompt):
        return "".join([step.outputs[0].text_diff async for step in kit.generate_async(prompt, streaming=True)])

    async def main():
        return (
            await asyncio.gather(*map(stream, PROMPTS)),
            await kit.generate_async(J),
            await kit.generate_async(J).aresult(),
        )

    texts, *awaited = asyncio.run(main())
    assert texts == [case["text"] for case in CASES]
    assert [ids(result) for result in awaited] == [J_ANSWER] * 2


def test_cancelling_an_await_cancels_the_request(kit):
    generation = kit.generate_async(J, ENDLESS)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(generation.aresult(), 0.001))
    assert generation.result().outputs[0].finish_reason == "cancelled"


def test_a_result_can_be_sent_to_another_process(kit):
    result = pickle.loads(pickle.dumps(kit.chat(asked(CASES[0]["user"]), SamplingParams(logprobs=1))))
    assert (ids(result), result.outputs[0].text, len(result.outputs[0].logprobs)) == (J_ANSWER, CASES[0]["text"], 52)


def test_use_after_a_fork_is_refused_rather_than_left_hanging(kit, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(GenerationError, match="fork"):
        kit.generate(J)


def test_threads_get_their_own_answers(kit):
    with ThreadPoolExecutor(6) as pool:
        assert [ids(result) for result in pool.map(kit.generate, PROMPTS * 3)] == ANSWERS * 3


def test_abort_keeps_what_was_generated_and_does_not_harm_the_neighbour(kit):
    endless, beside = kit.generate_async(J, ENDLESS, streaming=True), kit.generate_async(J)
    for _ in endless:
        endless.abort()
    output = endless.result().outputs[0]
    assert output.finish_reason == "cancelled"
    assert output.token_ids[:1] == J_ANSWER[:1]
    assert ids(beside.result()) == J_ANSWER


def test_a_timeout_leaves_the_request_running(kit):
    generation = kit.generate_async(J, SamplingParams(ignore_eos=True, max_tokens=300))
    with pytest.raises(TimeoutError):
        generation.result(timeout=0)
    assert generation.result().outputs[0].length == 300


def test_a_stream_that_nobody_reads_holds_up_no_other_and_queues_nothing():
    with open_kit(max_num_tokens=32) as llm:
        unread, *streams = (llm.generate_async(J, streaming=True) for _ in range(8))
        long = llm.generate_async((J * 20)[:900], SamplingParams(max_tokens=2))
        assert [list(stream)[-1].outputs[0].token_ids for stream in streams] == [J_ANSWER] * 7
        assert long.result().outputs[0].length == 2
        assert [step.outputs[0].text_diff for step in unread] == [CASES[0]["text"]]


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        ([272], {}, "token of the prompt"),
        ([-1], {}, "token of the prompt"),
        ([1, 2.5], {}, "token of the prompt"),
        ([], {}, "empty"),
        ("", {}, "empty"),
        (b"hi", {}, "text or a list"),
        ("\ud800", {}, "surrogate"),
        ([1] * 1024, {}, r"max_seq_len \(1024\)"),
        ("x" * 10_000_000, {}, "too many"),
        (J, {"logit_bias": {272: 1}}, "logit_bias"),
        (J, {"logit_bias": {265: 100}}, "logit_bias"),
        (J, {"stop_token_ids": [272]}, "stop_token_ids"),
        (J, {"min_tokens": 1000}, "min_tokens"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_a_bad_request_is_refused_before_it_starts_and_harms_nobody(kit, prompt, params, named):
    beside = kit.generate_async(J)
    with pytest.raises(ValueError, match=named):
        kit.generate_async(prompt, SamplingParams(**params))
    with pytest.raises(ValueError, match=r"inputs\[1\]"):
        kit.generate([J, prompt], [SamplingParams(), SamplingParams(**params)])
    assert ids(beside.result()) == J_ANSWER


def test_a_prompt_that_cannot_fit_the_pool_is_refused_at_once():
    with open_kit(kv_cache_tokens=128) as llm, pytest.raises(ValueError, match=r"200 tokens.*kv_cache_tokens \(128\)"):
        llm.generate([1] * 200)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_tokens", 0), ("max_tokens", 2.0), ("n", 0), ("n", None), ("n", 10**6),
     ("temperature", -1), ("temperature", "1"), ("temperature", float("nan")),
     ("top_k", -2), ("top_p", 1.5), ("min_p", 2), ("seed", True), ("stop", ""), ("stop", [1]),
     ("stop_token_ids", 3), ("ignore_eos", "no"), ("repetition_penalty", 0), ("presence_penalty", float("inf")),
     ("logit_bias", [1]), ("logit_bias", {"a": 1}), ("logit_bias", {1: float("nan")}), ("logprobs", 21)],
)  # fmt: skip
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    "options",
    [{"device": "tpu"}, {"device": "cuda:99"}, {"dtype": "float16"}, {"dtype": "int8"}, {"backend": "onnx"},
     {"backend": "tensorrt"}, {"speculation": "on"}, {"speculation": "chain", "draft": None},
     {"max_draft_tokens": 16, "speculation": "chain"}, {"max_draft_tokens": 128, "speculation": "tree"},
     {"max_draft_tokens": 3, "speculation": "off"}, {"max_batch_size": 0}, {"max_seq_len": 1025},
     {"max_num_tokens": -1}, {"kv_cache_tokens": 3}],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        open_kit(**options)


def test_a_shorter_chain_is_a_prefix_of_the_block():
    with open_kit(speculation="chain", max_draft_tokens=4) as llm:
        result = llm.generate(J)
    assert (ids(result), set(result.speculation.drafted), result.speculation.accepted[0]) == (J_ANSWER, {4}, 4)


def test_bfloat16_runs_on_the_cpu():
    with open_kit(dtype="bfloat16", speculation="chain") as llm:
        result = llm.generate(J)
    assert ids(result) == J_ANSWER
    assert result.speculation.acceptance_length > 8


def test_a_failed_prompt_raises_and_loses_no_other_result(tmp_path):
    broken = edited(TARGET, tmp_path / "target", weights=lambda w: w["model.embed_tokens.weight"][93].fill_(torch.nan))
    with open_kit(broken) as llm:
        with pytest.raises(GenerationError, match="not finite") as caught:
            llm.generate(["~", J])
        with pytest.raises(GenerationError, match="not finite"):
            list(llm.generate_async("~", streaming=True))
        assert ids(caught.value.results[1]) == ids(llm.generate(J)) == J_ANSWER


def test_closing_cancels_what_is_running_and_refuses_more():
    with open_kit() as llm:
        generation = llm.generate_async(J, ENDLESS)
    assert generation.result(timeout=0).outputs[0].finish_reason == "cancelled"
    with pytest.raises(GenerationError, match="closed"):
        llm.generate(J)


def test_a_dropped_llm_finishes_its_requests_and_then_frees_everything():
    threads, llm = set(threading.enumerate()), open_kit()
    engine, generation = weakref.ref(llm._engine_thread._engine), llm.generate_async(J)
    del llm
    result = generation.result()
    del generation
    for _ in range(500):
        gc.collect()
        if engine() is None and set(threading.enumerate()) <= threads:
            break
        time.sleep(0.01)
    assert (engine(), set(threading.enumerate()) - threads, ids(result)) == (None, set(), J_ANSWER)


def test_template_arguments_reach_the_template_once(tmp_path):
    with open_kit(with_thinking(tmp_path / "target")) as llm:
        ways = {}, {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}
        on, *off = (
            llm.chat(asked(CASES[0]["user"]), SamplingParams(max_tokens=1), **way).prompt_token_ids for way in ways
        )
        assert (on, off) == (J, [J + llm.tokenizer.encode("<think></think>", 99)] * 2)


def test_recommended_params_fill_only_what_is_unset(kit, tmp_path):
    assert kit.recommended_params() == SamplingParams()
    folder = edited(TARGET, tmp_path / "target")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_k": 20}))
    with open_kit(folder) as llm:
        assert llm.recommended_params(top_k=5, seed=None) == SamplingParams(temperature=0.6, top_k=5)
        assert llm.recommended_params(temperature=0).effective_temperature == 0


def test_statistics_count_drafts_not_anchors_and_time_tokens_not_rounds():
    right, ticks = iter([3, 0, 1]), itertools.count(step=0.007)
    engine = make_engine(
        counter(), lambda history: counting(history)[: next(right)] + [0] * 3, clock=lambda: next(ticks)
    )
    output = CompletionOutput(run(engine, max_tokens=8), Progress(), 0)
    speculation = output.speculation
    assert (sum(speculation.drafted), speculation.accepted, speculation.acceptance_length) == (9, [3, 0, 1], 7 / 3)
    assert speculation.acceptance_by_position == [2 / 3, 1 / 3, 1 / 3]
    assert output.timing.time_per_token == pytest.approx(0.003)
