"""Accumulate stages, and the table of clipped rectangles through which every backend runs them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride._support.reductions import COMBINERS, identity_of
from restride.plan.model import AccumulateStage, Box, MergedAxis, Step

LONG_RUN = 32
"""So many contiguous taps are walked window by window, even where the windows are more."""


def windows_region(node: Any, region: Sequence[range]) -> tuple[range, ...]:
    """The part of a merge's windows that lands in `region` of its result."""
    if not hasattr(node, "grids"):
        inner = (range(node.x.shape[axis + 1]) if axis in node.axes else cells for axis, cells in enumerate(region))
        return range(node.x.shape[0]), *inner
    positions = list(region)
    for grid in node.grids:
        cells = region[grid.axis]
        first = max(ceil_div(cells.start - grid.span + 1, grid.stride), 0)
        stop = grid.count if cells.stop > grid.size - grid.span else ceil_div(cells.stop, grid.stride)
        positions[grid.axis] = range(first, min(stop, grid.count))
    return *positions, *[range(grid.window) for grid in node.grids]


def accumulate_stage(
    box: Box, strides: Sequence[int], node: Any, region: Sequence[range], windows: Sequence[range], table: int | None
) -> AccumulateStage:
    """The stage that merges the windows that `box` computes into `region` of the result of `node`."""
    axes = []
    if table is None:
        dest = [*strides, *[0] * len(node.grids)]
        for tap_loop, grid in sorted(enumerate(node.grids, node.ndim), key=lambda item: item[1].axis):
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


class Patches(NamedTuple):
    """Strided rectangles of terms, in the order in which they are combined.

    On merged axis `a`, patch `p` covers cells `start[p, a] + i * step[p, a]` for `i` below `count[p, a]`, and its
    read `r` has the byte offset `offset[p, r] + i * stride[p, a, r]`.
    """

    start: Array
    count: Array  # type: ignore[assignment]
    step: Array
    offset: Array
    stride: Array

    def pick(self, rows: Array) -> "Patches":
        return Patches(*(column[rows] for column in self))

    def clipped(self, low: Array | int, high: Array) -> tuple["Patches", Array]:
        """What lies from `low` up to `high` on each axis, and which patches have anything left."""
        skipped = np.maximum(-((self.start - low) // self.step), 0)
        count = np.minimum(self.count, -((self.start - high) // self.step)) - skipped
        offset = self.offset + (skipped[:, :, None] * self.stride).sum(axis=1)
        kept = np.flatnonzero((count > 0).all(axis=1))
        return Patches(self.start + skipped * self.step, count, self.step, offset, self.stride).pick(kept), kept


def patches(stage: AccumulateStage, starts: Array | None) -> Patches:
    """All that a stage combines. `starts` holds its table, if it has one."""
    strides = np.array([read.strides for read in stage.box.reads], np.int64).T
    if starts is not None:
        shape, taps = starts.shape, [axis.tap_loop for axis in stage.axes]
        found = Patches(
            starts - np.array([axis.origin for axis in stage.axes]),
            np.broadcast_to(np.take(stage.box.extents, taps), shape),
            np.ones(shape, np.int64),
            np.arange(len(starts))[:, None] * strides[0],
            np.broadcast_to(strides[taps], (*shape, strides.shape[1])),
        )
    else:
        runs = [_runs(stage, axis, strides) for axis in stage.axes]
        choices = np.indices([len(run.start) for run in runs]).reshape(len(runs), -1)
        picked = Patches(*(np.stack(columns, 1) for columns in zip(*map(Patches.pick, runs, choices))))
        found = picked._replace(offset=picked.offset.sum(axis=1))
    found = found._replace(offset=found.offset + np.array([read.offset for read in stage.box.reads]))
    return found.clipped(0, np.array([axis.size for axis in stage.axes]))[0]


def _runs(stage: AccumulateStage, axis: MergedAxis, strides: Array) -> Patches:
    """One axis of a grid, as a run of taps for each window or a run of windows for each tap.

    On any one cell, later windows bring earlier taps, so taps in reverse give the same order.
    """
    windows, taps = stage.box.extents[axis.window_loop], stage.box.extents[axis.tap_loop]
    window_stride, tap_stride = strides[axis.window_loop], strides[axis.tap_loop]
    contiguous = axis is stage.axes[-1] and taps >= LONG_RUN and abs(tap_stride).max() < abs(window_stride).max()
    regular = 0 if windows <= taps or contiguous else min(windows, axis.last // axis.step + 1)
    tap, window = np.arange(taps if regular else 0)[::-1], np.arange(regular, windows)
    by_tap = np.arange(len(tap) + len(window)) < len(tap)
    return Patches(
        np.concatenate([tap * axis.dilation, np.minimum(window * min(axis.step, 2**62 // windows), axis.last)])
        - axis.origin,
        np.where(by_tap, regular, taps),
        np.where(by_tap, axis.step if regular > 1 else 1, axis.dilation if taps > 1 else 1),
        np.concatenate([tap[:, None] * tap_stride, window[:, None] * window_stride]),
        np.where(by_tap[:, None], window_stride, tap_stride),
    )


def binned(found: Patches, sizes: Sequence[int], cell: Sequence[int]) -> tuple[Patches, Array]:
    """The patches cut along a grid of bins of extent `cell`, bin by bin, and where each bin's patches begin."""
    extent, bins = np.array(cell), [ceil_div(size, width) for size, width in zip(sizes, cell)]
    first = found.start // extent
    spread = (found.start + (found.count - 1) * found.step) // extent - first + 1
    copies = spread.prod(axis=1)
    rows = np.repeat(np.arange(len(copies)), copies)
    serial = np.arange(len(rows)) - np.repeat(copies.cumsum() - copies, copies)
    place = first[rows]
    for axis in reversed(range(len(cell))):
        serial, digit = np.divmod(serial, spread[rows, axis])
        place[:, axis] += digit
    cut, kept = found.pick(rows).clipped(place * extent, (place + 1) * extent)
    owner = np.ravel_multi_index(tuple(place[kept].T), bins)
    order = np.argsort(owner, kind="stable")
    return cut.pick(order), np.searchsorted(owner[order], np.arange(math.prod(bins) + 1))


def combining(stage: AccumulateStage) -> Box:
    """The stage's box with the reduction in its expression, whose last read is then the destination itself."""
    box = stage.box
    if stage.reduce == "last":
        return box
    term = len(box.expression) - 1
    steps = Step("read", box.dtype, (len(box.reads),)), Step(COMBINERS[stage.reduce], box.dtype, (term + 1, term))
    return box._replace(reads=(*box.reads, box.dest), expression=box.expression + steps)


def identity(stage: AccumulateStage) -> Array:
    """The value from which a covered cell starts."""
    return stage.fill if stage.reduce == "last" else identity_of(stage.reduce, stage.fill.dtype)
