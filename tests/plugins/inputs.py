"""Functions that make the operators' inputs. Whatever must not be read holds NaN.

A case is a function of a dtype, which gives the inputs and the attributes.
"""

import random

import torch

from dspine_plugins import accept, edges, int4, ngram, norm, pack, quantization, sample, top_k
from dspine_plugins.sample import SamplingMetadata

TOP_K_AND_TOP_P = SamplingMetadata(temperature=1.5, top_k=12, top_p=0.7, min_p=0.01, min_length=100)
SETTINGS = [
    SamplingMetadata(),
    SamplingMetadata(temperature=0.8),
    SamplingMetadata(temperature=1.3, top_k=5, repetition_penalty=1.5, min_length=9),
    SamplingMetadata(temperature=1.0, top_p=0.6, presence_penalty=0.7),
    SamplingMetadata(temperature=2.0, min_p=0.3, frequency_penalty=0.4),
    TOP_K_AND_TOP_P,
]
MAX_REQUESTS = len(SETTINGS)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def randints(high, *shape):
    return torch.randint(high, shape, dtype=torch.int32)


def random_parents(size, rng=random):
    return [rng.randrange(max(node - 3, 0), node) if node else 0 for node in range(size)]


def sampler_tables():
    return torch.tensor(SETTINGS), torch.randint(-(2**31), 2**31 - 1, (MAX_REQUESTS, 2), dtype=torch.int32)


def packing_inputs(sizes, context_lens, page_size):
    width = -(-(max(context_lens) + max(sizes)) // page_size)
    table = (torch.randperm(len(sizes) * width) + 1).view(len(sizes), width).int()
    parents = ints([random_parents(max(sizes)) for _ in sizes])
    req_indices = (torch.arange(len(sizes)) % (MAX_REQUESTS - 1) + 1).int()
    return randints(7, *parents.shape), parents, ints(sizes), ints(context_lens), req_indices, table


def packed(sizes, context_lens, padding, page_size=4):
    inputs = packing_inputs(sizes, context_lens, page_size)
    return inputs, pack.pack_trees.reference(*inputs, num_tokens=sum(sizes) + padding, page_size=page_size)


def attention_inputs(dtype, sizes, context_lens, heads, kv_heads, dim, padding=0, mask="tree", page_size=4):
    (*_, context_lens, _, table), (_, _, positions, _, _, dfs_ranges, query_ranges) = packed(
        sizes, context_lens, padding, page_size
    )
    for (first, end), length in zip(query_ranges.tolist(), context_lens.tolist()):
        if mask != "tree":
            positions[first:end] = torch.arange(length, length + end - first)
            dfs_ranges[first:end, 0] = positions[first:end] if mask == "causal" else 0
            dfs_ranges[first:end, 1] = 10_000
    kv_cache = torch.full((table.numel() + 1, page_size, 2, kv_heads, dim), torch.nan, dtype=dtype)
    for pages, length in zip(table, context_lens.tolist()):
        at = torch.arange(length)
        kv_cache[pages[at // page_size], at % page_size] = torch.randn(length, 2, kv_heads, dim).to(dtype)
    qkv = torch.randn(len(positions), heads + 2 * kv_heads, dim).to(dtype)
    return qkv, kv_cache, table, context_lens, query_ranges, positions, dfs_ranges


def attention_case(sizes, *others, window=0, prefill=False, **options):
    attributes = {"window": window, "prefill": prefill, "nodes": max(sizes)}
    return lambda dtype: (attention_inputs(dtype, sizes, *others, **options), attributes)


def with_softmax(case, sinks=False, **softmax):
    def make(dtype):
        inputs, attributes = case(dtype)
        heads = inputs[0].shape[1] - 2 * inputs[1].shape[3]
        return (*inputs, *([torch.linspace(-4, 9, heads)] if sinks else [])), attributes | softmax

    return make


def block_attention_case(block, context_lens, *heads, window=0, causal=True, page_size=4):
    def make(dtype):
        inputs = attention_inputs(dtype, [block] * len(context_lens), context_lens, *heads, page_size=page_size)
        return inputs[:4], {"window": window, "causal": causal}

    return make


def attention_with_nan_case(dtype):
    inputs = attention_inputs(dtype, [9], [5], 4, 2, 16)
    inputs[0][8] = torch.nan
    inputs[0][6, 6:] = torch.nan  # Only the values are NaN.
    return inputs, {"window": 0, "prefill": False, "nodes": 9}


def randn(dtype, *shapes, scale=1.0):
    return tuple((torch.randn(shape) * scale).to(dtype) for shape in shapes)


def norm_case(*shape, residual=False):
    shapes = [shape, shape[-1:], shape] if residual else [shape, shape[-1:]]
    return lambda dtype: (randn(dtype, *shapes), {"eps": 0.1})


def sigmoid_gate_case(num_tokens, width):
    return lambda dtype: (randn(dtype, (num_tokens, width), (num_tokens, width), scale=3), {})


def swiglu_case(num_tokens, width):
    return lambda dtype: (randn(dtype, (num_tokens, 2 * width)), {})


def rope_case(q_heads, kv_heads, dim, layers, store=False):
    def make(dtype):
        norms = randn(dtype, (dim,), (layers, dim)) if layers else (None, None)
        cache = (torch.zeros(3, 4, 2, kv_heads, dim, dtype=dtype), ints([7, 0, 11, 0, 9])) if store else ()
        inputs = (*randn(dtype, (5, q_heads + 2 * kv_heads, dim)), torch.randn(5, 2, dim), *norms, *cache)
        return inputs, {"q_heads": q_heads, "eps": 1e-3}

    return make


def injection_case(requests, block, hidden, code, rank, scale=0.15):
    def make(dtype):
        hidden_states = randn(dtype, *[(requests, block, hidden)] * 2, scale=3)
        weights = randn(dtype, (code, hidden), (3 * rank, code), (rank,), (hidden, rank), scale=scale)
        inputs = (
            *hidden_states,
            randints(9, requests),
            *randn(dtype, (9, 2 * rank)),
            *weights,
            *randn(dtype, (hidden,)),
        )
        return inputs, {"eps": 1e-2}

    return make


def transition_inputs(dtype, requests, block, hidden, rank, k, vocabulary=70):
    """The inputs, and the write matrix that they were made from."""
    before, gate, head, norm = randn(
        dtype, (requests, block, hidden), (requests, block, rank), (vocabulary, hidden), (hidden,)
    )
    write, parent_table, bias = *randn(dtype, (hidden, rank), scale=0.2), *randn(dtype, (vocabulary, 2 * rank), (rank,))
    candidates = top_k.top_k.reference(torch.randn(requests, block - 1, vocabulary), k=k)
    tables = head, parent_table, (head * norm) @ write, write.T @ write
    return (before, gate, before @ write, randints(vocabulary, requests), candidates, *tables, bias, norm), write


def transition_case(*sizes):
    return lambda dtype: (transition_inputs(dtype, *sizes)[0], {"norm_eps": 0.1})


def top_k_case(vocabulary, k):
    def make(dtype):
        logits = torch.randn(2, 3, vocabulary).to(dtype)
        logits[0, 0] = (2 * logits[0, 0]).round()
        logits[0, 1], logits[0, 2, ::2], logits[1, 0, 3:] = torch.nan, torch.nan, -torch.inf
        return (logits,), {"k": k}

    return make


def sample_case(vocabulary, greedy):
    def make(dtype):
        logits = (3 * torch.randn(3 * MAX_REQUESTS + 3, vocabulary)).to(dtype)
        logits[:MAX_REQUESTS] = logits[:MAX_REQUESTS].round()
        logits[MAX_REQUESTS : 2 * MAX_REQUESTS, : vocabulary // 2] = -torch.inf
        logits[-1, -1], logits[-2, 3], logits[-3] = torch.nan, torch.inf, -torch.inf
        token_to_req = (torch.arange(len(logits)) % (1 if greedy else MAX_REQUESTS)).int()
        return (logits, randints(50_000, len(logits)), token_to_req, *sampler_tables()), {"greedy": greedy}

    return make


def sample_trees_case(vocabulary, nodes, adjusted=False, grammar=False, greedy=False):
    """A few tokens, among them all that the trees hold, have the largest logits, so that their penalties decide."""

    def make(dtype):
        _, (tokens, parents, positions, token_to_req, *_) = packed([nodes] * 5 + [0], [2, 5, 1, 3, 9, 0], padding=2)
        logits = torch.randn(len(tokens), vocabulary)
        logits[:, :20] = 15 + logits[:, :20] / 4
        inputs = [logits.to(dtype), positions, 0 * token_to_req if greedy else token_to_req, *sampler_tables(), None]
        if grammar:
            inputs[-1] = torch.randint(256, (len(tokens), 4 * -(-vocabulary // 32)), dtype=torch.uint8)
            inputs[-1][2] = 0
            inputs[0][3:9, 31] = torch.nan  # It is harmless where the grammar forbids it.
        if adjusted:
            bias, counts, prompt_mask = penalty_tables(vocabulary)
            inputs += sample.Adjustments(tokens, parents, bias / 4, counts, prompt_mask, torch.rand(bias.shape) < 0.7)
        return inputs, {"greedy": greedy}

    return make


def sample_ties_case(vocabulary, num_tokens):
    """Whole numbers, so that top-k ends among equal logits that lie in several chunks."""

    def make(dtype):
        logits = (3 * torch.randn(num_tokens, vocabulary)).round().to(dtype)
        token_to_req = torch.full((num_tokens,), SETTINGS.index(TOP_K_AND_TOP_P)).int()
        return (logits, randints(50_000, num_tokens), token_to_req, *sampler_tables()), {"greedy": False}

    return make


def log_sum_exp_case(vocabulary):
    def make(dtype):
        logits = (3 * torch.randn(7, vocabulary)).to(dtype)
        logits[0] += 100
        logits[1, : vocabulary - 5] = -torch.inf
        logits[2, -1], logits[3, 3], logits[4] = torch.nan, torch.inf, -torch.inf
        return (logits,), {}

    return make


def penalty_tables(vocabulary):
    """Make the logit bias, the output counts and the prompt mask of each request."""
    return (
        torch.randn(MAX_REQUESTS, vocabulary),
        randints(3, MAX_REQUESTS, vocabulary),
        torch.rand(MAX_REQUESTS, vocabulary) < 0.3,
    )


def edges_case(k, confident=False, vocabulary=99):
    def make(dtype):
        transitions = 2 * torch.randn(MAX_REQUESTS, 2, k, k)
        transitions[0, 0, 0, 1], transitions[1, 1, 1], transitions[2, 0, 0, 0] = torch.nan, torch.inf, -99
        request = (
            randints(vocabulary, MAX_REQUESTS, 2, k),
            randints(99, MAX_REQUESTS),
            torch.randperm(MAX_REQUESTS).int(),
        )
        confidence = 6 * torch.randn(MAX_REQUESTS, 2, k)
        confidence[0, 1, 0] = torch.nan
        return (
            transitions,
            confidence if confident else None,
            *request,
            torch.randn(2, 2, edges.FEATURES),
            *sampler_tables(),
            *penalty_tables(vocabulary),
        ), {}

    return make


def path_examples_case(depth, steps, max_depth):
    def make(dtype):
        _, candidates = _table(MAX_REQUESTS, depth, 4, 6)
        features = torch.randn(MAX_REQUESTS, depth, 4, 5, edges.FEATURES)
        return (features, candidates, randints(6, MAX_REQUESTS, steps)), {"max_depth": max_depth}

    return make


def _table(requests, depth, k, vocabulary):
    candidates = top_k.top_k.reference(torch.randn(requests, depth, vocabulary), k=k)
    return (2 * torch.randn(requests, depth, k, k)).log_softmax(-1), candidates


def ngram_tables():
    return sampler_tables()[0], torch.rand(ngram.CASES)


def ngram_case(dtype):
    history = randints(6, MAX_REQUESTS, 1100)
    history[1, 1000:1050], history[2, 8], history[3] = history[1, 490:540], 7, torch.arange(1100) % 3
    request = ints([0, 1049, 8, 700, 1, 513]), torch.arange(MAX_REQUESTS).int()
    return (*_table(MAX_REQUESTS, 5, 4, 6), *request, history, *ngram_tables()), {"draft_len": 40}


def long_ngram_case(width):
    """The longest match lies at the far end of a full context, and a shorter one near its start."""

    def make(dtype):
        history = randints(1000, 2, width)
        length = width - 20
        history[1, length - 300 : length - 289] = history[1, length - 10 : length + 1]
        history[1, 5:10] = history[1, length - 4 : length + 1]
        return (*_table(1, 15, 16, 1000), ints([length]), ints([1]), history, *ngram_tables()), {"draft_len": 63}

    return make


def select_case(depth, k, nodes, chain=False, ngram_len=0, ties=False):
    def make(dtype):
        table, ngram_inputs = _table(MAX_REQUESTS, depth, k, k + 2), [None] * 4
        if ties:  # As from bfloat16 logits: many children, and many whole paths, have the very same score.
            table = -torch.randint(1, 4, table[0].shape) / 2, table[1]
        if ngram_len:
            request = (
                torch.full((MAX_REQUESTS,), 60).int(),
                torch.arange(MAX_REQUESTS).int(),
                randints(k + 2, MAX_REQUESTS, 61),
            )
            tokens, indices, _, draft_probs, _ = ngram.find_ngram_match.reference(
                *table, *request, *ngram_tables(), draft_len=ngram_len
            )
            ngram_inputs = (
                tokens,
                indices,
                draft_probs,
                torch.linspace(0, 0.97, MAX_REQUESTS)[:, None].repeat(1, ngram_len),
            )
        return (*table, randints(999, MAX_REQUESTS), *ngram_inputs), {"nodes": nodes, "chain": chain}

    return make


def commit_case(*slot_shape):
    def make(dtype):
        (target_token_ids, tokens, parents, query_ranges, *state), steps = accept_case(dtype)
        path, _, accept_counts = accept.accept.reference(
            target_token_ids, tokens, parents, query_ranges, *state, **steps
        )
        slot_mapping = torch.randperm(200)[: len(tokens)].int() + 4
        for first, end in query_ranges[[0, 7]].tolist():  # These have no pages of their own.
            slot_mapping[first:end] = torch.arange(end - first) % 4
        return (
            slot_mapping,
            *randn(dtype, (2, 51, 4, *slot_shape)),
            path,
            query_ranges,
            accept_counts[:, 0].contiguous(),
        ), {}

    return make


def gemm_case(batch_shape, outputs, inputs, tiling=0, kind=None, groups=1, normed=False, bias=False, epilogue=None):
    """`epilogue` is a function of the dtype and the output's shape, which gives its own inputs and attributes."""

    def make(dtype):
        x, weight, biases = randn(dtype, (*batch_shape, inputs), (outputs, inputs), (outputs,))
        weight /= inputs**0.5
        scales = squares = None
        if kind == "int4":
            values, zero_points = (torch.randint(16, (outputs, size), dtype=torch.uint8) for size in (inputs, groups))
            weight, scales = int4.pack_int4(values, (1 + torch.rand(outputs, groups)) / (9 * inputs**0.5), zero_points)
        elif kind:
            weight[0, 1:] *= 1e-5  # These become subnormal.
            weight, scales = quantization.quantize(weight, kind)
            scales = scales * (1 + torch.rand(outputs, groups))
        if normed:
            x, squares = norm.deferred_norm(3 * x, *randn(dtype, (inputs,)))
        others, attributes = epilogue(dtype, (*batch_shape, outputs)) if epilogue else ((), {})
        optional = [scales, squares, biases if bias else None]
        while optional and optional[-1] is None:
            optional.pop()
        return (x, weight, *others, *optional), {"eps": 0.1, "fp8": kind == "fp8", "tiling": tiling, **attributes}

    return make


def experts_case(tokens, routed, top_k, hidden, width, shared=0, renormalize=True, kind=None, groups=1, normed=False):
    def make(dtype):
        def stack(outputs, inputs):
            case = gemm_case(
                (1,), (routed + shared) * outputs, inputs, kind=kind, groups=min(groups, inputs // 128 or 1)
            )
            (_, weight, *scales), _ = case(dtype)
            weight, *scales = (tensor.unflatten(0, (-1, outputs)) for tensor in (weight, *scales))
            return weight, scales[0] if scales else None

        (gate_up, gate_up_scales), (down, down_scales) = stack(2 * width, hidden), stack(hidden, width)
        x, router_logits = randn(dtype, (tokens, hidden), (tokens, routed + bool(shared)))
        optional = [gate_up_scales, down_scales] if kind or normed else []
        if normed:
            x, squares = norm.deferred_norm(3 * x, *randn(dtype, (hidden,)))
            optional.append(squares)
        routing = {"top_k": top_k, "shared": shared, "renormalize": renormalize}
        return (x, router_logits, gate_up, down, *optional), {**routing, "eps": 0.1, "fp8": kind == "fp8"}

    return make


def add_norm_epilogue(dtype, shape):
    return randn(dtype, shape, shape[-1:]), {}


def rope_epilogue(q_heads, dim, normed=True, store=False):
    def make(dtype, shape):
        num_tokens, width = shape
        inputs = [torch.randn(num_tokens, 2, dim), *(randn(dtype, (dim,), (1, dim)) if normed else (None, None))]
        if store:
            slot_mapping = torch.randperm(num_tokens).int() + 2  # Two of them lie in the null page.
            inputs += torch.zeros(num_tokens, 4, 2, (width // dim - q_heads) // 2, dim, dtype=dtype), slot_mapping
        return inputs, {"q_heads": q_heads}

    return make


def rotary_case(dim, scaled):
    def make(dtype):
        frequencies = torch.logspace(0, -6, dim) * torch.randn(dim).sign()
        return (ints([[0, 1, 77], [4095, 40_959, 1_000_000]]), frequencies, torch.rand(dim) if scaled else None), {}

    return make


def embed_block_case(hidden, dim, scaled):
    def make(dtype):
        (_, *angles), _ = rotary_case(dim, scaled)(dtype)
        return (*randn(dtype, (9, hidden)), ints([8, 0, 3]), ints([0, 17, 40_000]), *angles), {
            "block": 5,
            "mask_token": 7,
        }

    return make


def gather_case(dtype):
    context_lens, remaining, max_tree_sizes = ints([0, 5, 38, 7, 9]), ints([0, 3, 9, 0, 1]), ints([0, 64, 64, 64, 1])
    tables = context_lens, randints(99, 5, 41), randints(99, 5, 1100), remaining, max_tree_sizes
    return (ints([4, 0, 2, 1, 0, 3]), *tables), {"capacity": 40}


def advance_case(dtype):
    """Its few token ids repeat within a round. Two of its requests are padding."""
    accept_counts = randints(9, 5, len(accept.AcceptCounts._fields))
    accept_counts[:, 0] = ints([20, 0, 1, 0, 7])
    new_tokens = randints(4, 5, 20)
    accept_counts[1::2], new_tokens[1::2] = 0, 0
    tables = randints(4, 4, 40), ints([0, 19, 3, 11]), ints([0, 5, 5, 5]), randints(3, 4, 6)
    return (ints([3, 0, 1, 0, 2]), new_tokens, accept_counts, *tables), {}


def head_case(num_tokens, vocabulary, hidden):
    """An int8 head, drawn as bytes because it is too large to draw as floats."""

    def make(dtype):
        packed_weight = torch.empty(vocabulary, hidden // 4, dtype=torch.int32).random_(-(2**31), 2**31)
        return (*randn(dtype, (num_tokens, hidden)), packed_weight, torch.rand(vocabulary, 1)), {
            "eps": 0.0,
            "fp8": False,
            "tiling": 0,
        }

    return make


def pack_case(sizes, context_lens, padding):
    return lambda dtype: (packing_inputs(sizes, context_lens, 4), {"num_tokens": sum(sizes) + padding, "page_size": 4})


def accept_case(dtype):
    sizes = [9, 0, 12, 1, 128, 7, 9, 9, 9, 9]
    (*_, req_indices, _), (tokens, parents, positions, *_, query_ranges) = packed(sizes, [0] * len(sizes), padding=3)
    target_token_ids = randints(7, len(tokens))
    target_token_ids[parents[1:].long()] = tokens[1:]  # Most nodes choose one of their children.
    target_token_ids[query_ranges[5, 0] + 1 : query_ranges[5, 1]] = sample.NO_TOKEN
    stops = torch.zeros(MAX_REQUESTS, 7, dtype=torch.bool)
    stops[2, :4] = True
    return (target_token_ids, tokens, parents, query_ranges, req_indices, ints([0, 99, 99, 2, 0, 99]), stops), {
        "steps": int(positions.max()) + 1
    }


def gdn_inputs(dtype, sizes, counts, padding=2):
    """What `gdn_chains` takes, and then the trees' parents and depth-first ranges."""
    _, (_, parents, *_, dfs_ranges, query_ranges) = packed(counts, [0] * len(counts), padding)
    req_indices = torch.arange(len(counts)).int() + 1
    heads, state = (
        sizes.value_heads,
        torch.full((max(MAX_REQUESTS, len(counts) + 1), sum(sizes.state_parts)), torch.nan),
    )
    projected, conv, norm = randn(
        dtype, (len(parents), sizes.channels + sizes.values + 2 * heads), (sizes.channels, sizes.width), sizes.value_dim
    )
    projected[sum(counts) :] = torch.nan
    state[req_indices] = torch.randn(len(req_indices), state.shape[1]).to(dtype).float()
    rates = torch.stack((-torch.logspace(-2, 1.3, heads), torch.randn(heads)))
    return (projected, conv, rates, norm, state, query_ranges, req_indices), (parents, dfs_ranges)


def gdn_case(sizes, counts, trees=False, nan=False, repeats=False):
    def make(dtype):
        inputs, tree = gdn_inputs(dtype, sizes, counts)
        attributes = {"key_heads": sizes.key_heads, "key_dim": sizes.key_dim, "eps": 1e-2}
        if repeats:  # One token over and over, written at full strength and never forgotten.
            inputs[0][:], inputs[0][:, -2], inputs[2][0] = inputs[0][0].clone(), 12, 0
        if not trees:
            return inputs, attributes
        if nan:
            inputs[0][3], inputs[0][9, -1] = torch.nan, torch.inf
        return (*inputs, *tree, torch.zeros(len(inputs[0]), sum(sizes.log_parts))), attributes | {"nodes": max(counts)}

    return make


def replay_case(sizes):
    def make(dtype):
        logs, states = torch.randn(2, 60, sum(sizes.log_parts)), torch.randn(2, MAX_REQUESTS, sum(sizes.state_parts))
        emitted, logs[:, 0] = ints([1, 0, 40, 2, 5]), torch.nan
        path = torch.zeros(5, 40, dtype=torch.int32)
        for request, tokens in enumerate((torch.randperm(59) + 1)[:48].split(emitted.tolist())):
            path[request, : len(tokens)] = tokens
            logs[:, tokens, -sizes.value_heads :] = -torch.rand(2, len(tokens), sizes.value_heads)
        return (logs, states, path, ints([3, 0, 1, 5, 2]), emitted), sizes._asdict()

    return make
