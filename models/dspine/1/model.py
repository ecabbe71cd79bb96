"""Triton loads this class."""

from dspine_trt.serve.triton.model import TritonPythonModel  # noqa: F401
