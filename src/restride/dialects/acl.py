"""StridedSlice as the Arm Compute Library defines it. Coordinates and mask bits list the fastest axis first."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from restride._support.dtypes import DType, as_dtype, is_number
from restride._support.errors import ShapeError
from restride.dialects._arguments import not_empty, vector
from restride.frontend.functions import lift
from restride.frontend.tensor import input
from restride.graph import Extent, Node, Shape, dims, movement, require
from restride.ops.indexing import checked_step, from_the_end, span_between

__all__ = ["Status", "strided_slice", "validate"]

_MAX_RANK = 4
_OP = "acl.strided_slice"


@dataclass(frozen=True)
class Status:
    """True with the result's `shape`, fastest axis first, or false with a `reason`."""

    shape: Shape | None = None
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


@lift
def strided_slice(
    x: Node, starts: Any, ends: Any, strides: Any, begin_mask: int = 0, end_mask: int = 0, shrink_mask: int = 0
) -> Node:
    """A slice of a C-order array, whose last axis is entry 0 of the coordinates and bit 0 of the masks.

    Starts are clamped onto an element, and an empty result is refused. The result loses its leading axes of
    extent 1, down to one axis; an axis whose extent is unknown stays.
    """
    if not is_number(x.dtype) or x.dtype.kind == "c":
        raise TypeError(f"{_OP}: the dtype {x.dtype} is unknown to the library")
    starts, ends, strides = vector(starts, _OP, "starts"), vector(ends, _OP, "ends"), vector(strides, _OP, "strides")
    open_starts, open_ends, shrinks = map(operator.index, (begin_mask, end_mask, shrink_mask))
    shape = x.shape[::-1]
    rank = _rank(shape)
    rule = "{}: shape {} has rank {}, and the limit is {}"
    x = require(x, dims.at_least(_MAX_RANK, rank), rule, _OP, shape, rank, _MAX_RANK)
    for name, entries in (("starts", starts), ("ends", ends), ("strides", strides)):
        rule = "{}: {} {} has more entries than the rank {} of shape {}"
        x = require(x, dims.at_least(rank, len(entries)), rule, _OP, name, entries, rank, shape)
    for axis, stride in enumerate(strides):
        x, _ = checked_step(x, stride, axis, _OP)
    x = not_empty(x, _OP)

    kept: dict[int, Extent] = {}
    for axis, extent in enumerate(shape):
        stride = strides[axis] if axis < len(strides) else 1
        first = _first(extent, starts[axis], stride, open_starts >> axis & 1) if axis < len(starts) else 0
        if shrinks >> axis & 1 and axis < max(len(starts), len(ends)):
            x = movement.sliced(x, x.ndim - 1 - axis, first, 1)
            continue
        stop = _stop(extent, ends[axis], stride, open_ends >> axis & 1) if axis < len(ends) else extent
        start, step, kept[axis] = span_between(first, stop, stride)
        rule = "{}: the result is empty, since axis {} runs from {} to {} with stride {}"
        x = require(x, dims.less(0, kept[axis]), rule, _OP, axis, first, stop, stride)
        x = movement.sliced(x, x.ndim - 1 - axis, start, kept[axis], step)
    survives = dims.either(*[dims.less(axis, rank) for axis in kept])
    x = require(x, survives, "{}: the result is empty, since no axis of shape {} is left unshrunk", _OP, shape)
    return movement.reshape(x, _trimmed(list(kept.values()))[::-1])


def validate(
    shape: Sequence[int],
    dtype: Any,
    starts: Any,
    ends: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_mask: int = 0,
    *,
    output_shape: Sequence[int] | None = None,
    output_dtype: Any = None,
) -> Status:
    """Whether `strided_slice` would run, from shapes alone. Shapes list the fastest axis first.

    `output_shape` and `output_dtype` describe a preset output, which must match the result.
    """
    try:
        x = input([operator.index(extent) for extent in shape][::-1], _dtype(dtype), "x")
        result = strided_slice(x, starts, ends, strides, begin_mask, end_mask, shrink_mask)
        if output_shape is not None and _trimmed(output_shape) != result.shape[::-1]:
            raise ShapeError(f"{_OP}: the output has shape {tuple(output_shape)}, and the result {result.shape[::-1]}")
        if output_dtype is not None and _dtype(output_dtype) != result.dtype:
            raise TypeError(f"{_OP}: the output has dtype {_dtype(output_dtype)}, and the result {result.dtype}")
    except (TypeError, ValueError) as refusal:
        return Status(reason=str(refusal))
    return Status(result.shape[::-1])


def _first(extent: Extent, start: Extent, stride: Extent, masked: int) -> Extent:
    if masked:
        return dims.where(dims.less(0, stride), 0, extent - 1)
    return dims.clamp(from_the_end(start, extent), 0, extent - 1)


def _stop(extent: Extent, end: Extent, stride: Extent, masked: int) -> Extent:
    backward = dims.less(stride, 0)
    if masked:
        return dims.where(backward, -1, extent)
    return dims.clamp(from_the_end(end, extent), -backward, extent - backward)


def _rank(shape: Shape) -> Extent:
    """The number of axes once trailing 1s are forgotten."""
    rank: Extent = min(len(shape), 1)
    for axis, extent in enumerate(shape):
        rank = dims.where(dims.equal(extent, 1), rank, axis + 1)
    return rank


def _trimmed(shape: Sequence[Extent]) -> Shape:
    extents = list(shape)
    while len(extents) > 1 and extents[-1] == 1:
        extents.pop()
    return tuple(extents)


def _dtype(value: Any) -> DType:
    try:
        return as_dtype("unknown" if value is None else value)  # NumPy would read None as float64
    except TypeError:
        raise TypeError(f"{_OP}: the dtype {value!r} is unknown to the library") from None
