"""The references against the definitions that they implement, written another way."""

import contextlib
import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dspine_plugins import gemm
from dspine_plugins import sample as sample_module
from dspine_plugins.accept import AcceptCounts, accept
from dspine_plugins.attention import tree_attention
from dspine_plugins.edges import RAW_WEIGHTS, score_edges
from dspine_plugins.log_sum_exp import log_sum_exp
from dspine_plugins.ngram import CASES as NGRAM_CASES
from dspine_plugins.ngram import LONGEST_MATCH, MATCH_LENGTHS, find_ngram_match
from dspine_plugins.noise import gumbel
from dspine_plugins.operator import references_only
from dspine_plugins.pack import NULL_PAGE, PADDING_REQ_INDEX, pack_trees
from dspine_plugins.sample import SamplingMetadata, sample
from dspine_plugins.select import select_tree
from dspine_plugins.top_k import top_k
from dspine_plugins.transition import transition_cache

from .cases import make_case
from .inputs import attention_inputs, ints, packed, random_parents, transition_inputs


@pytest.fixture(
    scope="module", params=[references_only, contextlib.nullcontext], ids=["reference", "CPU kernel"], autouse=True
)
def implementation(request):
    with request.param():
        yield


seeds = st.integers(0, 2**31 - 1)


def seeded(seed):
    torch.manual_seed(seed)
    random.seed(seed)


def lineage(parents, node):
    return [node] if parents[node] == node else [*lineage(parents, parents[node]), node]


def test_transition_cache_equals_redoing_the_write_for_each_pair():
    seeded(0)
    inputs, write = transition_inputs(torch.float64, requests=2, block=4, hidden=24, rank=8, k=4)
    before, gate, _, anchors, candidates, head, parent_table, _, _, bias, norm = inputs
    table = transition_cache(*(x.float() if x.is_floating_point() else x for x in inputs), norm_eps=0.1)
    for request, step, index in itertools.product(range(2), range(1, 4), range(4)):
        parent = parent_table[anchors[request] if step == 1 else candidates[request, step - 2, index]]
        u = before[request, step]
        y = u + u.square().mean().sqrt() * write @ (torch.sigmoid(gate[request, step] + parent[:8] + bias) * parent[8:])
        logits = head[candidates[request, step - 1]] @ (norm * y) / (y.square().mean() + 0.1).sqrt()
        torch.testing.assert_close(table[request, step - 1, index], logits.float(), atol=1e-4, rtol=1e-4)


def test_top_k_breaks_ties_towards_the_lower_id_and_ranks_nan_last():
    logits = torch.tensor([[1, 5, 3, 3, 3, 0], [torch.nan, 1, 2, torch.nan, 3, 0]])
    assert top_k(logits, k=2).tolist() == [[1, 2], [2, 4]]


@given(seeds, st.sampled_from([0, 3]))
def test_a_tree_node_attends_as_its_own_path_would_alone(seed, window):
    seeded(seed)
    size, length = random.randint(1, 9), random.randint(0, 9)
    qkv, kv_cache, table, context_lens, query_ranges, positions, dfs_ranges = attention_inputs(
        torch.float32, [size], [length], 4, 2, 8
    )
    output = tree_attention(
        qkv,
        kv_cache,
        table,
        context_lens,
        query_ranges,
        positions,
        dfs_ranges,
        window=window,
        prefill=False,
        nodes=len(qkv),
    )
    context = kv_cache[table[0]].flatten(0, 1)[:length].flatten(1, 2)
    for node in range(size):
        path = [j for j in range(size) if dfs_ranges[j, 0] <= dfs_ranges[node, 0] < dfs_ranges[j, 1]]
        k, v = torch.cat((context, qkv[path, 4:]))[-window:].repeat_interleave(2, 1).chunk(2, 1)
        weights = (torch.einsum("hd,khd->hk", qkv[node, :4], k) / 8**0.5).softmax(-1)
        torch.testing.assert_close(output[node], torch.einsum("hk,khd->hd", weights, v))


def test_nan_in_one_token_reaches_only_the_tokens_that_attend_to_it():
    seeded(1)
    qkv, *rest, dfs_ranges = attention_inputs(torch.float32, [9], [5], 4, 2, 16)
    qkv[4] = torch.nan
    harmed = tree_attention(qkv, *rest, dfs_ranges, window=0, prefill=False, nodes=len(qkv)).isnan().flatten(1).any(1)
    assert harmed.tolist() == [bool(dfs_ranges[4, 0] <= enter < dfs_ranges[4, 1]) for enter in dfs_ranges[:, 0]]


@given(seeds)
def test_dfs_ranges_mean_ancestry_and_kv_slots_never_collide(seed):
    seeded(seed)
    sizes = [random.randint(0, 12) for _ in range(3)] + [1]
    (*_, context_lens, _, _), batch = packed(sizes, [random.randint(0, 9) for _ in sizes], padding=2)
    _, parents, positions, token_to_req, slot_mapping, dfs_ranges, query_ranges = (tensor.tolist() for tensor in batch)
    for (first, end), length in zip(query_ranges, context_lens):
        for node in range(first, end):
            visible = [j for j in range(first, end) if dfs_ranges[j][0] <= dfs_ranges[node][0] < dfs_ranges[j][1]]
            assert visible == lineage(parents, node)
            assert positions[node] == length + len(visible) - 1
    assert len(set(slot_mapping[:-2])) == sum(sizes)
    assert (token_to_req[-2:], slot_mapping[-2:]) == ([PADDING_REQ_INDEX] * 2, [NULL_PAGE] * 2)


@given(seeds, st.integers(1, 30))
def test_a_tree_holds_the_likeliest_paths(seed, nodes):
    seeded(seed)
    edges, candidates = (2 * torch.randn(1, 3, 4, 4)).log_softmax(-1), torch.arange(12).view(1, 3, 4).int()
    scores = {(): 0.0}
    for depth in range(3):
        for indices in itertools.product(range(4), repeat=depth + 1):
            scores[indices] = scores[indices[:-1]] + float(edges[0, depth, indices[-2] if depth else 0, indices[-1]])
    tokens, parents, found = (
        x[0].tolist() for x in select_tree(edges, candidates, ints([99]), *[None] * 4, nodes=nodes, chain=False)
    )
    paths = [tuple(tokens[step] % 4 for step in lineage(parents, node)[1:]) for node in range(nodes)]
    assert paths == sorted(scores, key=scores.get, reverse=True)[:nodes]
    assert found == pytest.approx([scores[path] for path in paths], abs=1e-5)


@given(seeds)
def test_acceptance_emits_a_prefix_of_plain_decoding_whatever_the_tree(seed):
    seeded(seed)
    size, allowance, stop = random.randint(1, 20), random.randint(1, 6), random.randrange(6)
    above, tokens = random_parents(size), [random.randrange(3) for _ in range(size)]

    def model(output):
        return random.Random(f"{seed}{output}").randrange(3)

    paths = [[tokens[step] for step in lineage(above, node)[1:]] for node in range(size)]
    table = torch.ones(1, 8, dtype=torch.int32)
    batch = pack_trees(
        ints([tokens]), ints([above]), ints([size]), ints([0]), ints([1]), table, num_tokens=size, page_size=4
    )
    stops = (torch.arange(6) == stop).expand(2, 6)
    target_token_ids = ints([model(path) for path in paths])
    _, emitted, accept_counts = accept(
        target_token_ids, *batch[:2], batch[-1], ints([1]), ints([0, allowance]), stops, steps=size
    )

    accept_counts, plain = AcceptCounts(*accept_counts[0].tolist()), []
    while len(plain) < allowance and stop not in plain:
        plain.append(model(plain))
    assert 1 <= accept_counts.emitted <= len(plain)
    assert emitted[0, : accept_counts.emitted].tolist() == plain[: accept_counts.emitted]
    assert plain[: accept_counts.accepted] in paths
    assert (accept_counts.remaining == 0) == (accept_counts.emitted == len(plain))
    assert accept_counts.accepted == accept_counts.emitted - 1 or not accept_counts.remaining


@pytest.mark.parametrize(
    "sampling_metadata",
    [SamplingMetadata(1.0), SamplingMetadata(0.6), SamplingMetadata(1.0, top_k=5),
     SamplingMetadata(1.5, top_p=0.7), SamplingMetadata(1.0, min_p=0.2),
     SamplingMetadata(1.2, top_k=8, top_p=0.8, min_p=0.05)],
)  # fmt: skip
def test_samples_follow_the_distribution_that_transformers_would_draw_from(sampling_metadata):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    seeded(0)
    logits, draws = torch.randn(1, 24), 4000
    scores = logits / sampling_metadata.temperature
    for warper in (
        warpers.TopKLogitsWarper(int(min(sampling_metadata.top_k, 24))),
        warpers.TopPLogitsWarper(sampling_metadata.top_p),
        warpers.MinPLogitsWarper(sampling_metadata.min_p),
    ):
        scores = warper(None, scores)
    expected = scores[0].double().softmax(0) * draws

    positions, tables = torch.arange(draws).int(), (torch.tensor([sampling_metadata]), ints([[7, 8]]))
    counts = sample(logits.expand(draws, -1), positions, 0 * positions, *tables, greedy=False).bincount(minlength=24)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_noise_is_gumbel_and_independent_across_tokens_positions_and_seeds():
    request_seeds, steps = ints([[[[0, 0]]], [[[1, 0]]], [[[0, 1]]]]), torch.arange(300).int()
    noise = gumbel(request_seeds, steps[:, None], steps)
    assert stats.kstest(noise.flatten(), "gumbel_r").pvalue > 1e-3
    for axis, size in enumerate(noise.shape):
        neighbours = torch.stack([noise.narrow(axis, start, size - 1).flatten() for start in (0, 1)])
        assert abs(neighbours.corrcoef()[0, 1]) < 0.01


def test_a_drafter_that_knows_the_logits_draws_the_targets_own_token():
    seeded(0)
    logits, context_lens, zeros = torch.randn(200, 16), torch.arange(200).int(), torch.zeros(200, dtype=torch.int32)
    tables = torch.tensor([SamplingMetadata(0.9, top_k=9, top_p=0.9)]), ints([[3, 4]])
    candidates = torch.arange(16).int().expand(200, 1, 16)
    request = logits[:, None, None].expand(200, 1, 16, 16), None, candidates, context_lens, zeros
    edges, _ = score_edges(
        *request, torch.tensor([RAW_WEIGHTS] * 2), *tables, *torch.zeros(2, 1, 16), torch.zeros(1, 16) > 0
    )
    agreement = edges[:, 0, 0].argmax(-1) == sample(logits, context_lens, zeros, *tables, greedy=False)
    assert agreement.float().mean() > 0.98


@given(st.lists(st.integers(0, 2), min_size=2, max_size=90))
def test_an_ngram_draft_continues_the_longest_suffix_at_its_latest_place(text):
    table = torch.zeros(1, 1, 2, 2), ints([[[7, 8]]])
    tokens, _, cases, _, _ = find_ngram_match(
        *table,
        ints([len(text) - 1]),
        ints([0]),
        ints([text]),
        torch.tensor([SamplingMetadata()]),
        torch.rand(NGRAM_CASES),
        draft_len=5,
    )
    sizes = range(1, LONGEST_MATCH + 1)
    matches = [
        (size, end) for size in sizes for end in range(size, len(text)) if text[end - size : end] == text[-size:]
    ]
    size, end = max(matches, default=(0, 0))
    assert cases[0, 0] % MATCH_LENGTHS == size
    assert not size or tokens[0].tolist() == (text[end:] * 5)[:5]


@given(seeds)
def test_an_ngram_draft_joins_the_tree_without_doubling_a_node_or_inventing_probability(seed):
    seeded(seed)
    edges, candidates = torch.randn(1, 3, 4, 4).log_softmax(-1), top_k(torch.randn(1, 3, 6), k=4)
    request = ints([19]), ints([0]), torch.randint(6, (1, 20)).int(), torch.tensor([SamplingMetadata()])
    ngram_tokens, indices, _, draft_probs, _ = find_ngram_match(
        edges, candidates, *request, torch.rand(NGRAM_CASES), draft_len=12
    )
    tree = select_tree(
        edges,
        candidates,
        ints([99]),
        ngram_tokens,
        indices,
        draft_probs,
        torch.full((1, 12), 0.9),
        nodes=30,
        chain=False,
    )
    tokens, parents, scores = (x[0].tolist() for x in tree)

    paths = [tuple(tokens[step] for step in lineage(parents, node)[1:]) for node in range(30)]
    assert len(set(paths)) == 30
    assert tuple(ngram_tokens[0].tolist()) in paths
    assert scores == sorted(scores, reverse=True)
    probs = tree[2][0].exp()
    assert (torch.zeros(30).index_add(0, tree[1][0, 1:], probs[1:]) <= probs + 1e-6).all()


@pytest.mark.parametrize(
    ("operator", "case"),
    [(sample, "adjustments and grammar"), (log_sum_exp, "tiles"), (gemm.linear, "int8")],
    ids=["sample", "log_sum_exp", "linear"],
)
def test_a_reference_gives_the_same_in_small_chunks(operator, case, monkeypatch):
    inputs, attributes = make_case(operator, case, torch.float32)
    whole = operator.reference(*inputs, **attributes)
    monkeypatch.setattr(sample_module, "LOGITS_AT_ONCE", 10_000)
    monkeypatch.setattr(gemm, "FLOATS_AT_ONCE", 10_000)
    torch.testing.assert_close(operator.reference(*inputs, **attributes), whole, equal_nan=True, rtol=1e-5, atol=1e-4)
