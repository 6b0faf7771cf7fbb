"""The planner sees only bound graphs, whose extents are all ints. These functions say so to the type checker."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from restride.graph import Extent, Grid, Node, Reduce


class BoundGrid(NamedTuple):
    """A `Grid` of ints."""

    axis: int
    size: int
    windows: int
    window: int
    stride: int
    dilation: int
    span: int


def known(extent: Extent) -> int:
    return cast("int", extent)


def all_known(extents: Sequence[Extent]) -> Sequence[int]:
    return cast("Sequence[int]", extents)


def shape_of(node: Node) -> tuple[int, ...]:
    return cast("tuple[int, ...]", node.shape)


def bound_grids(grids: Sequence[Grid]) -> list[BoundGrid]:
    return [
        BoundGrid(grid.axis, *all_known((grid.size, grid.count, grid.window, grid.stride, grid.dilation, grid.span)))
        for grid in grids
    ]


def reduced_extents(node: Reduce) -> tuple[int, ...]:
    """The operand's extent on each reduced axis, and 1 on the others."""
    return tuple([before if after == 1 else 1 for before, after in zip(shape_of(node.x), node.shape)])


def term_count(node: Reduce) -> int:
    return math.prod(reduced_extents(node))
