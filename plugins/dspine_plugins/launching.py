"""Launching Triton kernels, or only compiling them. Importing this module does not import Triton."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)


def architecture() -> int:
    """Return the current GPU's compute capability, such as 90 for Hopper."""
    import triton

    driver = triton.runtime.driver.active
    return _architecture(driver, driver.get_current_device())


@cache
def _architecture(driver: Any, device_index: int) -> int:
    return driver.get_current_target().arch


@contextlib.contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Within this context, and on this thread, a launch only compiles its kernel and adds it to the list."""
    kernels: list[Any] = []
    token = _compiled.set(kernels)
    try:
        yield kernels
    finally:
        _compiled.reset(token)


class Launchable:
    """Decorates a `triton.jit` function that the host launches, so that `compile_only` applies to it.

    The function's last parameter is `PDL`, which it passes to `wait_for_inputs` before it reads or writes any memory.
    """

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernels = _compiled.get()
        pdl = architecture() >= 90
        # The compiler would fuse multiply-adds differently in each specialisation, and so break batch invariance.
        options |= {"PDL": pdl, "launch_pdl": pdl, "enable_fp_fusion": False}
        kernel = self.function.run(*arguments, grid=grid, warmup=kernels is not None, **options)
        if kernels is not None:
            kernels.append(kernel)
