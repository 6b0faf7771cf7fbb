"""Operators as PaddlePaddle 3 runs them."""

from typing import Any

import numpy as np

from restride import ops
from restride._support.errors import ShapeError
from restride.dialects._arguments import equally_long, vector
from restride.frontend.functions import lift
from restride.graph import Extent, Node, dims, require
from restride.ops.indexing import checked_axes, checked_step, extent_of, python_span, slice_spans

__all__ = ["strided_slice"]

_MAX_RANK = 6
_OP = "paddle.strided_slice"


@lift
def strided_slice(x: Node, axes: Any, starts: Any, ends: Any, strides: Any, *, decrease_axis: Any = ()) -> Node:
    """NumPy's slice on each of `axes`, which must not be negative, for an input of at most 6 axes.

    `decrease_axis` is the operator's attribute: those axes must come out with length 1, and are dropped.
    """
    axes, starts = vector(axes, _OP, "axes"), vector(starts, _OP, "starts")
    ends, strides = vector(ends, _OP, "ends"), vector(strides, _OP, "strides")
    equally_long(_OP, axes=axes, starts=starts, ends=ends, strides=strides)
    if x.ndim > _MAX_RANK:
        raise ShapeError(f"{_OP}: the input has {x.ndim} axes, and the limit is {_MAX_RANK}")
    x, axes = _natural_axes(x, axes)
    spans = []
    for axis, start, end, stride in zip(axes, starts, ends, strides):
        x, stride = checked_step(x, stride, axis, _OP)
        spans.append(python_span(extent_of(x, axis), start, end, stride))
    x, dropped = _natural_axes(slice_spans(x, axes, spans), vector(decrease_axis, _OP, "decrease_axis"))
    if not dropped:
        return x
    x = ops.squeeze(x, dropped)
    return x if x.ndim else ops.reshape(x, 1)


def _natural_axes(x: Node, axes: list[Extent]) -> tuple[Node, list[Extent]]:
    natural = dims.both(*[dims.at_least(axis, 0) for axis in axes])
    x = require(x, natural, "{}: axes {} must not be negative", _OP, axes, error=np.exceptions.AxisError)
    return checked_axes(x, axes, _OP)
