"""Cutting a resample stage into strips, each small enough to stay in cache from the source to the destination."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride._support.symbolic import example, greatest, least, recording, unguarded
from restride.plan.boxes import main_read
from restride.plan.model import Box, Plan, ResampleStage
from restride.plan.resampling import Footprint, footprint

STRIP_BYTES = 256 << 10
ROWS = 8
"""So many rows are resized side by side along the contiguous axis."""
_OVERSIZE = 4  # a strip may be so many times too large before its rows are cut too
_HALO_SHARE = 6  # a strip is so many times as long as what it has in common with its neighbour


class Strips(NamedTuple):
    """Equal blocks of one box, with the cells that each needs. A last block is moved back over the one before it.

    `starts` has a row for each strip and a column for each loop. `origins` and `source_origins` have a column for each
    axis. `shapes` are those of a strip before each pass, and after the last.
    """

    box: Box
    footprint: Footprint
    block: tuple[int, ...]
    starts: Array
    origins: Array
    source_origins: Array
    shapes: list[tuple[int, ...]]

    def reading(self, strides: Sequence[int], offset: int = 0) -> Box:
        """The first block, as it reads a strip whose first cell is at `offset`."""
        axes, steps, corners = self.footprint
        origin, moves = self.footprint.origin(self.block), tuple([strides[a] * step for a, step in zip(axes, steps)])
        reads = [
            read.moved(offset + sum((at - low) * s for at, low, s in zip(corners[read], origin, strides)), moves)
            if read in corners
            else read
            for read in self.box.reads
        ]
        return self.box._replace(extents=self.block, reads=tuple(reads))


def memory_order(stage: ResampleStage) -> list[int]:
    """The axes, from the source's longest stride to its shortest."""
    strides = stage.source.reads[main_read(stage.source)].strides
    return sorted(range(len(strides)), key=lambda axis: -(abs(strides[axis]) or math.inf))


def only_reads(source: Box) -> bool:
    """Whether the first pass could take its values straight from memory."""
    read, *rest = source.expression
    widens = [step.op for step in rest] == ["cast"] and read.dtype.isnative and read.dtype.kind in "iu"
    return (not rest or (widens and np.can_cast(read.dtype, source.dtype))) and not source.tables


def strips_of(plan: Plan, stage: ResampleStage, size: int = STRIP_BYTES) -> tuple[list[Strips], list[Box]]:
    """The strips of each box that reads resized cells, and the other boxes, such as the borders of a pad."""
    strips, others = [], []
    for box in stage.writes.boxes:
        if any(read.buffer == stage.strip for read in box.reads):
            found = footprint(box, stage.strip, plan.buffers[stage.strip])
            assert found is not None, "the planner joins no other box"
            with unguarded():
                block = _block(stage, box, found, size)
            strips.append(_cut(stage, box, found, block))
        else:
            others.append(box)
    return strips, others


def strip_bytes(plan: Plan, stage: ResampleStage) -> int:
    """About the most that one thread holds at a time."""
    return max((_held(stage, each.shapes) for each in strips_of(plan, stage)[0]), default=0)


def _held(stage: ResampleStage, shapes: Sequence[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes[only_reads(stage.source) :])) * stage.source.dtype.itemsize


def _shapes(stage: ResampleStage, source: Sequence[int], result: Sequence[int]) -> list[tuple[int, ...]]:
    shapes = [tuple(source)]
    for axis, _ in stage.passes:
        shapes.append((*shapes[-1][:axis], result[axis], *shapes[-1][axis + 1 :]))
    return shapes


def _block(stage: ResampleStage, box: Box, found: Footprint, size: int) -> tuple[int, ...]:
    """Loops are cut from the source's outermost inward, until a strip fits."""
    bands, order, whole = dict(stage.passes), memory_order(stage), stage.source.extents
    ratios = {axis: whole[axis] / band.length for axis, band in bands.items()}
    block = list(box.extents)

    def held(loop: int, extent: int) -> int:
        result = found.extents([*block[:loop], extent, *block[loop + 1 :]])
        source = [min(int(n * ratios[a]) + bands[a].taps, whole[a]) if a in bands else n for a, n in enumerate(result)]
        return _held(stage, _shapes(stage, source, result))

    def least_cells(axis: int) -> int:
        if axis not in bands:
            inner = order[order.index(axis) + 1 :]
            return ROWS if sum(each in bands for each in inner) < 2 else 1
        repeats_work = axis != stage.passes[0].axis
        return max(int(_HALO_SHARE * (bands[axis].taps / ratios[axis] - 1)) * repeats_work, ROWS)

    moving = [loop for loop, step in enumerate(found.steps) if step]
    for loop in sorted(moving, key=lambda loop: (order.index(found.axes[loop]), -abs(found.steps[loop]))):
        extent, step = box.extents[loop], abs(found.steps[loop])
        fitting = bisect.bisect(range(1, extent + 1), size, key=lambda n: held(loop, n))
        if fitting == extent:
            break
        wanted = max(fitting, ceil_div(least_cells(found.axes[loop]), step))
        even = ceil_div(extent, example(ceil_div(extent, wanted)))
        block[loop] = least(ceil_div(even, ROWS) * ROWS if step == 1 and wanted >= ROWS else even, extent)
        if held(loop, block[loop]) <= _OVERSIZE * size:
            break
    return tuple(block)


def _cut(stage: ResampleStage, box: Box, found: Footprint, block: tuple[int, ...]) -> Strips:
    kind, lesser = (np.int64, np.minimum) if recording.get() is None else (object, np.frompyfunc(least, 2, 1))
    counts = [_count(extent, each) for extent, each in zip(box.extents, block)]
    numbers = np.indices(counts, np.int64).reshape(len(counts), math.prod(counts)).T
    starts = lesser(numbers * np.array(block, kind), np.array(box.extents, kind) - np.array(block, kind))
    result, origins = found.extents(block), np.tile(np.array(found.origin(block), kind), (len(starts), 1))
    for loop, (axis, step) in enumerate(zip(found.axes, found.steps)):
        origins[:, axis] += starts[:, loop] * step
    source, source_origins = list(result), origins.copy()
    for axis, band in stage.passes:
        low, high = band.reach(origins[:, axis], result[axis])
        source[axis] = greatest(*(high - low).tolist()) + 1
        source_origins[:, axis] = lesser(low, np.array(stage.source.extents[axis] - source[axis], kind))
    return Strips(box, found, block, starts, origins, source_origins, _shapes(stage, source, result))


def _count(extent: int, block: int) -> int:
    """Enough blocks to cover a loop. For other sizes than the example's, there may be one to spare."""
    count = ceil_div(example(extent), example(block))
    while count * block < extent:
        count += 1
    return count
