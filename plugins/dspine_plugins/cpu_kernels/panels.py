"""Multiplying a block of tokens by a run of panels, which the dense and the grouped GEMM have in common."""

from typing import Any

import numpy as np
import torch
from numba.extending import overload

from dspine_plugins.panel_gemm import INT4_PANELS, INT16_LIMIT, INT16_SUM_LIMIT

from . import rows
from .int4_tile import make_int4_multiplier
from .intrinsics import HAS_AVX512, HELPER_OPTIONS, floats, inline, longs, round_to_integer, shorts
from .tile import FP8_FACTOR, Element, make_tile_multiplier
from .vectors import LANES, broadcast, largest_lane, load, maximum, store, sum_of_lanes

PANEL_WIDTH = 2 * LANES
FORMATS: dict[torch.dtype, Element] = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
    INT4_PANELS: "int4",
}
INTEGER_ELEMENTS = ("int8", "int4")
"""These weights multiply inputs from `to_int16`."""
_WEIGHT_BYTES = {element: dtype.itemsize for dtype, element in FORMATS.items()} | {"bfloat16 dot": 2}
_BLOCK_BYTES = 384 << 10  # A block of tokens should stay in the second-level cache.


def panel_layout(element: Element) -> tuple[int, int]:
    """Return the tokens in a tile, and the bytes of an input when it is multiplied."""
    return _tile_tokens(element), 2 if element in (*INTEGER_ELEMENTS, "bfloat16 dot") else 4


def _tile_tokens(element: Element) -> int:
    """Each token's sums take two of the 32 or 16 registers. With one token more, LLVM would spill some of them."""
    if element == "int4":  # The zero points take registers too.
        return 10 if HAS_AVX512 else 4
    if HAS_AVX512:
        return 11 if element == "bfloat16" else 12
    return 5 if element == "fp8" else 6


@inline
def tokens_per_block(token_bytes: int, tile_tokens: int) -> int:
    return max(_BLOCK_BYTES // (token_bytes * tile_tokens), 2) * tile_tokens


@inline
def to_int16(source: int, destination: int, size: int) -> Any:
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


def multiply_panels(
    element: Element, block: tuple[int, ...], matrix: tuple[int, ...], panel_range: tuple[int, int], sums: int
) -> None:
    """Multiply a block of tokens by the panels in `panel_range`. `sums` is room for one tile.

    `block` holds the address of the tokens, that of their scales from `to_int16`, that of a table with the address of
    each token's output, and their number. `matrix` holds the addresses of the panels and of their scales, and the
    numbers of inputs, outputs and groups of scales.
    """


@overload(multiply_panels, prefer_literal=True, strict=False, jit_options=HELPER_OPTIONS | {"forceinline": True})
def _for_format(element: Any, block: Any, matrix: Any, panel_range: Any, sums: Any) -> Any:
    """A kernel that held a format's multiplier itself would miss Numba's disk cache, so it names the format."""
    name = element.literal_value
    tile_tokens = _tile_tokens(name)
    store_product = _make_int4_product() if name == "int4" else _make_product(name)

    def multiply(element: Any, block: Any, matrix: Any, panel_range: Any, sums: Any) -> None:
        num_tokens = block[3]
        tiles = -(-num_tokens // tile_tokens)
        for panel in range(panel_range[0], panel_range[1]):
            for tile in range(tiles):
                # Tiles of equal size keep the multipliers busier than full ones and a small remainder would.
                start = num_tokens * tile // tiles
                count = num_tokens * (tile + 1) // tiles - start
                store_product(block, start, count, matrix, panel, sums)

    return multiply


def _make_product(element: Element) -> Any:
    """Make the function that multiplies `count` tokens from `start` by one panel, and stores their outputs."""
    tile_tokens, input_bytes = panel_layout(element)
    multiply_tile = make_tile_multiplier(element, PANEL_WIDTH, tile_tokens, prefetches=True)
    is_int8 = element == "int8"
    inputs_per_step = 2 if element in ("int8", "bfloat16", "bfloat16 dot") else 1
    step_bytes = inputs_per_step * PANEL_WIDTH * _WEIGHT_BYTES[element]
    format_factor = np.float32(FP8_FACTOR if element == "fp8" else 1)

    @inline
    def store_product(block: Any, start: int, count: int, matrix: Any, panel: int, sums: int) -> None:
        tokens, token_scales, out_rows, _ = block
        panels, scales, inputs, outputs, groups = matrix
        steps = inputs // inputs_per_step
        group_steps = steps // groups
        first_output = panel * PANEL_WIDTH
        columns = min(PANEL_WIDTH, outputs - first_output)
        for group in range(groups):
            a = tokens + input_bytes * (start * inputs + group * group_steps * inputs_per_step)
            weights = panels + (panel * steps + group * group_steps) * step_bytes
            multiply_tile(a, input_bytes * inputs, weights, step_bytes, group_steps, sums, 4 * PANEL_WIDTH, count)
            for row in range(count):
                _store_row(
                    sums + 4 * row * PANEL_WIDTH,
                    scales + 4 * (group * outputs + first_output),
                    floats(token_scales)[start + row] if is_int8 else format_factor,
                    longs(out_rows)[start + row] + 4 * first_output,
                    columns,
                    group > 0,
                )

    return store_product


def _make_int4_product() -> Any:
    """Make the function of `_make_product` for 4-bit weights."""
    multiply_tile = make_int4_multiplier(PANEL_WIDTH, _tile_tokens("int4"))

    @inline
    def store_product(block: Any, start: int, count: int, matrix: Any, panel: int, sums: int) -> None:
        tokens, token_scales, out_rows, _ = block
        panels, scales, inputs, outputs, groups = matrix
        first_output = panel * PANEL_WIDTH
        columns = min(PANEL_WIDTH, outputs - first_output)
        a = tokens + 2 * start * inputs
        weights = panels + first_output * inputs // 2
        group_steps = inputs // (4 * groups)
        panel_scales = scales + 4 * first_output
        multiply_tile((a, 2 * inputs, weights, group_steps, groups, panel_scales, 4 * outputs, columns, sums), count)
        for row in range(count):
            out = longs(out_rows)[start + row] + 4 * first_output
            rows.scale(sums + 4 * row * PANEL_WIDTH, floats(token_scales)[start + row], out, columns)

    return store_product
