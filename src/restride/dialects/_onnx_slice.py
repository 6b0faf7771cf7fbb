"""ONNX's Slice, which the specification and ONNX Runtime read alike except for the largest ends."""

from collections.abc import Sequence
from typing import Any

from restride.dialects._arguments import equally_long, vector
from restride.graph import Extent, Node, dims
from restride.ops.indexing import (
    Span,
    checked_axes,
    checked_step,
    extent_of,
    from_the_end,
    python_span,
    slice_spans,
    span_between,
)


def onnx_slice(x: Node, starts: Any, ends: Any, axes: Any, steps: Any, op: str, open_ends: Sequence[int] = ()) -> Node:
    """An end among `open_ends` runs to the edge of the axis in the direction of travel."""
    starts, ends = _indices(starts, op, "starts"), _indices(ends, op, "ends")
    axes = list(range(len(starts))) if axes is None else _indices(axes, op, "axes")
    steps = [1] * len(starts) if steps is None else _indices(steps, op, "steps")
    equally_long(op, starts=starts, ends=ends, axes=axes, steps=steps)
    x, axes = checked_axes(x, axes, op)
    spans = []
    for axis, start, end, step in zip(axes, starts, ends, steps):
        x, step = checked_step(x, step, axis, op)
        is_open = dims.either(*[dims.equal(end, limit) for limit in open_ends])
        spans.append(_span(extent_of(x, axis), start, end, step, is_open))
    return slice_spans(x, axes, spans)


def _span(extent: Extent, start: Extent, end: Extent, step: Extent, is_open: Extent) -> Span:
    forward = dims.less(0, step)
    if forward == 1:  # known to be; a step that is read at run time takes the general rule below
        return python_span(extent, start, dims.where(is_open, extent, end), step)
    # Going backward, a start before the axis is clamped onto index 0, where Python selects nothing.
    last, lowest_stop = extent - 1 + forward, forward - 1
    stop = dims.clamp(from_the_end(end, extent), lowest_stop, last)
    stop = dims.where(is_open, dims.where(forward, extent, -1), stop)
    return span_between(dims.clamp(from_the_end(start, extent), 0, last), stop, step)


def _indices(value: Any, op: str, name: str) -> list[Extent]:
    if isinstance(value, Node) and value.dtype.name not in ("int32", "int64"):
        raise TypeError(f"{op}: {name} must be int32 or int64, not {value.dtype}")
    return vector(value, op, name)
