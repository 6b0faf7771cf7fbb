"""Padding, as a join of an array with pieces of itself or of a constant."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.errors import ShapeError
from restride.graph import Extent, Node, dims, movement, require
from restride.graph.movement import sliced, with_extent
from restride.ops.arguments import choice, fill_operand, for_each_axis, known, nested, several_axes
from restride.ops.joining import repeated

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(x: Node, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Node:
    """A border of any width around an array. A negative width crops first.

    `pad_width` is as in NumPy, or `{axis: (before, after)}`. `mode` is constant, edge, reflect, symmetric or
    wrap, or one of them for each axis. A constant that the dtype cannot hold is an error.
    """
    modes = modes_for(mode, x.ndim, "pad")
    widths = widths_for(pad_width, x.ndim)
    values = _constants(constant_values, x) if "constant" in modes else [(None, None)] * x.ndim
    for axis, (before, after) in enumerate(widths):
        x = _crop(x, axis, dims.maximum(-before, 0), dims.maximum(-after, 0))
    for axis, (before, after) in enumerate(widths):
        x = pad_axis(x, axis, (dims.maximum(before, 0), dims.maximum(after, 0)), modes[axis], values[axis], "pad")
    return x


def modes_for(mode: Any, count: int, op: str) -> list[str]:
    names = list(mode) if isinstance(mode, tuple | list) else [mode]
    return for_each_axis([choice(name, MODES, op, "mode") for name in names], count, op, "mode")


def pad_axis(x: Node, axis: int, widths: Sequence[Extent], mode: str, values: Sequence[Any], op: str) -> Node:
    """One axis padded by widths that are not negative. `values` are 0-d nodes, for the constant mode."""
    before, after = widths
    if mode != "constant":
        fed = dims.either(dims.less(0, x.shape[axis]), dims.equal(before + after, 0))
        x = require(x, fed, "{}: axis {} is empty, so mode {!r} has nothing to extend it with", op, axis, mode)

    def border(width: Extent, value: Node, *, leading: bool) -> Node:
        if mode == "constant":
            return movement.broadcast(value, with_extent(x.shape, axis, width))
        return _extension(x, axis, width, mode, leading=leading)

    head = [] if before == 0 else [border(before, values[0], leading=True)]
    tail = [] if after == 0 else [border(after, values[1], leading=False)]
    return movement.concat([*head, x, *tail], axis)


def _extension(x: Node, axis: int, width: Extent, mode: str, *, leading: bool) -> Node:
    """The `width` cells that continue an axis on one side."""
    extent = x.shape[axis]
    if mode == "edge":
        border = sliced(x, axis, 0 if leading else extent - 1, dims.minimum(extent, 1))
        return movement.broadcast(border, with_extent(x.shape, axis, width))
    skipped = int(mode == "reflect")
    if dims.at_least(extent - skipped, width) == 1:
        if mode == "wrap":
            return sliced(x, axis, extent - width if leading else 0, width)
        return sliced(x, axis, width - 1 + skipped if leading else extent - 1 - skipped, width, -1)
    # Wider than the axis, or of unknown width: cut it out of enough whole periods.
    period = x
    if mode != "wrap":
        mirrored = sliced(x, axis, extent - 1 - skipped, dims.maximum(extent - 2 * skipped, 0), -1)
        period = movement.concat([x, mirrored], axis)
    length = period.shape[axis]
    copies = dims.ceil_div(width + (0 if leading else extent), dims.maximum(length, 1))
    periods = repeated(period, axis, copies, whole=True)
    return sliced(periods, axis, length * copies - width if leading else extent, width)


def _crop(x: Node, axis: int, before: Extent, after: Extent) -> Node:
    if before == 0 and after == 0:
        return x
    kept = x.shape[axis] - before - after
    rule = "pad: cannot crop {} and {} cells from axis {} of extent {}"
    return sliced(require(x, dims.at_least(kept, 0), rule, before, after, axis, x.shape[axis]), axis, before, kept)


def widths_for(pad_width: Any, ndim: int) -> list[Sequence[Extent]]:
    if not isinstance(pad_width, dict):
        widths = _pairs(nested(pad_width, "pad", "pad_width"), ndim, "pad_width")
    else:
        widths = [(0, 0)] * ndim
        for axis, width in zip(several_axes(list(pad_width), ndim, "pad"), pad_width.values()):
            widths[axis] = _pairs(nested(width, "pad", "pad_width"), 1, "pad_width")[0]
    if any(width is None for pair in widths for width in pair):
        raise TypeError(f"pad: pad_width must hold integers, not {pad_width!r}")
    return widths


def _constants(values: Any, x: Node) -> list[Sequence[Any]]:
    if x.dtype.names and isinstance(values, tuple):
        values = np.array(values, x.dtype)
    pairs = _pairs(_listed(values), x.ndim, "constant_values")
    distinct = {id(value): value for pair in pairs for value in pair}
    nodes = {key: fill_operand(value, x.dtype, "pad") for key, value in distinct.items()}
    return [[nodes[id(value)] for value in pair] for pair in pairs]


def _listed(values: Any) -> Any:
    values = known(values)
    nests = isinstance(values, tuple | list) or (isinstance(values, np.ndarray) and values.ndim)
    return [_listed(value) for value in values] if nests else values


def _pairs(values: Any, ndim: int, name: str) -> list[Sequence[Any]]:
    """Nested lists broadcast to one (before, after) pair for each axis."""
    rows = values if isinstance(values, list) else [values]
    if not rows and not ndim:
        return []
    if not any(isinstance(row, list) for row in rows):
        rows = [rows]
    flat = all(isinstance(row, list) and len(row) in (1, 2) and list not in map(type, row) for row in rows)
    if not flat or len(rows) not in (1, ndim):
        raise ShapeError(f"pad: {name} {values} must be one value, one pair, or a pair for each of the {ndim} axes")
    return [(row[0], row[-1]) for row in (rows if len(rows) == ndim else rows * ndim)]
