"""Operators as the ONNX specification defines them."""

from typing import Any

from restride.dialects._onnx_slice import onnx_slice
from restride.frontend.functions import lift
from restride.graph import Node

__all__ = ["slice"]


@lift
def slice(data: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Node:
    """The Slice operator. Indices are lists, or int32 or int64 arrays that may be known only at run time.

    It differs from NumPy in one place: with a negative step, a start before the axis selects index 0.
    """
    return onnx_slice(data, starts, ends, axes, steps, "onnx.slice")
