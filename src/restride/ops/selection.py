"""NumPy's indexing: what a key selects, and reading that."""

import builtins
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import BOOL, INT64, is_integer
from restride._support.errors import ShapeError
from restride._support.symbolic import as_index
from restride.graph import Crops, Dim, Extent, Iota, Node, Shape, cast, constant, dims, movement, require
from restride.ops.arguments import index_operand, integer, known, one_axis, operand
from restride.ops.gather import take
from restride.ops.indexing import Span, checked_step, from_the_end, python_span
from restride.ops.shaping import broadcast_together, moveaxis, reshape


class Selection(NamedTuple):
    """What a key takes from `x`, which carries the checks that wait for run time.

    `spans` has a slice for each axis. Those in `picks` are whole, and are indexed by an array; these arrays have one
    shape. `sliced_shape` is the result's shape without the arrays' axes, which stand at the position `picks_at` in it.
    """

    x: Node
    spans: list[Span]
    picks: dict[int, Node]
    sliced_shape: Shape
    picks_at: int

    @property
    def picked_shape(self) -> Shape:
        return next(iter(self.picks.values())).shape if self.picks else ()

    @property
    def shape(self) -> Shape:
        return self.sliced_shape[: self.picks_at] + self.picked_shape + self.sliced_shape[self.picks_at :]

    def region(self) -> Node:
        """The slices alone, with every axis kept."""
        x = self.x
        for axis, (start, step, count) in enumerate(self.spans):
            x = movement.sliced(x, axis, start, count, step)
        return x

    def positions(self) -> Node:
        """The picked cells, one in each row."""
        count = dims.product(self.picked_shape)
        columns = [movement.reshape(index, (count, 1)) for index in self.picks.values()]
        return columns[0] if len(columns) == 1 else movement.concat([cast(c, INT64) for c in columns], 1)


def select(x: Node, key: Any) -> Selection:
    """Read a key of integers, slices, None, an ellipsis, integer arrays and boolean arrays whose values are known."""
    given = key if isinstance(key, tuple) else (key,)
    entries = [_entry(entry) for entry in given]
    listed = [entry for entry, before in zip(entries, given) if type(before) is list and isinstance(entry, Node)]
    entries = _without_masks(entries, x)
    # NumPy puts the arrays' axes first when anything stands between two arrays, or an array and an integer.
    picking = [position for position, entry in enumerate(entries) if isinstance(entry, int | Dim | Node)]
    adjacent = not picking or picking[-1] - picking[0] < len(picking)
    spans: list[Span] = [(0, 1, extent) for extent in x.shape]
    picks: dict[int, Node] = {}
    shape: list[Extent] = []
    picks_at = 0
    for axis, entry in _with_axes(entries, x):
        if entry is None:
            shape.append(1)
        elif isinstance(entry, builtins.slice):
            start, end, step = (
                None if bound is None else integer(bound, "indexing", "a slice")
                for bound in (entry.start, entry.stop, entry.step)
            )
            x, step = checked_step(x, step, axis, "indexing")
            spans[axis] = python_span(x.shape[axis], start, end, step)
            shape.append(spans[axis][2])
        elif isinstance(entry, Node):
            picks[axis], picks_at = entry, len(shape) * adjacent
        else:
            x = _inside(x, axis, entry)
            spans[axis] = from_the_end(entry, x.shape[axis]), 1, 1
    if all(0 not in index.shape for index in picks.values()) and 0 not in shape:
        for axis, index in picks.items():
            for entry in (known(index).min().item(), known(index).max().item()) if index in listed else ():
                x = _inside(x, axis, entry)
    if len(picks) > 1:
        try:
            picks = dict(zip(picks, broadcast_together(list(picks.values()), "indexing")))
        except ShapeError as error:
            raise IndexError(*error.args) from None
    return Selection(x, spans, picks, tuple(shape), picks_at)


def _inside(x: Node, axis: int, index: Extent) -> Node:
    extent = x.shape[axis]
    inside = dims.both(dims.at_least(index, -extent), dims.less(index, extent))
    rule = "index {} is out of bounds for axis {} with size {}"
    return require(x, inside, rule, index, axis, extent, error=IndexError)


def getitem(x: Node, key: Any) -> Node:
    """`x[key]`."""
    selection = select(x, key)
    region, picks, picked = selection.region(), selection.picks, selection.picked_shape
    if not picks:
        return movement.reshape(region, selection.sliced_shape)
    if len(picks) == 1:
        ((axis, index),) = picks.items()
        rows = moveaxis(take(region, index, axis), range(axis, axis + index.ndim), range(index.ndim))
    else:
        rows = Crops((with_cells(region, selection), selection.positions()), tuple(picks), (1,) * len(picks), "index")
    rows = movement.reshape(rows, picked + selection.sliced_shape)
    return moveaxis(rows, range(len(picked)), range(selection.picks_at, selection.picks_at + len(picked)))


def with_cells(region: Node, selection: Selection) -> Node:
    """`region`, provided that no array indexes an empty axis of it."""
    for axis in selection.picks:
        fed = dims.either(dims.less(0, region.shape[axis]), dims.equal(dims.product(selection.picked_shape), 0))
        region = require(region, fed, "indexing: axis {} is empty, so it has no element", axis, error=IndexError)
    return region


def take_along_axis(x: Node, indices: Any, axis: Any = -1) -> Node:
    """NumPy's function of this name."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    return getitem(x, key_along_axis(x, indices, axis))


def key_along_axis(x: Node, indices: Any, axis: Any) -> tuple[Node, ...]:
    """The key that has `indices` on one axis, and each cell's own position on the others."""
    position, index = one_axis(axis, x.ndim, "take_along_axis"), index_operand(indices, "take_along_axis", "indices")
    if index.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: indices of shape {index.shape} need as many axes as the shape {x.shape}")
    return tuple(
        index if other == position else movement.reshape(Iota((), extent), (extent, *[1] * (x.ndim - other - 1)))
        for other, extent in enumerate(x.shape)
    )


def _entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, builtins.slice | Dim):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return as_index(entry)
    node = operand(entry)
    if node.dtype == BOOL and node.ndim:
        if not isinstance(known(node), np.ndarray):
            raise IndexError("the shape of what a boolean mask selects depends on its values: use numpy.where")
        return known(node)
    if not is_integer(node.dtype) and (isinstance(entry, Node) or 0 not in node.shape):
        raise IndexError(f"an index must be an integer, a slice, ..., None or an integer array, not {node.dtype} data")
    return index_operand(entry, "indexing", "an index")


def _without_masks(entries: list[Any], x: Node) -> list[Any]:
    """Each mask as the positions of its true cells."""
    if not any(type(entry) is np.ndarray for entry in entries):
        return entries
    spelled = [[entry] * entry.ndim if type(entry) is np.ndarray else [entry] for entry in entries]
    extents = iter([extent for entry in entries if type(entry) is np.ndarray for extent in entry.shape])
    for axis, entry in _with_axes([entry for group in spelled for entry in group], x):
        if type(entry) is np.ndarray and next(extents) != x.shape[axis]:
            raise IndexError(f"a boolean mask of shape {entry.shape} does not match axis {axis} of shape {x.shape}")
    groups = [map(constant, entry.nonzero()) if type(entry) is np.ndarray else [entry] for entry in entries]
    return [entry for group in groups for entry in group]


def _with_axes(entries: list[Any], x: Node) -> list[tuple[int, Any]]:
    """The entries with every axis spelled out, each beside the axis of `x` that it indexes."""
    ellipses = sum(entry is Ellipsis for entry in entries)
    used = sum(entry is not None for entry in entries) - ellipses
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > x.ndim:
        raise IndexError(f"too many indices: shape {x.shape} has {x.ndim} axes, but {used} were indexed")
    result, axis = [], 0
    for entry in entries if ellipses else [*entries, ...]:
        for item in [builtins.slice(None)] * (x.ndim - used) if entry is Ellipsis else [entry]:
            result.append((axis, item))
            axis += item is not None
    return result
