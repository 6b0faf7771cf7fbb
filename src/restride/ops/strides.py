"""Views that are given by their strides."""

from collections.abc import Sequence
from typing import Any

from restride._support.errors import ShapeError
from restride._support.layout import reach
from restride.graph import Grid, Node, Unfold, dims, movement
from restride.ops.arguments import integer, several_axes
from restride.ops.indexing import python_span
from restride.ops.shaping import moveaxis


def strided(x: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    """The elements `offset + sum(index * stride)` of `x` in C order. They may repeat, and must all lie inside."""
    size = dims.product(x.shape)
    x = movement.reshape(x, (size,))
    if 0 in shape:
        return movement.reshape(movement.sliced(x, 0, 0, 0), shape)
    low, high = reach(shape, strides, offset)
    if low < 0 or high >= size:
        raise ShapeError(f"as_strided: shape {shape} with strides {strides} leaves an array of {size} elements")
    # Each axis cuts windows out of the window of the axis before, from the longest stride down.
    moving = sorted((a for a in range(len(shape)) if shape[a] > 1 and strides[a]), key=lambda a: -abs(strides[a]))
    span = high - low + 1
    x = movement.sliced(x, 0, low, span)
    for position, axis in enumerate(moving):
        count, step = shape[axis], abs(strides[axis])
        window = span - (count - 1) * step
        x, span = Unfold((x,), (Grid(position, span, count, window, step, 1),)), window
        if strides[axis] < 0:
            x = movement.sliced(x, position, count - 1, count, -1)
    x = movement.transpose(movement.reshape(x, x.shape[:-1]), sorted(range(len(moving)), key=moving.__getitem__))
    x = movement.reshape(x, [extent if axis in moving else 1 for axis, extent in enumerate(shape)])
    return movement.broadcast(x, shape)


def diagonal(x: Node, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Node:
    """NumPy's function of this name: the diagonal of two axes becomes the last axis."""
    x = moveaxis(x, several_axes((axis1, axis2), x.ndim, "diagonal"), (-2, -1))
    offset, (*others, rows, columns) = integer(offset, "diagonal", "offset"), x.shape
    row, _, height = python_span(rows, dims.maximum(-offset, 0), None, 1)
    column, _, width = python_span(columns, dims.maximum(offset, 0), None, 1)
    flat = movement.reshape(x, (*others, rows * columns))
    return movement.sliced(flat, len(others), row * columns + column, dims.minimum(height, width), columns + 1)
