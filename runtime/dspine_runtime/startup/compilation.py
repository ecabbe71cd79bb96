"""Finding which specialisations of the kernels some passes launch, and compiling them on all cores."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dspine_plugins.launching import compile_only
from dspine_plugins.operator import Call, intercept_kernels
from dspine_runtime.utils.progress import track

_MOST_THREADS = 16  # Triton's front end holds the interpreter's lock, so more gain nothing.

Variant = tuple[str, str]
"""An operator's name, and the hashes of the compiled kernels that a call of it launches."""
UNCOMPILED = "uncompiled"


def compile_passes(passes: Sequence[Callable[[], object]]) -> list[set[Variant]]:
    """The variants that each pass launches. The passes run with no kernel, and each operator gives zeros."""
    import triton  # Only a GPU needs it.

    launches: list[list[tuple[str, list[Any]]]] = []

    def compile_call(call: Call) -> None:
        if not call.operator.fallback:
            launches[-1].append((call.operator.name, _compile(call)))
        for output in call.outputs:
            output.zero_()

    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with (
        _without_garbage_collection(),
        ThreadPoolExecutor(threads) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        with intercept_kernels(compile_call):
            for run in passes:
                launches.append([])
                run()
        distinct = {id(kernel): kernel for calls in launches for _, kernels in calls for kernel in kernels}
        hashes = {key: _hash(distinct[key]) for key in track([*distinct], "Compiling kernels")}
    return [{(name, _join([hashes[id(x)] for x in kernels])) for name, kernels in calls} for calls in launches]


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Triton calls `ast.parse`, which in CPython 3.11 fails if a collection lets another thread parse meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def variant_of(call: Call) -> Variant:
    return call.operator.name, _join([_hash(kernel) for kernel in _compile(call)])


def _compile(call: Call) -> list[Any]:
    """Compile a call's kernels. Any error is left for the check to report, when it launches them."""
    try:
        with compile_only() as kernels:
            call.launch_kernel()
    except Exception:
        return []
    return kernels


def _hash(kernel: Any) -> str:
    """This waits for a kernel that another thread is compiling."""
    try:
        compiled = kernel.result() if hasattr(kernel, "result") else kernel
        return str(compiled.hash)[:16]
    except Exception:
        return UNCOMPILED


def _join(hashes: Sequence[str]) -> str:
    return UNCOMPILED if UNCOMPILED in hashes or not hashes else "+".join(hashes)
