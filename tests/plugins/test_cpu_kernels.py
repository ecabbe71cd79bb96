"""Each CPU kernel against its reference, on the Triton kernels' cases and on weights in panels."""

import math
import os
import platform
import random
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from dspine_plugins.attention import paged_attention
from dspine_plugins.cpu_kernels.intrinsics import HAS_AVX512, exp_of_negative
from dspine_plugins.cpu_kernels.panel_gemm import PANEL_WIDTH
from dspine_plugins.experts import mixture_of_experts
from dspine_plugins.injection import gated_injection
from dspine_plugins.panel_gemm import PANEL_DTYPES, panel_linear, to_panels
from dspine_plugins.transition import transition_cache
from dspine_runtime.layers.attention_metadata import prefill_metadata, tree_metadata

from .cases import CASES, FULL_SIZE_CASES, as_tuple, assert_matches, make_case

EVERY_CASE = [
    pytest.param(operator, name, id=f"{operator.name}-{name}")
    for table in (CASES, FULL_SIZE_CASES)
    for operator, cases in table.items()
    for name in cases
    if operator.cpu_kernel and operator is not mixture_of_experts  # Its CPU kernel takes only panels.
]
FLOAT32_ONLY = {gated_injection, transition_cache}


@pytest.fixture(params=[1, 3], ids=lambda count: f"{count} threads")
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("operator", "name"), EVERY_CASE)
def test_kernel_matches_reference(operator, name, dtype, threads):
    inputs, attributes = make_case(operator, name, dtype)
    if dtype == torch.bfloat16 and operator in FLOAT32_ONLY:
        assert operator.choose(inputs) == "reference"
        return
    copies = [None if tensor is None else tensor.clone() for tensor in inputs]
    assert operator.choose(copies) == "cpu_kernel"
    expected = as_tuple(operator.reference(*inputs, **attributes))
    found = as_tuple(operator(*copies, **attributes))
    for tensor, right in zip([*found, *copies], [*expected, *inputs], strict=True):
        if right is not None:
            assert_matches(tensor, right, dtype)


def random_weights(outputs, inputs, dtype, groups=1):
    weight = (40 * torch.randn(outputs, inputs)).clamp(-127, 127).to(dtype)
    return weight, torch.rand(groups, outputs) + 0.5


@pytest.mark.parametrize("dtype", PANEL_DTYPES)
@pytest.mark.parametrize(("outputs", "inputs", "groups"), [(1, 2, 1), (70, 34, 1), (576, 1536, 12), (40, 9000, 1)])
def test_a_token_has_the_right_product_with_the_same_bits_beside_any_others(dtype, outputs, inputs, groups, threads):
    torch.manual_seed(0)
    weight, scales = random_weights(outputs, inputs, dtype, groups)
    panels, x = to_panels(weight, PANEL_WIDTH), torch.randn(150, inputs)
    assert panel_linear.choose((x, panels, scales)) == "cpu_kernel"
    whole = panel_linear(x, panels, scales)
    exact = (x.double() @ (weight.double() * scales.T.repeat_interleave(inputs // groups, 1)).T).float()
    tolerance = (3e-4 if dtype == torch.int8 else 2e-5) * float(exact.abs().max())
    torch.testing.assert_close(whole, exact, rtol=0, atol=tolerance)
    assert_matches(whole, panel_linear.reference(x, panels, scales), torch.float32)
    for count in [*range(15), 25]:
        assert panel_linear(x[3 : 3 + count], panels, scales).equal(whole[3 : 3 + count])

    narrow = x.bfloat16()
    whole = panel_linear(narrow, panels, scales)
    expected = panel_linear.reference(narrow, panels, scales)
    torch.testing.assert_close(whole, expected, rtol=2**-7, atol=tolerance)
    for count in (1, 13):
        assert panel_linear(narrow[3 : 3 + count], panels, scales).equal(whole[3 : 3 + count])


def test_every_finite_fp8_value_is_read_exactly():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    values = values[values.float().isfinite()]
    found = panel_linear(torch.ones(1, 1), to_panels(values[:, None], PANEL_WIDTH), torch.ones(1, len(values)))
    assert found[0].equal(values.float())


def test_int8_sums_do_not_overflow_and_keep_zeros_and_nan_to_their_own_tokens():
    inputs = 30_000
    panels = to_panels(torch.full((3, inputs), -128, dtype=torch.int8), PANEL_WIDTH)
    x = torch.ones(5, inputs) * torch.tensor([1, 0, 1, 1, 1e-42])[:, None]
    x[2, 7], x[3, -1] = torch.nan, torch.inf
    ones, zeros, nan, infinite, denormal = panel_linear(x, panels, torch.ones(1, 3))[:, 0].tolist()
    assert ones == pytest.approx(-128 * inputs, rel=1e-3)
    assert (zeros, math.isnan(nan), math.isfinite(infinite), abs(denormal) < 1e-30) == (0, True, False, True)


@pytest.mark.parametrize("seed", range(6))
def test_attention_gives_a_token_the_same_bits_in_a_prefill_a_tree_and_a_plain_step(seed, threads):
    """The text crosses the kernel's chunks of keys, and the tree has other branches between the path's nodes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group, dim, window = rng.choice([1, 3]), rng.choice([1, 4]), rng.choice([24, 64]), rng.choice([0, 0, 90])
    context, depth = rng.choice([0, 120, 250]), 12
    text = torch.randn(context + depth, kv_heads * (group + 2), dim)
    kv_cache = torch.full((20, 16, 2, kv_heads, dim), torch.nan)
    table = torch.arange(1, 20).int()[None]

    def attend(qkv, metadata):
        cached = int(metadata.context_lens)
        kv_cache.fill_(torch.nan).flatten(0, 1)[16:][:cached] = text[:cached, -2 * kv_heads :].unflatten(1, (2, -1))
        return paged_attention(qkv, kv_cache, metadata, window)

    def tree(parents, cached):
        parents, sizes, lens = (torch.tensor([values]).int() for values in (parents, len(parents), cached))
        return tree_metadata(parents, parents, sizes, lens, sizes, table, num_tokens=int(sizes), page_size=16)[-1]

    whole = attend(text, prefill_metadata(table, [0], [len(text)]))[context:]
    assert attend(text[context:], prefill_metadata(table, [context], [depth])).equal(whole)
    assert attend(text[-1:], tree([0], len(text) - 1)).equal(whole[-1:])
    parents, path = [0], [0]
    while len(path) < depth:
        parents += [rng.randrange(len(parents)) for _ in range(rng.randrange(4))] + [path[-1]]
        path.append(len(parents) - 1)
    nodes = torch.randn(len(parents), *text.shape[1:])
    nodes[path] = text[context:]
    assert attend(nodes, tree(parents, context))[path].equal(whole)


MULTIPLY = """
import torch
from dspine_plugins.panel_gemm import panel_linear, to_panels
width = panel_linear.cpu_kernel.PANEL_WIDTH if panel_linear.cpu_kernel else 16
product = panel_linear(torch.ones(1, 4), to_panels(torch.ones(1, 4).half(), width), torch.ones(1, 1))
print("kernel" if panel_linear.cpu_kernel else "reference", product.item())
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 instructions")


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_second_process_loads_the_kernel_from_disk_and_a_full_disk_costs_only_time(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    unsaved, first, second = (python("-c", start + MULTIPLY, **environment) for start in (full_disk, "", ""))
    assert all(output.endswith("kernel 4.0\n") for output in (unsaved, first, second))
    assert "data saved" in first
    assert "data loaded" in second and "data saved" not in second


@on_x86
@pytest.mark.parametrize(
    "environment", [{"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}, {"NUMBA_DISABLE_JIT": "1"}]
)
def test_where_the_kernels_cannot_run_the_references_do(environment):
    assert python("-c", MULTIPLY, **environment) == "reference 4.0\n"


@pytest.mark.skipif(not HAS_AVX512, reason="the other tests already use vectors of this width")
def test_the_kernels_are_right_with_avx2s_narrower_vectors():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+popcnt"}
    selection = "(matches_reference or same_bits) and 3 and threads and not 8b and not 27b and not narrower"
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", selection, **avx2)


def test_exp_is_accurate_and_keeps_nan():
    exp = numba.njit(lambda values: np.array([exp_of_negative(value) for value in values]))
    x = np.linspace(-87, 0, 100_001, dtype=np.float32)
    assert np.abs(exp(x) / np.exp(x.astype(np.float64)) - 1).max() < 2e-7
    zero, tiny, one, nan = exp(np.array([-np.inf, -200, 0, np.nan], np.float32))
    assert (zero, tiny, one, math.isnan(nan)) == (0, 0, 1, True)
