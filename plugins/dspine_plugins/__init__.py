"""Operators. Each has a PyTorch reference and a Triton kernel; those inside an engine are TensorRT plugins too."""
