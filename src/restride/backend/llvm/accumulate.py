"""The walk over an accumulate stage: each bin of the destination has one owner, which adds its patches in order."""

import math
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.backend.llvm import records
from restride.backend.llvm.ir import WORD
from restride.backend.llvm.table import Table
from restride.backend.llvm.target import Target
from restride.backend.llvm.tiles import line_tile
from restride.backend.llvm.tuning import Tuning
from restride.backend.lowering import lower
from restride.plan.accumulate import LONG_RUN, Patches, binned, identity, patches
from restride.plan.boxes import canonical, combining
from restride.plan.model import Access, AccumulateStage, Box, Step

_SMALL_WINDOW_BYTES = 256
_LEAST_BIN_EXTENT = 16  # on a merged axis; thinner bins would cut each window into too many calls
_LEAST_INNER_BLOCK = 64  # of an innermost free loop, which is otherwise taken whole
_LEAST_INNER_EXTENT = 4  # of the loop that a kernel runs along
_MOST_SHRINKING = 32  # of a bin, to leave room in the cache for its source
_VARIES = 1 << 40  # stands for a stride that differs between patches, and is too large to be compiled in


class _Loop(NamedTuple):
    """A loop of the patches' calls. Its extent, and its stride for each access, may be columns over the patches."""

    extent: Any
    strides: list[Any]


class Accumulator(NamedTuple):
    """Its tables take three arrays after the plan's `buffers`: the fill, the reduction's identity and the starts."""

    stage: AccumulateStage
    buffers: int
    target: Target
    tuning: Tuning

    def table(self, starts: Array | None) -> Table:
        stage = self.stage
        steps = [combining(stage.box, stage.reduce)]
        if identity(stage).tobytes() != stage.fill.tobytes():  # then the cells that windows cover are reset first
            steps.insert(0, self._constant(self.buffers + 1))
        table = Table(self.tuning.accumulate_block)
        if starts is not None and self._has_small_whole_windows(starts):
            self._scatter(table, steps)
        else:
            self._by_bins(table, steps, starts)
        return table.finish()

    def _constant(self, buffer: int) -> Box:
        box = self.stage.box
        return box._replace(
            reads=(Access(buffer, 0, (0,) * len(box.extents)),), expression=(Step("read", box.dtype, (0,)),)
        )

    def _lowered(self, box: Box) -> Box:
        (lowered,) = lower(box, native_half=self.target.native_half)
        return lowered

    def _has_small_whole_windows(self, starts: Array) -> bool:
        box = self.stage.box
        return box.bytes_written // box.extents[0] <= _SMALL_WINDOW_BYTES and all(
            column.min() >= axis.origin and column.max() + box.extents[axis.tap_loop] <= axis.origin + axis.size
            for column, axis in zip(starts.T, self.stage.axes)
        )

    def _scatter(self, table: Table, steps: list[Box]) -> None:
        """A call for each of many small windows would cost more than its work, so one kernel reads the starts."""
        stage, box = self.stage, self.stage.box
        extents, strides = list(box.extents), list(box.dest.strides)
        for axis in stage.axes:
            extents[0], extents[axis.tap_loop], strides[axis.tap_loop] = 1, axis.size, axis.dest_stride
        canvas = self._constant(self.buffers)._replace(
            extents=tuple(extents), dest=Access(stage.buffer, 0, tuple(strides))
        )
        lookups = tuple(enumerate(axis.dest_stride for axis in stage.axes))
        dest = Access(
            stage.buffer, -sum(axis.origin * axis.dest_stride for axis in stage.axes), tuple(strides), lookups
        )
        row = (WORD * len(stage.axes),) + (0,) * (len(extents) - 1)
        columns = tuple(Access(self.buffers + 2, WORD * column, row) for column in range(len(stage.axes)))
        boxes = [canonical(self._lowered(canvas))]
        for step in steps:
            reads = tuple(dest if read.buffer == stage.buffer else read for read in step.reads)
            boxes.append(self._lowered(step._replace(dest=dest, reads=reads, tables=columns)))
        words = []
        for box in boxes:
            loops = [loop for loop, extent in enumerate(box.extents) if extent > 1]
            tile = line_tile(box, loops.pop() if loops else None, self.target.vector_bytes)
            words += table.call(tile, box, loops[::-1], [()] * len(box.accesses))
        table.add_task(words, [], block_bytes=1)  # windows may overlap, so one thread adds them all

    def _by_bins(self, table: Table, steps: list[Box], starts: Array | None) -> None:
        """A task for each bin, whose calls are the fill and then each step's patches, all padded to one width."""
        stage = self.stage
        sizes = [axis.size for axis in stage.axes]
        cell, blocked, block_bytes = self._bin_shape()
        fill = self._lowered(self._constant(self.buffers))
        ones, zeros = np.ones((1, len(sizes)), np.int64), np.zeros((1, len(sizes), 1), np.int64)
        phases = [(fill, Patches(start=0 * ones, count=ones * sizes, step=ones, offset=zeros[:, 0], stride=zeros))]
        phases += [(box, patches(stage._replace(box=box), starts)) for box in map(self._lowered, steps)]
        calls, owners = [], []
        for box, found in phases:
            found, edges = binned(found, sizes, cell)
            if len(found.start):
                calls.append(self._calls(table, box, found, blocked))
                owners.append(np.repeat(np.arange(len(edges) - 1), np.diff(edges)))
        owner, width = np.concatenate(owners), max(map(len, calls))
        places = np.empty(len(owner), np.int64)
        places[np.argsort(owner, kind="stable")] = np.arange(len(owner))
        words = np.empty((len(owner), width), np.int64)
        for columns, rows in zip(calls, np.split(places, np.cumsum([len(rows) for rows in owners]))):
            words[rows, : len(columns)] = np.stack(np.broadcast_arrays(rows, *columns)[1:], axis=1)
        words[:, records.SIZE] = width
        loops = [(stage.box.extents[loop], size) for loop, size in blocked.items()]
        table.add_tasks(words.reshape(-1), np.append(0, np.bincount(owner).cumsum()) * width, loops, block_bytes)

    def _bin_shape(self) -> tuple[list[int], dict[int, int], int]:
        """A bin's extent on each merged axis, a block's on each free loop that it does not span, and their bytes."""
        stage, box = self.stage, self.stage.box
        axes = {axis.tap_loop: axis for axis in stage.axes}
        loops = [(abs(axis.dest_stride), loop, axis.size) for loop, axis in axes.items()]
        loops += [(abs(box.dest.strides[loop]), loop, box.extents[loop]) for loop in stage.free_loops]
        # Patches that walk over windows share source lines, which must stay in cache as well.
        overlap = math.prod(box.extents) // math.prod(extent for *_, extent in loops)
        by_taps = stage.table is None and box.extents[stage.axes[-1].tap_loop] < LONG_RUN
        budget = self.tuning.accumulate_block // (min(max(overlap, 1), _MOST_SHRINKING) if by_taps else 1)
        size, chosen = box.dtype.itemsize, {}
        for position, (_, loop, extent) in enumerate(sorted(loops)):
            wanted = max(budget // size, 1)
            if loop in axes:
                wanted = max(wanted, 1 if by_taps else min(box.extents[loop], _LEAST_BIN_EXTENT))
                chosen[loop] = ceil_div(extent, ceil_div(extent, wanted))
            else:  # blocks must not overlap here, so their size divides the extent
                divisor = next(n for n in range(min(wanted, extent), 0, -1) if extent % n == 0)
                chosen[loop] = extent if position == 0 and divisor < _LEAST_INNER_BLOCK else divisor
            size *= chosen[loop]
        blocked = {loop: n for loop, n in chosen.items() if loop not in axes and n < box.extents[loop]}
        return [chosen[loop] for loop in axes], blocked, size

    def _calls(self, table: Table, box: Box, found: Patches, blocked: dict[int, int]) -> list[Any]:
        """One call for each patch, as columns. The box's reads of the destination move with it."""
        stage = self.stage
        landing = found.start @ np.array([axis.dest_stride for axis in stage.axes])
        offsets: list[Any] = [
            a.offset + landing if a.buffer == stage.buffer else found.offset[:, at - 1]
            for at, a in enumerate(box.accesses)
        ]
        loops = self._patch_loops(box, found, blocked)

        def with_strides(convert: Any) -> list[Access]:
            return [
                Access(a.buffer, offsets[at], tuple(convert(loop.strides[at]) for loop in loops))
                for at, a in enumerate(box.accesses)
            ]

        typical = with_strides(lambda stride: int(np.min(stride)) if np.ptp(stride) == 0 else _VARIES)
        order = list(reversed(range(len(loops))))
        long_enough = (loop for loop in order if np.max(loops[loop].extent) >= _LEAST_INNER_EXTENT)
        inner = next(long_enough, order[0] if order else None)
        tile = line_tile(box.with_accesses((), typical), inner, self.target.vector_bytes)
        actual = box.with_accesses(tuple(loop.extent for loop in loops), with_strides(lambda stride: stride))
        block_strides = [[access.strides[loop] for loop in blocked] for access in box.accesses]
        return table.call(tile, actual, [loop for loop in order if loop != inner], block_strides)

    def _patch_loops(self, box: Box, found: Patches, blocked: dict[int, int]) -> list[_Loop]:
        """In the destination's order, with the innermost joined where every patch runs straight through them."""
        stage = self.stage
        by_pitch = []
        for loop in stage._replace(box=box).free_loops:
            strides: list[Any] = [access.strides[loop] for access in box.accesses]
            by_pitch.append((abs(box.dest.strides[loop]), _Loop(blocked.get(loop, box.extents[loop]), strides)))
        for index, axis in enumerate(stage.axes):
            steps = found.step[:, index] * axis.dest_stride
            strides = [
                steps if access.buffer == stage.buffer else found.stride[:, index, at - 1]
                for at, access in enumerate(box.accesses)
            ]
            by_pitch.append((abs(axis.dest_stride), _Loop(found.count[:, index], strides)))
        loops = [loop for _, loop in sorted(by_pitch, key=lambda item: -item[0]) if np.max(loop.extent) > 1]
        while len(loops) > 1:
            outer, inner = loops[-2:]
            if not all(np.all(a == b * inner.extent) for a, b in zip(outer.strides, inner.strides)):
                break
            loops[-2:] = [_Loop(outer.extent * inner.extent, inner.strides)]
        return loops
