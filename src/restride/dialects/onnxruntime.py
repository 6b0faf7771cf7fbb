"""Operators as ONNX Runtime 1.32 runs them."""

from typing import Any

from restride._support.errors import ShapeError
from restride.dialects._onnx_slice import onnx_slice
from restride.frontend.functions import lift
from restride.graph import Node

__all__ = ["dynamic_slice", "slice"]

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@lift
def slice(data: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Node:
    """The Slice operator. Indices are lists, or int32 or int64 arrays that may be known only at run time.

    Unlike the specification, an end of exactly `2**31 - 1` or `2**63 - 1` with a negative step runs through
    index 0, and a scalar is always refused.
    """
    return _slice(data, starts, ends, axes, steps, "onnxruntime.slice")


@lift
def dynamic_slice(data: Node, starts: Any, ends: Any, axes: Any = None) -> Node:
    """The DynamicSlice operator: `slice` with every step 1."""
    return _slice(data, starts, ends, axes, None, "onnxruntime.dynamic_slice")


def _slice(data: Node, starts: Any, ends: Any, axes: Any, steps: Any, op: str) -> Node:
    if not data.ndim:
        raise ShapeError(f"{op}: the input must have at least one axis, and is a scalar")
    return onnx_slice(data, starts, ends, axes, steps, op, _OPEN_ENDS)
