"""The angles of the rotary position embedding. They are computed on each call, so no position lies beyond a table."""

import torch
from torch import Tensor

from .operator import operator


@operator(shapes=lambda positions, frequencies, *_: [(*positions, 2, frequencies[0])], dtypes=(torch.float32,))
def rotary_angles(positions: Tensor, frequencies: Tensor, scales: Tensor | None = None) -> Tensor:
    """Return the cosines and sines [..., 2, dim] that `norm_rope` takes as its `rotation`, times any `scales` [dim]."""
    angles = positions[..., None] * frequencies
    rotation = torch.stack((angles.cos(), angles.sin()), -2)
    return rotation if scales is None else rotation * scales
