"""The tensors in which a checkpoint stores one quantised projection."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dspine_plugins.quantization import Quantization, input_multiple

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_PACKED = ("I32",)


class Header(NamedTuple):
    """A tensor's shape, and the dtypes that it may have, as safetensors names them."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOAT_DTYPES


@dataclass(frozen=True)
class StoredFormat:
    """A checkpoint's quantisation. Each weight is its value, less any zero point, times a scale."""

    kind: Quantization
    layout: Literal["plain", "pack-quantized", "awq", "gptq", "gptq_v2"]  # "plain" has one value in each element.
    scale_name: str
    group_size: int | None = None  # The inputs that share a scale. None means all of them.
    rows_per_scale: int | None = 1  # The outputs that share a scale. None means all of them.
    has_zero_points: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def input_multiple(self) -> int:
        """The number that must divide a quantised projection's inputs."""
        return self.group_size or input_multiple(self.kind)

    def required_tensors(self, outputs: int, inputs: int) -> dict[str, Header]:
        """The tensors that take the place of a projection's `weight`."""
        groups = inputs // (self.group_size or inputs)
        packed_inputs = math.ceil(inputs * self.bits / 32)
        packed_outputs = math.ceil(outputs * self.bits / 32)
        if self.layout == "plain":
            scale_shape = (math.ceil(outputs / self.rows_per_scale), groups) if self.rows_per_scale else (1,)
            weight = Header((outputs, inputs), ("F8_E4M3" if self.kind == "fp8" else "I8",))
            return {"weight": weight, self.scale_name: Header(scale_shape)}
        if self.layout == "pack-quantized":
            tensors = {
                "weight_packed": Header((outputs, packed_inputs), _PACKED),
                self.scale_name: Header((outputs, groups)),
            }
            if self.has_zero_points:
                tensors["weight_zero_point"] = Header((packed_outputs, groups), _PACKED)
            return tensors
        return {
            "qweight": Header((inputs, packed_outputs) if self.layout == "awq" else (packed_inputs, outputs), _PACKED),
            "qzeros": Header((groups, packed_outputs), _PACKED),
            self.scale_name: Header((groups, outputs)),
        }

    def optional_tensors(self, outputs: int, inputs: int) -> dict[str, Header]:
        """The tensors that may be stored too, and that change no result."""
        if self.layout in ("gptq", "gptq_v2"):  # AutoGPTQ gives every projection a bias, if only of zeros.
            return {"g_idx": Header((inputs,), _PACKED), "bias": Header((outputs,))}
        if self.layout == "awq":
            return {}
        # Activations are never quantised, so their scales are not used.
        tensors = {"input_scale": Header((1,)), "input_zero_point": Header((1,), ("I8",))}
        if self.layout == "pack-quantized":
            tensors["weight_shape"] = Header((2,), ("I64", "I32"))
        return tensors
