"""From an ONNX model to a fused function of the public operations."""
