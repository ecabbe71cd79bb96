"""Each kernel against its reference: under Triton's interpreter, and on a GPU."""

import pytest
import torch

from dspine_plugins.operator import OPERATORS

from .cases import CASES, INDIFFERENT_TO_DTYPE, as_tuple, assert_matches, make_case

pytest.importorskip("triton")

GUARD, POISON = 64, -77
DEVICES = [pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
EVERY_CASE = [
    pytest.param(operator, name, dtype, id=f"{operator.name}-{name}-{dtype}")
    for operator, cases in CASES.items()
    for name in cases
    for dtype in (torch.float32, torch.bfloat16)[: 1 if operator in INDIFFERENT_TO_DTYPE else 2]
]


def guarded(shape, dtype, device):
    """A poisoned tensor, and the memory on both sides of it."""
    whole = torch.full((torch.Size(shape).numel() + 2 * GUARD,), POISON, dtype=dtype, device=device)
    inner = whole[GUARD:-GUARD].view(shape)
    return inner.fill_(torch.nan) if dtype.is_floating_point else inner, (whole[:GUARD], whole[-GUARD:])


def test_every_operator_has_cases():
    assert set(CASES) == set(OPERATORS.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the interpreter, on NaN and wrapping integers.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("operator", "name", "dtype"), EVERY_CASE)
def test_kernel_matches_reference(operator, name, dtype, device):
    inputs, attributes = make_case(operator, name, dtype)
    on_device = [None if tensor is None else tensor.to(device, copy=True) for tensor in inputs]
    expected = as_tuple(operator.reference(*inputs, **attributes))
    outputs = [guarded(tensor.shape, tensor.dtype, device) for tensor in expected]
    scratch = [guarded((size,), kind, device) for size, kind in operator.scratch(on_device, attributes)]

    operator.kernel.launch(on_device, [inner for inner, _ in outputs], [inner for inner, _ in scratch], **attributes)

    for (found, _), right in zip(outputs, expected):
        assert_matches(found, right, dtype)
    for found, right in zip(on_device, inputs):  # Changed just as the reference changes them, if at all.
        if right is not None:
            assert_matches(found, right, dtype)
    assert all((guard == POISON).all() for _, guards in outputs + scratch for guard in guards)


@pytest.mark.parametrize(("operator", "name", "dtype"), EVERY_CASE)
def test_declared_outputs_match_the_reference(operator, name, dtype):
    inputs, attributes = make_case(operator, name, dtype)
    on_meta = [None if tensor is None else tensor.to("meta") for tensor in inputs]
    declared, real = (as_tuple(operator.node(*given, **attributes)) for given in (on_meta, inputs))
    assert [(x.shape, x.dtype, True) for x in declared] == [(x.shape, x.dtype, x.is_contiguous()) for x in real]
