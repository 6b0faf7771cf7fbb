"""Reads at positions that are known only at run time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import INT64
from restride._support.errors import ShapeError
from restride.graph import Crops, Extent, Iota, Node, apply, cast, dims, full, movement, require
from restride.ops.arguments import choice, for_each_axis, index_operand, integers, one_axis, trailing_axes
from restride.ops.arithmetic import clip
from restride.ops.shaping import moveaxis, reshape

_FAR = 2**62  # beyond any axis, with room left to add a window's extent
_TAKE_BOUNDS = {"raise": "index", "wrap": "wrap", "clip": "clamp"}


def take(x: Node, indices: Any, axis: Any = None, *, mode: str = "raise") -> Node:
    """Elements at `indices` along an axis; from the flattened array where `axis` is None."""
    bounds = _TAKE_BOUNDS[choice(mode, list(_TAKE_BOUNDS), "take", "mode")]
    if axis is None or x.ndim == 0:
        x, axis = reshape(x, -1), 0 if axis is None else axis
    position, table = one_axis(axis, x.ndim, "take"), index_operand(indices, "take", "indices")
    count = dims.product(table.shape)
    fed = dims.either(dims.less(0, x.shape[position]), dims.equal(count, 0))
    x = require(x, fed, "take: axis {} is empty, so it has no element to take", position, error=IndexError)
    rows = Crops((x, movement.reshape(table, (count, 1))), (position,), (1,), bounds)
    shape = x.shape[:position] + table.shape + x.shape[position + 1 :]
    return movement.reshape(moveaxis(rows, 0, position), shape)


def crops(x: Node, starts: Any, size: Any, *, axis: Any = None, bounds: str = "raise", batched: bool = False) -> Node:
    """Windows of extent `size` at chosen positions. `starts` has shape `(..., len(size))`.

    `bounds` says what a window that leaves `x` does: `raise` an IndexError, `clamp` inside, or `pad` with
    zeros. With `batched=True`, crop `i` comes from `x[i]`, and `axis` still counts the batch axis.
    """
    choice(bounds, ("raise", "clamp", "pad"), "crops", "bounds")
    window = integers(size, "crops", "size")
    axes = trailing_axes(axis, len(window), x.ndim, "crops")
    window = for_each_axis(window, len(axes), "crops", "size")
    x = require(x, dims.both(*[dims.at_least(n, 0) for n in window]), "crops: size {} must not be negative", window)
    table, leading = start_table(starts, len(axes), "crops")
    if bounds == "pad":
        for position, extent in zip(axes, window):
            x = movement.zero_pad(x, position, extent, extent)
        table, bounds = shifted_into_margin(table, window), "clamp"
    for position, extent in zip(axes, window):
        rule = "crops: a window of {} does not fit axis {} of extent {}; bounds='pad' would extend it"
        fits, error = dims.at_least(x.shape[position], extent), IndexError if bounds == "raise" else ShapeError
        x = require(x, fits, rule, extent, position, x.shape[position], error=error)
    if not batched:
        result = Crops((x, table), axes, tuple(window), bounds)
        return movement.reshape(result, leading + result.shape[1:])
    if 0 in axes or not leading or x.ndim == 0:
        raise ShapeError(
            f"crops: with batched=True, axis 0 of x {x.shape} and of starts is the batch, and is not cropped"
        )
    rule = "crops: with batched=True, starts has {} rows but x has {}"
    x = require(x, dims.equal(leading[0], x.shape[0]), rule, leading[0], x.shape[0])
    sample = movement.broadcast(
        movement.reshape(Iota((), leading[0]), (leading[0], *[1] * len(leading))), (*leading, 1)
    )
    table = movement.concat([movement.reshape(sample, (table.shape[0], 1)), _as_int64(table)], 1)
    result = Crops((x, table), (0, *axes), (1, *window), bounds)
    return movement.reshape(result, leading + result.shape[2:])


def start_table(starts: Any, width: int, op: str) -> tuple[Node, tuple[Extent, ...]]:
    """`starts` with one row for each window, and the leading shape that it had."""
    table = index_operand(starts, op, "starts")
    if not width:
        raise ShapeError(f"{op}: size must have at least one entry")
    wide = dims.equal(table.shape[-1], width) if table.ndim else 0
    table = require(table, wide, "{}: starts has shape {}, and its last extent must be {}", op, table.shape, width)
    leading = table.shape[:-1]
    return movement.reshape(table, (dims.product(leading), width)), leading


def shifted_into_margin(table: Node, window: Sequence[Extent]) -> Node:
    """Starts on axes that have gained one window's extent in front."""
    table = _as_int64(table)
    margins = movement.concat([_as_node(extent) for extent in window], 0)
    return apply("add", table, movement.broadcast(margins, table.shape))


def _as_int64(table: Node) -> Node:
    return cast(clip(table, -_FAR, _FAR) if table.dtype.itemsize == 8 else table, INT64)


def _as_node(extent: Extent) -> Node:
    if isinstance(extent, int):
        return full((1,), INT64, np.int64(extent))
    return movement.sliced(Iota((), extent + 1), 0, extent, 1)
