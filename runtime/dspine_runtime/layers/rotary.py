"""The rotary position embedding."""

import torch
from torch import Tensor, nn

from dspine_plugins.rotary import rotary_angles
from dspine_runtime.config.decoder import DecoderConfig

from .linear import frozen


class Rotary(nn.Module):
    """Maps positions [...] to the cosines and sines [..., 2, head_dim] that `norm_rope` takes as its `rotation`."""

    def __init__(self, config: DecoderConfig, device: torch.device) -> None:
        super().__init__()
        # With partial RoPE, the pairs of channels that do not rotate get a frequency of zero.
        padding = [0.0] * (config.head_dim // 2 - len(config.rope.frequencies))
        frequencies = torch.tensor([*config.rope.frequencies, *padding], dtype=torch.float32, device=device)
        self.frequencies = frozen(torch.cat((-frequencies, frequencies)))
        scale = config.rope.scale
        self.scales = None if scale == 1 else frozen(torch.where(self.frequencies == 0, 1.0, scale).float())

    def forward(self, positions: Tensor) -> Tensor:
        return rotary_angles(positions, self.frequencies, self.scales)
