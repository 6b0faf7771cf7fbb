"""Slices, and Python's rules for their bounds."""

from typing import Any

import numpy as np

from restride._support.errors import ShapeError
from restride._support.symbolic import is_symbolic
from restride.graph import Dim, Extent, Node, dims, movement, require
from restride.ops.arguments import integers, one_axis, several_axes

Span = tuple[Extent, Extent, Extent]
"""The start, step and count of a slice that lies inside its axis."""


def slice(x: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Node:
    """Python's slice rules on each named axis; by default the first `len(starts)`.

    Each argument is a list, whose entries may be None, or an integer array that is known only at run time.
    """
    starts, ends = integers(starts, "slice", "starts", optional=True), integers(ends, "slice", "ends", optional=True)
    axes = list(range(len(starts))) if axes is None else integers(axes, "slice", "axes", optional=True)
    steps = [1] * len(starts) if steps is None else integers(steps, "slice", "steps", optional=True)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError(f"slice: starts {starts}, ends {ends}, axes {axes} and steps {steps} must be equally long")
    x, axes = checked_axes(x, [position if axis is None else axis for position, axis in enumerate(axes)], "slice")
    spans = []
    for axis, start, end, step in zip(axes, starts, ends, steps):
        x, step = checked_step(x, step, axis, "slice")
        spans.append(python_span(extent_of(x, axis), start, end, step))
    return slice_spans(x, axes, spans)


def flip(x: Node, axis: Any = None) -> Node:
    """Reversed along the named axes; by default along all."""
    for position in range(x.ndim) if axis is None else several_axes(axis, x.ndim, "flip"):
        x = movement.sliced(x, position, x.shape[position] - 1, x.shape[position], -1)
    return x


def checked_axes(x: Node, axes: list[Extent], op: str) -> tuple[Node, list[Extent]]:
    """Distinct axes of `x`, counted from 0. They may be unknown, and are then checked at run time."""
    wrapped: list[Extent] = []
    for axis in axes:
        if isinstance(axis, Dim):
            inside = dims.both(dims.at_least(axis, -x.ndim), dims.less(axis, x.ndim))
            rule = "{}: axis {} is out of bounds for array of dimension {}"
            x = require(x, inside, rule, op, axis, x.ndim, error=np.exceptions.AxisError)
            wrapped.append(axis % max(x.ndim, 1))
        else:
            wrapped.append(one_axis(axis, x.ndim, op))
    clashes = [dims.equal(a, b) for position, a in enumerate(wrapped) for b in wrapped[:position]]
    return require(x, 1 - dims.either(*clashes), "{}: axes {} name an axis twice", op, axes), wrapped


def extent_of(x: Node, axis: Extent) -> Extent:
    """The extent of an axis that may be unknown."""
    extent: Extent = 0
    for position, candidate in enumerate(x.shape):
        extent = dims.where(dims.equal(axis, position), candidate, extent)
    return extent


def slice_spans(x: Node, axes: list[Extent], spans: list[Span]) -> Node:
    for position in range(x.ndim):
        chosen: Span = (0, 1, x.shape[position])
        for axis, span in zip(axes, spans):
            named = dims.equal(axis, position)
            start, step, count = (dims.where(named, new, old) for new, old in zip(span, chosen))
            chosen = start, step, count
        x = movement.sliced(x, position, chosen[0], chosen[2], chosen[1])
    return x


def python_span(extent: Extent, start: Extent | None, end: Extent | None, step: Extent) -> Span:
    """What `start:end:step` selects, for a step that is not 0."""
    if isinstance(step, Dim):
        forward = _forward_span(extent, start, end, dims.maximum(step, 1))
        backward = _backward_span(extent, start, end, dims.maximum(-step, 1))
        first, _, count = (dims.where(dims.less(0, step), a, b) for a, b in zip(forward, backward))
    else:
        first, _, count = (_forward_span if step > 0 else _backward_span)(extent, start, end, abs(step))
    return first, step, count


def span_between(first: Extent, stop: Extent, step: Extent) -> Span:
    """`range(first, stop, step)`, for bounds that a framework has clamped in its own way."""
    distance = dims.where(dims.less(0, step), stop - first, first - stop)
    return first, step, dims.ceil_div(dims.maximum(distance, 0), dims.maximum(dims.maximum(step, -step), 1))


def from_the_end(index: Extent, extent: Extent) -> Extent:
    """`index`, plus `extent` if it is negative."""
    return dims.where(dims.less(index, 0), index + extent, index)


def _forward_span(extent: Extent, start: Extent | None, end: Extent | None, step: Extent) -> Span:
    first = 0 if start is None else dims.where(dims.less(start, 0), extent - dims.minimum(extent, -start), start)
    stop = extent if end is None else dims.where(dims.less(end, 0), end + extent, dims.minimum(end, extent))
    length = extent if not is_symbolic(first) and (first, stop) == (0, extent) else dims.maximum(stop - first, 0)
    return first, step, dims.ceil_div(length, step)


def _backward_span(extent: Extent, start: Extent | None, end: Extent | None, step: Extent) -> Span:
    # Position p is position -1 - p of the reversed axis, for either sign of p.
    start, end = (None if p is None else -1 - p for p in (start, end))
    first, _, count = _forward_span(extent, start, end, step)
    return extent - 1 - first, -step, count


def checked_step(x: Node, step: Extent | None, axis: Extent, op: str) -> tuple[Node, Extent]:
    step = 1 if step is None else step
    return require(x, 1 - dims.equal(step, 0), "{}: the step on axis {} must not be 0", op, axis), step
