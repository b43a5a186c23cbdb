"""The model store, its manifest and migrations, and the ONNX Runtime wrapper."""
