"""DSpine's tensors as SpecForge and speculators name them, presented under their official names."""

from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from dspine_runtime.checkpoints.files import Dtypes, ModelFiles
from dspine_runtime.config.decoder import Shapes
from dspine_runtime.config.drafters.dspine import BRIDGE, VERSIONS, DSpineConfig


class InjectionFiles(ModelFiles):
    """The files of a DSpine drafter that has an `injection` module. A subclass puts `config` in the official format."""

    saved_codebook: ClassVar[str]
    saved_gate_bias: ClassVar[str]

    def check(self, required: Shapes, optional: Shapes, dtypes: Dtypes | None = None) -> None:
        shapes = {name: shape for name, shape in required.items() if not name.startswith(BRIDGE)}
        shapes |= {saved_name: required[name] for name, saved_name in self._renamed.items()}
        shapes |= {part: required[name][1:] for name, parts in self._stacked.items() for part in parts}
        super().check(shapes, optional)

    def tensor(self, name: str) -> Tensor:
        stored = super().tensor
        if name in VERSIONS:
            return torch.tensor(1)
        parts = self._stacked.get(name)
        if parts:
            return torch.stack([stored(part) for part in parts])
        if name.startswith(BRIDGE) and name not in self._renamed:
            # This is the unused `out.weight`, or the empty `early_read_weights` of a drafter with one layer.
            return torch.zeros(DSpineConfig.read(self.config).tensor_shapes()[name])
        return stored(self._renamed.get(name, name))

    @cached_property
    def _renamed(self) -> dict[str, str]:
        saved_names = {
            "codebook": self.saved_codebook,
            "gate.weight": "injection.receiver_gate.weight",
            "gate.bias": self.saved_gate_bias,
            "predecessor_gate.weight": "injection.predecessor_gate.weight",
            "prev.weight": "injection.message.weight",
            "read_weight": self._names_by_layer("readouts")[-1],
        }
        return {BRIDGE + name: saved_name for name, saved_name in saved_names.items()}

    @cached_property
    def _stacked(self) -> dict[str, list[str]]:
        """The official format stacks the layers' projections, which are saved here as one tensor for each layer."""
        return {
            f"{BRIDGE}early_read_weights": self._names_by_layer("readouts")[:-1],
            f"{BRIDGE}feature_write_weights": self._names_by_layer("writes"),
        }

    def _names_by_layer(self, module: str) -> list[str]:
        return [f"injection.{module}.{layer}.weight" for layer in range(self.config.positive("num_hidden_layers"))]
