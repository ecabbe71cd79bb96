"""A token gets the same bits from the GPU kernels however it is batched, at sizes where they split their work."""

import random

import pytest
import torch

from dspine_plugins.attention import tree_attention
from dspine_plugins.experts import mixture_of_experts
from dspine_plugins.gemm import TILINGS, linear
from dspine_plugins.gemm_add_norm import linear_add_norm
from dspine_plugins.gemm_rope import linear_rope
from dspine_plugins.gemm_swiglu import linear_swiglu
from dspine_plugins.pack import pack_trees

from .cases import as_tuple
from .inputs import add_norm_epilogue, experts_case, gemm_case, ints, random_parents, rope_epilogue

pytestmark = [pytest.mark.gpu, pytest.mark.quick]

MOST_TOKENS = 260
GEMMS = {
    "fp8 blocks": (linear, gemm_case((MOST_TOKENS,), 70, 1152, kind="fp8", groups=9, normed=True)),
    "swiglu": (linear_swiglu, gemm_case((MOST_TOKENS,), 2 * 40, 1100, normed=True, bias=True)),
    "add_norm": (linear_add_norm, gemm_case((MOST_TOKENS,), 130, 1100, kind="int8", epilogue=add_norm_epilogue)),
    "rope": (linear_rope, gemm_case((MOST_TOKENS,), 3 * 32, 1100, normed=True, epilogue=rope_epilogue(1, 32))),
}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("name", GEMMS)
def test_a_product_does_not_depend_on_the_batch_or_the_tiling(name, dtype):
    operator, make = GEMMS[name]
    inputs, attributes = make(dtype)
    rng = random.Random(name)

    def first_row(tokens, tiling):
        cut = [x if x is None else (x[:tokens] if len(x) == MOST_TOKENS else x).cuda() for x in inputs]
        return [output[0].cpu() for output in as_tuple(operator(*cut, **attributes | {"tiling": tiling}))]

    expected = first_row(1, 0)
    invariant = [index for index, tiling in enumerate(TILINGS) if tiling.is_batch_invariant]
    for tokens, tiling in zip((20, 64, 100, 200, MOST_TOKENS), rng.sample(invariant, len(invariant)), strict=True):
        assert all(map(torch.equal, first_row(tokens, tiling), expected)), (tokens, tiling)


def test_the_output_of_experts_does_not_depend_on_the_batch(dtype):
    inputs, attributes = experts_case(MOST_TOKENS, 13, 5, 300, 40, shared=1, normed=True)(dtype)

    def last_row(tokens):
        cut = [x if x is None else (x[-tokens:] if len(x) == MOST_TOKENS else x).cuda() for x in inputs]
        return mixture_of_experts(*cut, **attributes)[-1].cpu()

    assert last_row(70).equal(last_row(1))
    assert last_row(MOST_TOKENS).equal(last_row(1))


class Text:
    """One request's queries, keys and values at every position, with all its keys and values in a KV cache."""

    def __init__(self, length, dtype, window):
        self.window = window
        self.qkv = torch.randn(length, 4, 16).to(dtype)
        pages = length // 16 + 1
        self.table = (torch.randperm(pages) + 1).int()
        kv_cache = torch.zeros(pages + 1, 16, 2, 1, 16, dtype=dtype)
        positions = torch.arange(length)
        kv_cache[self.table[positions // 16], positions % 16] = self.qkv[:, 2:, None]
        self.kv_cache = kv_cache.cuda()

    def attend(self, qkv, parents, context_len, others=0, prefill=False):
        """Attend from one tree. So many `others` follow it, which leaves it a smaller share of the GPU."""
        requests = 1 + others
        tables = self.table.expand(requests, -1)
        context_lens = ints([context_len] * requests)
        sizes = ints([len(parents)] + [1] * others)
        trees = ints([parents] * requests)
        packing = {"num_tokens": int(sizes.sum()), "page_size": 16}
        _, _, positions, *_, dfs_ranges, query_ranges = pack_trees(
            trees, trees, sizes, context_lens, sizes, tables, **packing
        )
        qkv = torch.cat((qkv, self.qkv[:others]))
        metadata = [x.cuda() for x in (tables, context_lens, query_ranges, positions, dfs_ranges)]
        attributes = {"window": self.window, "prefill": prefill, "nodes": len(parents)}
        return tree_attention(qkv.cuda(), self.kv_cache, *metadata, **attributes).cpu()


@pytest.mark.parametrize(
    ("context_len", "window"), [(0, 0), (59, 0), (250, 0), (1019, 0), (2555, 0), (700, 9), (1530, 1000)]
)
def test_attention_does_not_depend_on_the_tree_the_chunk_or_the_split(context_len, window, dtype, monkeypatch):
    rng = random.Random(context_len)
    parents = random_parents(24, rng)
    path = [len(parents) - 1]
    while path[0]:
        path.insert(0, parents[path[0]])
    end = context_len + len(path)
    text = Text(end + len(parents), dtype, window)
    expected = torch.cat([text.attend(text.qkv[at : at + 1], [0], at) for at in range(context_len, end)])

    nodes = torch.randn(len(parents), *text.qkv.shape[1:]).to(dtype)
    nodes[path] = text.qkv[context_len:end]
    start = max(context_len - rng.randrange(70), 0)
    chain = [0, *range(end - start - 1)]

    def check(others):
        assert torch.equal(text.attend(nodes, parents, context_len, others)[path], expected)
        assert torch.equal(text.attend(text.qkv[end - 1 : end], [0], end - 1, others)[0], expected[-1])
        chunk = text.attend(text.qkv[start:end], chain, start, others, prefill=True)
        assert torch.equal(chunk[context_len - start : end - start], expected)

    check(others=0)
    monkeypatch.setattr(tree_attention.kernel, "_MOST_SHARES", 12)
    check(others=1)
    monkeypatch.setattr(tree_attention.kernel, "_SPLIT_FLOATS", 0)
    check(others=2)
