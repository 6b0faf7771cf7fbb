"""Cutting windows: a reshape for tiles, stacked slices for a few taps, and otherwise one Gather."""

from collections.abc import Sequence

import numpy as np

from restride.graph import Crops, Extent, Grid, Node, Unfold, dims
from restride.targets.onnx.builder import Value
from restride.targets.onnx.movement import sliced
from restride.targets.onnx.writer import Writer

_MOST_STACKED_TAPS = 8


def is_even(grid: Grid) -> bool:
    """Whether the last window is sure not to be shifted."""
    room = grid.size - grid.span
    return dims.at_least(room, (grid.count - 1) * grid.stride) == 1 or grid.count == room // grid.stride + 1


def is_tiling(grid: Grid) -> bool:
    """Whether each window begins where the one before it ends."""
    return is_even(grid) and grid.span == grid.window and grid.window == grid.stride


def unfold(writer: Writer, node: Unfold) -> Value:
    # `axes` says which axis of the result each axis of `x` is so far.
    x, axes, shape = writer.value(node.x), list(range(node.x.ndim)), list(node.x.shape)
    for grid in filter(is_tiling, node.grids):
        shape[grid.axis] = grid.count * grid.window
        if shape[grid.axis] != grid.size:
            x = sliced(writer, x, grid.axis, 0, shape[grid.axis])
    for tap_axis, grid in enumerate(node.grids, node.x.ndim):
        at = axes.index(grid.axis)
        few = isinstance(grid.window, int) and grid.window <= _MOST_STACKED_TAPS
        stacks = few and is_even(grid) and not is_tiling(grid)
        # Stacked taps go in front of every position, where Concat copies the longest runs.
        place = min(axes.index(other.axis) for other in node.grids) if stacks else at + 1
        shape[at] = grid.count
        shape.insert(place, grid.window)
        axes.insert(place, tap_axis)
        if is_tiling(grid):
            x = writer.reshape(x, shape)
        elif stacks:
            x = writer.op("Unsqueeze", x, writer.constant([place]))
            taps = [
                sliced(writer, x, at + 1, tap * grid.dilation, grid.count, grid.stride) for tap in range(grid.window)
            ]
            x = writer.op("Concat", *taps, axis=place)
        else:
            x = writer.op("Gather", x, grid_cells(writer, grid), axis=at)
    return writer.transpose(x, np.argsort(axes).tolist())


def grid_cells(writer: Writer, grid: Grid) -> Value:
    """The position of each tap of each window, with shape (count, window)."""
    extents = writer.extents
    starts = scaled(writer, extents.iota(grid.count), grid.stride)
    if not is_even(grid):
        starts = writer.op("Min", starts, extents.one(grid.size - grid.span))
    return _spread(writer, starts, scaled(writer, extents.iota(grid.window), grid.dilation))


def crops(writer: Writer, node: Crops) -> Value:
    x, shape = writer.value(node.x), node.x.shape
    axes, window = zip(*sorted(zip(node.axes, node.window), key=lambda pair: pair[0]))
    first, others = axes[0], [axis for axis in range(len(shape)) if axis not in axes]
    order = [*others[:first], *axes, *others[first:]]
    if node.bounds == "index" and window == (1,):
        cells = writer.extents.signed(writer.value(node.operands[1]))  # Gather's own rule
    else:
        cells = table_cells(writer, node.operands[1], node.axes, node.window, shape, node.bounds)
    if len(axes) > 1:
        merged = dims.product(shape[axis] for axis in axes)
        x = writer.reshape(writer.transpose(x, order), [*shape[:first], merged, *[shape[a] for a in others[first:]]])
    labels = [*order[:first], -1, *order[first:]]
    return writer.transpose(writer.op("Gather", x, cells, axis=first), np.argsort(labels).tolist())


def table_cells(
    writer: Writer, table: Node, axes: Sequence[int], window: Sequence[Extent], shape: Sequence[Extent], bounds: str
) -> Value:
    """Each tap's position in `axes` of `shape`, flattened in C order. Its own axes are the row, then `sorted(axes)`."""
    starts = _inside(writer, writer.value(table), [shape[axis] for axis in axes], window, bounds)
    parts = []
    for rank, axis in enumerate(sorted(axes)):
        column = axes.index(axis)
        own = writer.op("Gather", starts, writer.constant(column), axis=1)
        layout = [table.shape[0], *[window[column] if other == rank else 1 for other in range(len(axes))]]
        parts.append(writer.reshape(_spread(writer, own, writer.extents.iota(window[column])), layout))
    return flattened(writer, parts, [shape[axis] for axis in sorted(axes)])


def flattened(writer: Writer, positions: Sequence[Value], sizes: Sequence[Extent]) -> Value:
    """Positions on several axes as one, in C order."""
    flat = positions[0]
    for position, size in zip(positions[1:], sizes[1:]):
        flat = writer.op("Add", scaled(writer, flat, size), position)
    return flat


def scaled(writer: Writer, x: Value, factor: Extent) -> Value:
    return x if factor == 1 else writer.op("Mul", x, writer.extents.one(factor))


def _spread(writer: Writer, starts: Value, taps: Value) -> Value:
    return writer.op("Add", writer.op("Unsqueeze", starts, writer.constant([1])), taps)


def _inside(writer: Writer, starts: Value, sizes: list[Extent], window: Sequence[Extent], bounds: str) -> Value:
    """Starts that keep every window inside, or a failure."""
    op, extents, zero = writer.op, writer.extents, writer.constant(0)
    if bounds == "wrap":
        starts = starts if starts.dtype == np.uint64 else extents.signed(starts)
        periods = writer.builder.cast(extents.vector([dims.maximum(size, 1) for size in sizes]), starts.dtype)
        return extents.signed(op("Mod", starts, periods))
    starts, limits = extents.signed(starts), extents.vector([size - n for size, n in zip(sizes, window)])
    if bounds == "clamp":
        return op("Min", op("Max", starts, zero), limits)
    if bounds == "index":
        starts = op("Where", op("Less", starts, zero), op("Add", starts, extents.vector(sizes)), starts)
    outside = op("Or", op("Less", starts, zero), op("Less", limits, starts))
    message = "take: an index is out of bounds" if bounds == "index" else "crops: a window leaves its axis"
    return op("Add", starts, writer.builder.zero_unless(outside, message))
