"""Triton kernels, built by Triton's compiler and run on the CPU in NumPy.

Triton's own interpreter runs a kernel's Python, so it cannot show what the compiler makes of it. This package runs the
compiler's output instead: the Triton IR, before it is laid out on threads. It checks every access against the bounds of
its tensor, finds races between programs, and poisons what a masked load leaves undefined.

It does not model threads, shared memory, or the GPU's approximate `exp`, `log` and division.

    driver      puts the executor behind Triton's own launch path
    kernel      compiles a kernel, and runs its grid
    carries     finds loop variables that the compiler loses
    parsing     reads the IR's text
    blocks      turns the IR into Python functions
    operations  the IR's arithmetic, in NumPy
    sums        the order of floating-point sums
    control     branches and loops that programs take differently
    memory      loads, stores and bounds
    races       conflicts between programs
"""

from .driver import AbsentGpu, install, launching_at_once
from .kernel import Kernel, compile_kernel

__all__ = ["AbsentGpu", "Kernel", "compile_kernel", "install", "launching_at_once"]
