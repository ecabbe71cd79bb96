"""Turning a checkpoint's tensors into the weights of layers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dspine_runtime.config.decoder import DecoderConfig

from .linear import Linear, frozen
from .quantization import Fp8Matrix, WeightMatrix, as_matrix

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

    def matrix(self, *modules: str) -> WeightMatrix:
        """Return the weights of projections of the same input, as one matrix that is not yet packed."""
        parts = [self._matrix(module) for module in modules]
        return type(parts[0])(*(torch.cat(pieces) for pieces in zip(*(part.tensors for part in parts))))

    def _matrix(self, module: str) -> WeightMatrix:
        weight = self.tensor(f"{module}.weight")
        stored = self.config.stored
        if stored is None:
            return as_matrix(weight, self.config.quantization)
        # The kernel takes a row of scales for each row of weights, so shared scales are repeated.
        outputs = len(weight)
        scales = self.tensor(f"{module}.{stored.scale_name}")
        scales = scales.view(len(scales), -1).repeat_interleave(stored.rows_per_scale(outputs), 0)
        return Fp8Matrix(weight.view(torch.int32), scales[:outputs])
