"""Merging windows: a reshape for tiles, Col2Im for float sums, and otherwise a scatter."""

import numpy as np

from restride._support.dtypes import BOOL, FLOAT32, INT64, DType, accumulator, is_float
from restride.graph import Extent, Fold, Grid, Paste, dims
from restride.targets.onnx.builder import Value, is_text
from restride.targets.onnx.formulas import select
from restride.targets.onnx.movement import padded
from restride.targets.onnx.windows import flattened, grid_cells, is_even, is_tiling, table_cells
from restride.targets.onnx.writer import Writer


def fold(writer: Writer, node: Fold) -> Value:
    if not node.grids:
        return writer.value(node.x)
    taps, grids = zip(*sorted(enumerate(node.grids, node.ndim), key=lambda pair: pair[1].axis))
    axes = [grid.axis for grid in grids]
    if all(map(is_tiling, grids)) and not is_text(node.dtype):
        return _tiles_joined(writer, node, dict(zip(axes, taps)))
    covered = all(map(_covers, grids))
    regular = all(is_even(grid) and dims.is_known(grid.stride, grid.dilation) for grid in grids)
    if regular and node.reduce == "sum" and node.dtype == FLOAT32 and (covered or _fills_with_zero(node)):
        return _in_place(writer, node, _col2im(writer, _rows(writer, node, axes, [*taps, *axes]), grids, node), axes)
    parts = []
    for rank, grid in enumerate(grids):
        layout: list[Extent] = [1] * (2 * len(grids))
        layout[rank], layout[len(grids) + rank] = grid.count, grid.window
        parts.append(writer.reshape(grid_cells(writer, grid), layout))
    cells = flattened(writer, parts, [grid.size for grid in grids])
    return _scattered(writer, node, cells, axes, [*axes, *taps], covered)


def paste(writer: Writer, node: Paste) -> Value:
    axes = sorted(node.axes)
    cells = table_cells(writer, node.operands[1], node.axes, node.window, node.shape, node.bounds)
    return _scattered(writer, node, cells, axes, [0, *[axis + 1 for axis in axes]], covered=False)


def _covers(grid: Grid) -> bool:
    gapless = grid.span == grid.window and dims.at_least(grid.window, grid.stride) == 1
    return gapless and dims.at_least((grid.count - 1) * grid.stride + grid.span, grid.size) == 1


def _fills_with_zero(node: Fold | Paste) -> bool:
    return not any(node.fill.tobytes())


def _tiles_joined(writer: Writer, node: Fold, taps: dict[int, int]) -> Value:
    order = [axis for own in range(node.ndim) for axis in ((own, taps[own]) if own in taps else (own,))]
    shape = [node.x.shape[axis] * (node.x.shape[taps[axis]] if axis in taps else 1) for axis in range(node.ndim)]
    x = writer.reshape(writer.transpose(writer.value(node.x), order), shape)
    for axis in taps:
        if (left := node.shape[axis] - shape[axis]) != 0:
            x = padded(writer, x, node.ndim, axis, (0, left), "constant", writer.constant(node.fill, node.dtype))
    return x


def _row_count(node: Fold | Paste, axes: list[int]) -> Extent:
    return dims.product(extent for axis, extent in enumerate(node.shape) if axis not in axes)


def _rows(writer: Writer, node: Fold | Paste, axes: list[int], inner: list[int]) -> Value:
    """The windows as a matrix: a row for each index of the axes that are not merged, and `inner` along it."""
    order = [*[axis for axis in range(node.x.ndim) if axis not in inner], *inner]
    shape = _row_count(node, axes), dims.product(node.x.shape[axis] for axis in inner)
    return writer.reshape(writer.transpose(writer.value(node.x), order), shape)


def _in_place(writer: Writer, node: Fold | Paste, rows: Value, axes: list[int]) -> Value:
    """Rows of merged cells, back in the node's own layout."""
    order = [*[axis for axis in range(node.ndim) if axis not in axes], *axes]
    return writer.transpose(writer.reshape(rows, [node.shape[axis] for axis in order]), np.argsort(order).tolist())


def _col2im(writer: Writer, rows: Value, grids: tuple[Grid, ...], node: Fold) -> Value:
    batch = _row_count(node, [grid.axis for grid in grids])
    _, sizes, counts, window, strides, dilations = zip(*[Grid(0, 1, 1, 1, 1, 1)] * (len(grids) == 1), *grids)
    columns = writer.reshape(rows, (batch, dims.product(window), dims.product(counts)))
    shapes = map(writer.extents.vector, (sizes, window))
    return writer.op("Col2Im", columns, *shapes, strides=strides, dilations=dilations)


def _scattered(
    writer: Writer, node: Fold | Paste, cells: Value, axes: list[int], inner: list[int], covered: bool
) -> Value:
    """`cells` gives the flat destination of each index of the windows' `inner` axes."""
    op, builder = writer.op, writer.builder
    rows, terms = _row_count(node, axes), dims.product(node.x.shape[axis] for axis in inner)
    size = dims.product(node.shape[axis] for axis in axes)
    values, cells = _rows(writer, node, axes, inner), writer.reshape(cells, (1, terms))
    fill = writer.constant(node.fill, node.dtype)

    # ScatterElements, because ONNX Runtime's ScatterND shares repeated indices among threads.
    def scatter(updates: Value, height: Extent, start: object, reduction: str) -> Value:
        canvas = writer.expand(writer.constant(start, updates.dtype), (height, size))
        indices = cells if height == 1 else writer.expand(cells, (height, 1))
        return op("ScatterElements", canvas, indices, updates, axis=1, reduction=reduction)

    latest = scatter(writer.reshape(writer.extents.iota(terms), (1, terms)), 1, -1, "max")
    if node.reduce == "last":
        choices = op("Concat", values, writer.expand(fill, (rows, 1)), axis=1)  # index -1 picks the fill
        return _in_place(writer, node, op("Gather", choices, latest, axis=1), axes)
    if is_text(node.dtype):
        raise TypeError(f"export: ONNX has no {node.reduce} for the dtype {node.dtype}")
    values = builder.cast(values, accumulator(node.dtype))
    reduction = {"sum": "max" if node.dtype == BOOL else "add"}.get(node.reduce, node.reduce)
    merged = scatter(values, rows, _identity(values.dtype, reduction), reduction)
    if reduction != "add" and is_float(node.dtype):  # the scatter's max and min skip a NaN
        spoiled = scatter(op("IsNaN", values), rows, False, "max")
        merged = select(builder, spoiled, writer.constant(np.nan, values.dtype), merged)
    merged = builder.cast(merged, node.dtype)
    if not covered and not (node.reduce == "sum" and _fills_with_zero(node)):
        merged = select(builder, op("Less", latest, writer.constant(0, INT64)), fill, merged)
    return _in_place(writer, node, merged, axes)


def _identity(dtype: DType, reduction: str) -> object:
    if reduction == "add":
        return 0
    if is_float(dtype):
        return -np.inf if reduction == "max" else np.inf
    return reduction == "min" if dtype == BOOL else getattr(np.iinfo(dtype), "min" if reduction == "max" else "max")
