"""The table of clipped rectangles through which every backend runs an accumulate stage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride._support.reductions import identity_of
from restride.plan.model import AccumulateStage, MergedAxis

LONG_RUN = 32
"""So many contiguous taps are walked window by window, even where the windows are more."""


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


def identity(stage: AccumulateStage) -> Array:
    """The value from which a covered cell starts."""
    return stage.fill if stage.reduce == "last" else identity_of(stage.reduce, stage.fill.dtype)
