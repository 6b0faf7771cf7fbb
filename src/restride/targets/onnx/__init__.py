"""From a graph of primitives to an ONNX model."""
