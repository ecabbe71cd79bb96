"""The drafter's tensors and its acceptance. A wrong drafter still gives the right text, so text alone shows little."""

import pytest
import torch

from dspine_plugins.top_k import top_k
from dspine_runtime.models.drafters import dspine
from dspine_runtime.spec_decode import block_drafter
from dspine_trt import SamplingParams
from tests.support.fakes import drain, run, submit
from tests.support.kit import (
    ACCEPTED,
    ANSWERS,
    CASES,
    END_TOKENS,
    EXPECTED,
    PROMPTS,
    asked,
    check_draft,
    ids,
    kit_engine,
    open_kit,
    record_calls,
    record_drafts,
)
from tests.support.streams import like_a_gpu, moved

UNTUNED = {"draft_precision": "full", "copy_drafts": False, "calibrate": False}


@pytest.mark.parametrize("case", [0, 1])
def test_tensors_match_the_authors(case, monkeypatch):
    logits = []

    def keep_logits(first_pass, k):
        logits.append(first_pass)
        return top_k(first_pass, k=k)

    monkeypatch.setattr(dspine, "top_k", keep_logits)
    monkeypatch.setattr(block_drafter, "MOST_TOKENS", 0)  # A replay would not call Python.
    engine = kit_engine()
    drafts = record_drafts(engine)
    run(engine, PROMPTS[case], eos=END_TOKENS)
    for round_ in (0, 1):
        # The search for candidates leaves out the final norm's divisor, which scales all of a position's logits.
        found, expected = logits[round_][0], EXPECTED[f"dspine.case{case}.round{round_}.logits"]
        scales = expected.norm(dim=1, keepdim=True) / found.norm(dim=1, keepdim=True)
        torch.testing.assert_close(found * scales, expected, atol=1e-3, rtol=0)
        check_draft(case, round_, *(tensor[0] for tensor in drafts[round_]))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["user"][:12])
def test_tokens_text_and_acceptance_alone(kit, case):
    result = kit.chat(asked(case["user"]), SamplingParams(max_tokens=case["max_tokens"]))
    output = result.outputs[0]
    assert result.prompt_token_ids == case["prompt_token_ids"]
    assert (output.token_ids, output.text, output.finish_reason) == (case["token_ids"], case["text"], "stop")
    assert result.speculation.accepted == [round_["accepted"] for round_ in case["rounds"]["dspine"]]


def test_drafts_match_up_to_the_first_rejection():
    engine = kit_engine()
    chains = record_calls(engine.executor.drafter, "propose")
    for prompt in PROMPTS:
        run(engine, prompt, eos=END_TOKENS)
    for chain, right in zip(chains, (round_ for case in CASES for round_ in case["rounds"]["dspine"]), strict=True):
        assert chain[0][0, 1:].tolist()[: right["accepted"] + 1] == right["drafted"][: right["accepted"] + 1]


@pytest.mark.parametrize("gpu_settings", [False, True])
def test_tokens_and_acceptance_in_a_mixed_batch(gpu_settings):
    engine = kit_engine(max_batch_size=5, max_num_tokens=40)
    if gpu_settings:
        engine = moved(engine, like_a_gpu())
    greedy = []
    for index, prompt in enumerate(PROMPTS):
        greedy.append(submit(engine, prompt, eos=END_TOKENS))
        submit(engine, prompt[: 5 + index], max_tokens=9, temperature=1, seed=index, presence_penalty=index % 2)
        engine.step()
    drain(engine)
    assert [request.tokens for request in greedy] == ANSWERS
    assert [[round_.accepted for round_ in request.rounds] for request in greedy] == ACCEPTED


@pytest.mark.parametrize(("drafts", "rounds"), [(15, 84), (31, 76), (63, 69), (127, 63)])
def test_trees_need_the_rounds_that_best_first_search_does(drafts, rounds):
    with open_kit(speculation="tree", max_draft_tokens=drafts, **UNTUNED) as llm:
        results = llm.generate(PROMPTS)
    assert [ids(result) for result in results] == ANSWERS
    assert sum(len(result.speculation.accepted) for result in results) == rounds


def test_plain_decoding_loads_no_drafter():
    engine = kit_engine(speculation="off")
    assert engine.executor.drafter is None
    assert run(engine, PROMPTS[0], eos=END_TOKENS).tokens == ANSWERS[0]
