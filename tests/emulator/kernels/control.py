"""Branches, loops, reductions and scans.

Programs run in step. Where they disagree, each region runs on only the programs that enter it, and the results are
put back in order afterwards. Each function here takes the programs, its operands, and then what its regions capture.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.emulator.faults import Unsupported

from .memory import Memory
from .operations import ELEMENTWISE, expand
from .sums import shuffled_sum


class Programs(NamedTuple):
    """Those that are running. Row i of every value belongs to program `ids[i]`."""

    ids: np.ndarray
    grid: tuple[int, int, int]
    memory: Memory

    def only(self, rows):
        return Programs(self.ids[rows], self.grid, self.memory)


def build(operation, regions):
    if operation.name not in _BUILDERS:
        raise Unsupported(f"{operation.place}: {operation.name} is not emulated")
    return _BUILDERS[operation.name](operation, *regions)


def _only(values, rows):
    return [value if len(value) == 1 else value[rows] for value in values]


def _merge(count, parts):
    """Values for `count` programs, from pairs of some of the rows and their values."""
    merged = []
    for pieces in zip(*(values for _, values in parts)):
        shape = [max(sizes) for sizes in zip(*(piece.shape[1:] for piece in pieces))]
        whole = np.empty((count, *shape), pieces[0].dtype)
        for (rows, _), piece in zip(parts, pieces):
            whole[rows] = piece
        merged.append(whole)
    return merged


def _branch(operation, then, otherwise):
    def run(programs, condition, *captured):
        taken = np.count_nonzero(condition)
        if taken == len(condition):
            return then(programs, *captured)
        if taken == 0:
            return otherwise(programs, *captured)
        parts = []
        for region, chosen in ((then, condition), (otherwise, ~condition)):
            (rows,) = chosen.nonzero()
            parts.append((rows, region(programs.only(rows), *_only(captured, rows))))
        return _merge(len(condition), parts)

    return run


def _loop(programs, test, body, carried, captured):
    """`test` gives a condition and values. The values go to `body` where it holds, and are the results where not."""
    count = len(programs.ids)
    rows = np.arange(count)
    finished = []
    while True:
        condition, *values = test(programs, *carried, *captured)
        going = np.count_nonzero(condition)
        if going == 0:
            return _merge(count, [*finished, (rows, values)]) if finished else values
        if going < len(condition):
            (leaving,) = (~condition).nonzero()
            (staying,) = condition.nonzero()
            finished.append((rows[leaving], _only(values, leaving)))
            rows = rows[staying]
            programs = programs.only(staying)
            values = _only(values, staying)
            captured = _only(captured, staying)
        carried = body(programs, *values, *captured)


def _while(operation, test, body):
    count = len(operation.operands)
    return lambda programs, *values: _loop(programs, test, body, values[:count], values[count:])


def _for(operation, body):
    """A `while` that also carries its index, and captures its stop and step."""
    count = len(operation.results)

    def test(programs, index, *values):
        stop = values[-2]
        return [index < stop, index, *values[:count]]

    def advance(programs, index, *values):
        step = values[-1]
        return [index + step, *body(programs, index, *values[:-2])]

    def run(programs, start, stop, step, *values):
        return _loop(programs, test, advance, [start, *values[:count]], [*values[count:], stop, step])[1:]

    return run


def _as_ufunc(operation):
    """The NumPy function that is all that a combining region does, if there is one."""
    (region,) = operation.regions
    first = region.operations[0]
    function = ELEMENTWISE.get(first.name)
    is_alone = len(region.operations) == 2 and sorted(first.operands) == region.arguments
    return function if is_alone and isinstance(function, np.ufunc) else None


def _reduce(operation, combine):
    axis = 1 + int(operation.attribute("axis"))
    shape = operation.types[0].shape
    ufunc = _as_ufunc(operation)
    if ufunc is np.add and operation.types[0].dtype.kind == "f":
        add_up = shuffled_sum(shape[axis - 1], axis, operation.specialisation)
        return lambda programs, value: [add_up(expand(value, shape))]
    if ufunc:
        return lambda programs, value: [ufunc.reduce(expand(value, shape), axis, value.dtype)]

    def run(programs, *values):
        values = [value.swapaxes(0, axis) for value in np.broadcast_arrays(*(expand(each, shape) for each in values))]
        while half := len(values[0]) // 2:
            values = combine(programs, *(value[:half] for value in values), *(value[half:] for value in values))
        return [value.swapaxes(0, axis).squeeze(axis) for value in values]

    return run


def _scan(operation, combine):
    axis = 1 + int(operation.attribute("axis"))
    shape = operation.types[0].shape
    ufunc = _as_ufunc(operation)
    direction = -1 if operation.attribute("reverse") == "true" else 1

    def along_first_axis(programs, values):
        if ufunc:
            return [ufunc.accumulate(values[0], 0, values[0].dtype)]
        distance = 1
        while distance < len(values[0]):
            earlier = [value[:-distance] for value in values]
            combined = combine(programs, *earlier, *(value[distance:] for value in values))
            values = [np.concatenate((value[:distance], rest)) for value, rest in zip(values, combined)]
            distance *= 2
        return values

    def run(programs, *values):
        values = np.broadcast_arrays(*(expand(value, shape) for value in values))
        values = along_first_axis(programs, [value.swapaxes(0, axis)[::direction] for value in values])
        return [value[::direction].swapaxes(0, axis) for value in values]

    return run


def _program_id(operation):
    axis = "xyz".index(operation.text.split()[0])

    def run(programs):
        if programs.grid[axis] == 1:
            return np.zeros(1, np.int32)
        return programs.ids // math.prod(programs.grid[:axis]) % programs.grid[axis]

    return run


def _num_programs(operation):
    axis = "xyz".index(operation.text.split()[0])
    return lambda programs: np.array([programs.grid[axis]], np.int32)


def _barrier(operation):
    """A program's lanes already run in step, but only a barrier lets an atomic vouch for the stores of them all."""
    return lambda programs: programs.memory.arrivals.note_barrier(programs.ids)


def _wait_for_earlier_kernel(operation):
    return lambda programs: programs.memory.note_wait(programs.ids)


def _launch_dependents(operation):
    return lambda programs: None


_BUILDERS = {
    "cf.br": lambda operation, successor: successor,
    "cf.cond_br": _branch,
    "scf.for": _for,
    "scf.if": _branch,
    "scf.while": _while,
    "tt.reduce": _reduce,
    "tt.scan": _scan,
}
QUERIES = {
    "gpu.barrier": _barrier,
    "tt.get_num_programs": _num_programs,
    "tt.get_program_id": _program_id,
    "tt.grid_dependency_launch_dependents": _launch_dependents,
    "tt.grid_dependency_wait": _wait_for_earlier_kernel,
    "ttg.barrier": _barrier,
}
