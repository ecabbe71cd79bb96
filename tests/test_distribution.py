"""The package as users get it: installed from a wheel, far from the checkout, following the README."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.kit import ROOT

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs a command with the wheel's files in place of the checkout's."""
    pytest.importorskip("hatchling")
    home = tmp_path_factory.mktemp("installed")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", home / "site", ROOT], check=True)
    environment = os.environ | {"PYTHONPATH": str(home / "site"), "PATH": f"{home}/site/bin:{os.environ['PATH']}"}

    def run(*command):
        return subprocess.check_output(command, cwd=home, env=environment, text=True)

    for package in ("dspine_plugins", "dspine_runtime", "dspine_build", "dspine_trt"):
        assert str(home) in run(sys.executable, "-c", f"import {package}; print({package}.__file__)")
    return run


def test_the_commands_and_the_readmes_example_run_on_the_default_pair(installed):
    assert "Built smollm2-135m-instruct.dspine" in installed("dspine-build")
    answer = installed("dspine", "generate", "--max-tokens", "40", "Write a Python function that reverses a string.")
    assert "[::-1]" in answer

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert "Paris" in installed(sys.executable, "-c", example)
