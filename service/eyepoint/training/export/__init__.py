"""Converts trained PyTorch modules to ONNX, and ONNX weights back to PyTorch."""
