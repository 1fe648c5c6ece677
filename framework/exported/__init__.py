"""Runs an exported ONNX file in the place of a PyTorch model, under one of the registered runtimes."""
