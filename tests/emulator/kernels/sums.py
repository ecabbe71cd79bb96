"""Floating-point sums, in orders that promise no more than a GPU's do.

A GPU's product of tiles adds groups of 16 inputs to its accumulator in order, whatever the size of the tiles. Its
reduction follows the layout on threads, which the compiler chooses anew for each specialisation of a kernel.
"""

import zlib

import numba
import numpy as np

GROUP = 16


@numba.njit(cache=True)
def add_products(left, right, total):
    """Add `left @ right` to `total` in place. Each has one matrix for every program, or one for all of them."""
    programs, rows, columns = total.shape
    group_sum = np.empty(columns, np.float32)
    for program in range(programs):
        a = left[program % len(left)]
        b = right[program % len(right)]
        for row in range(rows):
            for start in range(0, len(b), GROUP):
                group_sum[:] = 0
                for inner in range(start, min(start + GROUP, len(b))):
                    factor = a[row, inner]
                    for column in range(columns):
                        group_sum[column] += factor * b[inner, column]
                for column in range(columns):
                    total[program, row, column] += group_sum[column]


def shuffled_sum(length, axis, specialisation):
    """A function that sums along `axis` in an order that is particular to one specialisation of a kernel."""
    if length == 2:
        return lambda value: value.take(0, axis) + value.take(1, axis)
    order = np.random.default_rng(zlib.crc32(specialisation.encode())).permutation(length)

    def run(value):
        value = value.swapaxes(0, axis)[order]
        while half := len(value) // 2:
            value = value[:half] + value[half:]
        return value.swapaxes(0, axis).squeeze(axis)

    return run
