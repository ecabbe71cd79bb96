import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dspine_plugins.operator import OPERATORS
from tests.support.kit import ROOT

SHARED_KIB = {80: 163, 90: 227, 120: 99}  # The most for one thread block, from the CUDA programming guide.


@pytest.fixture(scope="module", params=[pytest.param(x, marks=pytest.mark.xdist_group(f"sm_{x}")) for x in SHARED_KIB])
def report(request):
    pytest.importorskip("triton")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.plugins.compile_kernels", str(request.param)]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment)) | {"architecture": request.param}


def test_kernels_compile_at_full_size_within_shared_memory_and_registers(report):
    kernels = report["kernels"]
    assert set(report["operators"]) == set(OPERATORS) - {"panel_linear", "swiglu"}
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[report["architecture"]] * 1024] == []
    # Attention parks a few addresses while it loops over keys.
    assert [kernel for kernel in kernels if kernel["spilled"] > (256 if kernel["name"] == "_attend" else 0)] == []
    assert [kernel for kernel in kernels if kernel["spills_in_loop"]] == []


def test_the_oldest_supported_triton_accepts_every_kernel(tmp_path):
    oldest = Path(sys.prefix, "oldest-triton")
    if not oldest.exists():
        pytest.skip("`make test` installs the oldest supported Triton")
    paths = {"PYTHONPATH": os.pathsep.join([str(oldest), *sys.path]), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.plugins.parse_kernels"]
    version, count = subprocess.check_output(command, cwd=ROOT, env=os.environ | paths, text=True).split()
    assert f'"triton>={version.removesuffix(".0")};' in (ROOT / "pyproject.toml").read_text()
    assert int(count) > 200


def test_attention_has_asked_for_the_next_keys_and_values_before_it_multiplies_a_tile(report):
    in_flight = [kernel["copies_in_flight"] for kernel in report["kernels"] if kernel["name"] == "_attend"]
    assert len(in_flight) > 5
    assert min(in_flight) >= 2


def test_a_kernel_that_is_launched_early_only_prefetches_before_it_waits(report):
    """That the prefetches are of weights is tested on the emulated GPU, which knows their addresses."""
    kernels = report["kernels"]
    if report["architecture"] < 90:
        assert not any(kernel["launched_early"] or kernel["before_wait"] is not None for kernel in kernels)
        return
    assert all(kernel["launched_early"] for kernel in kernels)
    prefetching = [kernel for kernel in kernels if kernel["before_wait"] != []]
    assert {kernel["name"] for kernel in prefetching} == {
        "_linear",
        "_linear_rope",
        "_linear_swiglu",
        "_linear_add_norm",
    }
    assert all(kernel["before_wait"] == ["cp.async.bulk.prefetch.L2.global"] for kernel in prefetching)
