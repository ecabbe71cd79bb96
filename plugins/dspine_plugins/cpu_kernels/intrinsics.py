"""The machine-level steps that the kernels need and Numba lacks: raw memory, atomics and fused multiply-add."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_TRIPLE, _CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
if config.DISABLE_JIT:
    raise ImportError("Numba's compiler is turned off")
if _TRIPLE.startswith("x86") and not {"+fma", "+f16c"} <= {*_FEATURES.split(",")}:
    raise ImportError("this CPU lacks the FMA or the F16C instructions")
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX512_BF16 = "+avx512bf16" in _FEATURES
STREAMING_LOCALITY = 0 if _CPU_NAME.startswith("znver") else 2
"""LLVM's locality hint for weights. On AMD they bypass the last-level cache, so they evict no other data."""

# Only kernels call these helpers, so they need no wrappers for Python, which take longer to compile than they do.
HELPER_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = njit(forceinline=True, **HELPER_OPTIONS)
"""Decorates a helper of the kernels."""
compiled = njit(**HELPER_OPTIONS)
"""Decorates a helper that is too large to be copied into each of its callers."""


def _pointer_to(element: Any) -> Callable[[int], Any]:
    """Make a function from an address to a pointer, which can be indexed like an array but is never bounds-checked."""
    pointer_type = types.CPointer(element)

    @intrinsic
    def to_pointer(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

        return pointer_type(types.int64), generate

    return to_pointer


floats = _pointer_to(types.float32)
doubles = _pointer_to(types.float64)
bools = _pointer_to(types.uint8)
shorts = _pointer_to(types.int16)
ints = _pointer_to(types.int32)
longs = _pointer_to(types.int64)

_aligned_alloc = types.ExternalFunction("aligned_alloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


@inline
def allocate(size: int) -> int:
    """Return the address of `size` bytes that start a cache line. The caller must `free` it."""
    return _aligned_alloc(64, (size + 63) & -64)


def emit_prefetch(builder: Any, pointer: Any, locality: int) -> None:
    """Ask for a line to be read, with LLVM's `locality` from 0 to 3. An address past the end does no harm."""
    int32 = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(prefetch, [pointer, int32(0), int32(locality), int32(1)])


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_prefetch(builder, builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()), locality=2)
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def fetch_and_increment(typing_context: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.Constant(ir.IntType(64), 1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def call(typing_context: Any, function: Any, argument: Any) -> Any:
    """Call the C function at an address. It takes one pointer or nothing, and returns nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c in float32, rounded once. Unlike fast-math, it gives the same bits wherever it is inlined."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), generate


@intrinsic
def _power_of_two(typing_context: Any, rounded: Any) -> Any:
    """Return 2 ** n, given a float32 whose lowest bits are the integer n."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        exponent = builder.add(builder.bitcast(arguments[0], int32), int32(127))
        return builder.bitcast(builder.shl(exponent, int32(23)), ir.FloatType())

    return types.float32(types.float32), generate


_ROUNDER = np.float32(1.5 * 2**23)  # Adding this leaves the nearest integer in a float32's lowest bits.
_LOG2_E = np.float32(1.4426950408889634)
_LN2_HIGH = np.float32(0.693359375)  # It has so few bits that its product with an integer is exact.
_LN2_LOW = np.float32(-2.12194440e-4)


@inline
def round_to_integer(x: Any) -> Any:
    """Return an integer whose lowest 22 bits are those of the one nearest to `x`. It is defined for NaN too."""
    return np.float32(x + _ROUNDER).view(np.int32)


@inline
def exp_of_negative(x: Any) -> Any:
    """Return e ** x for x <= 0, to about one unit in the last place. Unlike `math.exp`, LLVM can vectorise it."""
    rounded = fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(-n, _LN2_LOW, fma(-n, _LN2_HIGH, x))
    series = fma(r, 1 / 5040, 1 / 720)
    series = fma(r, series, 1 / 120)
    series = fma(r, series, 1 / 24)
    series = fma(r, series, 1 / 6)
    series = fma(r, series, 1 / 2)
    series = fma(r, series, 1)
    series = fma(r, series, 1)
    result = series * _power_of_two(rounded)
    return np.float32(0) if x < np.float32(-87) else result


@inline
def sigmoid(x: Any) -> Any:
    decay = exp_of_negative(-abs(x))
    return (decay if x < 0 else np.float32(1)) / (np.float32(1) + decay)


@inline
def finite_or_zero(value: Any) -> Any:
    return value if abs(value) < np.float32(np.inf) else np.float32(0)
