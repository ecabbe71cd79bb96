"""A vector of float32 values as a Numba type, for the loops that LLVM would not vectorise well by itself."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .intrinsics import HAS_AVX512

LANES = 16 if HAS_AVX512 else 8
"""The float32 values in one vector. On Arm, LLVM splits such a vector over two registers."""
VECTOR_BYTES = 4 * LANES

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


_VECTOR = _VectorType()


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Pick `lanes` from the two vectors, which are numbered as if they were laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def emit_broadcast(builder: Any, value: Any, width: int) -> Any:
    undefined = ir.Constant(ir.VectorType(value.type, width), ir.Undefined)
    return emit_shuffle(builder, builder.insert_element(undefined, value, _INT32(0)), undefined, [0] * width)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.fma.v{a.type.count}f32"), [a, b, c]
    )


def _emit_load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _IR_VECTOR.as_pointer()), align=4)


def _emit_store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, _IR_VECTOR.as_pointer()), align=4)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _emit_reduction(builder: Any, combine: Callable[..., Any], vector: Any) -> Any:
    while vector.type.count > 1:
        half = vector.type.count // 2
        halves = [emit_shuffle(builder, vector, vector, [*range(start, start + half)]) for start in (0, half)]
        vector = combine(builder, *halves)
    return builder.extract_element(vector, _INT32(0))


def _emit_transpose(builder: Any, row_addresses: Any, offset: Any, out: Any, out_stride: Any) -> None:
    """Each stage swaps the off-diagonal quarters of ever larger squares."""
    addresses = builder.inttoptr(row_addresses, _INT64.as_pointer())
    rows = [
        _emit_load(builder, builder.add(builder.load(builder.gep(addresses, [_INT64(row)])), offset))
        for row in range(LANES)
    ]
    for stage in range(LANES.bit_length() - 1):
        size = 1 << stage
        upper = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
        lower = [LANES + lane if lane & size else lane + size for lane in range(LANES)]
        rows = [
            emit_shuffle(builder, rows[row & ~size], rows[row | size], lower if row & size else upper)
            for row in range(LANES)
        ]
    for index, row in enumerate(rows):
        _emit_store(builder, builder.add(out, builder.mul(out_stride, _INT64(index))), row)


def _generator(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a function of the IR builder and the operands to the form that Numba's `intrinsic` expects."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    return generate


@intrinsic
def load(typing_context: Any, address: Any) -> Any:
    return _VECTOR(types.int64), _generator(_emit_load)


@intrinsic
def store(typing_context: Any, address: Any, vector: Any) -> Any:
    return types.none(types.int64, _VECTOR), _generator(_emit_store)


@intrinsic
def broadcast(typing_context: Any, value: Any) -> Any:
    return _VECTOR(types.float32), _generator(lambda builder, scalar: emit_broadcast(builder, scalar, LANES))


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), _generator(emit_fma)


@intrinsic
def maximum(typing_context: Any, a: Any, b: Any) -> Any:
    """A NaN in `b` is ignored."""
    return _VECTOR(_VECTOR, _VECTOR), _generator(_emit_maximum)


@intrinsic
def largest_lane(typing_context: Any, vector: Any) -> Any:
    return types.float32(_VECTOR), _generator(lambda builder, lanes: _emit_reduction(builder, _emit_maximum, lanes))


@intrinsic
def sum_of_lanes(typing_context: Any, vector: Any) -> Any:
    return types.float32(_VECTOR), _generator(lambda builder, lanes: _emit_reduction(builder, ir.IRBuilder.fadd, lanes))


@intrinsic
def transpose(typing_context: Any, row_addresses: Any, offset: Any, out: Any, out_stride: Any) -> Any:
    """Read a vector at `offset` from each of `LANES` addresses, and store the transpose. All arguments are in bytes."""
    return types.none(*[types.int64] * 4), _generator(_emit_transpose)


def _overload_operator(python_operator: Callable[[Any, Any], Any], emit: Callable[..., Any]) -> None:
    @intrinsic
    def apply(typing_context: Any, a: Any, b: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), _generator(emit)

    @overload(python_operator, jit_options={"forceinline": True}, strict=False)
    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if a == b == _VECTOR else None


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
