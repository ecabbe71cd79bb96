"""The CPU kernel of `panel_linear`. A task multiplies a block of tokens by a run of panels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from dspine_plugins.panel_gemm import INT16_LIMIT, INT16_SUM_LIMIT, panel_in_features

from . import rows
from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import (
    HAS_AVX512,
    HAS_AVX512_BF16,
    HELPER_OPTIONS,
    allocate,
    floats,
    free,
    inline,
    round_to_integer,
    shorts,
)
from .threads import NUM_TOKENS, Kernel, next_task, take_arguments
from .tile import FP8_FACTOR, Element, make_tile_multiplier
from .vectors import LANES, broadcast, largest_lane, load, maximum, store, sum_of_lanes

PANEL_WIDTH = 2 * LANES
_BLOCK_BYTES = 384 << 10  # A block of tokens should stay in the second-level cache.
_SHORT_RUNS_PER_THREAD = 2
_SHORT_RUNS_SHARE = 5  # The short runs have one panel in this many.


def _tile_tokens(element: Element) -> int:
    """Each token's sums take two of the 32 or 16 registers. With one token more, LLVM would spill some of them."""
    if HAS_AVX512:
        return 11 if element == "bfloat16" else 12
    return 5 if element == "fp8" else 6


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


@inline
def _to_int16(source: int, destination: int, size: int) -> Any:
    """Round one token's inputs as `round_to_int16` does, and return their scale."""
    maxima = broadcast(0)
    sums = broadcast(0)
    for index in range(0, rows.in_vectors(size), LANES):
        vector = load(source + 4 * index)
        magnitudes = maximum(vector, broadcast(0) - vector)
        maxima = maximum(maxima, magnitudes)
        sums = sums + magnitudes
    values = floats(source)
    largest = largest_lane(maxima)
    total = sum_of_lanes(sums)
    for index in range(rows.in_vectors(size), size):
        largest = max(largest, abs(values[index]))
        total += abs(values[index])

    scale = total / np.float32(INT16_SUM_LIMIT)  # If an input is NaN, this stays NaN.
    if largest / np.float32(INT16_LIMIT) > scale:
        scale = largest / np.float32(INT16_LIMIT)
    inverse = np.float32(1) / scale
    out = shorts(destination)
    for index in range(size):
        out[index] = round_to_integer(values[index] * inverse)
    return scale


@inline
def _store_row(sums: int, scales: int, token_scale: Any, out: int, columns: int, adds: bool) -> None:
    """Scale one token's sums. With `adds`, they are a later group's, and are added to `out`."""
    for offset in range(0, 4 * rows.in_vectors(columns), 4 * LANES):
        result = load(sums + offset) * load(scales + offset) * broadcast(token_scale)
        store(out + offset, result + load(out + offset) if adds else result)
    for column in range(rows.in_vectors(columns), columns):
        value = floats(sums)[column] * floats(scales)[column] * token_scale
        floats(out)[column] = value + floats(out)[column] if adds else value


def _multiply(element: Element, *operands: int) -> None:
    """The tile multiplier of one format. A kernel that held the multiplier itself would miss Numba's disk cache."""


@overload(_multiply, prefer_literal=True, strict=False, jit_options=HELPER_OPTIONS | {"forceinline": True})
def _choose_multiplier(element: Any, *operands: Any) -> Any:
    name = element.literal_value
    multiply = make_tile_multiplier(name, PANEL_WIDTH, _tile_tokens(name), prefetches=True)
    return lambda element, *operands: multiply(*operands)


def _make_kernel(element: Element, weight_bytes: int) -> Callable[[Any], None]:
    """Each format has a kernel of its own, so that a model compiles only those that it uses."""
    tile_tokens = _tile_tokens(element)
    tile_bytes = 4 * tile_tokens * PANEL_WIDTH
    is_int8 = element == "int8"
    inputs_per_step = 2 if element in ("int8", "bfloat16", "bfloat16 dot") else 1
    x_bytes = 2 if element == "bfloat16 dot" else 4
    input_bytes = 2 if is_int8 else x_bytes  # The size of an input when it is multiplied.
    step_bytes = inputs_per_step * PANEL_WIDTH * weight_bytes
    format_factor = np.float32(FP8_FACTOR if element == "fp8" else 1)

    def gemm(arguments: Any) -> None:
        x, panels, scales, out, inputs, outputs, groups, threads = take_arguments(arguments, 8)
        num_tokens = arguments[NUM_TOKENS]
        steps = inputs // inputs_per_step
        group_steps = steps // groups
        num_panels = -(-outputs // PANEL_WIDTH)
        runs = threads * (1 + _SHORT_RUNS_PER_THREAD)
        block_size = max(_BLOCK_BYTES // (input_bytes * inputs * tile_tokens), 2) * tile_tokens
        blocks = -(-num_tokens // block_size)

        sums = allocate(tile_bytes + (4 * block_size * (1 + steps) if is_int8 else 0))
        token_scales = floats(sums + tile_bytes)
        rounded = sums + tile_bytes + 4 * block_size
        rounded_block = -1

        task = next_task(arguments)
        while task < blocks * runs:
            block, run = divmod(task, runs)
            block_start = num_tokens * block // blocks
            block_tokens = num_tokens * (block + 1) // blocks - block_start
            tokens = x + x_bytes * block_start * inputs
            if is_int8:
                for token in range(block_tokens if block != rounded_block else 0):
                    token_scales[token] = _to_int16(tokens + 4 * token * inputs, rounded + 2 * token * inputs, inputs)
                rounded_block = block
                tokens = rounded
            tiles = -(-block_tokens // tile_tokens)
            for panel in range(_first_panel(run, num_panels, threads), _first_panel(run + 1, num_panels, threads)):
                first_output = panel * PANEL_WIDTH
                columns = min(PANEL_WIDTH, outputs - first_output)
                for tile in range(tiles):
                    # Tiles of equal size keep the multipliers busier than full ones and a small remainder would.
                    start = block_tokens * tile // tiles
                    count = block_tokens * (tile + 1) // tiles - start
                    for group in range(groups):
                        a = tokens + input_bytes * (start * inputs + group * group_steps * inputs_per_step)
                        weights = panels + (panel * steps + group * group_steps) * step_bytes
                        _multiply(
                            element,
                            a,
                            input_bytes * inputs,
                            weights,
                            step_bytes,
                            group_steps,
                            sums,
                            4 * PANEL_WIDTH,
                            count,
                        )
                        for row in range(count):
                            _store_row(
                                sums + 4 * row * PANEL_WIDTH,
                                scales + 4 * (group * outputs + first_output),
                                token_scales[start + row] if is_int8 else format_factor,
                                out + 4 * ((block_start + start + row) * outputs + first_output),
                                columns,
                                group > 0,
                            )
            task = next_task(arguments)
        free(sums)

    return gemm


_FORMATS: dict[torch.dtype, Element] = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
}
_KERNELS = {dtype: Kernel(_make_kernel(element, dtype.itemsize), element) for dtype, element in _FORMATS.items()}
_BFLOAT16_DOT = Kernel(_make_kernel("bfloat16 dot", 2), "dot")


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
