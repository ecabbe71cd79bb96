"""The formats that a weight matrix can have. Each format is a class that knows how to multiply by itself."""

from collections.abc import Sequence
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dspine_plugins.gemm import DEFAULT_TILING, linear
from dspine_plugins.panel_gemm import INT4_PANELS, panel_in_features, panel_linear, to_panels
from dspine_plugins.quantization import Quantization, dequantize, quantize
from dspine_runtime.utils.device import cpu_multiplies_bfloat16

_ROWS_AT_ONCE = 1024  # Comparing weights in pieces of this size needs no large float32 copy.
_ONEDNN_BATCH_HINT = 16  # oneDNN lays a weight out for this many tokens, which is about the size of a draft tree.


class WeightMatrix:
    """A weight matrix [outputs, inputs] in some format. It refers to its tensors, and has no other state.

    A format subclasses this, and implements `gemm`, `to_dense` and `to_panels`.
    """

    quantization: ClassVar[Quantization | None] = None

    def __init__(self, weight: Tensor, scales: Tensor | None = None) -> None:
        self.weight = weight
        self.scales = scales

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.weight,) if self.scales is None else (self.weight, self.scales)

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    def multiply(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T`."""
        return self.gemm(x, self.weight, self.scales)

    @classmethod
    def gemm(cls, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        """Do the work of `multiply`. It takes the tensors, so that `Linear` need not make an object for each call."""
        raise NotImplementedError

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """Return the plain matrix that a CPU should multiply by, in a model that runs in `dtype`."""
        raise NotImplementedError

    def to_panels(self) -> "PanelMatrix":
        """Return exactly the same weights in the format of our CPU kernel."""
        raise NotImplementedError

    def packed(self, dtype: torch.dtype) -> "WeightMatrix":
        """Return the same weights in the format that is fastest on their device, for eager products in `dtype`."""
        if not self.weight.is_cpu:
            return self
        if dtype == torch.float32 and panel_linear.cpu_kernel:
            return self.to_panels()
        if not torch.backends.mkldnn.is_available():
            return self
        weight = self.to_dense(dtype)
        if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return DenseMatrix(weight)
        return OneDnnMatrix(torch.ops.mkldnn._reorder_linear_weight(weight, _ONEDNN_BATCH_HINT))


class DenseMatrix(WeightMatrix):
    """One ordinary floating-point tensor."""

    @classmethod
    def gemm(cls, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        return F.linear(x, weight)

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)

    def to_panels(self) -> "PanelMatrix":
        """Most checkpoints have 16-bit weights, which float32 only pads with zeros."""
        if self.in_features % 2:  # Panels hold bfloat16 in pairs.
            return PanelMatrix.unscaled(self.weight.float())
        if self.weight.element_size() == 2:
            return PanelMatrix.unscaled(self.weight)
        for dtype in (torch.bfloat16, torch.float16):
            if all(piece.to(dtype).to(piece.dtype).equal(piece) for piece in self.weight.split(_ROWS_AT_ONCE)):
                return PanelMatrix.unscaled(self.weight.to(dtype))
        return PanelMatrix.unscaled(self.weight)

    def packed(self, dtype: torch.dtype) -> WeightMatrix:
        matrix = super().packed(dtype)
        return DenseMatrix(self.to_dense(dtype)) if matrix is self and self.weight.dtype != dtype else matrix


class PanelMatrix(WeightMatrix):
    """Weights of 32, 16, 8 or 4 bits in the panels of our CPU kernel, and their float32 scales."""

    @classmethod
    def from_rows(cls, weight: Tensor, scales: Tensor) -> Self:
        """`weight` is [outputs, inputs], and `scales` is [outputs, groups]."""
        assert panel_linear.cpu_kernel is not None
        return cls(to_panels(weight, panel_linear.cpu_kernel.PANEL_WIDTH), scales.T.contiguous())

    @classmethod
    def unscaled(cls, weight: Tensor) -> Self:
        return cls.from_rows(weight, weight.new_ones(len(weight), 1, dtype=torch.float32))

    @property
    def in_features(self) -> int:
        return panel_in_features(self.weight)

    @classmethod
    def gemm(cls, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return panel_linear(x, weight, scales)

    def packed(self, dtype: torch.dtype) -> WeightMatrix:
        return self


class OneDnnMatrix(WeightMatrix):
    """One dense tensor in the blocked layout of oneDNN, PyTorch's CPU library. It cannot be traced or exported."""

    @classmethod
    def gemm(cls, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        if x.dtype is not weight.dtype:
            return cls.gemm(x.to(weight.dtype), weight, scales).to(x.dtype)
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")

    def packed(self, dtype: torch.dtype) -> WeightMatrix:
        return self


class QuantizedMatrix(WeightMatrix):
    """Weights of 8 or 4 bits, packed into int32 words, and their float32 scales."""

    quantization: ClassVar[Quantization]

    @classmethod
    def from_dense(cls, weight: Tensor) -> Self:
        return cls(*quantize(weight, cls.quantization))

    @property
    def in_features(self) -> int:
        return 4 * self.weight.shape[1]

    @classmethod
    def gemm(cls, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        return linear(x, weight, scales, eps=0.0, fp8=cls.quantization == "fp8", tiling=DEFAULT_TILING)

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        packed_weight, scales = self.tensors
        return dequantize(packed_weight, scales, self.quantization).to(dtype)


class Fp8Matrix(QuantizedMatrix):
    """FP8 (E4M3) weights, with a scale for each row or for each 128 inputs of a row."""

    quantization = "fp8"

    def to_panels(self) -> PanelMatrix:
        """The CPU kernel reads a NaN weight as a number, so its row's scales are made NaN instead."""
        packed_weight, scales = self.tensors
        has_nan = (packed_weight.view(torch.uint8) & 0x7F).amax(1, keepdim=True) == 0x7F
        return PanelMatrix.from_rows(packed_weight.view(torch.float8_e4m3fn), scales.masked_fill(has_nan, torch.nan))


class Int8Matrix(QuantizedMatrix):
    """Symmetric int8 weights, with a scale for each row or for each 128 inputs of a row."""

    quantization = "int8"

    def to_panels(self) -> PanelMatrix:
        packed_weight, scales = self.tensors
        return PanelMatrix.from_rows(packed_weight.view(torch.int8), scales)

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """These weights are not exact anyway, so they take bfloat16 where the processor multiplies it natively."""
        return super().to_dense(torch.bfloat16 if cpu_multiplies_bfloat16() else dtype)


class Int4Matrix(QuantizedMatrix):
    """4-bit weights, with a scale and a zero point for each group of inputs. `dspine_plugins.int4` has the layout."""

    quantization = "int4"

    @property
    def in_features(self) -> int:
        return 8 * self.weight.shape[1]

    def to_panels(self) -> PanelMatrix:
        packed_weight, scales = self.tensors
        return PanelMatrix.from_rows(packed_weight.view(INT4_PANELS), scales)


_QUANTIZED_FORMATS = {each.quantization: each for each in (Fp8Matrix, Int8Matrix, Int4Matrix)}


def as_matrix(weight: Tensor, quantization: Quantization | None) -> WeightMatrix:
    """Put a plain weight into the format that `quantization` names. None leaves it dense."""
    if quantization is None:
        return DenseMatrix(weight)
    return _QUANTIZED_FORMATS[quantization].from_dense(weight)


def matrix_from_tensors(tensors: Sequence[Tensor], quantization: Quantization | None) -> WeightMatrix:
    """Rebuild a matrix from its `tensors`, which is the only form in which it can be an input of an exported graph."""
    if tensors[0].is_mkldnn:
        return OneDnnMatrix(*tensors)
    if tensors[0].dim() == 4:
        return PanelMatrix(*tensors)
    if quantization is None or tensors[0].is_floating_point():
        return DenseMatrix(*tensors)
    return _QUANTIZED_FORMATS[quantization](*tensors)
