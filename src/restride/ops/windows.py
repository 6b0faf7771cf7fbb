"""Sliding windows, and the grid that `unfold` and `fold` share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._support.errors import ShapeError
from restride.graph import Extent, Grid, Node, Unfold, dims, movement, require
from restride.ops.arguments import choice, fill_operand, for_each_axis, integers, nested, several_axes, trailing_axes
from restride.ops.padding import modes_for, pad_axis


class PaddedGrid(NamedTuple):
    """A grid, and the padding that it includes on each side."""

    grid: Grid
    before: Extent
    after: Extent


def unfold(
    x: Node,
    window: Any,
    stride: Any = 1,
    *,
    dilation: Any = 1,
    padding: Any = 0,
    axis: Any = None,
    edge: str = "drop",
    mode: Any = "constant",
    fill: Any = 0,
) -> Node:
    """Sliding windows over any number of axes. Window positions stay in place, and window axes go last.

    `padding` is an int, or has an int or `(before, after)` for each windowed axis; `mode` and `fill` say what
    it holds. `edge` handles a remainder: `drop` it, `pad` the end until windows cover it, or `shift` one more
    window inward. `pad` adds no window that would start past the end of the data.
    """
    windows = integers(window, "unfold", "window")
    axes = trailing_axes(axis, len(windows), x.ndim, "unfold")
    windows, sizes = for_each_axis(windows, len(axes), "unfold", "window"), [x.shape[position] for position in axes]
    modes = modes_for(mode, len(axes), "unfold")
    value = fill_operand(fill, x.dtype, "unfold") if "constant" in modes else None
    x, grids = lay_grids(x, axes, sizes, windows, stride, dilation, padding, edge, "unfold")
    for (grid, before, after), name in zip(grids, modes):
        x = pad_axis(x, grid.axis, (before, after), name, (value, value), "unfold")
    return Unfold((x,), tuple(padded.grid for padded in grids))


def sliding_window_view(x: Node, window_shape: Any, axis: Any = None) -> Node:
    """NumPy's function of this name: an axis may be named twice, and a window may be empty."""
    op = "sliding_window_view"
    windows = integers(window_shape, op, "window_shape")
    axes = tuple(range(x.ndim)) if axis is None else several_axes(axis, x.ndim, op, repeats=True)
    if len(windows) != len(axes):
        raise ShapeError(f"{op}: window_shape {windows} must have one entry for each of the axes {axes}")
    if len(set(axes)) != len(axes):
        for position, window in zip(axes, windows):
            x = sliding_window_view(x, window, position)
        return x
    # Empty windows are windows of one cell, on an axis that is one longer, with that cell cut off again.
    for position, window in zip(axes, windows):
        x = movement.zero_pad(x, position, 0, dims.equal(window, 0))
    filled = [window + dims.equal(window, 0) for window in windows]
    x, grids = lay_grids(x, axes, [x.shape[position] for position in axes], filled, 1, 1, 0, "drop", op)
    result: Node = Unfold((x,), tuple(padded.grid for padded in grids))
    for position, window in enumerate(windows, x.ndim):
        result = movement.sliced(result, position, 0, window)
    return result


def lay_grids(
    x: Node,
    axes: Sequence[int],
    sizes: Sequence[Extent],
    windows: Sequence[Extent],
    stride: Any,
    dilation: Any,
    padding: Any,
    edge: str,
    op: str,
) -> tuple[Node, list[PaddedGrid]]:
    """The grid on each axis, and `x` under the rules that those grids need."""
    choice(edge, ("drop", "pad", "shift"), op, "edge")
    strides = for_each_axis(integers(stride, op, "stride"), len(axes), op, "stride")
    dilations = for_each_axis(integers(dilation, op, "dilation"), len(axes), op, "dilation")
    grids = []
    for axis, size, window, step, gap, (before, after) in zip(
        axes, sizes, windows, strides, dilations, _paddings(padding, len(axes), op)
    ):
        for name, value, least in (
            ("window", window, 1),
            ("stride", step, 1),
            ("dilation", gap, 1),
            ("padding", dims.minimum(before, after), 0),
        ):
            rule = "{}: the {} on axis {} must be at least {}, not {}"
            x = require(x, dims.at_least(value, least), rule, op, name, axis, least, value)
        step, span, padded = dims.maximum(step, 1), (window - 1) * gap + 1, size + before + after
        if edge == "pad":
            room = dims.maximum(padded - span, 0)
            count = dims.ceil_div(room, step) + 1
            added = (count - 1) * step + span - padded
            if dims.at_least(span, after + step) != 1:  # the added window may hold no data
                count = dims.clamp(dims.ceil_div(before + size, step), room // step + 1, count)
                added = dims.maximum((count - 1) * step + span - padded, 0)
            padded, after = padded + added, after + added
        else:
            rule = "{}: a window that spans {} does not fit axis {} of padded extent {}; edge='pad' would extend it"
            x = require(x, dims.at_least(padded, span), rule, op, span, axis, padded)
            count = ((padded - span) // step if edge == "drop" else dims.ceil_div(padded - span, step)) + 1
        grids.append(PaddedGrid(Grid(axis, padded, count, window, step, gap), before, after))
    return x, grids


def _paddings(padding: Any, count: int, op: str) -> list[Sequence[Extent]]:
    entries = nested(padding, op, "padding")
    if not isinstance(entries, list):
        entries = [entries] * count
    pairs = [integers(entry if isinstance(entry, list) else [entry, entry], op, "padding") for entry in entries]
    if len(pairs) != count or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(f"{op}: padding {entries} must have an int or (before, after) for each of the {count} axes")
    return list(pairs)
