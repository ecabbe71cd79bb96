"""The versions of the libraries that decide how a bundle is built and run."""

import contextlib
from importlib import metadata

LIBRARIES = (
    "dspine-trt",
    "torch",
    "triton",
    "onnx",
    "onnxscript",
    "tensorrt",
    "torch-tensorrt",
    "tensorrt-rtx-cu13-bindings",
    "cuda-bindings",
)


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
