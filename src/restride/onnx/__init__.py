"""ONNX in and out: run a model as one fused program, or write a chain as a model."""

from restride._support.errors import import_extra

import_extra("onnx", "onnx")

from restride.onnx.exporting import export  # noqa: E402
from restride.onnx.reading.backend import Backend  # noqa: E402

__all__ = ["Backend", "export"]
