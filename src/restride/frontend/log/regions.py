"""A view that is given by an offset and strides, as slices of its memory's node. Strides and offsets count elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from restride import ops
from restride._support.layout import dense_strides
from restride.frontend.log.operations import Layout
from restride.graph import Node, Reshape, movement
from restride.ops.assignment import updated

_MOST_CELLS = 1 << 20


class View(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Box(NamedTuple):
    """A start, a step and a count for each axis of `grid`. The view's axes that move lie along `axes`."""

    grid: tuple[int, ...]
    spans: list[tuple[int, int, int]]
    axes: list[int]


def read(whole: Node, view: View, box: Box | None) -> Node:
    """`whole` has the cells of the box's grid, in any shape."""
    if box is None:
        return ops.strided(whole, view.shape, view.strides, view.offset)
    node = _in_shape(whole, box.grid)
    for axis, (start, step, count) in enumerate(box.spans):
        node = movement.sliced(node, axis, start, count, step)
    node = movement.transpose(node, [*box.axes, *[axis for axis in range(node.ndim) if axis not in box.axes]])
    node = movement.reshape(node, [extent if stride else 1 for extent, stride in zip(view.shape, view.strides)])
    return movement.broadcast(node, view.shape)


def in_box(value: Node, box: Box) -> Node:
    """A view's values, with the axes of its box."""
    value = movement.reshape(value, [box.spans[axis][2] for axis in box.axes])
    value = movement.transpose(value, sorted(range(value.ndim), key=box.axes.__getitem__))
    return movement.reshape(value, [count for *_, count in box.spans])


def written(whole: Node, box: Box, value: Node) -> Node:
    """The memory's contents, once the box holds `value`."""
    return updated(_in_shape(whole, box.grid), box.spans, value)


def are_apart(a: Box, b: Box) -> bool:
    """True only where two boxes surely have no cell in common."""
    return a.grid == b.grid and any(
        max(_ends(x)) < min(_ends(y)) or max(_ends(y)) < min(_ends(x)) or (x[1] == y[1] and (x[0] - y[0]) % x[1])
        for x, y in zip(a.spans, b.spans)
    )


def within(inner: Box, outer: Box) -> Box | None:
    """One box in the cells of another, if that surely holds it."""
    spans = []
    for own, (start, step, count) in zip(inner.spans, outer.spans) if inner.grid == outer.grid else ():
        if own == (start, step, count):
            spans.append((0, 1, count))
        elif step == 1 and start <= min(_ends(own)) and max(_ends(own)) < start + count:
            spans.append((own[0] - start, *own[1:]))
    return (
        Box(tuple([count for *_, count in outer.spans]), spans, inner.axes)
        if len(spans) == len(inner.grid) > 0
        else None
    )


def _ends(span: tuple[int, int, int]) -> tuple[int, int]:
    start, step, count = span
    return start, start + (count - 1) * step


def box_of(view: View, whole: Node, grids: Iterable[tuple[int, ...]]) -> Box | None:
    """`grids` are further shapes of the memory, in one of which the view may be a box."""
    shape: tuple[int, ...] = whole.shape  # type: ignore[assignment]
    size = math.prod(shape)
    every = itertools.chain([shape], own_grid(view, size), grids, [(size,)])
    return next(filter(None, (_box_in(view, grid) for grid in every)), None)


def cells_of(
    offset: int, layout: Layout, shape: tuple[int, ...], strides: tuple[int, ...]
) -> list[tuple[int, int]] | None:
    """The first and the last cell on each axis of a dense array, for a view that is a box of it. These count bytes."""
    size = strides[-1]
    if any(number % size for number in (offset, *layout[1])):
        return None
    box = _box_in(View(offset // size, layout[0], tuple([stride // size for stride in layout[1]])), shape)
    return None if box is None else [(min(_ends(span)), max(_ends(span))) for span in box.spans]


def repitched(view: View, old: Sequence[int], new: Sequence[int]) -> View:
    """A box of an array whose strides are `old`, from the longest, in an array with other strides."""

    def stride_of(stride: int) -> int:
        return next((stride // a * b for a, b in zip(old, new) if a <= abs(stride)), 0)

    rest, offset = view.offset, 0
    for before, after in zip(old, new):
        cell, rest = divmod(rest, before)
        offset += cell * after
    return View(offset, view.shape, tuple([stride_of(s) * (n > 1) for n, s in zip(view.shape, view.strides)]))


def own_grid(view: View, size: int) -> Iterator[tuple[int, ...]]:
    """The shape whose strides are the view's, if there is one."""
    steps = sorted([abs(stride) for extent, stride in zip(view.shape, view.strides) if stride and extent > 1])
    edges = [size, *steps[::-1], *[1] * (not steps or steps[0] != 1)]
    if all(outer % inner == 0 for outer, inner in itertools.pairwise(edges)):
        yield tuple([outer // inner for outer, inner in itertools.pairwise(edges)])


def _box_in(view: View, grid: tuple[int, ...]) -> Box | None:
    units, rest, spans = dense_strides(grid), view.offset, []
    for unit in units:
        start, rest = divmod(rest, unit)
        spans.append((start, 1, 1))
    axes: list[int] = []
    for count, stride in zip(view.shape, view.strides):
        if count == 1 or not stride:
            continue
        axis = next(axis for axis, unit in enumerate(units) if unit <= abs(stride))
        if axis in axes:
            return None
        step = 1 if stride == units[axis] else -1 if stride == -units[axis] else stride // units[axis]
        start = spans[axis][0]
        if step * units[axis] != stride or not 0 <= start + (count - 1) * step < grid[axis]:
            return None
        spans[axis] = start, int(step), count
        axes.append(axis)
    return Box(grid, spans, axes)


def _in_shape(node: Node, shape: tuple[int, ...]) -> Node:
    """With no chain of reshapes behind it, which would hide a join from the next assignment."""
    return movement.reshape(node.x if isinstance(node, Reshape) else node, shape) if node.shape != shape else node


def cover(views: Sequence[View], grid: tuple[int, ...]) -> list[View]:
    """Few views that hold the cells of these and no others. Another thread may be writing those."""
    views = list(dict.fromkeys(views))
    size, units = math.prod(grid), dense_strides(grid)
    boxes = [_box_in(view, grid) for view in views]
    if any(math.prod(view.shape) == size for view in views):
        return [View(0, grid, units)]
    if len(views) == 1 or None in boxes:
        return views
    ranges = [[sorted(_ends(span)) for span in box.spans] for box in boxes if box]
    solid = [all(abs(step) == 1 for _, step, _ in box.spans) for box in boxes if box]
    edges = [
        sorted({end for each in ranges for end in (each[axis][0], each[axis][1] + 1)}) for axis in range(len(grid))
    ]
    if math.prod(map(len, edges)) > _MOST_CELLS:
        return views
    covered = np.zeros([len(each) - 1 for each in edges], bool)
    cells = [
        tuple([slice(axis.index(low), axis.index(high + 1)) for axis, (low, high) in zip(edges, each)])
        for each in ranges
    ]
    needed = []
    for at in sorted(range(len(views)), key=lambda at: -math.prod(views[at].shape)):
        if not covered[cells[at]].all():
            needed.append(views[at])
            covered[cells[at]] |= solid[at]
    if not covered.all():
        return needed
    first = sum(each[0] * unit for each, unit in zip(edges, units))
    return [View(first, tuple([each[-1] - each[0] for each in edges]), units)]
