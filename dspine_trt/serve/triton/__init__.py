"""The model that Triton Inference Server loads, and a way to start that server."""
