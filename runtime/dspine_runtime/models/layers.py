"""The decoder layer and rotary embedding that the target and the drafter share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from dspine_plugins.pointwise import add_norm, swiglu
from dspine_plugins.rope import norm_rope, norm_rope_store

from ..checkpoints.decoder import DecoderConfig
from ..checkpoints.files import Reader
from ..checkpoints.rope import Rope
from .linear import Linear, as_matrix, frozen


class Attention(Protocol):
    """What each row sees: a `Layout` when serving, and many blocks over one context when training."""

    @property
    def cells(self) -> Tensor | None: ...

    def attend(self, qkv: Tensor, pool: Tensor, window: int) -> Tensor: ...


class Rotary(nn.Module):
    """Positions [...] to the rotation [..., 2, dim] that `norm_rope` takes. There is no table to run past."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        super().__init__()
        frequencies = torch.tensor(rope.frequencies, device=device)
        self.frequencies, self.scale = frozen(torch.cat((-frequencies, frequencies))), rope.scale

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[..., None] * self.frequencies
        rotation = torch.stack((angles.cos(), angles.sin()), -2)
        return rotation if self.scale == 1 else rotation * self.scale


class DecoderLayer(nn.Module):
    """Runs from after its input norm to before its last residual addition, which the caller fuses with `next_norm`."""

    def __init__(self, config: DecoderConfig, read: Reader, prefix: str, index: int) -> None:
        super().__init__()
        own = f"{prefix}layers.{index}."
        following = f"layers.{index + 1}.input_layernorm" if index + 1 < config.layers else "norm"

        def merged(module: str, *names: str) -> Linear:
            paths, stored = [f"{own}{module}.{name}_proj" for name in names], config.stored
            parts = [
                stored.read_matrix(read, x) if stored else as_matrix(read(f"{x}.weight"), config.narrow) for x in paths
            ]
            bias = torch.cat([read(f"{path}.bias") for path in paths]) if names[0] in config.biased else None
            return Linear([torch.cat(tensors) for tensors in zip(*parts)], bias, config.narrow)

        self.config, self.window = config, config.windows[index]
        self.qkv, self.out = merged("self_attn", "q", "k", "v"), merged("self_attn", "o")
        self.gate_up, self.down = merged("mlp", "gate", "up"), merged("mlp", "down")
        self.q_norm = frozen(read(f"{own}self_attn.q_norm.weight")) if config.head_norms else None
        self.k_norm = frozen(read(f"{own}self_attn.k_norm.weight")[None]) if config.head_norms else None
        self.mlp_norm = frozen(read(f"{own}post_attention_layernorm.weight"))
        self.next_norm = frozen(read(f"{prefix}{following}.weight"))

    def forward(
        self, x: Tensor, stream: Tensor, rotation: Tensor, layout: Attention, pool: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Maps the normed stream and the stream, both [rows, hidden], to the MLP's output and the stream before it."""
        heads, dim, eps = self.config.heads, self.config.head_dim, self.config.eps
        qkv = self.qkv(x).view(x.shape[0], heads + 2 * self.config.kv_heads, dim)
        if layout.cells is None:
            qkv = norm_rope(qkv, rotation, self.q_norm, self.k_norm, q_heads=heads, eps=eps)
        else:
            qkv = norm_rope_store(qkv, rotation, self.q_norm, self.k_norm, pool, layout.cells, q_heads=heads, eps=eps)
        attended = self.out(layout.attend(qkv, pool, self.window).flatten(1))
        x, stream = add_norm(attended, self.mlp_norm, stream, eps=eps)
        return self.down(swiglu(self.gate_up(x))), stream


class Layers(nn.ModuleList):
    """A model's layers, and the norm before the first."""

    def __init__(self, config: DecoderConfig, read: Reader, prefix: str) -> None:
        super().__init__(DecoderLayer(config, read, prefix, index) for index in range(config.layers))
        self.first_norm = frozen(read(f"{prefix}layers.0.input_layernorm.weight"))

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[DecoderLayer]: ...
