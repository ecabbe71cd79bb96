"""Matrix multiplication on a CPU by weights of 32, 16, 8 or 4 bits, which are widened only in registers.

A few tokens take as long as reading the weights does, so smaller weights are faster. They are stored in panels: each
holds a few adjacent outputs for every input, and is read from start to end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .int4 import dequantize_int4
from .operator import operator

PANEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8)
INT4_PANELS = torch.uint8
"""Panels of this dtype hold the bytes of `int4.py`, and their scales hold zero points too."""
INT16_LIMIT = 32_000
INT16_SUM_LIMIT = 16_000_000
"""If the magnitudes of a token's rounded inputs add up to about this, no sum of products can overflow an int32."""


@operator(shapes=lambda x, panels, scales: [(*x[:-1], scales[1])])
def panel_linear(x: Tensor, panels: Tensor, scales: Tensor) -> Tensor:
    """Return `x @ weight.T`, computed in float32. Only a CPU uses this format, so it has no Triton kernel.

    `panels` is from `to_panels`. `scales` [groups, outputs] has a factor for each output and each equal part of the
    inputs. For integer weights, `x` is first rounded to 16 bits, since a CPU multiplies such integers twice as fast.
    """
    groups, outputs = scales.shape
    stored = panels.transpose(1, 2).flatten(0, 1)[:outputs].flatten(1)
    if panels.dtype == INT4_PANELS:
        weight = dequantize_int4(stored, scales.T)
    else:
        weight = (stored.float().reshape(outputs, groups, -1) * scales.T[..., None]).flatten(1)
    inputs = x.float() if panels.is_floating_point() else round_to_int16(x.float())
    return F.linear(inputs, weight).to(x.dtype)


def round_to_int16(x: Tensor) -> Tensor:
    """Round each token's values to multiples of one step, of which an int16 can count enough."""
    magnitudes = x.abs()
    steps = torch.maximum(magnitudes.amax(-1) / INT16_LIMIT, magnitudes.sum(-1) / INT16_SUM_LIMIT)[..., None]
    return torch.where(steps == 0, 0, (x / steps).round() * steps)


def to_panels(weight: Tensor, width: int) -> Tensor:
    """Rearrange a weight [outputs, inputs] to [panels, steps, width, inputs a step], padded with zeros.

    A step takes one element, or two if the weights are integers or bfloat16, which x86 can multiply in pairs.
    """
    inputs_per_step = 2 if weight.dtype in (torch.int8, INT4_PANELS, torch.bfloat16) else 1
    if padding := -len(weight) % width:
        weight = torch.cat((weight, weight.new_zeros(padding, weight.shape[1])))
    return weight.unflatten(1, (-1, inputs_per_step)).unflatten(0, (-1, width)).transpose(1, 2).contiguous()


def panel_in_features(panels: Tensor) -> int:
    return panels.shape[1] * panels.shape[3] * (2 if panels.dtype == INT4_PANELS else 1)
