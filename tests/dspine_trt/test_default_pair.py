"""A real model, end to end."""

import pytest
import torch
from scipy import stats

from dspine_trt import LLM, SamplingParams
from dspine_trt.defaults import TARGET
from dspine_trt.prompts import BUILT_IN
from tests.support.kit import ids

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def llm():
    with LLM(device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)


def test_greedy_output_equals_transformers_and_most_tokens_are_drafts(llm, peer):
    results = llm.chat(BUILT_IN[:4], SamplingParams(max_tokens=48))
    for result in results:
        prompt = result.prompt_token_ids
        with torch.no_grad():
            logits = peer(torch.tensor([prompt + ids(result)[:-1]])).logits[0, len(prompt) - 1 :]
        assert ids(result) == logits.argmax(-1).tolist()
    assert sum(result.speculation.acceptance_length for result in results) / 4 > 2


def test_a_token_chosen_in_a_round_follows_the_targets_distribution(llm, peer):
    prompt = llm.tokenizer.encode("My favourite colour", 99)
    with torch.no_grad():
        first = int(peer(torch.tensor([prompt])).logits[0, -1].argmax())
        chances = peer(torch.tensor([[*prompt, first]])).logits[0, -1].double().softmax(0)
    results = llm.generate([prompt] * 3, [SamplingParams(n=128, max_tokens=2, temperature=1, seed=s) for s in range(3)])
    seconds = torch.tensor(
        [out.token_ids[1] for result in results for out in result.outputs if out.token_ids[0] == first]
    )

    common = chances * len(seconds) >= 5
    counts = seconds.bincount(minlength=len(chances))
    observed, expected = ([*x[common].tolist(), float(x[~common].sum())] for x in (counts, chances * len(seconds)))
    assert len(observed) > 4
    assert stats.chisquare(observed, expected).pvalue > 1e-3
