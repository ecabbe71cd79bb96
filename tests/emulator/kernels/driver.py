"""Triton's own launch path, with only the compile step replaced."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import code_generator

from .carries import CheckingGenerator
from .kernel import Kernel, compile_kernel


class AbsentGpu:
    """As much of a Triton driver as is needed to specialise and compile kernels."""

    def __init__(self, architecture, launch=None, current_stream=int):
        self.architecture = architecture
        self.launch = launch
        self.current_stream = current_stream

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return self.current_stream()


class CompiledKernel:
    """What `JITFunction.run` keeps in its cache, and calls to launch."""

    function = None
    packed_metadata = None

    def __init__(self, source, target, options, _env_vars=None):
        self.kernel = compile_kernel(source, target, options)
        self.name = self.kernel.name
        self.hash = self.kernel.hash

    def launch_metadata(self, grid, stream, *arguments):
        return None

    def run(self, x, y, z, stream, function, packed_metadata, metadata, enter_hook, exit_hook, *arguments):
        if enter_hook is not None:
            enter_hook(metadata)
        triton.runtime.driver.active.launch(self.kernel, (x, y, z), arguments)
        if exit_hook is not None:
            exit_hook(metadata)


def install(launch, current_stream):
    """From now on Triton compiles for an sm_90 GPU, and each launch calls `launch(kernel, grid, arguments)`.

    Calling this again changes `launch` for the kernels that are already compiled too.
    """
    triton.runtime.driver.set_active(AbsentGpu(90, launch, current_stream))
    triton.compiler.compile = CompiledKernel
    code_generator.CodeGenerator = CheckingGenerator


@contextlib.contextmanager
def launching_at_once(launch=Kernel.run):
    """Within this, kernels take CPU tensors and have finished when their launch returns. It needs no `install`."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentGpu(90, launch)),
        mock.patch.object(triton.compiler, "compile", CompiledKernel),
        mock.patch.object(code_generator, "CodeGenerator", CheckingGenerator),
    ):
        yield
