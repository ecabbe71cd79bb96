"""The mixture of experts on the CPU, and the faults that routing could spread between tokens."""

import pytest
import torch

from dspine_plugins.cpu_kernels.panels import PANEL_WIDTH
from dspine_plugins.experts import mixture_of_experts, route
from dspine_plugins.panel_gemm import PANEL_DTYPES, to_panels

from .cases import CASES, make_case
from .test_cpu_kernels import random_weights, threads

__all__ = ["threads"]


def in_panels(experts, outputs, inputs, dtype):
    weights, scales = zip(*(random_weights(outputs, inputs, dtype, groups=2) for _ in range(experts)))
    return torch.stack([to_panels(weight, PANEL_WIDTH) for weight in weights]), torch.stack(scales) / (40 * inputs**0.5)


def cpu_case(dtype, tokens=150, hidden=1100, width=36, shared=1, renormalize=True):
    torch.manual_seed(0)
    gate_up, gate_up_scales = in_panels(6 + shared, 2 * width, hidden, dtype)
    down, down_scales = in_panels(6 + shared, hidden, width, dtype)
    router_logits = torch.randn(tokens, 6 + bool(shared)).round(decimals=1)  # Some of them tie.
    inputs = [torch.randn(tokens, hidden), router_logits, gate_up, down, gate_up_scales, down_scales]
    return inputs, {"top_k": 2, "shared": shared, "renormalize": renormalize, "eps": 0.0, "fp8": False}


@pytest.mark.parametrize("dtype", PANEL_DTYPES)
@pytest.mark.parametrize(("shared", "renormalize"), [(0, False), (2, True)])
def test_the_cpu_kernel_is_right_and_gives_a_token_the_same_bits_beside_any_others(dtype, shared, renormalize, threads):
    inputs, attributes = cpu_case(dtype, shared=shared, renormalize=renormalize)
    assert mixture_of_experts.choose(inputs) == "cpu_kernel"
    whole = mixture_of_experts(*inputs, **attributes)
    expected = mixture_of_experts.reference(*inputs, **attributes)
    tolerance = 5e-4 if dtype == torch.int8 else 2e-5
    torch.testing.assert_close(whole, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    x, router_logits, *weights = inputs
    for count in (1, 2, 17):
        tokens = slice(5, 5 + count)
        assert mixture_of_experts(x[tokens], router_logits[tokens], *weights, **attributes).equal(whole[tokens])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.quick])])
def case(request):
    if request.param == "cpu":
        return cpu_case(torch.float32, tokens=40, hidden=48)
    inputs, attributes = make_case(mixture_of_experts, next(iter(CASES[mixture_of_experts])), torch.float32)
    return [None if tensor is None else tensor.cuda() for tensor in inputs], attributes


def test_tokens_with_nan_logits_harm_no_others(case):
    inputs, attributes = case
    expected = mixture_of_experts(*inputs, **attributes)[-1].cpu()
    inputs[1][:-1].fill_(torch.nan)
    found = mixture_of_experts(*inputs, **attributes).cpu()
    assert found[-1].equal(expected)
    assert found[:-1].isnan().all()


def test_an_expert_that_no_token_chose_does_not_reach_the_result(case):
    inputs, attributes = case
    inputs[1][:, 3].fill_(-100)
    expected = mixture_of_experts(*inputs, **attributes).cpu()
    for weights in inputs[2:4]:
        weights[3].fill_(torch.nan)
    assert mixture_of_experts(*inputs, **attributes).cpu().equal(expected)


def test_routing_takes_the_first_of_tied_experts_and_gates_the_shared_ones():
    router_logits = torch.tensor([[1.0, 3, 1, 1, 2]]).log()
    expert_ids, weights = route(router_logits, top_k=2, shared=2, renormalize=False)
    assert expert_ids.tolist() == [[1, 0, 4, 5]]
    assert weights[0].tolist() == pytest.approx([3 / 6, 1 / 6, 2 / 3, 2 / 3])
    assert route(router_logits, 2, 2, renormalize=True)[1][0, :2].tolist() == pytest.approx([3 / 4, 1 / 4])
