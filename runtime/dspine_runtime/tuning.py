"""The fastest matrix kernel for each of a model's shapes, found by timing them on this GPU."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from dspine_plugins.products import FEW_ROWS, TILINGS

from .measurements import measured_once, time_calls
from .memory import size_of
from .models.linear import Linear, linear
from .streams import capture, side_stream

ROWS = (1, 16, 32, 64, FEW_ROWS)
"""Each is timed, and stands for the row counts above the one before it."""
LEAST_BYTES = 8 << 20  # With less to read, the launch takes the time, whichever kernel it is.


def tune_products(model: nn.Module, device: torch.device) -> None:
    """PyTorch's own kernel is among the candidates for dense weights, so tuning can only gain."""
    groups: defaultdict[str, list[Linear]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, Linear) and size_of(module.matrix) >= LEAST_BYTES:
            groups[repr([(tuple(tensor.shape), tensor.dtype) for tensor in module.matrix])].append(module)
    dtype = next(model.parameters()).dtype
    for key, modules in groups.items():
        fastest = measured_once("products", (key, dtype), device, partial(_fastest, modules, dtype, device))
        tilings = {rows: fastest[sum(most < rows for most in ROWS)] for rows in range(1, FEW_ROWS + 1)}
        for module in modules:
            module.tilings = tilings


def _fastest(modules: Sequence[Linear], dtype: torch.dtype, device: torch.device) -> list[int | None]:
    """All the layers of one shape run in turn, so the weights come from memory and not from a cache."""
    first = modules[0]
    candidates = [*([] if first.narrow else [None]), *range(len(TILINGS))]

    def seconds(x: torch.Tensor, tiling: int | None) -> float:
        replay = capture(lambda: [linear(x, module.matrix, module.narrow, tiling) for module in modules], device)
        return min(time_calls(replay, device, repeats=5))

    with side_stream(device):
        width = first.weight.shape[1] * (4 if first.narrow else 1)
        return [
            min(candidates, key=partial(seconds, torch.randn(rows, width, device=device).to(dtype))) for rows in ROWS
        ]
