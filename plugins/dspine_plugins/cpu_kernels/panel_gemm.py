"""The CPU kernel of `panel_linear`. A task multiplies a block of tokens by a run of panels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dspine_plugins.panel_gemm import panel_in_features

from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import HAS_AVX512_BF16, allocate, floats, free, inline, longs
from .panels import FORMATS, INTEGER_ELEMENTS, PANEL_WIDTH, multiply_panels, panel_layout, to_int16, tokens_per_block
from .threads import NUM_TOKENS, Kernel, next_task, take_arguments
from .tile import Element

_SHORT_RUNS_PER_THREAD = 2
_SHORT_RUNS_SHARE = 5  # The short runs have one panel in this many.


@inline
def _first_panel(run: int, num_panels: int, threads: int) -> int:
    """Each thread takes one long run, since a run starts with weights that are not prefetched.

    The short runs that follow go to the threads that finish first.
    """
    long_run = (num_panels - num_panels // _SHORT_RUNS_SHARE) // threads
    if run <= threads:
        return run * long_run
    in_short_runs = num_panels - threads * long_run
    return threads * long_run + -(-in_short_runs * (run - threads) // (threads * _SHORT_RUNS_PER_THREAD))


def _make_kernel(element: Element) -> Callable[[Any], None]:
    """Each format has a kernel of its own, so that a model compiles only those that it uses."""
    tile_tokens, input_bytes = panel_layout(element)
    tile_bytes = 4 * tile_tokens * PANEL_WIDTH
    is_integer = element in INTEGER_ELEMENTS
    x_bytes = 2 if element == "bfloat16 dot" else 4

    def gemm(arguments: Any) -> None:
        x, panels, scales, out, inputs, outputs, groups, threads = take_arguments(arguments, 8)
        num_tokens = arguments[NUM_TOKENS]
        matrix = panels, scales, inputs, outputs, groups
        num_panels = -(-outputs // PANEL_WIDTH)
        runs = threads * (1 + _SHORT_RUNS_PER_THREAD)
        block_size = tokens_per_block(input_bytes * inputs, tile_tokens)
        blocks = -(-num_tokens // block_size)

        sums = allocate(tile_bytes + block_size * (12 + (2 * inputs if is_integer else 0)))
        out_rows = sums + tile_bytes
        token_scales = out_rows + 8 * block_size
        rounded = token_scales + 4 * block_size
        prepared_block = -1

        task = next_task(arguments)
        while task < blocks * runs:
            block, run = divmod(task, runs)
            block_start = num_tokens * block // blocks
            count = num_tokens * (block + 1) // blocks - block_start
            tokens = x + x_bytes * block_start * inputs
            for token in range(count if block != prepared_block else 0):
                longs(out_rows)[token] = out + 4 * (block_start + token) * outputs
                if is_integer:
                    scale = to_int16(tokens + 4 * token * inputs, rounded + 2 * token * inputs, inputs)
                    floats(token_scales)[token] = scale
            prepared_block = block
            panel_range = _first_panel(run, num_panels, threads), _first_panel(run + 1, num_panels, threads)
            multiplied = rounded if is_integer else tokens
            multiply_panels(element, (multiplied, token_scales, out_rows, count), matrix, panel_range, sums)
            task = next_task(arguments)
        free(sums)

    return gemm


_KERNELS = {dtype: Kernel(_make_kernel(element), element) for dtype, element in FORMATS.items()}
_BFLOAT16_DOT = Kernel(_make_kernel("bfloat16 dot"), "dot")


def accepts(inputs: Sequence[Tensor]) -> bool:
    x, panels, scales = inputs
    return are_floats(x) and panels.shape[2] == PANEL_WIDTH and scales.dtype is torch.float32


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor]) -> None:
    x, panels, _ = inputs
    if HAS_AVX512_BF16 and x.dtype is torch.bfloat16 and panels.dtype is torch.bfloat16:
        _launch_as_stored(inputs, outputs, workspace, kernel=_BFLOAT16_DOT)
    else:
        _launch_widened(inputs, outputs, workspace, kernel=_KERNELS[panels.dtype])


def _launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], kernel: Kernel) -> None:
    x, panels, scales = inputs
    in_features = panel_in_features(panels)
    groups, out_features = scales.shape
    if x.shape[-1] != in_features:
        raise ValueError(f"the input has {x.shape[-1]} features, and the weight takes {in_features}")
    kernel.run(
        x.data_ptr(),
        panels.data_ptr(),
        scales.data_ptr(),
        outputs[0].data_ptr(),
        in_features,
        out_features,
        groups,
        torch.get_num_threads(),
        num_tokens=x.numel() // in_features,
        work_per_token=in_features * out_features,
    )


_launch_widened = computes_in_float32(except_inputs=[1])(_launch)
_launch_as_stored = computes_in_float32(except_inputs=[0, 1])(_launch)
