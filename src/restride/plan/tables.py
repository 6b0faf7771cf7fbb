"""Run-time starts: where they come from, and their check, so that no kernel sees one that leaves its buffer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride.graph import Concat, Crops, Node, Paste, Reshape, walk
from restride.graph.hints import Samples
from restride.graph.movement import sliced
from restride.plan.bound import all_known, shape_of
from restride.plan.limits import is_computable
from restride.plan.model import Table
from restride.plan.ranges import Range

_MANY_INDICES = 4096
_FEW_ELEMENTS = 8  # for each index; with more, a table costs little beside the elements that it moves


class Starts(NamedTuple):
    """A table, and the node that gives its values."""

    node: Node
    table: Table


def starts_of(order: Sequence[Node]) -> dict[Node, Starts]:
    """The starts of each node that takes some at run time."""
    found: dict[Node, Starts] = {}
    for node in order:
        if isinstance(node, Crops | Paste):
            canvas, index = shape_of(node.x if isinstance(node, Crops) else node), node.operands[1]
            extents, window = tuple([canvas[axis] for axis in node.axes]), tuple(all_known(node.window))
            found[node] = Starts(index, Table(shape_of(index)[0], node.axes, extents, window, node.bounds))
    return found


def is_elementwise_gather(node: Node) -> bool:
    """Whether a node takes many indices that each pick a few elements, as a lookup table's do."""
    if not isinstance(node, Crops) or set(node.window) != {1}:
        return False
    count, *each = shape_of(node)
    if isinstance(node, Samples):  # only a long run of adjacent elements makes up for a table
        count, each = _MANY_INDICES, each[max(node.axes) :]
    if count < _MANY_INDICES or not 0 < math.prod(each) <= _FEW_ELEMENTS:
        return False
    return all(is_computable(value.dtype) for value in (node, *walk([node.operands[1]])))


def columns(starts: Starts) -> list[Starts]:
    """The starts on each axis by themselves. Columns that were joined come apart again, which keeps their bounds."""
    node, table = starts
    while isinstance(node, Reshape) and node.x.shape[-1:] == node.shape[-1:]:
        node = node.x
    if isinstance(node, Concat) and node.axis == node.ndim - 1 and all(part.shape[-1] == 1 for part in node.operands):
        nodes = list(node.operands)
    else:
        nodes = [sliced(node, node.ndim - 1, column, 1) for column in range(len(table.axes))]
    return [
        Starts(column, table._replace(axes=(axis,), extents=(extent,), window=(1,)))
        for column, axis, extent in zip(nodes, table.axes, table.extents)
    ]


def valid_range(table: Table) -> Range | None:
    """The values that a table of single elements accepts, or None if it accepts all."""
    (extent,) = table.extents
    return None if table.bounds in ("clamp", "wrap") else Range(-extent if table.bounds == "index" else 0, extent - 1)


def checked_starts(table: Table, starts: Array) -> Array:
    """The starts as a new dense int64 array, with every window inside its axes."""
    limits = [extent - window for extent, window in zip(table.extents, table.window)]
    if starts.dtype == np.uint64:
        starts = starts % np.array(table.extents, np.uint64) if table.bounds == "wrap" else starts.clip(max=2**63 - 1)
    # A copy, so that another thread cannot change a start after it is checked.
    starts = np.array(starts, np.int64, order="C")
    if not starts.size:
        return starts
    if table.bounds == "clamp":
        return np.clip(starts, 0, limits, out=starts)
    if table.bounds == "wrap":
        return np.mod(starts, table.extents, out=starts)
    for column, axis, extent, window in zip(starts.T, table.axes, table.extents, table.window):
        low, high = int(column.min()), int(column.max())
        if table.bounds == "index":
            if low < -extent or high >= extent:
                worst = high if high >= extent else low
                raise IndexError(f"take: index {worst} is out of bounds for axis {axis} with size {extent}")
            if low < 0:
                column += (column < 0) * extent
        elif low < 0 or high > extent - window:
            raise IndexError(
                f"crops: a window of {window} at start {low if low < 0 else high} leaves axis {axis} of extent "
                f"{extent}; bounds='clamp' or 'pad' would allow it"
            )
    return starts
