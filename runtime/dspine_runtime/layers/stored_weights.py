"""Converting a projection from a checkpoint's quantised format to one of ours. No weight's value changes."""

from collections.abc import Callable

import torch
from torch import Tensor

from dspine_plugins.int4 import pack_int4
from dspine_runtime.config.stored_format import StoredFormat
from dspine_runtime.utils.errors import CheckpointError

from .quantization import Fp8Matrix, Int4Matrix, Int8Matrix, WeightMatrix

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # For each of eight adjacent outputs, its nibble in one of AWQ's words.
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_quantized(read: Callable[[str], Tensor], module: str, stored: StoredFormat) -> WeightMatrix:
    scales = read(f"{module}.{stored.scale_name}")
    if stored.layout == "plain":
        return _from_plain(read(f"{module}.weight"), scales, stored)
    if stored.layout == "pack-quantized":
        values, zero_points = _read_compressed(read, module, stored)
    else:
        scales = scales.T
        values, zero_points = (_read_awq if stored.layout == "awq" else _read_gptq)(read, module, stored)
    zero_points = zero_points[: len(scales)]  # The last word may have padding.
    if stored.kind == "int4":
        return Int4Matrix(*pack_int4(values[: len(scales)], scales, zero_points))
    if (zero_points != 128).any():
        raise CheckpointError(f"{module} has zero points other than 128, but int8 weights must be symmetric")
    signed = (values ^ 128).contiguous()
    return Int8Matrix(signed.view(torch.int32), scales.contiguous())


def _from_plain(weight: Tensor, scales: Tensor, stored: StoredFormat) -> WeightMatrix:
    """The kernels take a row of scales for each row of weights, so shared scales are repeated."""
    outputs = len(weight)
    scales = scales.view(len(scales), -1).repeat_interleave(stored.rows_per_scale or outputs, 0)
    matrix_class = Fp8Matrix if stored.kind == "fp8" else Int8Matrix
    return matrix_class(weight.view(torch.int32), scales[:outputs])


# Each of the next three returns the unsigned values [outputs, inputs] and their zero points [outputs, groups].
def _read_compressed(read: Callable[[str], Tensor], module: str, stored: StoredFormat) -> tuple[Tensor, Tensor]:
    values = _unpack_rows(read(f"{module}.weight_packed"), stored.bits)
    if stored.has_zero_points:
        return values, _unpack_rows(read(f"{module}.weight_zero_point").T, stored.bits).T
    return values, values.new_full((len(values), 1), 1 << stored.bits - 1)


def _read_awq(read: Callable[[str], Tensor], module: str, stored: StoredFormat) -> tuple[Tensor, Tensor]:
    def unpack(name: str) -> Tensor:
        words = _unpack_rows(read(f"{module}.{name}"), stored.bits).unflatten(1, (-1, len(_AWQ_NIBBLES)))
        return torch.stack([words[..., nibble] for nibble in _AWQ_NIBBLES], 2).flatten(1).T

    return unpack("qweight"), unpack("qzeros")


def _read_gptq(read: Callable[[str], Tensor], module: str, stored: StoredFormat) -> tuple[Tensor, Tensor]:
    packed_zero_points = read(f"{module}.qzeros")
    if stored.layout == "gptq":  # Version 1 stores each zero point less one, and a 0 borrows from its neighbour.
        packed_zero_points = packed_zero_points + _ONE_IN_EACH_FIELD[stored.bits]
    return _unpack_rows(read(f"{module}.qweight").T, stored.bits), _unpack_rows(packed_zero_points, stored.bits).T


def _unpack_rows(words: Tensor, bits: int) -> Tensor:
    """Split each int32 of a matrix into its fields, from the lowest, and return them as uint8."""
    fields = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return fields
    return torch.stack((fields & 0xF, fields >> 4), 2).flatten(1)
