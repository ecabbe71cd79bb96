"""Put the kernels of `compile_kernels.py` through Triton's front end alone, and print its version and their number.

The front end is what differs most between releases, and it takes a small part of a compilation's time.
"""

import triton
from triton.backends.nvidia.compiler import CUDABackend

from .compile_kernels import compile_for


def stop_after_the_front_end(backend, stages, options, language):
    def empty_binary(module, metadata):
        metadata.update(name=module.get_entry_func_name(), shared=0)
        return b""

    stages["ttir"] = lambda module, metadata: module
    stages["cubin"] = empty_binary


if __name__ == "__main__":
    CUDABackend.add_stages = stop_after_the_front_end
    print(triton.__version__, len(compile_for(90)))
