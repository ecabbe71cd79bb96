"""The text of a Triton IR module, read into blocks of operations. Each value becomes a number of its own."""

import itertools
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.emulator.faults import Unsupported

DTYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
}

_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_TYPE = re.compile(rf"(?:tensor<((?:\d+x)*)|(?<![\w%]))(!tt\.ptr<)?({'|'.join(DTYPES)})\b")
_OPERATION = re.compile(r'(?:(%[^=]+) = )?"?([\w.]+)"?(.*)')
_LOCATION = re.compile(r" loc\((#loc\d*)\)$")
_ASSIGNMENT = re.compile(rf"({_VALUE.pattern}) = ")
_SUCCESSOR = re.compile(r"(\^bb\d+)(?:\(([^:]*):)?")


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype  # For a pointer, that of what it points at.
    is_pointer: bool


@dataclass
class Operation:
    name: str
    text: str  # What follows the name, which holds the attributes.
    operands: list[int]
    results: list[int] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)  # As they are printed: most operations end with their result's.
    regions: list["Block"] = field(default_factory=list)
    place: str = ""  # Such as "_choose (sample.py:57)".
    specialisation: str = ""  # The hash of the kernel that it is in.

    def attribute(self, name):
        """Its text, or None if the operation does not have it."""
        found = re.search(rf"\b{name} = ([\w-]+)", self.text)
        return found and found[1]


@dataclass
class Block:
    """Its last operation gives its results."""

    arguments: list[int]
    operations: list[Operation] = field(default_factory=list)
    argument_types: list[Type] = field(default_factory=list)

    def walk(self):
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


def parse_function(name, text):
    """The body of the module's one function."""
    return _Parser(name, text).function()


@cache
def _parse_types(text):
    return [
        Type(tuple(int(size) for size in shape.split("x")[:-1]), np.dtype(DTYPES[element]), bool(pointer))
        for shape, pointer, element in _TYPE.findall(text)
    ]


class _Parser:
    def __init__(self, name, text):
        self.name = name
        self.lines = [line.strip() for line in text.splitlines() if not line.startswith("#")]
        self.locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
        self.values = {}
        self.numbers = itertools.count()
        self.at = 0

    def function(self):
        headers = [index for index, line in enumerate(self.lines) if line.startswith("tt.func")]
        if len(headers) != 1:
            raise Unsupported(f"{self.name}: it calls a function that is not inlined")
        parameters = re.findall(rf"({_VALUE.pattern}): (\S+)", self.lines[headers[0]])
        self.at = headers[0] + 1
        body = self.block([name for name, _ in parameters])
        body.argument_types = [_parse_types(kind)[0] for _, kind in parameters]
        return body

    def block(self, argument_names):
        """Read up to the line that closes the block, and stay on that line."""
        if self.lines[self.at].startswith("^"):
            argument_names = _VALUE.findall(self.lines[self.at])
            self.at += 1
        block = Block([self.define(name) for name in argument_names])
        while not self.lines[self.at].startswith(("}", "^")):
            block.operations.append(self.operation())
        if not block.operations or not block.operations[-1].name.endswith(("yield", "condition", "return")):
            block.operations.append(Operation("scf.yield", "", []))
        return block

    def operation(self):
        line = self.lines[self.at]
        self.at += 1
        result_names, name, text = _OPERATION.match(_LOCATION.sub("", line)).groups()
        if name.startswith("cf."):
            return self.branch(name, text)

        # Loops name their region's arguments in their own line, as `%argument = %start`.
        argument_names = _ASSIGNMENT.findall(text)
        operation = Operation(name, text, self.use(_ASSIGNMENT.sub("", text)))
        while line.endswith("{"):
            operation.regions.append(self.block(argument_names))
            line = self.lines[self.at]
            self.at += 1
        if name == "scf.if" and len(operation.regions) == 1:
            operation.regions.append(Block([], [Operation("scf.yield", "", [])]))

        operation.types = _parse_types(_LOCATION.sub("", line).rpartition(" : ")[2])
        operation.place = self.place(line)
        for group in result_names.split(", ") if result_names else []:
            stem, _, count = group.partition(":")
            names = [f"{stem}#{index}" for index in range(int(count))] if count else [stem]
            operation.results += [self.define(name) for name in names]
        return operation

    def branch(self, name, text):
        """An early return is a jump forwards. It becomes a branch whose regions each hold the rest of the kernel."""
        condition = self.use(text.partition("^")[0])
        operation = Operation(name, text, condition, place=self.name)
        successors = [(label, self.use(passed)) for label, passed in _SUCCESSOR.findall(text)]
        resume = self.at
        for label, passed in successors:
            start = next(index for index, line in enumerate(self.lines) if re.match(rf"\{label}\b", line))
            self.values.update(zip(_VALUE.findall(self.lines[start]), passed))
            self.at = start + 1
            operation.regions.append(self.block([]))
        self.at = resume
        return operation

    def define(self, name):
        self.values[name] = next(self.numbers)
        return self.values[name]

    def use(self, text):
        return [self.values[name] for name in _VALUE.findall(text)]

    def place(self, line):
        found = _LOCATION.search(line)
        lines = self.source_lines(found[1]) if found else []
        return f"{self.name} ({', called from '.join(lines)})" if lines else self.name

    def source_lines(self, alias):
        """The file and line of an operation, and then of each call that led to it."""
        location = self.locations[alias]
        if found := re.match(r'"(.*)":(\d+)', location):
            return [f"{Path(found[1]).name}:{found[2]}"]
        return [line for inner in re.findall(r"#loc\d*", location) for line in self.source_lines(inner)]
