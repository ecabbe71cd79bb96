"""The IR's operations that touch no memory and hold no region, as NumPy functions.

A value is an array with one more axis than its type: the first, which runs over programs. Any axis along which the
value does not change may have length 1, so `splat` and `broadcast` copy nothing. A pointer is an int64.
"""

import re

import ml_dtypes
import numpy as np

from tests.emulator.faults import Unsupported

from .sums import add_products


def expand(value, shape):
    """With each axis but the first at its full length."""
    if value.shape[1:] == shape:
        return value
    full = np.empty((len(value), *shape), value.dtype)
    full[...] = value
    return full


def as_bits(value):
    return value.view(f"u{value.itemsize}")


def _unsigned(function):
    def apply(left, right):
        result = function(as_bits(left), as_bits(right))
        return result if result.dtype == bool else result.view(left.dtype)

    return apply


def _divide_towards_zero(left, right):
    if left.min() >= 0 and right.min() > 0:
        return left // right
    return (left - np.fmod(left, right)) // right


def _select(condition, left, right):
    if condition.ndim < left.ndim:
        condition = condition.reshape(-1, *[1] * (left.ndim - 1))
    return np.where(condition, left, right)


def _fused_multiply_add(left, right, addend):
    return (left.astype(np.float64) * right + addend).astype(np.float32)


ELEMENTWISE = {
    "arith.addf": np.add,
    "arith.addi": np.add,
    "arith.andi": np.bitwise_and,
    "arith.divf": np.divide,
    "arith.divsi": _divide_towards_zero,
    "arith.divui": _unsigned(np.floor_divide),
    "arith.maximumf": np.maximum,
    "arith.maxnumf": np.fmax,
    "arith.maxsi": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.minnumf": np.fmin,
    "arith.minsi": np.minimum,
    "arith.mulf": np.multiply,
    "arith.muli": np.multiply,
    "arith.negf": np.negative,
    "arith.ori": np.bitwise_or,
    "arith.remsi": np.fmod,
    "arith.remui": _unsigned(np.remainder),
    "arith.select": _select,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _unsigned(np.right_shift),
    "arith.subf": np.subtract,
    "arith.subi": np.subtract,
    "arith.xori": np.bitwise_xor,
    "math.absf": np.abs,
    "math.absi": np.abs,
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.floor": np.floor,
    "math.fma": _fused_multiply_add,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.rsqrt": lambda value: 1 / np.sqrt(value),
    "math.sqrt": np.sqrt,
    "tt.addptr": np.add,
    "tt.broadcast": lambda value: value,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
}

_COMPARISONS = {
    "arith.cmpi": {
        "eq": np.equal,
        "ne": np.not_equal,
        "slt": np.less,
        "sle": np.less_equal,
        "sgt": np.greater,
        "sge": np.greater_equal,
        "ult": _unsigned(np.less),
        "ule": _unsigned(np.less_equal),
        "ugt": _unsigned(np.greater),
        "uge": _unsigned(np.greater_equal),
    },
    "arith.cmpf": {
        "oeq": np.equal,
        "une": np.not_equal,
        "olt": np.less,
        "ole": np.less_equal,
        "ogt": np.greater,
        "oge": np.greater_equal,
    },
}

# As a signed number a true bit is -1, and a sum of bits wraps. NumPy's booleans do neither.
_SIGNED = re.compile(r"arith\.(addi|subi|extsi|sitofp|maxsi|minsi|cmpi s)")


def build(operation):
    if _SIGNED.match(operation.name + operation.text) and operation.types[0].dtype == bool:
        raise Unsupported(f"{operation.place}: {operation.name} on single bits is not emulated")
    if operation.name in ELEMENTWISE:
        return ELEMENTWISE[operation.name]
    if operation.name in _BUILDERS:
        return _BUILDERS[operation.name](operation)
    raise Unsupported(f"{operation.place}: {operation.name} is not emulated")


def _compare(operation):
    predicate = operation.text.split(",")[0].strip()
    if predicate not in _COMPARISONS[operation.name]:
        raise Unsupported(f"{operation.place}: {operation.name} {predicate} is not emulated")
    return _COMPARISONS[operation.name][predicate]


def _constant(operation):
    literal = operation.text.split()[0].removeprefix("dense<").removesuffix(">")
    if literal in ("true", "false"):
        value = np.array(literal == "true")
    elif literal.startswith("0x"):  # The bits of a float that has no short decimal form.
        dtype = operation.types[0].dtype
        value = np.array(int(literal, 16), f"u{dtype.itemsize}").view(dtype)
    else:
        number = float(literal) if "." in literal else int(literal)
        value = np.array(number).astype(operation.types[0].dtype)
    rank = len(operation.types[0].shape) if operation.types else 0
    return lambda: value.reshape([1] * (1 + rank))


def _make_range(operation):
    start, end = int(operation.attribute("start")), int(operation.attribute("end"))
    return lambda: np.arange(start, end, dtype=np.int32)[None]


def _convert(operation):
    dtype = operation.types[-1].dtype
    return lambda value: value.astype(dtype)


def _convert_unsigned(operation):
    dtype = operation.types[-1].dtype
    return lambda value: as_bits(value).astype(dtype)


def _truncate_integer(operation):
    if operation.types[-1].dtype == bool:
        return lambda value: (value & 1).astype(bool)
    return _convert(operation)


def _convert_float(operation):
    dtype = operation.types[-1].dtype
    if operation.attribute("rounding") not in (None, "rtne"):
        raise Unsupported(f"{operation.place}: only rounding to nearest is emulated")
    if dtype.itemsize > 1:
        return _convert(operation)
    largest = float(ml_dtypes.finfo(dtype).max)  # The GPU saturates on the way to eight bits.
    return lambda value: value.astype(np.float32).clip(-largest, largest).astype(dtype)


def _bitcast(operation):
    source, target = operation.types
    if source.dtype.itemsize != target.dtype.itemsize:
        raise Unsupported(f"{operation.place}: a pointer cast that changes the element's size is not emulated")
    if target.is_pointer:
        return lambda pointer: pointer
    return lambda value: value.view(target.dtype)


def _splat(operation):
    index = (slice(None), *[None] * len(operation.types[-1].shape))
    return lambda value: value[index]


def _expand_dims(operation):
    index = (*[slice(None)] * (1 + int(operation.attribute("axis"))), None)
    return lambda value: value[index]


def _reshape(operation):
    source, target = operation.types
    return lambda value: expand(value, source.shape).reshape(-1, *target.shape)


def _transpose(operation):
    order = re.search(r"array<i32: ([\d, ]+)>", operation.text)[1].split(",")
    axes = (0, *(1 + int(axis) for axis in order))
    return lambda value: value.transpose(axes)


def _dot(operation):
    left_type, right_type, result_type = operation.types
    if result_type.dtype != np.float32:
        raise Unsupported(f"{operation.place}: only products that sum in float32 are emulated")
    is_tf32 = left_type.dtype == np.float32 and operation.attribute("inputPrecision") == "tf32"

    def widen(value, shape):
        value = np.ascontiguousarray(expand(value, shape), np.float32)
        if is_tf32:  # The matrix units ignore the low 13 bits.
            return (as_bits(value) & 0xFFFFE000).view(np.float32)
        return value

    def multiply(left, right, total):
        result = np.empty((max(len(left), len(right), len(total)), *result_type.shape), np.float32)
        result[...] = total
        add_products(widen(left, left_type.shape), widen(right, right_type.shape), result)
        return result

    return multiply


def _split(operation):
    shape = operation.types[0].shape
    return lambda value: list(np.moveaxis(expand(value, shape), -1, 0))


def _library_function(operation):
    functions = {"__nv_fast_cosf": np.cos, "__nv_fast_sinf": np.sin}
    symbol = re.search(r'symbol = "(\w+)"', operation.text)[1]
    if symbol not in functions:
        raise Unsupported(f"{operation.place}: {symbol} is not emulated")
    return functions[symbol]


def _gather(operation):
    axis = 1 + int(operation.attribute("axis"))
    shape = operation.types[0].shape
    return lambda source, indices: np.take_along_axis(expand(source, shape), indices, axis)


def _histogram(operation):
    if len(operation.operands) > 1:
        raise Unsupported(f"{operation.place}: a masked histogram is not emulated")
    source, target = operation.types
    bins = np.arange(target.shape[0], dtype=np.int32)[:, None]
    return lambda value: (expand(value, source.shape)[:, None] == bins).sum(2, dtype=np.int32)


_BUILDERS = {
    "arith.cmpf": _compare,
    "arith.cmpi": _compare,
    "arith.constant": _constant,
    "arith.extf": _convert,
    "arith.extsi": _convert,
    "arith.extui": _convert_unsigned,
    "arith.fptosi": _convert,
    "arith.sitofp": _convert,
    "arith.truncf": _convert,
    "arith.trunci": _truncate_integer,
    "arith.uitofp": _convert_unsigned,
    "tt.bitcast": _bitcast,
    "tt.dot": _dot,
    "tt.expand_dims": _expand_dims,
    "tt.extern_elementwise": _library_function,
    "tt.fp_to_fp": _convert_float,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.make_range": _make_range,
    "tt.reshape": _reshape,
    "tt.splat": _splat,
    "tt.split": _split,
    "tt.trans": _transpose,
}
