import os

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_measurements(tmp_path_factory):
    """Timings taken on a machine that is busy with tests must not be kept for real use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DSPINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("no_gpu") and HAS_GPU:
        pytest.skip("stands in for a GPU, and there is a real one")


@pytest.fixture
def interpreted_kernels(monkeypatch):
    """Operators run their Triton kernels on the CPU, and their references are off limits."""
    pytest.importorskip("triton")
    from dspine_plugins import attention, operator

    for module in (operator, attention):
        monkeypatch.setattr(module, "runs_kernels", lambda tensor: True)
    for each in operator.OPERATORS.values():
        monkeypatch.setattr(each, "reference", None)


@pytest.fixture(scope="module")
def kit():
    """The conformance pair, drafting chains on the CPU."""
    from tests.support.kit import open_kit

    with open_kit(speculation="chain") as llm:
        yield llm
