"""Choosing a device and a dtype, and copying values to that device."""

import ctypes
import logging

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .errors import check_choice

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
OLDEST_GPU = (8, 0)
_PAUSE_OPENMP = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and torch.cuda.get_device_capability() < OLDEST_GPU:
            logging.getLogger(__name__).warning("using the CPU, since the GPU is older than sm_80")
            name = "cpu"
    kind, colon, index = str(name).partition(":")
    if name not in ("cpu", torch.device("cpu")) and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {name} was asked for, but PyTorch finds {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        raise ValueError(f"device {device} is {architecture(device)}, and the kernels need sm_80; use device cpu")
    return device


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    name = dtype_name(name)
    if name in ("float16", "half"):
        raise ValueError("dtype float16 is not supported, since a drafter's activations overflow it; use bfloat16")
    if check_choice("dtype", name, ("auto", *DTYPES)) == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return DTYPES[name]


def cpu_multiplies_bfloat16() -> bool:
    """The CPU must have the instructions, and oneDNN must be free to use them, which ONEDNN_MAX_CPU_ISA can forbid."""
    if not torch.backends.mkldnn.is_available():
        return False
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def architecture(device: torch.device) -> str | None:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else None


def make_current(device: torch.device) -> torch.cuda.device:
    """A context for Triton and TensorRT, which work on the current GPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def release_cpu_threads() -> None:
    """End the calling thread's idle OpenMP workers. They start again, in a fraction of a millisecond, when needed.

    Each thread that has run PyTorch keeps its own. Once there are more than cores, GNU OpenMP stops spinning between
    operators and sleeps, which made a round on two cores half as long again.
    """
    if _PAUSE_OPENMP:
        _PAUSE_OPENMP(1)  # omp_pause_soft


def release_free_memory() -> None:
    """Make glibc return the gaps that freed tensors leave between live ones. It would otherwise keep them for good."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int32) -> Tensor:
    """Copy to the device without waiting for the work queued there."""
    tensor = torch.from_numpy(np.array(values, dtype))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
