"""Resample stages: how one is made, and how it takes in the stage that reads its result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._support.bands import Pass
from restride.graph import Resample
from restride.plan.boxes import with_a_loop_for_each_axis
from restride.plan.buffers import Buffers, dense
from restride.plan.model import Access, Box, Buffer, ResampleStage, Stage, Step, WriteStage

_MOST_REPEATS = 2  # of the work, for boxes that read the same cells; beyond that, storing them costs less


class Resampling(NamedTuple):
    """The passes that give a region of a node, and the region of its operand that they read."""

    passes: tuple[Pass, ...]
    picks: bool
    source: tuple[range, ...]


def resampling_of(node: Resample, region: Sequence[range]) -> Resampling:
    passes, source = [], list(region)
    for axis, band in node.passes():
        part, source[axis] = band.part(region[axis])
        passes.append(Pass(axis, part))
    return Resampling(tuple(passes), node.picks, tuple(source))


def resample_stage(source: Box, resampling: Resampling, buffers: Buffers) -> ResampleStage:
    """A stage that only copies its strips to the buffer that `source` names."""
    position, target = source.dest.buffer, buffers[source.dest.buffer]
    strip = buffers.add(dense("strip", target.shape, target.dtype))
    read = Access(strip, 0, buffers[strip].strides)
    copy = Box(target.shape, Access(position, 0, target.strides), (read,), (Step("read", target.dtype, (0,)),))
    source = source._replace(dest=source.dest._replace(buffer=strip))
    return ResampleStage(source, resampling.passes, resampling.picks, WriteStage(position, (copy,)))


def with_readers_joined(stages: Sequence[Stage], buffers: Buffers) -> list[Stage]:
    """Where one write stage alone reads a resized temporary, it reads the strips instead."""
    result = dict(enumerate(stages))
    for position, stage in enumerate(stages):
        if not isinstance(stage, ResampleStage) or buffers[stage.buffer].role != "temporary":
            continue
        readers = [at for at, other in result.items() if any(_reads(box, stage.buffer) for box in other.boxes)]
        if len(readers) != 1 or not isinstance(reader := result[readers[0]], WriteStage):
            continue
        boxes = _reading_strips(reader.boxes, stage, buffers[stage.strip])
        if boxes is not None:
            buffers[stage.buffer] = Buffer("strip", (0,), (0,), buffers[stage.buffer].dtype)  # no longer used
            result[readers[0]] = stage._replace(writes=reader._replace(boxes=boxes))
            del result[position]
    return list(result.values())


def _reads(box: Box, buffer: int) -> list[Access]:
    return [read for read in box.reads if read.buffer == buffer]


def _reading_strips(boxes: Sequence[Box], stage: ResampleStage, strip: Buffer) -> tuple[Box, ...] | None:
    result, cells = [], 0
    for box in boxes:
        reads = [read._replace(buffer=stage.strip) if read.buffer == stage.buffer else read for read in box.reads]
        box = box._replace(reads=tuple(reads))
        if _reads(box, stage.strip):
            box = with_a_loop_for_each_axis(box, box.accesses.index(_reads(box, stage.strip)[0]), strip.strides)
            if (found := footprint(box, stage.strip, strip)) is None:
                return None
            cells += math.prod(found.extents(box.extents))
        result.append(box)
    return tuple(result) if cells <= _MOST_REPEATS * math.prod(strip.shape) else None


class Footprint(NamedTuple):
    """How a box reads a buffer, axis by axis.

    Loop `i` moves `steps[i]` cells along `axes[i]`. `corners` has the cell at which each of the reads begins.
    """

    axes: list[int]
    steps: list[int]
    corners: dict[Access, list[int]]

    def origin(self, loops: Sequence[int]) -> list[int]:
        """The lowest cell that is read on each axis, by loops of these extents."""
        low = [min(cells) for cells in zip(*self.corners.values())]
        for axis, step, extent in zip(self.axes, self.steps, loops):
            low[axis] += min(step, 0) * (extent - 1)
        return low

    def extents(self, loops: Sequence[int]) -> list[int]:
        spans = [max(cells) - min(cells) + 1 for cells in zip(*self.corners.values())]
        for axis, step, extent in zip(self.axes, self.steps, loops):
            spans[axis] += abs(step) * (extent - 1)
        return spans


def footprint(box: Box, position: int, buffer: Buffer) -> Footprint | None:
    """None unless all reads of a dense buffer move alike, and each loop stays on one axis."""
    reads = _reads(box, position)
    if any(read.lookups or any(read.gathered) or read.strides != reads[0].strides for read in reads):
        return None
    axes, steps = [], []
    for extent, stride in zip(box.extents, reads[0].strides):
        stride *= extent > 1
        axis = next((axis for axis, pitch in enumerate(buffer.strides) if pitch <= abs(stride)), 0)
        if stride % buffer.strides[axis]:
            return None
        axes.append(axis)
        steps.append(stride // buffer.strides[axis])
    corners = {read: [read.offset // pitch % n for pitch, n in zip(buffer.strides, buffer.shape)] for read in reads}
    found = Footprint(axes, steps, corners)
    spans = zip(found.origin(box.extents), found.extents(box.extents), buffer.shape)
    return found if all(0 <= low <= size - extent for low, extent, size in spans) else None
