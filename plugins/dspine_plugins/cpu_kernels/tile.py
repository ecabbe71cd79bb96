"""The innermost loop of matrix multiplication, written in LLVM's vector types so that one source suits every CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .intrinsics import STREAMING_LOCALITY, emit_prefetch
from .vectors import emit_broadcast, emit_fma, emit_shuffle

Element = Literal["float32", "bfloat16", "bfloat16 dot", "float16", "fp8", "int8", "int4"]

FP8_FACTOR = 256
"""A product with FP8 weights must be multiplied by this, since their bits are read with float16's exponent bias."""

_FLOAT = ir.FloatType()
_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
_STORED = {
    "float32": _FLOAT,
    "bfloat16": _INT32,
    "bfloat16 dot": _INT32,
    "float16": ir.HalfType(),
    "fp8": _INT8,
    "int8": _INT16,
}
PREFETCH_BYTES = 8192  # Weights are requested from memory this far ahead of their use.


def make_tile_multiplier(
    element: Element, width: int, most_rows: int, *, accumulates: bool = False, prefetches: bool = False
) -> Any:
    """Make `multiply(a, a_stride, panel, panel_stride, steps, out, out_stride, rows)`, which stores `a @ panel`.

    `a` is the address of float32 values [rows, steps], and `rows` is at most `most_rows`. `panel` is the address of
    `element` values [steps, width], and `out` that of float32 values [rows, width]. Strides are in bytes. With
    `accumulates`, the sums start from what `out` holds. With `prefetches`, the memory after the panel is read ahead.

    Each row's sums stay in registers, and take their terms in order. The panel is widened as it is read.

    With bfloat16 and int8, a step takes two inputs, and each element of `panel` is a pair of weights. With int8, `a`
    holds int16 values, and the sums are exact integers until they are stored. With "bfloat16 dot", which needs AVX-512
    BF16, `a` holds bfloat16 values.
    """

    @intrinsic
    def multiply(
        typing_context: Any,
        a: Any,
        a_stride: Any,
        panel: Any,
        panel_stride: Any,
        steps: Any,
        out: Any,
        out_stride: Any,
        rows: Any,
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            *operands, row_count = arguments

            def emit(count: int) -> None:
                _emit_loop(builder, element, width, count, accumulates, prefetches, *operands)

            emit_for_each_row_count(builder, row_count, most_rows, emit)
            return context.get_dummy_value()

        return types.none(*[types.int64] * 8), generate

    return multiply


def emit_for_each_row_count(builder: Any, row_count: Any, most_rows: int, emit: Callable[[int], None]) -> None:
    """Emit a copy of a loop for each number of rows, and a jump to the one for `row_count`."""
    done = builder.append_basic_block("done")
    switch = builder.switch(row_count, done)
    for count in range(1, most_rows + 1):
        case = builder.append_basic_block(f"rows_{count}")
        switch.add_case(_INT64(count), case)
        builder.position_at_end(case)
        emit(count)
        builder.branch(done)
    builder.position_at_end(done)


def emit_pointer(builder: Any, address: Any, stride: Any, index: Any, pointee: Any) -> Any:
    """Point at the `pointee` that lies `index` strides of bytes after `address`."""
    byte = builder.gep(builder.inttoptr(address, _INT8.as_pointer()), [builder.mul(stride, index)])
    return builder.bitcast(byte, pointee.as_pointer())


def _emit_loop(
    builder: Any, element: Element, width: int, rows: int, accumulates: bool, prefetches: bool, *operands: Any
) -> None:
    a, a_stride, panel, panel_stride, steps, out, out_stride = operands
    pointer = partial(emit_pointer, builder)

    is_integer = element == "int8"
    scalar = _INT32 if element in ("int8", "bfloat16 dot") else _FLOAT
    emit = {"int8": emit_pair_products, "bfloat16 dot": _emit_bfloat16_dot}.get(element, emit_fma)
    floats = ir.VectorType(_FLOAT, width)
    a_rows = [pointer(a, a_stride, _INT64(row), scalar) for row in range(rows)]
    out_rows = [pointer(out, out_stride, _INT64(row), floats) for row in range(rows)]
    zeros = ir.Constant(ir.VectorType(_INT32 if is_integer else _FLOAT, width), None)
    sums = [
        cgutils.alloca_once_value(builder, builder.load(row, align=4) if accumulates else zeros) for row in out_rows
    ]

    with cgutils.for_range(builder, steps) as loop:
        stored = pointer(panel, panel_stride, loop.index, ir.VectorType(_STORED[element], width))
        step_bytes = 4 * width if _STORED[element] in (_FLOAT, _INT32) else 1  # The others fit in one cache line.
        for offset in range(0, step_bytes if prefetches else 0, 64):
            ahead = builder.gep(builder.bitcast(stored, _INT8.as_pointer()), [_INT64(PREFETCH_BYTES + offset)])
            emit_prefetch(builder, ahead, STREAMING_LOCALITY)
        parts = _widen(builder, element, builder.load(stored, align=1))
        for part, weights in enumerate(parts):
            index = builder.add(builder.mul(loop.index, _INT64(len(parts))), _INT64(part))
            for a_row, total in zip(a_rows, sums):
                factors = emit_broadcast(builder, builder.load(builder.gep(a_row, [index])), width)
                builder.store(emit(builder, factors, weights, builder.load(total)), total)
            # This emits no instruction. It stops LLVM from loading later inputs early, which would spill the sums.
            builder.fence("acq_rel", "singlethread")

    for out_row, total in zip(out_rows, sums):
        result = builder.load(total)
        builder.store(builder.sitofp(result, floats) if is_integer else result, out_row, align=4)


def _widen(builder: Any, element: Element, stored: Any) -> list[Any]:
    """Return one step's weights for each element of `a` that it takes. Every one of these conversions is exact."""
    width = stored.type.count
    floats = ir.VectorType(_FLOAT, width)
    if element == "bfloat16":  # A bfloat16 is the upper half of a float32.
        first = builder.shl(stored, ir.Constant(stored.type, [16] * width))
        second = builder.and_(stored, ir.Constant(stored.type, [~0xFFFF] * width))
        return [builder.bitcast(first, floats), builder.bitcast(second, floats)]
    if element == "float16":
        return [builder.fpext(stored, floats)]
    if element == "fp8":  # The sign goes to the top of a float16, above an exponent whose first bit is zero.
        halves = ir.VectorType(_INT16, width)
        shifted = builder.shl(builder.sext(stored, halves), ir.Constant(halves, [7] * width))
        bits = builder.and_(shifted, ir.Constant(halves, [~0x4000] * width))
        return [builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), width)), floats)]
    if element == "int8":
        weights = builder.bitcast(stored, ir.VectorType(_INT8, 2 * width))
        return [builder.sext(weights, ir.VectorType(_INT32, 2 * width))]
    return [stored]


class _BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _emit_bfloat16_dot(builder: Any, pairs: Any, weights: Any, total: Any) -> Any:
    """Add each pair's two products to its lane of `total`, which is two of AVX-512's vectors wide."""
    sums = ir.VectorType(_FLOAT, 16)
    bfloats = ir.VectorType(_BFloat(), 32)
    signature = ir.FunctionType(sums, [sums, bfloats, bfloats])
    dot = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    halves = []
    for lanes in ([*range(16)], [*range(16, 32)]):
        operands = [builder.bitcast(emit_shuffle(builder, each, each, lanes), bfloats) for each in (weights, pairs)]
        halves.append(builder.call(dot, [emit_shuffle(builder, total, total, lanes), *operands]))
    return emit_shuffle(builder, halves[0], halves[1], [*range(32)])


def emit_pair_products(builder: Any, pairs: Any, weights: Any, total: Any) -> Any:
    """Add each pair's two products to its lane of `total`. LLVM finds x86's single instruction for this."""
    count = weights.type.count
    inputs = builder.sext(builder.bitcast(pairs, ir.VectorType(_INT16, count)), weights.type)
    products = builder.mul(inputs, weights)
    even, odd = (emit_shuffle(builder, products, products, [*range(first, count, 2)]) for first in (0, 1))
    return builder.add(total, builder.add(even, odd))
