"""Each kernel, as Triton compiles it, against its reference, on a real GPU or the emulated one."""

import pytest
import torch

from dspine_plugins.attention import tree_attention
from dspine_plugins.commit import commit_path
from dspine_plugins.gemm import linear
from dspine_plugins.gemm_add_norm import linear_add_norm
from dspine_plugins.gemm_rope import linear_rope_store
from dspine_plugins.gemm_swiglu import linear_swiglu
from dspine_plugins.operator import OPERATORS
from dspine_plugins.pack import NULL_PAGE
from dspine_plugins.panel_gemm import panel_linear
from dspine_plugins.rope import norm_rope_store

from .cases import CASES, FULL_SIZE_CASES, INDIFFERENT_TO_DTYPE, SLOW_CASES, as_tuple, assert_matches, make_case
from .inputs import add_norm_epilogue, attention_case, gemm_case, rope_epilogue

pytest.importorskip("triton")

GUARD, POISON = 64, -77


def parameters(table, dtypes, marks=()):
    return [
        pytest.param(operator, name, dtype, id=f"{operator.name}-{name}-{dtype}", marks=marks)
        for operator, cases in table.items()
        for name in cases
        for dtype in ([torch.float32] if operator in INDIFFERENT_TO_DTYPE else dtypes)
    ]


SMALL = parameters(CASES, [torch.float32, torch.bfloat16], pytest.mark.quick)
FULL_SIZE = parameters(FULL_SIZE_CASES, [torch.bfloat16], pytest.mark.quick)
SLOW = parameters(SLOW_CASES, [torch.bfloat16])


def guarded(shape, dtype):
    """A poisoned tensor, and the memory on both sides of it."""
    whole = torch.full((torch.Size(shape).numel() + 2 * GUARD,), POISON, dtype=dtype, device="cuda")
    inner = whole[GUARD:-GUARD].view(shape)
    return inner.fill_(torch.nan) if dtype.is_floating_point else inner, (whole[:GUARD], whole[-GUARD:])


def test_every_operator_has_cases():
    assert set(CASES) == set(OPERATORS.values()) - {panel_linear}


@pytest.mark.gpu
@pytest.mark.parametrize(("operator", "name", "dtype"), SMALL + FULL_SIZE + SLOW)
def test_kernel_matches_reference(operator, name, dtype):
    inputs, attributes = make_case(operator, name, dtype)
    on_device = [None if tensor is None else tensor.to("cuda", copy=True) for tensor in inputs]
    expected = as_tuple(operator.reference(*inputs, **attributes))
    outputs = [guarded(tensor.shape, tensor.dtype) for tensor in expected]
    scratch = [guarded((size,), kind) for size, kind in operator.scratch(on_device, attributes)]

    operator.kernel.launch(on_device, [inner for inner, _ in outputs], [inner for inner, _ in scratch], **attributes)

    for (found, _), right in zip(outputs, expected):
        assert_matches(found, right, dtype)
    for found, right in zip(on_device, inputs):  # Changed just as the reference changes them, if at all.
        if right is not None:
            assert_matches(found, right, dtype)
    assert all((guard == POISON).all() for _, guards in outputs + scratch for guard in guards)


@pytest.mark.parametrize(("operator", "name", "dtype"), SMALL)
def test_declared_outputs_match_the_reference(operator, name, dtype):
    inputs, attributes = make_case(operator, name, dtype)
    on_meta = [None if tensor is None else tensor.to("meta") for tensor in inputs]
    declared, real = (as_tuple(operator.node(*given, **attributes)) for given in (on_meta, inputs))
    assert [(x.shape, x.dtype, True) for x in declared] == [(x.shape, x.dtype, x.is_contiguous()) for x in real]


@pytest.mark.no_gpu
@pytest.mark.usefixtures("executor")
def test_tokens_in_the_null_page_write_nothing():
    (*inputs, kv_cache, slot_mapping), attributes = make_case(norm_rope_store, "qwen3", torch.float32)
    slot_mapping[1:] = NULL_PAGE * kv_cache.shape[1] + torch.tensor([0, 0, 1, 3])
    norm_rope_store.run_kernel(*inputs, kv_cache, slot_mapping, **attributes)
    assert kv_cache.flatten(0, 1).flatten(1).any(1).nonzero().tolist() == [[slot_mapping[0]]]


@pytest.mark.no_gpu
@pytest.mark.parametrize("nodes", [1, 4])
def test_one_long_request_does_not_leave_a_program_with_much_more_than_the_others_to_read(nodes):
    """The heads are Qwen3-8B's in number, but narrow."""
    from tests.emulator.kernels import launching_at_once

    context_lens = [1024] * 31 + [32768]
    inputs, attributes = attention_case([nodes] * 32, context_lens, 32, 8, 16, page_size=16)(torch.bfloat16)
    counts = []

    def counting(kernel, grid, arguments):
        counts.append({})
        kernel.run(grid, arguments, counts[-1])

    with launching_at_once(counting):
        tree_attention.run_kernel(*inputs, **attributes)
    by_program = counts[0]["kv_cache"]
    print(f"the most that a program reads is {by_program.max() / by_program.mean():.2f} times the mean")
    assert by_program.sum() == sum(context_lens) * 2 * 8 * 16, "each key and value is read once"
    assert by_program.max() <= 2 * by_program.mean()


@pytest.mark.no_gpu
@pytest.mark.parametrize("operator", [linear, linear_swiglu, linear_add_norm, linear_rope_store])
def test_a_gemm_that_is_launched_early_prefetches_only_its_weights(operator):
    """The emulated GPU fails any kernel that reads or writes before it has waited, in every test."""
    from tests.emulator.kernels import launching_at_once

    epilogues = {linear_add_norm: add_norm_epilogue, linear_rope_store: rope_epilogue(2, 32, store=True)}
    inputs, attributes = gemm_case((3,), 128, 2048, normed=True, epilogue=epilogues.get(operator))(torch.bfloat16)
    launched = []
    with launching_at_once(lambda kernel, *arguments: (launched.append(kernel), kernel.run(*arguments))):
        operator.run_kernel(*inputs, **attributes)
    (kernel,) = launched
    assert kernel.launched_early
    assert [kernel.argument_names[index] for index in kernel.prefetches] == ["weight"]


def far_away(kv_cache):
    """Return a KV cache that has the pages of `kv_cache` past 2**31 elements, and the number of pages before them.

    The others are never touched, so they take no memory.
    """
    skipped = 2**31 // kv_cache[0].numel() + 1
    large = kv_cache.new_empty(skipped + len(kv_cache), *kv_cache.shape[1:])
    large[skipped:] = kv_cache
    return large, skipped


@pytest.mark.no_gpu
@pytest.mark.usefixtures("executor")
def test_attention_reads_pages_whose_offsets_need_64_bits():
    (qkv, kv_cache, table, *attn_metadata), attributes = make_case(tree_attention, "trees", torch.bfloat16)
    large, skipped = far_away(kv_cache)
    found = tree_attention.run_kernel(qkv, large, table + skipped, *attn_metadata, **attributes)
    assert torch.equal(found, tree_attention.run_kernel(qkv, kv_cache, table, *attn_metadata, **attributes))


@pytest.mark.no_gpu
@pytest.mark.usefixtures("executor")
def test_keys_are_stored_in_pages_whose_offsets_need_64_bits():
    (*inputs, kv_cache, slot_mapping), attributes = make_case(norm_rope_store, "qwen3", torch.bfloat16)
    slot_mapping = torch.arange(4, 9).int()
    large, skipped = far_away(kv_cache)
    norm_rope_store.run_kernel(*inputs, large, slot_mapping + skipped * kv_cache.shape[1], **attributes)
    norm_rope_store.run_kernel(*inputs, kv_cache, slot_mapping, **attributes)
    assert torch.equal(large[skipped:], kv_cache)


@pytest.mark.no_gpu
@pytest.mark.usefixtures("executor")
def test_the_commit_moves_kv_slots_whose_offsets_need_64_bits():
    (slot_mapping, kv_caches, *walk), _ = make_case(commit_path, "trees", torch.bfloat16)
    slot_mapping = torch.arange(4, 4 + len(slot_mapping)).int()
    kv_cache = kv_caches[0]
    large, skipped = far_away(kv_cache)
    commit_path.run_kernel(slot_mapping + skipped * kv_cache.shape[1], large[None], *walk)
    commit_path.reference(slot_mapping, kv_cache[None], *walk)
    assert torch.equal(large[skipped:], kv_cache)
