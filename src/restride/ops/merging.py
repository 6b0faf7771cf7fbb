"""Putting windows back together: `fold` on a grid, `paste` at run-time positions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import FLOAT64, INT64, Array, DType, accumulator, is_inexact, is_integer, is_number
from restride._support.errors import ShapeError
from restride._support.reductions import REDUCTIONS, is_defined
from restride.graph import Extent, Fold, Node, Paste, Shape, apply, cast, constant, dims, full, movement, require
from restride.ops.arguments import choice, for_each_axis, held, integers, operand, trailing_axes
from restride.ops.arithmetic import clip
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
        windows = require(
            windows, dims.equal(grid.count, found), rule, extent, grid.axis, grid.count, windows.shape, found
        )

    def merge(values: Node, how: str, background: Array) -> Node:
        canvas: Node = Fold((values,), how, background, tuple(item.grid for item in padded))
        for (grid, before, _), extent in zip(padded, sizes):
            canvas = movement.sliced(canvas, grid.axis, before, extent)
        return canvas

    return _reduced(windows, merge, axes, range(ndim, windows.ndim), reduce, weights, fill, "fold")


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

    return _reduced(crops, merge, (0,), [position + 1 for position in axes], reduce, weights, fill, "paste")


def window_weights(name: str, window: Sequence[int]) -> Array:
    """The float64 weights called "gaussian" or "hann", for a window of this shape."""
    if name == "hann":
        profiles = [np.sin(np.pi * (np.arange(n) + 0.5) / n) ** 2 for n in window]
    else:
        profiles = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in window]
    weights = functools.reduce(np.multiply.outer, profiles, np.ones(()))
    return weights if name == "hann" else np.maximum(weights, 1e-3)


def _natural(x: Node, sizes: list[Extent], op: str) -> Node:
    return require(x, dims.both(*[dims.at_least(n, 0) for n in sizes]), "{}: size {} must not be negative", op, sizes)


def _reduced(
    x: Node,
    merge: Merger,
    position_axes: Sequence[int],
    window_axes: Sequence[int],
    reduce: str,
    weights: Any,
    fill: Any,
    op: str,
) -> Node:
    dtype, background = x.dtype, held(fill, x.dtype, op)
    choice(reduce, REDUCTIONS, op, "reduce")
    if not is_defined(reduce, dtype):
        raise TypeError(f"{op}: reduce={reduce!r} is not defined for {dtype}")
    if weights is not None and not (reduce == "mean" or (reduce == "sum" and is_inexact(dtype))):
        raise ValueError(f"{op}: weights need reduce='mean', or a sum of floats, not the {reduce} of {dtype}")
    if reduce == "last":
        return merge(x, reduce, background)
    wide = FLOAT64 if reduce == "mean" and not is_inexact(dtype) else accumulator(dtype)
    real = np.empty(0, wide).real.dtype
    terms, weight = cast(x, wide), None
    if weights is not None:
        weight = _weights(weights, x, window_axes, real, op)
        terms = apply("multiply", terms, movement.broadcast(cast(weight, wide), x.shape))
    if reduce != "mean":
        return cast(merge(terms, reduce, background.astype(wide)), dtype)

    # The divisor is the same along every axis that is not windowed.
    thin = [extent if axis in (*position_axes, *window_axes) else 1 for axis, extent in enumerate(x.shape)]
    divisor = merge(
        full(thin, real, 1) if weight is None else movement.broadcast(weight, thin), "sum", np.zeros((), real)
    )
    total = merge(terms, "sum", np.zeros((), wide))
    divisor = movement.broadcast(divisor, total.shape)
    bare = apply("equal", divisor, full(total.shape, real))
    divisor = apply("where", bare, full(total.shape, real, 1), divisor)
    if is_inexact(dtype):
        mean = apply("divide", total, cast(divisor, wide))
    elif dtype.itemsize == 8 and weight is None:
        mean = _exact_mean(x, merge, divisor)
    else:
        mean = apply("rint", apply("divide", total, divisor))
        if weight is not None and is_integer(dtype):
            mean = clip(mean, *_float_range(dtype))
    return apply("where", bare, full(total.shape, dtype, background), cast(mean, dtype))


def _float_range(dtype: DType) -> tuple[float, float]:
    """The outermost floats that an integer dtype holds. Rounding, or a negative weight, can take a mean past them."""
    limits = np.iinfo(dtype)
    return float(limits.min), float(np.floor(np.nextafter(float(limits.max + 1), 0)))


def _exact_mean(x: Node, merge: Merger, count: Node) -> Node:
    """The rounded mean of 64-bit integers, whose sums fit no dtype: long division in base 2**32."""

    def scaled(high: Node) -> Node:
        return apply("multiply", high, full(high.shape, INT64, 2**32))

    def quotient(numerator: Node, denominator: Node) -> Node:
        return cast(apply("rint", apply("divide", cast(numerator, FLOAT64), denominator)), INT64)

    high = quotient(x, full(x.shape, FLOAT64, 2**32))
    low = apply("subtract", cast(x, INT64), scaled(high))
    high_sum, low_sum = (merge(part, "sum", np.zeros((), INT64)) for part in (high, low))
    high_mean = quotient(high_sum, count)
    carried = scaled(apply("subtract", high_sum, apply("multiply", high_mean, cast(count, INT64))))
    return apply("add", scaled(high_mean), quotient(apply("add", carried, low_sum), count))


def _weights(weights: Any, x: Node, window_axes: Sequence[int], dtype: DType, op: str) -> Node:
    """Weights with the rank of `x`, and extent 1 on every axis but the window's."""
    window: Shape = tuple(x.shape[axis] for axis in window_axes)
    if isinstance(weights, str):
        if not dims.is_known(*window):
            raise ShapeError(f"{op}: weights={weights!r} needs a window of known shape, not {window}")
        name = choice(weights, ("gaussian", "hann"), op, "weights")
        weights = constant(window_weights(name, window), dtype)  # type: ignore[arg-type]
    node = operand(weights)
    if not is_number(node.dtype) or node.dtype.kind == "c":
        raise TypeError(f"{op}: weights must be real numbers, not {node.dtype}")
    same = dims.both(int(node.ndim == len(window)), *map(dims.equal, node.shape, window))
    node = require(node, same, "{}: weights have shape {}, and must have the window's shape {}", op, node.shape, window)
    node = movement.transpose(cast(node, dtype), sorted(range(node.ndim), key=window_axes.__getitem__))
    return movement.reshape(node, [extent if axis in window_axes else 1 for axis, extent in enumerate(x.shape)])
