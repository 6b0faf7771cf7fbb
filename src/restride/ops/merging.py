"""Putting windows back together: `fold` on a grid, `paste` at run-time positions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.errors import ShapeError
from restride.graph import Extent, Fold, Grid, Node, Paste, Shape, cast, constant, dims, full, movement, require
from restride.ops import headroom
from restride.ops.arguments import choice, for_each_axis, held, integers, operand, trailing_axes
from restride.ops.blending import NAMED_WEIGHTS, Blend, check_weight_dtype, window_weights
from restride.ops.gather import shifted_into_margin, start_table
from restride.ops.windows import lay_grids

Merger = Callable[[Node, str, Array], Node]
"""Merges windows by a reduction, with a fill for the cells that none covers."""


def fold(
    windows: Node,
    size: Any,
    stride: Any = 1,
    *,
    dilation: Any = 1,
    padding: Any = 0,
    axis: Any = None,
    edge: str = "drop",
    reduce: str = "sum",
    weights: Any = None,
    fill: Any = 0,
) -> Node:
    """Merge windows laid out as `unfold` gives them into an array with extents `size` on `axis`.

    `reduce` is sum, mean, max, min or last. `weights`, for sum and mean, is an array of the window's shape,
    "gaussian" or "hann". Padding is discarded, and cells that no window covers get `fill`.
    """
    sizes = integers(size, "fold", "size")
    count = len(sizes) if axis is None else len(integers(axis, "fold", "axis"))
    ndim = windows.ndim - count
    if ndim < count:
        raise ShapeError(f"fold: windows over {count} axes need at least {2 * count} axes, not shape {windows.shape}")
    axes, sizes = trailing_axes(axis, count, ndim, "fold"), for_each_axis(sizes, count, "fold", "size")
    windows = _natural(windows, sizes, "fold")
    windows, padded = lay_grids(windows, axes, sizes, windows.shape[ndim:], stride, dilation, padding, edge, "fold")
    for (grid, _, _), extent in zip(padded, sizes):
        rule = "fold: size {} on axis {} gives {} windows, but the input of shape {} has {}"
        found = windows.shape[grid.axis]
        fits = dims.equal(grid.count, found)
        windows = require(windows, fits, rule, extent, grid.axis, grid.count, windows.shape, found)

    def merge(values: Node, how: str, background: Array) -> Node:
        canvas: Node = Fold((values,), how, background, tuple(item.grid for item in padded))
        for (grid, before, _), extent in zip(padded, sizes):
            canvas = movement.sliced(canvas, grid.axis, before, extent)
        return canvas

    depth = dims.product(_depth(item.grid, edge) for item in padded)
    return _reduced(windows, merge, depth, axes, range(ndim, windows.ndim), reduce, weights, fill, "fold")


def paste(
    crops: Node, starts: Any, size: Any, *, axis: Any = None, reduce: str = "sum", weights: Any = None, fill: Any = 0
) -> Node:
    """Merge windows laid out as `crops` gives them into one canvas with extents `size` on `axis`.

    `reduce`, `weights` and `fill` are as in `fold`. Cells outside the canvas are discarded.
    """
    sizes = integers(size, "paste", "size")
    count = len(sizes) if axis is None else len(integers(axis, "paste", "axis"))
    table, leading = start_table(starts, count, "paste")
    same = dims.both(int(crops.ndim >= len(leading)), *map(dims.equal, crops.shape, leading))
    crops = require(crops, same, "paste: crops of shape {} must begin with the {} of starts", crops.shape, leading)
    crops = movement.reshape(crops, (table.shape[0], *crops.shape[len(leading) :]))
    axes, sizes = trailing_axes(axis, count, crops.ndim - 1, "paste"), for_each_axis(sizes, count, "paste", "size")
    crops = _natural(crops, sizes, "paste")
    window = [crops.shape[position + 1] for position in axes]
    # A margin of one window takes whatever falls outside, and the planner never computes it.
    table, widened = shifted_into_margin(table, window), tuple(n + 2 * margin for n, margin in zip(sizes, window))

    def merge(values: Node, how: str, background: Array) -> Node:
        canvas: Node = Paste((values, table), how, background, axes, widened, "clamp")
        for position, margin, extent in zip(axes, window, sizes):
            canvas = movement.sliced(canvas, position, margin, extent)
        return canvas

    window_axes = [position + 1 for position in axes]
    return _reduced(crops, merge, table.shape[0], (0,), window_axes, reduce, weights, fill, "paste")


def _depth(grid: Grid, edge: str) -> Extent:
    """No cell lies in more windows than this."""
    return dims.minimum(grid.window, dims.ceil_div(grid.span, grid.stride)) + (edge == "shift")


def _natural(x: Node, sizes: list[Extent], op: str) -> Node:
    return require(x, dims.both(*[dims.at_least(n, 0) for n in sizes]), "{}: size {} must not be negative", op, sizes)


def _reduced(
    x: Node,
    merge: Merger,
    depth: Extent,
    position_axes: Sequence[int],
    window_axes: Sequence[int],
    reduce: str,
    weights: Any,
    fill: Any,
    op: str,
) -> Node:
    background, blend = held(fill, x.dtype, op), Blend(x.dtype, reduce, weights is not None)
    blend.check(op)
    weight = None if weights is None else _weights(weights, x, window_axes, blend.weight_dtype, op)
    if reduce != "mean":
        (total,) = blend.totals
        return cast(merge(total.term(x, weight), reduce, background.astype(total.dtype, copy=False)), x.dtype)

    if blend.may_overflow and weight is not None:
        weight = headroom.scaled_node(weight, depth, are_small=isinstance(weights, str))
    elif blend.may_overflow and depth != 1:
        weight = headroom.share_node(depth, x.ndim, blend.weight_dtype)

    # The divisor is the same along every axis that is not windowed.
    thin = [extent if axis in (*position_axes, *window_axes) else 1 for axis, extent in enumerate(x.shape)]
    shares = full(thin, blend.weight_dtype, 1) if weight is None else movement.broadcast(weight, thin)
    divisor = merge(shares, "sum", np.zeros((), shares.dtype))
    totals = [merge(total.term(x, weight), total.reduce, np.zeros((), total.dtype)) for total in blend.totals]
    return blend.mean(totals, divisor, background)


def _weights(weights: Any, x: Node, window_axes: Sequence[int], dtype: DType, op: str) -> Node:
    """Weights with the rank of `x`, and extent 1 on every axis but the window's."""
    window: Shape = tuple(x.shape[axis] for axis in window_axes)
    if isinstance(weights, str):
        if not dims.is_known(*window):
            raise ShapeError(f"{op}: weights={weights!r} needs a window of known shape, not {window}")
        name = choice(weights, NAMED_WEIGHTS, op, "weights")
        weights = constant(window_weights(name, window), dtype)  # type: ignore[arg-type]
    node = operand(weights)
    check_weight_dtype(node.dtype, op)
    same = dims.both(int(node.ndim == len(window)), *map(dims.equal, node.shape, window))
    node = require(node, same, "{}: weights have shape {}, and must have the window's shape {}", op, node.shape, window)
    node = movement.transpose(cast(node, dtype), sorted(range(node.ndim), key=window_axes.__getitem__))
    return movement.reshape(node, [extent if axis in window_axes else 1 for axis, extent in enumerate(x.shape)])
