"""How an operator chooses its implementation, shown with a package of operators that the test writes."""

import importlib
import sys

import pytest
import torch

from dspine_plugins.operator import OPERATORS, intercept_kernels, references_only

REFERENCE = """
from torch import Tensor

from dspine_plugins.operator import like_first, operator


@operator(shapes=like_first)
def {name}(x: Tensor, *, factor: float) -> Tensor:
    return x * factor
"""
TRITON_KERNEL = """
import triton
import triton.language as tl

from dspine_plugins.kernels.synchronization import wait_for_inputs
from dspine_plugins.launching import Launchable


@Launchable
@triton.jit
def _scale(x, out, size, factor, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < size
    tl.store(out + offs, tl.load(x + offs, mask=mask) * factor, mask=mask)


def launch(inputs, outputs, workspace, *, factor):
    size = inputs[0].numel()
    _scale[(triton.cdiv(size, 1024),)](*inputs, *outputs, size, factor, 1024)
"""
CPU_KERNEL = """
import torch

launches = []


def accepts(inputs):
    return inputs[0].dtype == torch.float32


def scratch(inputs, *, factor):
    return [(inputs[0].numel(), torch.float64)]


def launch(inputs, outputs, workspace, *, factor):
    launches.append((inputs, workspace))
    torch.mul(inputs[0], factor, out=outputs[0])
"""


@pytest.fixture(scope="module")
def operators(tmp_path_factory):
    """The operator `scale` has both kernels, and `scale_plainly` has neither."""
    folder = tmp_path_factory.mktemp("operators")
    files = {
        "scale.py": REFERENCE.format(name="scale"),
        "scale_plainly.py": REFERENCE.format(name="scale_plainly"),
        "kernels/scale.py": TRITON_KERNEL,
        "cpu_kernels/scale.py": CPU_KERNEL,
    }
    for name, source in files.items():
        path = folder / "example_operators" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
    names = ("scale", "scale_plainly")
    sys.path.insert(0, str(folder))
    for name in names:
        importlib.import_module(f"example_operators.{name}")
    yield {name: OPERATORS.pop(name) for name in names}
    sys.path.remove(str(folder))


@pytest.fixture
def scale(operators):
    operators["scale"].cpu_kernel.launches.clear()
    return operators["scale"]


def test_a_cpu_kernel_runs_with_contiguous_inputs_and_its_workspace(scale):
    x = torch.arange(6.0).view(2, 3).T
    assert torch.equal(scale(x, factor=2.0), 2 * x)
    [(inputs, workspace)] = scale.cpu_kernel.launches
    assert inputs[0].is_contiguous()
    assert [(tensor.shape, tensor.dtype) for tensor in workspace] == [((6,), torch.float64)]


def test_a_traced_graph_runs_the_cpu_kernel(scale):
    compiled = torch.compile(lambda x: scale(x, factor=2.0) + 1, backend="eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [3, 3]
    assert len(scale.cpu_kernel.launches) == 1


def test_the_reference_replaces_a_cpu_kernel_that_cannot_or_must_not_run(scale, monkeypatch):
    x = torch.ones(2, requires_grad=True)
    scale(x, factor=2.0).sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert scale(torch.ones(2, device="meta"), factor=2.0).is_meta
    with references_only():
        assert scale(torch.ones(2), factor=2.0).tolist() == [2, 2]
    monkeypatch.setattr(scale, "fallback", "it was wrong")
    assert scale(torch.ones(2), factor=2.0).tolist() == [2, 2]
    assert scale.cpu_kernel.launches == []


def test_an_operator_with_no_cpu_kernel_runs_its_reference(operators):
    operator = operators["scale_plainly"]
    assert operator.choose([torch.ones(2)]) == "reference"
    assert operator(torch.ones(2), factor=2.0).tolist() == [2, 2]


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize(("fallback", "expected"), [(None, "triton"), ("it was wrong", "fallback")])
def test_start_up_sees_each_call_on_a_gpu_even_after_a_fallback(scale, monkeypatch, fallback, expected):
    pytest.importorskip("triton")
    monkeypatch.setattr(scale, "fallback", fallback)
    x = torch.ones(2, device="cuda")
    assert scale.choose([x]) == expected
    assert scale(x, factor=2.0).tolist() == [2, 2]

    calls = []
    with intercept_kernels(calls.append):
        scale(x, factor=2.0)
        with references_only():
            scale(x, factor=2.0)
    assert [call.operator for call in calls] == [scale]
    assert scale.cpu_kernel.launches == []
