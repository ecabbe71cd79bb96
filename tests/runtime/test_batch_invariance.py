"""A token's logprobs have the same bits however it is computed."""

import random

import pytest
import torch

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.layers.quantization import PanelMatrix
from dspine_runtime.loader.load import load_engine, load_target
from dspine_runtime.loader.resolve import resolve_config
from dspine_trt.defaults import with_defaults
from dspine_trt.tools.comparison import ROUNDING, first_difference
from tests.runtime.models.test_causal_lm import EXPERTS, KIT_SIZES, saved_model
from tests.support.fakes import drain, run, submit
from tests.support.hybrid import save_hybrid
from tests.support.kit import DRAFTER, J_ANSWER, TARGET, J, kit_engine, open_kit

SAMPLERS = [{}, {"temperature": 1.1, "seed": 4}, {"temperature": 0.9, "top_p": 0.9, "seed": 5, "presence_penalty": 0.3}]


@pytest.fixture(autouse=True)
def three_threads():
    """PyTorch's own reductions change their order when they are shared between threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module", params=["kit", "hybrid", "experts", "biases and a window"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    if request.param == "hybrid":
        save_hybrid(folder)
    elif request.param == "experts":
        saved_model(folder, "Qwen3Moe", **KIT_SIZES, **EXPERTS)
    elif request.param != "kit":
        saved_model(folder, "Qwen2", **KIT_SIZES, use_sliding_window=True, sliding_window=50, max_window_layers=2)
    return Checkpoints.open(TARGET if request.param == "kit" else folder, DRAFTER)


def assert_invariant(pair, dtype, prompts, max_tokens, rng, device="cpu"):
    common = {"device": device, "dtype": dtype, "batch_invariant": True, "max_batch_size": 4}

    def engine(max_num_tokens=512, **options):
        return load_engine(pair, resolve_config(pair, **common, max_num_tokens=max_num_tokens, **options), target)[0]

    def together(engine):
        requests = [submit(engine, prompt, max_tokens=max_tokens, logprobs=3, **sampler) for prompt, sampler in jobs]
        drain(engine)
        return requests

    target = load_target(pair, resolve_config(pair, **common))
    jobs = list(zip(prompts, SAMPLERS))
    plain = engine(speculation="off", prefix_cache_tokens=0)
    alone = [run(plain, prompt, max_tokens=max_tokens, logprobs=3, **sampler).logprobs for prompt, sampler in jobs]

    trees = engine(speculation="tree", max_draft_tokens=rng.choice([9, 30]))
    assert [request.logprobs for request in together(trees)] == alone, "in a batch of trees"
    again = together(trees)
    assert any(request.cached_tokens for request in again)
    assert [request.logprobs for request in again] == alone, "from the prefix cache"

    chunked = engine(speculation="chain", max_num_tokens=rng.randrange(5, 40))
    assert [request.logprobs for request in together(chunked)] == alone, "prefilled in chunks"

    prompt, sampler = jobs[0]
    recomputed = run(plain, prompt + [entry.token_id for entry in alone[0][:-1]], max_tokens=1, logprobs=3, **sampler)
    assert recomputed.logprobs == alone[0][-1:], "recomputed"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(2))
def test_logprobs_have_the_same_bits_however_a_token_is_computed(pair, dtype, seed):
    rng = random.Random(seed)
    lengths = rng.randrange(100, 125), rng.randrange(290, 330), rng.randrange(1, 20)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in lengths]
    assert_invariant(pair, dtype, prompts, 30, rng)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_they_have_on_a_gpu_too(pair, dtype, monkeypatch):
    """The first two answers cross the end of a tile of keys, and the second that of a segment too."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    torch.set_num_threads(1)
    rng = random.Random(0)
    lengths = rng.randrange(120, 127), rng.randrange(505, 511), rng.randrange(1, 20)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in lengths]
    assert_invariant(pair, dtype, prompts, 14, rng, "cuda")


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_default_pair_is_invariant(dtype):
    pair = Checkpoints.open(*with_defaults(None, None))
    texts = "Write a Python function that reverses a string.", "Tell me a story.", "Why is the sky blue?"
    prompts = [pair.target.tokenizer.encode_chat([{"role": "user", "content": text}], {}, 100) for text in texts]
    assert_invariant(pair, dtype, prompts, 10, random.Random(0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_preempted_request_keeps_its_bits(device):
    def logprobs(**options):
        engine = kit_engine(device=device, dtype="bfloat16", max_batch_size=3, max_num_tokens=128, **options)
        requests = [submit(engine, [first, *J], max_tokens=100, logprobs=3) for first in range(3)]
        drain(engine)
        return [request.logprobs for request in requests]

    assert logprobs(speculation="tree", kv_cache_tokens=256) == logprobs(speculation="off")


def test_it_is_on_by_default_and_turning_it_off_frees_the_products():
    with open_kit(dtype="bfloat16") as default, open_kit(dtype="bfloat16", batch_invariant=False) as free:
        assert (default.setup.batch_invariant, free.setup.batch_invariant) == (True, False)
        formats = [llm._engine_thread._engine.executor.target.head.format for llm in (default, free)]
    assert [each is PanelMatrix for each in formats] == [True, False]
    with pytest.raises(ValueError, match="batch_invariant must be True or False"):
        open_kit(batch_invariant="yes")


def test_with_invariance_a_near_tie_excuses_only_a_peer(monkeypatch):
    monkeypatch.setitem(ROUNDING, torch.float32, torch.inf)
    other = [*J_ANSWER[:2], 64]
    with open_kit() as invariant, open_kit(batch_invariant=False) as free:
        assert not first_difference(invariant, J, J_ANSWER, other).is_rounding
        assert first_difference(invariant, J, J_ANSWER, other, other_may_round=True).is_rounding
        assert first_difference(free, J, J_ANSWER, other).is_rounding
