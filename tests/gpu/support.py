"""What the tests of the GPU path share."""

from dspine_trt import SamplingParams
from tests.support.kit import ANSWERS, PROMPTS, ids

ON_GPU = {"device": "cuda", "dtype": "float32", "max_batch_size": 4, "max_num_tokens": 64}
SMALLEST = ON_GPU | {"max_batch_size": 1, "max_num_tokens": 32, "speculation": "tree", "max_draft_tokens": 7}


def fallbacks(llm):
    """By name, why each check at start-up ended in a fallback."""
    return {check.name: check.detail for check in llm.setup.checks if check.outcome == "fallback"}


def replaced(llm):
    """The operators that PyTorch runs. That may also cost the CUDA graphs, and batch invariance."""
    return fallbacks(llm).keys() - {"CUDA graphs", "batch invariance"}


def assert_answers(llm, tokens=24):
    assert ids(llm.generate(PROMPTS[0], SamplingParams(max_tokens=tokens))) == ANSWERS[0][:tokens]
