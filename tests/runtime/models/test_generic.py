"""The Transformers backend against Transformers' eager forward pass, on small random models that it saves itself."""

import random

import pytest
import torch

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_trt import SamplingParams
from tests.runtime.test_batch_invariance import assert_invariant
from tests.support.fakes import make_engine, right_for, run
from tests.support.generic import FAMILIES, VOCABULARY, save_family
from tests.support.kit import DRAFTER, ids, kit_engine, open_kit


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["gemma 2", "gemma 4 with experts", "gpt-oss", "mixtral", "gpt-2"])
def test_logprobs_have_the_same_bits_however_a_token_is_computed(tmp_path, name, dtype):
    save_family(tmp_path, name)
    rng = random.Random(0)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in (70, 131, 3)]
    assert_invariant(Checkpoints.open(tmp_path, DRAFTER), dtype, prompts, 8, rng)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_gpu_it_matches_transformers_and_passes_the_start_up_checks(tmp_path, name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    model = save_family(tmp_path, name)
    prompt = torch.randint(3, 200, (21,)).tolist()
    sizes = {"max_batch_size": 1, "max_num_tokens": 16, "max_seq_len": 64, "max_draft_tokens": 3}
    with open_kit(tmp_path, device="cuda", dtype="float32", speculation="tree", **sizes) as llm:
        answer = ids(llm.generate(prompt, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))[0])
        assert [check for check in llm.setup.checks if check.outcome == "fallback"] == []
        assert llm.setup.batch_invariant
    with torch.no_grad():
        assert answer == model(torch.tensor([prompt + answer[:-1]])).logits[0, 20:].argmax(-1).tolist()
