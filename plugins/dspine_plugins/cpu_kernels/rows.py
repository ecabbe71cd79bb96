"""Helpers that work on rows of float32 values, each given by its address. Their sums have one fixed order."""

from typing import Any

import numpy as np

from .intrinsics import compiled, floats, fma, inline
from .vectors import LANES, VECTOR_BYTES, broadcast, largest_lane, load, maximum, multiply_add, store, sum_of_lanes


@inline
def in_vectors(size: int) -> int:
    """How many of `size` values fill whole vectors."""
    return size & -LANES


@inline
def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@inline
def fill(address: int, size: int, value: Any) -> None:
    values = floats(address)
    for index in range(size):
        values[index] = value


@inline
def copy(source: int, destination: int, size: int) -> None:
    for index in range(0, in_vectors(size), LANES):
        store(destination + 4 * index, load(source + 4 * index))
    for index in range(in_vectors(size), size):
        floats(destination)[index] = floats(source)[index]


@inline
def add(first: int, second: int, destination: int, size: int) -> None:
    for index in range(0, in_vectors(size), LANES):
        store(destination + 4 * index, load(first + 4 * index) + load(second + 4 * index))
    for index in range(in_vectors(size), size):
        floats(destination)[index] = floats(first)[index] + floats(second)[index]


@inline
def scale(source: int, factor: Any, destination: int, size: int) -> None:
    for index in range(0, in_vectors(size), LANES):
        store(destination + 4 * index, load(source + 4 * index) * broadcast(factor))
    for index in range(in_vectors(size), size):
        floats(destination)[index] = floats(source)[index] * factor


@inline
def dot(first: int, second: int, size: int) -> Any:
    sums = broadcast(0)
    for index in range(0, in_vectors(size), LANES):
        sums = multiply_add(load(first + 4 * index), load(second + 4 * index), sums)
    total = sum_of_lanes(sums)
    for index in range(in_vectors(size), size):
        total = fma(floats(first)[index], floats(second)[index], total)
    return total


@inline
def total(address: int, size: int) -> Any:
    sums = broadcast(0)
    for index in range(0, in_vectors(size), LANES):
        sums = sums + load(address + 4 * index)
    result = sum_of_lanes(sums)
    for index in range(in_vectors(size), size):
        result += floats(address)[index]
    return result


@inline
def mean_square(address: int, size: int) -> Any:
    return dot(address, address, size) / np.float32(size)


@inline
def largest(address: int, size: int) -> Any:
    """NaN is ignored."""
    maxima = broadcast(-np.inf)
    for index in range(0, in_vectors(size), LANES):
        maxima = maximum(maxima, load(address + 4 * index))
    result = largest_lane(maxima)
    for index in range(in_vectors(size), size):
        result = floats(address)[index] if floats(address)[index] > result else result
    return result


@inline
def all_below(address: int, size: int, limit: Any) -> bool:
    """NaN is below no limit."""
    values = floats(address)
    result = True
    for index in range(size):
        result &= values[index] < limit
    return result


@inline
def is_finite(address: int, size: int) -> bool:
    values = floats(address)
    finite = True
    for index in range(size):
        finite &= abs(values[index]) < np.float32(np.inf)
    return finite


@compiled
def dot_each(matrix: int, num_rows: int, size: int, other: int, out: int, out_stride: int) -> None:
    """Store the product of `other` with each row of `matrix` [rows, size], `out_stride` bytes apart."""
    stride = 4 * size
    in_fours = 0 if size % LANES else num_rows & -4
    for row in range(0, in_fours, 4):
        first = second = third = fourth = broadcast(0)
        for offset in range(0, stride, VECTOR_BYTES):
            shared = load(other + offset)
            address = matrix + row * stride + offset
            first = multiply_add(load(address), shared, first)
            second = multiply_add(load(address + stride), shared, second)
            third = multiply_add(load(address + 2 * stride), shared, third)
            fourth = multiply_add(load(address + 3 * stride), shared, fourth)
        floats(out + row * out_stride)[0] = sum_of_lanes(first)
        floats(out + (row + 1) * out_stride)[0] = sum_of_lanes(second)
        floats(out + (row + 2) * out_stride)[0] = sum_of_lanes(third)
        floats(out + (row + 3) * out_stride)[0] = sum_of_lanes(fourth)
    for row in range(in_fours, num_rows):
        floats(out + row * out_stride)[0] = dot(matrix + row * stride, other, size)
