"""Cases for every operator: small ones, of odd sizes and with padding, and the published models' sizes."""

import random

import torch

from dspine_plugins import (
    accept,
    advance,
    attention,
    block_attention,
    commit,
    edges,
    embed_block,
    experts,
    gather,
    gdn,
    gdn_replay,
    gemm,
    gemm_add_norm,
    gemm_rope,
    gemm_swiglu,
    injection,
    log_sum_exp,
    ngram,
    norm,
    pack,
    path_examples,
    rope,
    rotary,
    sample,
    select,
    sigmoid_gate,
    swiglu,
    top_k,
    transition,
)

from .inputs import (
    accept_case,
    add_norm_epilogue,
    advance_case,
    attention_case,
    attention_with_nan_case,
    block_attention_case,
    commit_case,
    edges_case,
    embed_block_case,
    experts_case,
    gather_case,
    gdn_case,
    gemm_case,
    head_case,
    injection_case,
    log_sum_exp_case,
    long_ngram_case,
    ngram_case,
    norm_case,
    pack_case,
    path_examples_case,
    replay_case,
    rope_case,
    rope_epilogue,
    rotary_case,
    sample_case,
    sample_ties_case,
    sample_trees_case,
    select_case,
    sigmoid_gate_case,
    swiglu_case,
    top_k_case,
    transition_case,
    with_softmax,
)

ODD_GDN, SMALL_GDN = gdn.GDNSizes(2, 24, 6, 20, 4), gdn.GDNSizes(1, 16, 1, 16, 3)
GDN_27B = gdn.GDNSizes(16, 128, 48, 128, 4)
CUBLAS = gemm.TILINGS.index(gemm.Tiling(cublas=True))
VOCABULARY_8B, VOCABULARY_27B = 151_936, 248_320

CASES = {
    gdn.gdn_chains: {
        "prefill": gdn_case(ODD_GDN, [70, 0, 2, 17]),
        "plain": gdn_case(SMALL_GDN, [1, 1, 0, 1]),
        "many requests": gdn_case(SMALL_GDN, [2, 0, 1] * 50),
        "repeats": gdn_case(SMALL_GDN, [90], repeats=True),
    },
    gdn.gdn_trees: {
        "trees": gdn_case(ODD_GDN, [7, 0, 30, 1], trees=True),
        "wide": gdn_case(gdn.GDNSizes(1, 40, 2, 72, 2), [5], trees=True),
        "largest": gdn_case(SMALL_GDN, [128, 40], trees=True),
        "nan": gdn_case(SMALL_GDN, [12], trees=True, nan=True),
    },
    gdn_replay.replay_path: {"paths": replay_case(ODD_GDN)},
    norm.rms_norm: {"odd": norm_case(2, 3, 97)},
    norm.add_norm: {"odd": norm_case(5, 97, residual=True)},
    sigmoid_gate.sigmoid_gate: {"odd": sigmoid_gate_case(3, 1031)},
    swiglu.swiglu: {"odd": swiglu_case(3, 1031)},
    rope.norm_rope: {
        "qwen3": rope_case(9, 3, 24, 1),
        "llama": rope_case(4, 2, 64, 0),
        "context": rope_case(0, 6, 32, 3),
    },
    rope.norm_rope_store: {"qwen3": rope_case(6, 3, 24, 1, store=True), "llama": rope_case(4, 2, 16, 0, store=True)},
    attention.tree_attention: {
        "trees": attention_case([7, 0, 30, 1], [5, 9, 70, 0], 6, 2, 24, padding=3),
        "plain": attention_case([1], [150], 4, 1, 32),
        "unsplit": attention_case([2] * 17, [3] * 17, 8, 8, 16, padding=9),
        "many requests": attention_case([1, 0, 3, 0] * 32, [3, 0, 1, 5] * 32, 2, 1, 16, padding=20),
        "window": attention_case([9, 5], [83, 2], 4, 2, 16, window=5),
        "both ways": attention_case([6, 6], [11, 0], 2, 2, 16, mask="full"),
        "prefill": attention_case([75, 1, 20], [0, 13, 66], 6, 2, 16, mask="causal", prefill=True),
        "windowed prefill": attention_case([70], [30], 2, 1, 16, mask="causal", prefill=True, window=9),
        "nan": attention_with_nan_case,
        "split trees": attention_case([40, 3, 9], [1270, 600, 20], 4, 2, 16, padding=2),
        "split plain": attention_case([1, 1, 1], [2700, 30, 1023], 4, 2, 16, padding=1),
        "split prefill": attention_case([70, 3], [1000, 10], 4, 1, 16, mask="causal", prefill=True, padding=5),
        "scale": with_softmax(attention_case([7, 1], [40, 9], 4, 2, 16), scale=0.4),
        "soft cap": with_softmax(attention_case([9, 5], [83, 2], 4, 2, 16, window=20), scale=0.4, soft_cap=1.5),
        "sinks": with_softmax(attention_case([9, 5], [83, 0], 6, 2, 16, padding=2), sinks=True),
        "split sinks": with_softmax(attention_case([1, 1], [700, 3], 4, 2, 16, padding=1), sinks=True, soft_cap=2.0),
        "split window": attention_case([20], [1500], 2, 1, 16, window=900),
    },
    block_attention.block_attention: {
        "window": block_attention_case(7, [83, 2], 4, 2, 16, window=5),
        "both ways": block_attention_case(6, [11, 0, 700], 6, 2, 24, causal=False),
    },
    rotary.rotary_angles: {"plain": rotary_case(24, False), "scaled": rotary_case(32, True)},
    embed_block.embed_block: {"plain": embed_block_case(97, 24, False), "scaled": embed_block_case(16, 32, True)},
    gather.gather_requests: {"mixed": gather_case},
    advance.advance_requests: {"mixed": advance_case},
    injection.gated_injection: {
        "odd": injection_case(3, 7, 300, 140, 20),
        "many tokens": injection_case(5, 16, 40, 17, 33),
    },
    top_k.top_k: {"few chunks": top_k_case(272, 16), "many chunks": top_k_case(5001, 4)},
    transition.transition_cache: {"odd": transition_case(2, 3, 150, 140, 4), "wide": transition_case(1, 2, 40, 16, 32)},
    sample.sample: {
        "greedy": sample_case(4500, True),
        "one chunk": sample_case(272, False),
        "chunks": sample_case(4500, False),
        "ties": sample_ties_case(VOCABULARY_8B, num_tokens=8),
        "adjusted": sample_trees_case(2100, 30, adjusted=True),
        "grammar": sample_trees_case(2100, 4, grammar=True, greedy=True),
        "adjustments and grammar": sample_trees_case(4500, 12, adjusted=True, grammar=True),
    },
    log_sum_exp.log_sum_exp: {"one tile": log_sum_exp_case(272), "tiles": log_sum_exp_case(17_000)},
    edges.score_edges: {"16": edges_case(16), "2": edges_case(2, confident=True)},
    path_examples.path_examples: {"short block": path_examples_case(3, 9, 5), "few steps": path_examples_case(5, 2, 5)},
    ngram.find_ngram_match: {"mixed": ngram_case},
    select.select_tree: {
        "tree": select_case(5, 8, 24),
        "all": select_case(2, 2, 7),
        "chain": select_case(6, 16, 7, chain=True),
        "ties": select_case(5, 8, 24, ties=True),
        "ngram": select_case(3, 4, 24, ngram_len=9),
    },
    commit.commit_path: {"trees": commit_case(2, 3, 7)},
    gemm.linear: {
        "int8": gemm_case((2, 9), 70, 300, kind="int8", normed=True),
        "fp8": gemm_case((130,), 33, 44, kind="fp8"),
        "fp8 blocks": gemm_case((1,), 70, 1152, kind="fp8", groups=9),
        "int4": gemm_case((3,), 70, 1152, kind="int4", groups=9, bias=True),
        "int4 short groups": gemm_case((20,), 33, 1120, kind="int4", groups=35, normed=True),
        "int4 rows": gemm_case((2,), 20, 96, kind="int4"),
        "many tokens": gemm_case((260,), 20, 1100, normed=True, bias=True),
        **{f"tiling {index}": gemm_case((3,), 70, 1101, index, bias=True) for index in range(len(gemm.TILINGS))},
    },
    experts.mixture_of_experts: {
        "shared": experts_case(40, 5, 2, 70, 44, shared=2, normed=True),
        "one token": experts_case(1, 19, 3, 48, 20, renormalize=False),
        "many tokens": experts_case(260, 4, 2, 44, 72, kind="int8", normed=True),
        "int4": experts_case(3, 4, 2, 256, 96, kind="int4", groups=2, normed=True),
        "fp8 blocks": experts_case(3, 4, 4, 256, 128, kind="fp8", groups=2),
    },
    gemm.linear_logits: {"dense": gemm_case((3,), 272, 96), "int8": gemm_case((3,), 272, 96, kind="int8")},
    gemm_swiglu.linear_swiglu: {
        "int8": gemm_case((5,), 2 * 75, 1028, kind="int8", normed=True),
        "int4": gemm_case((5,), 2 * 75, 192, kind="int4", groups=3, normed=True),
        "bias": gemm_case((40,), 2 * 192, 96, bias=True),
        "cublas": gemm_case((5,), 2 * 75, 97, CUBLAS, normed=True),
    },
    gemm_add_norm.linear_add_norm: {
        "int8": gemm_case((5,), 97, 1028, kind="int8", epilogue=add_norm_epilogue),
        "bias": gemm_case((40,), 200, 96, bias=True, epilogue=add_norm_epilogue),
    },
    gemm_rope.linear_rope: {
        "int8": gemm_case((5,), 7 * 24, 1028, kind="int8", normed=True, epilogue=rope_epilogue(3, 24)),
        "llama": gemm_case((5,), 4 * 64, 96, bias=True, epilogue=rope_epilogue(2, 64, normed=False)),
    },
    gemm_rope.linear_rope_store: {
        "qwen3": gemm_case((19,), 7 * 24, 1028, normed=True, epilogue=rope_epilogue(3, 24, store=True)),
        "cublas": gemm_case((5,), 4 * 16, 96, CUBLAS, epilogue=rope_epilogue(2, 16, normed=False, store=True)),
    },
    pack.pack_trees: {
        "trees": pack_case([7, 0, 40, 1], [5, 9, 2, 0], 45),
        "roots": pack_case([1, 1], [3, 8], 0),
        "many requests": pack_case([1, 0, 3] * 50, [3, 0, 9] * 50, 2),
    },
    accept.accept: {"trees": accept_case},
}
INDIFFERENT_TO_DTYPE = {
    rotary.rotary_angles,
    path_examples.path_examples,
    gather.gather_requests,
    advance.advance_requests,
    gdn_replay.replay_path,
    edges.score_edges,
    ngram.find_ngram_match,
    select.select_tree,
    pack.pack_trees,
    accept.accept,
}

FULL_SIZE_CASES = {
    gdn.gdn_chains: {"27b": gdn_case(GDN_27B, [40, 1])},
    norm.rms_norm: {"8b": norm_case(64, 4096), "27b": norm_case(64, 5120)},
    norm.add_norm: {"8b": norm_case(64, 4096, residual=True), "27b": norm_case(64, 5120, residual=True)},
    swiglu.swiglu: {"8b": swiglu_case(64, 12288), "27b": swiglu_case(64, 17408)},
    rope.norm_rope: {"8b draft": rope_case(32, 8, 128, 1), "8b context": rope_case(0, 40, 128, 5)},
    rope.norm_rope_store: {"8b": rope_case(32, 8, 128, 1, store=True), "27b": rope_case(24, 4, 256, 1, store=True)},
    attention.tree_attention: {
        "8b plain": attention_case([1, 1], [2100, 17], 32, 8, 128, page_size=16),
        "8b trees": attention_case([64, 21], [700, 0], 32, 8, 128, padding=11, page_size=16),
        "8b prefill": attention_case([200, 1], [0, 90], 32, 8, 128, page_size=16, mask="causal", prefill=True),
        "27b plain": attention_case([1], [2100], 24, 4, 256, page_size=16),
        "27b trees": attention_case([64], [700], 24, 4, 256, page_size=16),
        "27b prefill": attention_case([150], [90], 24, 4, 256, page_size=16, mask="causal", prefill=True),
    },
    block_attention.block_attention: {"27b": block_attention_case(16, [8300], 32, 8, 128, window=8192, page_size=16)},
    injection.gated_injection: {
        "8b": injection_case(1, 16, 4096, 1024, 512, scale=0.03),
        "27b": injection_case(5, 16, 5120, 1024, 512, scale=0.03),
        "many requests": injection_case(33, 8, 256, 128, 128, scale=0.1),
    },
    top_k.top_k: {"8b": top_k_case(VOCABULARY_8B, 16), "27b": top_k_case(VOCABULARY_27B, 16)},
    transition.transition_cache: {
        "8b": transition_case(1, 16, 4096, 512, 16),
        "27b": transition_case(1, 16, 5120, 512, 16),
    },
    sample.sample: {
        "8b greedy": sample_case(VOCABULARY_8B, True),
        "8b": sample_case(VOCABULARY_8B, False),
        "27b ties": sample_ties_case(VOCABULARY_27B, num_tokens=8),
        "27b adjustments and grammar": sample_trees_case(VOCABULARY_27B, 3, adjusted=True, grammar=True),
    },
    log_sum_exp.log_sum_exp: {"8b": log_sum_exp_case(VOCABULARY_8B), "27b": log_sum_exp_case(VOCABULARY_27B)},
    edges.score_edges: {"27b": edges_case(16, vocabulary=VOCABULARY_27B)},
    ngram.find_ngram_match: {"8b": long_ngram_case(40_960 + 65), "27b": long_ngram_case(262_144 + 400)},
    select.select_tree: {"8b": select_case(15, 16, 64, ngram_len=63), "8b ties": select_case(15, 16, 128, ties=True)},
    commit.commit_path: {"8b": commit_case(2, 8, 128)},
    gemm_add_norm.linear_add_norm: {"8b output": gemm_case((64,), 4096, 4096, epilogue=add_norm_epilogue)},
    gemm.linear: {"8b fp8 blocks": gemm_case((1,), 4096, 4096, kind="fp8", groups=32)},
}
"""At the sizes of Qwen3-8B, Qwen3.8-27B and their drafters, where the kernels take their largest tiles."""

SLOW_CASES = {
    gdn.gdn_trees: {"27b": gdn_case(GDN_27B, [64, 9], trees=True)},
    gdn_replay.replay_path: {"27b": replay_case(GDN_27B)},
    gemm_swiglu.linear_swiglu: {"8b": gemm_case((1,), 24576, 4096, normed=True)},
    gemm_rope.linear_rope_store: {
        "8b": gemm_case((64,), 6144, 4096, normed=True, epilogue=rope_epilogue(32, 128, store=True))
    },
    gemm.linear: {
        "27b down": gemm_case((128,), 5120, 17408, 3),
        "8b head": head_case(15, VOCABULARY_8B, 4096),
        "8b prefill": gemm_case((300,), 4096, 12288, kind="fp8"),
        "27b int8 down": gemm_case((16,), 5120, 17408, kind="int8"),
    },
}
"""More of those, which take seconds each without a GPU."""


def make_case(operator, name, dtype):
    torch.manual_seed(0)
    random.seed(0)
    cases = CASES[operator] | FULL_SIZE_CASES.get(operator, {}) | SLOW_CASES.get(operator, {})
    return cases[name](dtype)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)


def assert_matches(found, expected, dtype):
    """In bfloat16, errors are judged against the size of the whole tensor, since sums cancel."""
    found, expected = found.cpu(), expected.cpu()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.is_floating_point() else 0
    tolerance = 2e-5 if dtype == torch.float32 else 2.5e-2
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
