"""Turning a checkpoint's tensors into the weights of layers."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dspine_plugins.quantization import dequantize
from dspine_runtime.config.decoder import DecoderConfig

from .linear import ConcatenatedLinear, Linear, frozen
from .quantization import DenseMatrix, WeightMatrix, as_matrix
from .stored_weights import read_quantized

Reader = Callable[[str], Tensor]
"""Returns a checkpoint's tensor by name, on the model's device, and in its dtype unless it is about to be packed."""


class WeightLoader(NamedTuple):
    """Reads the tensors whose names start with `prefix`, and puts them in the formats that `config` asks for."""

    config: DecoderConfig
    read: Reader
    prefix: str
    pack_for: torch.dtype | None = None
    """Given the products' dtype, each matrix is packed as it is read, so a CPU never holds them all in float32."""

    def under(self, module: str) -> "WeightLoader":
        """Return a loader for the tensors of a submodule."""
        return self._replace(prefix=f"{self.prefix}{module}.")

    def tensor(self, name: str) -> Tensor:
        return self.read(self.prefix + name)

    def norm(self, module: str) -> Tensor:
        """Return the factors that an RMSNorm multiplies by."""
        weight = self.tensor(f"{module}.weight")
        if self.config.zero_centered_norms:
            weight = 1 + weight.float()  # In bfloat16, the sum would round small weights away.
        return frozen(weight)

    def linear(self, *modules: str, reorder: Callable[[Tensor], Tensor] | None = None) -> Linear:
        """Fuse projections of the same input into one layer. `reorder` permutes the fused weight's rows."""
        matrix = self.matrix(*modules)
        if reorder:
            matrix = type(matrix)(*map(reorder, matrix.tensors))
        bias = None
        if modules[0].removesuffix("_proj") in self.config.biased:
            bias = torch.cat([self.tensor(f"{module}.bias") for module in modules])
        return Linear(matrix.packed(self.pack_for) if self.pack_for else matrix, bias)

    def linear_in_parts(self, *parts: Sequence[str]) -> Linear | ConcatenatedLinear:
        """Fuse projections as `linear` does, unless the checkpoint quantises only some of the `parts`."""
        if len({self._is_stored_quantized(part[0]) for part in parts}) == 1:
            return self.linear(*itertools.chain(*parts))
        return ConcatenatedLinear([self.linear(*part) for part in parts])

    def matrix(self, *modules: str) -> WeightMatrix:
        """Return the weights of projections of the same input, as one matrix that is not yet packed.

        If the checkpoint quantises only some of them, those are dequantised.
        """
        parts = [self._matrix(module) for module in modules]
        dense = [part for part in parts if part.quantization is None]
        if 0 < len(dense) < len(parts):
            dtype = self.pack_for or dense[0].weight.dtype
            return DenseMatrix(torch.cat([_exact_weights(part).to(dtype) for part in parts]))
        return type(parts[0])(*(torch.cat(pieces) for pieces in zip(*(part.tensors for part in parts))))

    def plain_matrix(self, weight: Tensor) -> WeightMatrix:
        """Put a plain weight into the model's format. What a quantised checkpoint leaves plain stays so."""
        return as_matrix(weight, None if self.config.stored else self.config.quantization)

    def _matrix(self, module: str) -> WeightMatrix:
        if self.config.stored and self._is_stored_quantized(module):
            return read_quantized(self.read, self.prefix + module, self.config.stored)
        return self.plain_matrix(self.tensor(f"{module}.weight"))

    def _is_stored_quantized(self, module: str) -> bool:
        if self.config.stored is None:
            return False
        try:
            self.tensor(f"{module}.{self.config.stored.scale_name}")
        except KeyError:
            return False
        return True


def _exact_weights(matrix: WeightMatrix) -> Tensor:
    if matrix.quantization is None or matrix.scales is None:
        return matrix.weight
    return dequantize(matrix.weight, matrix.scales, matrix.quantization)
