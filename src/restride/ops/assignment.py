"""Assignment, as a join of the new region with what remains of the old value.

An assignment into a join changes only the parts that it touches. So a loop that fills a canvas builds one shallow
tree of joins, and what it overwrites drops out of the graph.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from restride import graph
from restride._support.dtypes import BOOL
from restride.graph import Concat, Extent, Node, Paste, Shape, Slice, apply, dims, full, movement, require
from restride.graph.movement import with_extent
from restride.ops.arguments import known, operand
from restride.ops.indexing import Span
from restride.ops.selection import Selection, select, with_cells
from restride.ops.shaping import broadcast_for, moveaxis

_WIDEST_JOIN = 64  # a join is built again for each assignment into it, so a wider one nests instead of growing
_FEW_PICKS = 16  # so many known positions are assigned one by one, which needs no scatter


def assign(x: Node, key: Any, value: Any) -> Node:
    """The value of `x` after `x[key] = value`.

    A key may hold one mask whose values are not known, beside slices. `value` must then be the same for all its cells.
    """
    new = graph.cast(operand(value), x.dtype)
    entries = key if isinstance(key, tuple) else (key,)
    masks = [at for at, entry in enumerate(entries) if isinstance(entry, Node) and entry.dtype == BOOL and entry.ndim]
    if len(masks) == 1 and (dims.product(new.shape) == 1 or known(entries[masks[0]]) is entries[masks[0]]):
        masked = _assign_masked(x, entries, masks[0], new)
        if masked is not None:
            return masked
    selection = select(x, key)
    new = _fitted(new, selection.shape)
    if selection.picks:
        new = _scattered(selection, new)
    return updated(selection.x, selection.spans, movement.reshape(new, [count for _, _, count in selection.spans]))


def _fitted(value: Node, shape: Shape) -> Node:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = movement.reshape(value, value.shape[1:])
    return broadcast_for(value, shape, "assignment")


def _assign_masked(x: Node, entries: tuple[Any, ...], at: int, value: Node) -> Node | None:
    """A selection between the old and the new values, or None where the new ones are not broadcast along the mask."""
    mask, before, after = entries[at], entries[:at], entries[at + 1 :]
    if any(isinstance(entry, Node | list | tuple | bool) for entry in (*before, *after)):
        return None
    key = (*before, *[slice(None)] * mask.ndim, *after)
    selection = select(x, key)
    shape = selection.shape
    if any(entry is Ellipsis for entry in before):
        first = len(shape) - mask.ndim - sum(entry is None or isinstance(entry, slice) for entry in after)
    else:
        first = sum(entry is None or isinstance(entry, slice) for entry in before)
    trailing = len(shape) - first - mask.ndim
    if dims.product(value.shape) != 1:
        integers = any(not (entry is None or entry is Ellipsis or isinstance(entry, slice)) for entry in before + after)
        if (integers and first) or any(extent != 1 for extent in value.shape[: max(value.ndim - trailing, 0)]):
            return None
    same = dims.both(*map(dims.equal, mask.shape, shape[first:]))
    mask = require(mask, same, "a boolean mask of shape {} does not match {}", mask.shape, shape, error=IndexError)
    mask = movement.broadcast(movement.reshape(mask, (*shape[first : first + mask.ndim], *[1] * trailing)), shape)
    chosen = apply("where", mask, _fitted(value, shape), movement.reshape(selection.region(), shape))
    return assign(x, key, chosen)


def _scattered(selection: Selection, value: Node) -> Node:
    """The selection's region, with `value` at the picked cells. The last of several values for one cell stays."""
    region, axes, rank = with_cells(selection.region(), selection), tuple(selection.picks), len(selection.picked_shape)
    count = dims.product(selection.picked_shape)
    if count == 0:
        return region
    cell = [1 if axis in axes else extent for axis, extent in enumerate(region.shape)]
    rows = moveaxis(value, range(selection.picks_at, selection.picks_at + rank), range(rank))
    rows = movement.reshape(rows, (count, *cell))
    index = known(selection.picks[axes[0]])
    if len(axes) == 1 and isinstance(index, np.ndarray) and index.size <= _FEW_PICKS:
        for row, position in enumerate(index.reshape(-1).tolist()):
            one = select(region, (*[slice(None)] * axes[0], position))
            region = updated(one.x, one.spans, movement.reshape(movement.sliced(rows, 0, row, 1), cell))
        return region

    def pasted(windows: Node) -> Node:
        size = tuple(region.shape[axis] for axis in axes)
        return Paste((windows, selection.positions()), "last", np.zeros((), windows.dtype), axes, size, "index")

    covered = pasted(full((count, *[1] * region.ndim), BOOL, True))
    return apply("where", movement.broadcast(covered, region.shape), pasted(rows), region)


def updated(x: Node, spans: Sequence[Span], value: Node) -> Node:
    """`x`, with `value` in the region that has one span on each axis."""
    if 0 in value.shape:
        return x
    rising = []
    for axis, (start, step, count) in enumerate(spans):
        if count == 1:
            step = 1
        elif step < 0:
            value, start, step = movement.sliced(value, axis, count - 1, count, -1), start + (count - 1) * step, -step
        rising.append((dims.where(dims.equal(count, 0), 0, start), step, count))
    return _updated(x, rising, value)


def _updated(x: Node, spans: list[Span], value: Node) -> Node:
    partial = [axis for axis, span in enumerate(spans) if span != (0, 1, x.shape[axis])]
    if not partial:
        return value
    if isinstance(x, Concat) and spans[x.axis][1] == 1 and dims.is_known(x.shape[x.axis], *spans[x.axis]):
        return _updated_join(x, spans, value)
    axis = partial[0]
    (start, step, count), extent = spans[axis], x.shape[axis]
    if step == 1:
        length = count
        middle = _updated(_cut(x, axis, start, count), _with_span(spans, axis, (0, 1, count)), value)
    else:
        # In rows of `step` cells, the region is one column.
        column = start % step
        start = start - column
        length = dims.minimum(count * step, extent - start)
        rows = movement.zero_pad(_cut(x, axis, start, length), axis, 0, count * step - length)
        rows = _updated(
            movement.reshape(rows, (*x.shape[:axis], count, step, *x.shape[axis + 1 :])),
            [*spans[:axis], (0, 1, count), (column, 1, 1), *spans[axis + 1 :]],
            movement.reshape(value, (*value.shape[: axis + 1], 1, *value.shape[axis + 1 :])),
        )
        middle = _cut(movement.reshape(rows, with_extent(x.shape, axis, count * step)), axis, 0, length)
    parts = [_cut(x, axis, 0, start), middle, _cut(x, axis, start + length, extent - start - length)]
    return movement.reshape(movement.concat([part for part in parts if part.shape[axis] != 0], axis), x.shape)


def _updated_join(x: Concat, spans: list[Span], value: Node) -> Node:
    axis, edges = x.axis, cast(list[int], x.starts)
    start, _, count = cast(tuple[int, int, int], spans[axis])
    first, stop = bisect_right(edges, start) - 1, bisect_left(edges, start + count)
    changed: list[Node] = []
    for position in range(first, stop):
        low, high = max(start, edges[position]), min(start + count, edges[position + 1])
        inside = _with_span(spans, axis, (low - edges[position], 1, high - low))
        part = _updated(x.operands[position], inside, _cut(value, axis, low - start, high - low))
        splices = isinstance(part, Concat) and part.axis == axis
        changed += part.operands if splices and len(x.operands) + len(part.operands) <= _WIDEST_JOIN else [part]
    return movement.concat([*x.operands[:first], *changed, *x.operands[stop:]], axis)


def _cut(x: Node, axis: int, start: Extent, count: Extent) -> Node:
    """A slice, with no chain of slices behind it."""
    if isinstance(x, Slice) and x.axis == axis and count != x.count:
        return movement.sliced(x.x, axis, x.start + start * x.step, count, x.step)
    return movement.sliced(x, axis, start, count)


def _with_span(spans: list[Span], axis: int, span: Span) -> list[Span]:
    return [*spans[:axis], span, *spans[axis + 1 :]]
