"""Targets with recurrent layers."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.spec_decode.drafter import Tree
from dspine_runtime.utils.errors import CheckpointError
from dspine_trt import SamplingParams
from dspine_trt.tools.comparison import first_difference
from tests.runtime.checkpoints.test_checkpoints import put
from tests.runtime.engine.test_core import audit, poison
from tests.support.fakes import DRAFTS, ScriptedDrafter, drain, make_engine, right_for, run, submit
from tests.support.hybrid import save_hybrid
from tests.support.kit import DRAFTER, TARGET, edited, ids, kit_engine, open_kit, record_drafts
from tests.support.streams import moved, shuffled

PROMPT = torch.randint(256, (150,), generator=torch.Generator().manual_seed(0)).tolist()
HYBRID = {"recurrent": True, "max_seq_len": 512, "kv_cache_tokens": 2048}
CACHING = HYBRID | {"prefix_cache_tokens": 2048, "snapshots": 2}


def load(folder, **options):
    return kit_engine(folder, None, speculation="off", **options).executor.target


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_hybrid(path := tmp_path_factory.mktemp("hybrid"))
    return path


@pytest.fixture(scope="module")
def target(folder):
    return load(folder)


class Branching(ScriptedDrafter):
    """Each token of the script comes after a wrong sibling, which has a child of its own that looks right."""

    def propose(self, state, batch, useful_depth):
        chain = super().propose(state, batch, useful_depth).tokens
        tokens = [chain[:, 0], *(x for token in chain.T[1:] for x in ((token + 5) % 272, token, token))]
        parents = torch.tensor([0, *(x for at in range(0, 3 * DRAFTS, 3) for x in (at, at + 1, at))], dtype=torch.int32)
        tokens = torch.stack(tokens, 1)
        return Tree(tokens, parents.expand_as(tokens), torch.zeros(tokens.shape))


def with_trees(target, script, **limits):
    sizes = make_engine(target, **limits).limits
    return EngineCore(RoundExecutor(target, Branching(script), sizes), RoundShapes(3 * DRAFTS + 1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multimodal": True},
        {"experts": True},
        {"stacked": True, "experts": True, "multimodal": True},
        {"tie_word_embeddings": True, "linear_conv_kernel_dim": 2},
        {"rope": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    ],
    ids=lambda options: next(iter(options), "text"),
)
def test_logits_match_transformers_through_chunked_prefill_and_trees(tmp_path, options):
    model, target = save_hybrid(tmp_path, **options), load(tmp_path)
    answer = run(make_engine(target, **HYBRID), PROMPT, max_tokens=20).tokens
    engine = with_trees(target, right_for(2, PROMPT + answer, 272), max_num_tokens=70, **HYBRID)
    request = run(engine, PROMPT, max_tokens=20, logprobs=5)
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT + answer[:-1]])).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    assert request.tokens == answer == logprobs.argmax(-1).tolist()
    found = torch.tensor([[*entry.top.values()] for entry in request.logprobs])
    torch.testing.assert_close(found, logprobs.topk(5).values, atol=5e-4, rtol=0)


@pytest.mark.parametrize("make", [make_engine, with_trees])
@pytest.mark.parametrize("right", range(DRAFTS + 1))
def test_any_acceptance_leaves_plain_decodings_tokens_and_state(target, make, right):
    plain = make_engine(target, **HYBRID)
    answer = run(plain, PROMPT[:20], max_tokens=18).tokens
    engine = make(target, right_for(right, PROMPT[:20] + answer, 272), **HYBRID)
    request = run(engine, PROMPT[:20], max_tokens=18)
    assert request.tokens == answer and {round_.accepted for round_ in request.rounds[:-1]} == {right}
    torch.testing.assert_close(*(x.executor.cache.states[:, 1] for x in (engine, plain)), atol=2e-4, rtol=0)


def test_a_rejected_draft_that_is_not_finite_harms_nothing(folder, target):
    answer, broken = run(make_engine(target, **HYBRID), PROMPT[:9], max_tokens=9).tokens, load(folder)
    with torch.inference_mode():
        broken.embedding[270] = torch.nan
    engine = make_engine(broken, lambda history: [answer[len(history) - 9], 270, 270], **HYBRID)
    assert run(engine, PROMPT[:9], max_tokens=9).tokens == answer


def test_a_prefix_is_reused_as_far_as_a_snapshot(target):
    """Pages hold four tokens here, so a snapshot must save 64."""
    engine, cold = make_engine(target, **CACHING), make_engine(target, **HYBRID)
    prompts = [PROMPT, [*PROMPT, 1, 2], PROMPT[:90] + [7] * 9, PROMPT[:90] + [8] * 30, PROMPT[:50], PROMPT]
    requests = [run(engine, prompt, max_tokens=6) for prompt in prompts]
    assert [request.cached_tokens for request in requests] == [0, 140, 0, 88, 0, 140]
    assert [request.tokens for request in requests] == [run(cold, prompt, max_tokens=6).tokens for prompt in prompts]
    assert run(engine, PROMPT, max_tokens=1, cache_salt="other").cached_tokens == 0


@pytest.mark.parametrize(("shared", "cached"), [(100, [0, 100, 100, 100]), (150, [0, 148, 148, 148]), (40, [0] * 4)])
def test_requests_that_arrive_together_share_their_prefix(target, shared, cached):
    engine, cold = make_engine(target, max_num_tokens=512, **CACHING), make_engine(target, **HYBRID)
    prompts = [PROMPT[:shared] + [question] * 30 for question in range(4)]
    requests = [submit(engine, prompt, max_tokens=3) for prompt in prompts]
    engine.step()
    assert len(engine.scheduler.running) == (1 if any(cached) else 4)
    drain(engine)
    assert [request.cached_tokens for request in requests] == cached
    assert [request.tokens for request in requests] == [run(cold, prompt, max_tokens=3).tokens for prompt in prompts]


def test_a_windowed_drafter_hits_only_where_there_is_a_snapshot_too(folder, tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 64, "layer_types": ["sliding_attention"] * 3}
    draft = edited(DRAFTER, tmp_path / "draft", lambda config: config.update(sliding))
    warm, cold = (kit_engine(folder, draft, max_batch_size=2, prefix_cache_tokens=size) for size in (2048, 0))
    drafts, prompts = [record_drafts(poison(engine)) for engine in (warm, cold)], [PROMPT * 2, PROMPT * 2 + [5] * 9]
    found, right = ([run(engine, prompt, max_tokens=4) for prompt in prompts] for engine in (warm, cold))
    assert (warm.limits.window, found[1].cached_tokens, found[1].tokens) == (64, 288, right[1].tokens)
    torch.testing.assert_close(drafts[0][-1], drafts[1][-1], atol=1e-2, rtol=0)


@settings(max_examples=5)
@given(st.integers(0, 2**31))
def test_batching_preemption_and_snapshots_change_no_answer(target, seed):
    rng, cold = random.Random(seed), make_engine(target, **HYBRID)
    engine = with_trees(target, lambda history: history[-1:] * 3, **CACHING | {"kv_cache_tokens": 340, "snapshots": 1})
    engine, requests = moved(engine, shuffled(seed)), []
    with torch.inference_mode():
        engine.executor.cache.states.fill_(torch.nan)
    prompts = [PROMPT[: rng.choice([9, 100, 150])] + [rng.randrange(2)] * rng.randrange(12) for _ in range(6)]
    for prompt in prompts:
        requests.append(submit(engine, prompt, max_tokens=20))
        for _ in range(rng.randrange(5)):
            engine.step()
            audit(engine)
    drain(engine)
    assert [request.tokens for request in requests] == [run(cold, prompt, max_tokens=20).tokens for prompt in prompts]


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "fp8"}], ids=str)
def test_a_block_drafter_the_planner_and_the_prefix_cache_work_through_the_api(folder, options):
    params, prompt = SamplingParams(max_tokens=12), PROMPT * 2
    with open_kit(folder, DRAFTER, **options) as llm, open_kit(folder, None, **options) as plain:
        results, right = [llm.generate(prompt, params) for _ in range(2)], ids(plain.generate(prompt, params))
        differences = [first_difference(plain, prompt, right, ids(result)) for result in results]
    assert all(difference is None or difference.is_rounding for difference in differences)
    assert [result.cached_tokens for result in results] == [0, 288] and any(results[0].speculation.drafted)


def test_the_end_of_a_turn_comes_from_the_tokenizer_if_nothing_else_gives_it(folder, tmp_path):
    (edited(folder, tmp_path / "bare", put("eos_token_id", 256)) / "generation_config.json").unlink()
    assert Checkpoints.open(tmp_path / "bare", None).target.end_tokens == (256, 258)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", False),
        ("linear_num_key_heads", 3),
        ("layer_types", ["linear_attention"] * 4),
        ("quantization_config", {"quant_method": "fp8"}),
        ("architectures", ["Qwen3NextForCausalLM"]),
    ],
)
def test_a_bad_config_names_its_key(folder, tmp_path, key, value):
    with pytest.raises(CheckpointError, match=key):
        Checkpoints.open(edited(folder, tmp_path / "bad", put(key, value)), None)


def test_it_cannot_be_a_drafter(folder):
    with pytest.raises(CheckpointError, match="recurrent layers"):
        Checkpoints.open(TARGET, folder)
