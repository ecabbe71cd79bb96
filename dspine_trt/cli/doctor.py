"""`dspine doctor`."""

import platform
from argparse import Namespace
from typing import Any

import torch
from rich import filesize

from dspine_build.toolchain import obstacle
from dspine_runtime.backends.selector import check_engines, reason_for_torch
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.loader.engine_args import EngineArgs
from dspine_runtime.loader.load import load_engine
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.startup.kv_sizing import host_memory
from dspine_runtime.startup.preparation import Startup
from dspine_runtime.utils.device import architecture, choose_device, choose_dtype
from dspine_runtime.utils.errors import BundleError
from dspine_runtime.utils.measurements import ignoring_earlier_results
from dspine_runtime.utils.versions import LIBRARIES, driver_version, installed_versions
from dspine_trt.bench.synthetic import random_pair
from dspine_trt.defaults import open_checkpoints
from dspine_trt.tools.published_shapes import SMALL_PAIRS

from .arguments import MODEL, given
from .display import print_rows


def run(arguments: Namespace) -> None:
    versions = installed_versions()
    print("Installed")
    print_rows(
        {"python": platform.python_version()} | {name: versions.get(name, "not installed") for name in LIBRARIES}
    )
    print("Hardware")
    print_rows(_hardware())
    device = choose_device("auto")
    print("dspine-build can use")
    print_rows({name: _yes_or_no(obstacle(name, device)) for name in ("tensorrt", "torch-tensorrt")} | {"torch": "yes"})
    # Checkpoints are opened only if an option names one, so that a plain `dspine doctor` downloads nothing.
    named = given(arguments, MODEL)
    models = open_checkpoints(EngineArgs(**named)) if named else None
    print("Will run")
    print_rows(_plan(models, device))
    if device.type == "cuda" and models:
        print(f"Checks on {device}", flush=True)
        _check_gpu(models, device)
    elif device.type == "cuda":
        for name, configs in SMALL_PAIRS.items():
            print(f"Checks on {device}, with {name}; name yours with --model", flush=True)
            _check_gpu(random_pair(name, configs), device, speculation="tree", max_batch_size=2, max_num_tokens=64)


def _check_gpu(models: Checkpoints, device: torch.device, **options: Any) -> None:
    """Start an engine as `LLM` does, but run every start-up check again instead of using cached results."""
    args = resolve_config(models, device=device, **options)
    with ignoring_earlier_results():
        startup = Startup(device)
        try:
            load_engine(models, args, startup=startup)
        finally:  # If the load is refused, a bug report needs what passed before that.
            if startup.checks:
                print_rows({check.name: f"{check.outcome:<8}  {check.detail}" for check in startup.checks})


def _yes_or_no(problem: str | None) -> str:
    return f"no: {problem}" if problem else "yes"


def _hardware() -> dict[str, str]:
    rows = {"cpu": f"{torch.get_num_threads()} threads, {filesize.decimal(host_memory())}", "driver": _driver()}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        rows[f"cuda:{index}"] = (
            f"{gpu.name}, {architecture(torch.device('cuda', index))}, {filesize.decimal(gpu.total_memory)}"
        )
    if not torch.cuda.device_count():
        rows["gpu"] = (
            "none found" if torch.version.cuda else "none usable: this PyTorch has no CUDA; install a build that has"
        )
    return rows


def _driver() -> str:
    """Describe the NVIDIA driver. PyTorch is not used, since it reports nothing about a driver that it cannot use."""
    try:
        from cuda.bindings import driver

        _, version = driver.cuDriverGetVersion()
    except ImportError:
        return driver_version() or "none found"
    except (RuntimeError, OSError):
        return "no NVIDIA driver"
    cuda = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return f"{driver_version() or 'installed'}, {cuda}; PyTorch was built for {torch.version.cuda or 'no CUDA'}"


def _plan(models: Checkpoints | None, device: torch.device) -> dict[str, str]:
    """Say which device and backend would run, and why."""
    rows = {"device": str(device)}
    bundle = None
    if models:
        if models.draft is None:
            return rows | {"backend": "ngram: without --draft, only n-grams draft"}
        bundle = models.bundle
    reason = reason_for_torch("auto", bundle, device)
    if reason is None and bundle:
        try:
            check_engines(bundle, "auto", device, choose_dtype(bundle.manifest.dtype, device), None)
            return rows | {"backend": f"{bundle.manifest.backend}, once its engines have matched the reference"}
        except BundleError as error:
            reason = str(error)
    return rows | {"backend": f"torch: {reason}"}
