"""Each framework's own signature, clamping and refusals. No module here imports the framework that it describes."""

from restride.dialects import acl, megengine, mnn, onnx, onnxruntime, opencv, paddle, pillow, tensorflow, torch

__all__ = ["acl", "megengine", "mnn", "onnx", "onnxruntime", "opencv", "paddle", "pillow", "tensorflow", "torch"]
