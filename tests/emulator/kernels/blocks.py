"""Blocks of the IR as Python functions, so that a launch reads no text and looks up no names."""

from operator import itemgetter

from . import control, operations
from .memory import ACCESSES

PROGRAMS = -1  # Stands for the running programs, which every block takes first.


def compile_block(block, captured, constants):
    """A function of the running programs, the block's arguments and the `captured` values, which returns a list.

    `constants` holds the values that are known before any launch, and gains those that this block computes.
    """
    *body, terminator = block.operations
    calls = []
    for operation in body:
        function, operands = _compile_operation(operation, constants)
        returns_list = bool(operation.regions) or len(operation.results) > 1
        if not returns_list and all(operand in constants for operand in operands):
            constants[operation.results[0]] = function(*(constants[operand] for operand in operands))
        else:
            calls.append((function, operands, operation.results, returns_list))

    parameters = [PROGRAMS, *block.arguments, *captured]
    last_uses = {operand: index for index, (_, operands, _, _) in enumerate(calls) for operand in operands}
    last_uses |= dict.fromkeys(terminator.operands, len(calls))
    known = [value for value in last_uses if value in constants]
    registers = _Registers(parameters + known)
    steps = []
    for index, (function, operands, results, returns_list) in enumerate(calls):
        sources = registers.find(operands)
        registers.release(operand for operand in set(operands) if last_uses[operand] == index)
        steps.append(_step(function, sources, registers.assign(results), returns_list))
    returned = registers.find(terminator.operands)
    others = [constants[value] for value in known]
    others += [None] * (registers.count - len(parameters) - len(known))

    def run(*inputs):
        values = [*inputs, *others]
        for step in steps:
            step(values)
        return [values[register] for register in returned]

    return run


class _Registers:
    """Places in a list of values. A dead value's place is used again, which frees its array while it is in cache."""

    def __init__(self, values):
        self.places = {value: place for place, value in enumerate(values)}
        self.count = len(values)
        self.free = []

    def find(self, values):
        return [self.places[value] for value in values]

    def release(self, values):
        self.free += self.find(values)

    def assign(self, values):
        for value in values:
            if not self.free:
                self.free.append(self.count)
                self.count += 1
            self.places[value] = self.free.pop()
        return self.find(values)


def _step(function, sources, targets, returns_list):
    """One call, from registers to registers. Most operations take one of the first two forms."""
    if len(targets) == 1 and not returns_list:
        (target,) = targets
        if len(sources) == 1:
            (source,) = sources

            def unary(values):
                values[target] = function(values[source])

            return unary
        fetch = itemgetter(*sources)

        def single(values):
            values[target] = function(*fetch(values))

        return single

    def general(values):
        results = function(*[values[source] for source in sources])
        for target, result in zip(targets, results or ()):
            values[target] = result

    return general


def _compile_operation(operation, constants):
    """Its function, and the values to call that with."""
    if operation.regions:
        captured = sorted(_captured(operation) - constants.keys())
        regions = [compile_block(region, captured, constants) for region in operation.regions]
        return control.build(operation, regions), [PROGRAMS, *operation.operands, *captured]
    for builders in (ACCESSES, control.QUERIES):
        if operation.name in builders:
            return builders[operation.name](operation), [PROGRAMS, *operation.operands]
    return operations.build(operation), operation.operands


def _captured(operation):
    """The values from outside that an operation's regions use."""
    used, defined = set(), set()
    for region in operation.regions:
        defined.update(region.arguments)
        for inner in region.operations:
            used.update(inner.operands, _captured(inner))
            defined.update(inner.results)
    return used - defined
