"""Weights of 8 or 4 bits, in the form that the GEMM operators take."""

from typing import Literal

import torch
from torch import Tensor

from .int4 import INT4_BLOCK, dequantize_int4, quantize_int4

Quantization = Literal["int8", "fp8", "int4"]
_BYTE_DTYPES: dict[Quantization, torch.dtype] = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_QUANTIZE_CHUNK = 8192
"""`quantize` converts this many output features at a time, which bounds its float32 temporary."""


def input_multiple(kind: Quantization) -> int:
    """Return the number that must divide the inputs of such weights, which are packed in int32 words or in blocks."""
    return INT4_BLOCK if kind == "int4" else 4


def quantize(weight: Tensor, kind: Quantization) -> tuple[Tensor, Tensor]:
    """Return the `weight` and `scales` of `gemm.linear`, with one scale for each output feature of 8-bit weights."""
    if kind == "int4":
        weights, group_scales = zip(*map(quantize_int4, weight.split(_QUANTIZE_CHUNK)))
        return torch.cat(weights), torch.cat(group_scales)
    largest = 127 if kind == "int8" else torch.finfo(_BYTE_DTYPES[kind]).max
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / largest
    quantized = torch.empty_like(weight, dtype=_BYTE_DTYPES[kind])
    for start in range(0, len(weight), _QUANTIZE_CHUNK):
        chunk = slice(start, start + _QUANTIZE_CHUNK)
        scaled = weight[chunk] / scales[chunk]
        quantized[chunk].copy_(scaled.round_() if kind == "int8" else scaled)
        del scaled  # Otherwise two chunks would be in memory at once.
    return quantized.view(torch.int32), scales


def dequantize(packed_weight: Tensor, scales: Tensor, kind: Quantization) -> Tensor:
    """Return the float32 weight matrix."""
    if kind == "int4":
        return dequantize_int4(packed_weight, scales)
    weight = packed_weight.view(_BYTE_DTYPES[kind]).float()
    return weight.view(len(weight), scales.shape[1], -1).mul_(scales[..., None]).view_as(weight)
