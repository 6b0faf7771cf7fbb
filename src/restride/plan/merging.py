"""Merges of many overlapping windows, as accumulate stages."""

from collections.abc import Sequence
from typing import NamedTuple

from restride._support.layout import ceil_div
from restride.graph import Fold, Paste
from restride.plan.bound import bound_grids, shape_of
from restride.plan.model import AccumulateStage, Box, MergedAxis


class Merging(NamedTuple):
    """The part `windows` of a merge's operand lands in `region` of its result. `table` has a paste's starts."""

    node: Fold | Paste
    region: Sequence[range]
    windows: Sequence[range]
    table: int | None


def windows_region(node: Fold | Paste, region: Sequence[range]) -> tuple[range, ...]:
    """The part of a merge's windows that lands in `region` of its result."""
    if isinstance(node, Paste):
        count, *window = shape_of(node.x)
        return range(count), *[range(window[axis]) if axis in node.axes else cells for axis, cells in enumerate(region)]
    positions, grids = list(region), bound_grids(node.grids)
    for grid in grids:
        cells = region[grid.axis]
        first = max(ceil_div(cells.start - grid.span + 1, grid.stride), 0)
        stop = grid.windows if cells.stop > grid.size - grid.span else ceil_div(cells.stop, grid.stride)
        positions[grid.axis] = range(first, min(stop, grid.windows))
    return *positions, *[range(grid.window) for grid in grids]


def accumulate_stage(box: Box, strides: Sequence[int], merging: Merging) -> AccumulateStage:
    """The stage that merges the windows that `box` computes into a buffer with these strides."""
    node, region, windows, table = merging
    axes = []
    if isinstance(node, Fold):
        dest = [*strides, *[0] * len(node.grids)]
        for tap_loop, grid in sorted(enumerate(bound_grids(node.grids), node.ndim), key=lambda item: item[1].axis):
            cells, skipped = region[grid.axis], windows[grid.axis].start * grid.stride
            placement = grid.stride, grid.dilation, grid.size - grid.span - skipped
            axes.append(
                MergedAxis(len(cells), strides[grid.axis], cells.start - skipped, grid.axis, tap_loop, *placement)
            )
            dest[grid.axis] = 0
    else:
        dest = [0, *strides]
        for axis in node.axes:
            axes.append(MergedAxis(len(region[axis]), strides[axis], region[axis].start, 0, axis + 1))
            dest[axis + 1] = 0
    box = box._replace(dest=box.dest._replace(strides=tuple(dest)))
    return AccumulateStage(box.dest.buffer, box, tuple(axes), node.reduce, node.fill, table)
