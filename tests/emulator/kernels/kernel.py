"""A compiled kernel, and the running of its grid."""

import hashlib
import math

import numpy as np
from triton._C.libtriton import ir
from triton.compiler import make_backend

from tests.emulator.faults import Unsupported

from .blocks import compile_block
from .control import Programs
from .memory import Memory
from .parsing import parse_function

LANES_AT_ONCE = 1 << 18  # Programs run together until their largest tensors hold this many elements in all.


def compile_kernel(source, target, options):
    """The first stage of `triton.compile`, which takes the same arguments."""
    backend = make_backend(target)
    options = backend.parse_options(options if isinstance(options, dict) else vars(options))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    module = backend.make_ttir(module, {}, options, target.arch)
    digest = hashlib.sha256(f"{source.hash()} {options.hash()}".encode()).hexdigest()
    return Kernel(source.name, digest, source.signature, str(module), launched_early=options.launch_pdl)


class Kernel:
    """One specialisation of a JIT function.

    `writable` holds the indices of the arguments that it may write.
    After a run, `loads`, `stores` and `prefetches` hold those of the ones that it did read, write and prefetch.
    """

    def __init__(self, name, digest, signature, text, launched_early):
        self.name = name
        self.hash = digest
        self.argument_names = list(signature)
        self.loads = set()
        self.stores = set()
        self.prefetches = set()
        self.launched_early = launched_early

        body = parse_function(name, text)
        indices = [index for index, kind in enumerate(signature.values()) if kind != "constexpr"]
        if len(indices) != len(body.arguments):
            raise Unsupported(f"{name}: an argument is neither a tensor nor a number")
        self._parameters = list(zip(indices, body.argument_types))

        operations = list(body.walk())
        for operation in operations:
            operation.specialisation = digest
        written = _written_parameters(body, operations)
        self.writable = [index for index, value in zip(indices, body.arguments) if value in written]
        lanes = max((math.prod(kind.shape) for operation in operations for kind in operation.types), default=1)
        self._programs_at_once = max(1, LANES_AT_ONCE // lanes)
        self._body = compile_block(body, captured=[], constants={})

    def run(self, grid, arguments, elements_read=None):
        """`arguments` are all of the JIT function's, in order. Its tensors are in host memory.

        `elements_read` is as in `Memory`.
        """
        memory = Memory(grid, self.launched_early)
        memory.elements_read = elements_read
        values = []
        for index, kind in self._parameters:
            if kind.is_pointer:
                values.append(memory.add(index, self.argument_names[index], arguments[index], kind.dtype))
            else:
                values.append(np.array([arguments[index]]).astype(kind.dtype))
        memory.watch(self.writable)

        count = math.prod(grid)
        with np.errstate(all="ignore"):
            for first in range(0, count, self._programs_at_once):
                ids = np.arange(first, min(first + self._programs_at_once, count), dtype=np.int32)
                self._body(Programs(ids, grid, memory), *values)
        memory.check_waited(self.name, "ends")  # The next kernel would otherwise not wait for the one before.
        memory.check_races()
        self.prefetches = memory.prefetches
        self.loads = memory.loads
        self.stores = memory.stores


def _written_parameters(body, operations):
    """The function's parameters that some store's pointer may come from."""
    definitions = {result: operation for operation in operations for result in operation.results}
    pending = [operation.operands[0] for operation in operations if operation.name in ("tt.store", "tt.atomic_rmw")]
    written = set()
    while pending:
        pointer = pending.pop()
        operation = definitions.get(pointer)
        if pointer in body.arguments:
            written.add(pointer)
        elif operation is None or operation.regions:  # A loop or a branch passed it on, so it may be any of them.
            return set(body.arguments)
        elif operation.name == "arith.select":
            pending += operation.operands[1:]
        else:
            pending += operation.operands[:1]
    return written
