"""The operators as TensorRT plugins. Importing this package does not import TensorRT."""
