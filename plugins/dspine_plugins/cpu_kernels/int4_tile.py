"""The innermost loop for 4-bit weights. Their groups are so short that it also applies the scales."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dspine_plugins.int4 import INT4_BLOCK, INT4_MASK

from .intrinsics import STREAMING_LOCALITY, emit_prefetch
from .tile import PREFETCH_BYTES, emit_for_each_row_count, emit_pair_products, emit_pointer
from .vectors import emit_broadcast, emit_fma

_FLOAT = ir.FloatType()
_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
_BLOCK_STEPS = INT4_BLOCK // 4  # A step reads two bytes for each output, which hold four weights.


class _Operands(NamedTuple):
    a: Any  # The address of int16 values [rows, inputs].
    a_stride: Any
    panel: Any  # The address of bytes [groups * group_steps, width, 2].
    group_steps: Any
    groups: Any
    scales: Any  # The address of scales with their zero points [groups, columns].
    scale_stride: Any
    columns: Any  # The panel's other columns are padding.
    out: Any  # The address of float32 values [rows, width].


def make_int4_multiplier(width: int, most_rows: int) -> Any:
    """Make `multiply(operands, rows)`, which stores `a @ panel`. `operands` is a tuple of the fields of `_Operands`.

    A group's sums are exact integers. They are scaled, and added to the row's total in the order of the groups.
    """

    @intrinsic
    def multiply(typing_context: Any, operands: Any, rows: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            fields = _Operands(*cgutils.unpack_tuple(builder, arguments[0]))
            emit_for_each_row_count(
                builder, arguments[1], most_rows, lambda count: _emit_groups(builder, width, count, fields)
            )
            return context.get_dummy_value()

        return types.none(types.UniTuple(types.int64, len(_Operands._fields)), types.int64), generate

    return multiply


def _emit_groups(builder: Any, width: int, rows: int, operands: _Operands) -> None:
    floats = ir.VectorType(_FLOAT, width)
    integers = ir.VectorType(_INT32, width)
    a_rows = [emit_pointer(builder, operands.a, operands.a_stride, _INT64(row), _INT32) for row in range(rows)]
    totals = [emit_pointer(builder, operands.out, _INT64(4 * width), _INT64(row), floats) for row in range(rows)]
    sums = [cgutils.alloca_once(builder, integers) for _ in range(rows)]
    for total in totals:
        builder.store(floats(None), total, align=4)

    with cgutils.for_range(builder, operands.groups) as group:
        scale_bits = _emit_scale_load(builder, width, operands, group.index)
        zero_points = builder.and_(scale_bits, _splat(integers, INT4_MASK))
        zero_pairs = builder.or_(zero_points, builder.shl(zero_points, _splat(integers, 16)))
        for row_sums in sums:
            builder.store(integers(None), row_sums)
        first_step = builder.mul(group.index, operands.group_steps)
        with cgutils.for_range(builder, operands.group_steps) as loop:
            _emit_step(builder, operands.panel, builder.add(first_step, loop.index), zero_pairs, a_rows, sums)
        scales = builder.bitcast(builder.and_(scale_bits, _splat(integers, ~INT4_MASK)), floats)
        for row_sums, total in zip(sums, totals):
            group_sums = builder.sitofp(builder.load(row_sums), floats)
            builder.store(emit_fma(builder, group_sums, scales, builder.load(total, align=4)), total, align=4)


def _emit_step(builder: Any, panel: Any, step: Any, zero_pairs: Any, a_rows: list[Any], sums: list[Any]) -> None:
    """Multiply the low nibbles by one pair of inputs, and the high nibbles by the pair half a block later."""
    step_bytes = 2 * zero_pairs.type.count
    halves = ir.VectorType(_INT16, step_bytes)
    stored = emit_pointer(builder, panel, _INT64(step_bytes), step, ir.VectorType(_INT8, step_bytes))
    ahead = builder.gep(builder.bitcast(stored, _INT8.as_pointer()), [_INT64(PREFETCH_BYTES)])
    emit_prefetch(builder, ahead, STREAMING_LOCALITY)
    both = builder.zext(builder.load(stored, align=1), halves)
    low_pair = builder.add(step, builder.and_(step, _INT64(-_BLOCK_STEPS)))
    high_pair = builder.add(low_pair, _INT64(_BLOCK_STEPS))
    low = builder.and_(both, _splat(halves, INT4_MASK))
    high = builder.lshr(both, _splat(halves, 4))
    for values, pair in ((low, low_pair), (high, high_pair)):
        centered = builder.sub(values, builder.bitcast(zero_pairs, halves))
        weights = builder.sext(centered, ir.VectorType(_INT32, step_bytes))
        for a_row, row_sums in zip(a_rows, sums):
            inputs = emit_broadcast(builder, builder.load(builder.gep(a_row, [pair])), zero_pairs.type.count)
            builder.store(emit_pair_products(builder, inputs, weights, builder.load(row_sums)), row_sums)
        builder.fence("acq_rel", "singlethread")  # As in `tile.py`, this keeps the sums in registers.


def _emit_scale_load(builder: Any, width: int, operands: _Operands, group: Any) -> Any:
    """Read a group's scales, with zeros for the padding, and prefetch those of the next panel."""
    integers = ir.VectorType(_INT32, width)
    pointer = emit_pointer(builder, operands.scales, operands.scale_stride, group, integers)
    for offset in range(4 * width, 8 * width, 64):
        emit_prefetch(builder, builder.gep(builder.bitcast(pointer, _INT8.as_pointer()), [_INT64(offset)]), locality=2)
    columns = emit_broadcast(builder, builder.trunc(operands.columns, _INT32), width)
    mask = builder.icmp_signed("<", ir.Constant(integers, [*range(width)]), columns)
    signature = ir.FunctionType(integers, [pointer.type, _INT32, mask.type, integers])
    masked_load = cgutils.get_or_insert_function(builder.module, signature, f"llvm.masked.load.v{width}i32.p0")
    return builder.call(masked_load, [pointer, _INT32(4), mask, integers(None)])


def _splat(vector_type: Any, value: int) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)
