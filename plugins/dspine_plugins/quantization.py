"""Weights of one byte each, in the form that the GEMM operators take."""

from typing import Literal

import torch
from torch import Tensor

Quantization = Literal["int8", "fp8"]
QUANTIZED_DTYPES: dict[Quantization, torch.dtype] = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_QUANTIZE_CHUNK = 8192
"""`quantize` converts this many output features at a time, which bounds its float32 temporary."""


def quantize(weight: Tensor, kind: Quantization) -> tuple[Tensor, Tensor]:
    """Return the `weight` and `scales` of `gemm.linear`, with one scale for each output feature."""
    largest = 127 if kind == "int8" else torch.finfo(QUANTIZED_DTYPES[kind]).max
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / largest
    quantized = torch.empty_like(weight, dtype=QUANTIZED_DTYPES[kind])
    for start in range(0, len(weight), _QUANTIZE_CHUNK):
        chunk = slice(start, start + _QUANTIZE_CHUNK)
        scaled = weight[chunk] / scales[chunk]
        quantized[chunk].copy_(scaled.round_() if kind == "int8" else scaled)
        del scaled  # Otherwise two chunks would be in memory at once.
    return quantized.view(torch.int32), scales


def dequantize(packed_weight: Tensor, scales: Tensor, kind: Quantization) -> Tensor:
    """Return the float32 weight matrix."""
    weight = packed_weight.view(QUANTIZED_DTYPES[kind]).float()
    return weight.view(len(weight), scales.shape[1], -1).mul_(scales[..., None]).view_as(weight)
