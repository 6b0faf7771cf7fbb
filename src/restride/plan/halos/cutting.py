"""The cells that each member of a group computes for each strip, and where its temporaries then lie.

A strip owns a rectangle of each result. From there, needs are followed back through the members' boxes. Strips whose
needs differ only in their place form a *run*, so that a table holds a few runs however many strips there are.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from restride._support import background
from restride._support.layout import ceil_div
from restride.plan.halos.places import Member, PlacedBox, packed_strides
from restride.plan.model import Access, Box, Buffer, ReduceStage, StripRun, WriteStage

Rectangle: TypeAlias = tuple[tuple[int, int], ...]
"""A start and a stop on each axis that is cut."""
Index: TypeAlias = tuple[int, ...]

_MOST_RUNS = 64
_NEAR = 16  # cells; needs that lie further apart, as at the two ends of a periodic axis, are held apart
_LINE, _PAGE = 64, 4096


class Grid:
    """The strips of a group. `names` are the group's axes that are cut."""

    def __init__(self, sizes: dict[int, int], extents: dict[int, int], results: Sequence[Member]) -> None:
        self.names = [name for name in extents if name in sizes]
        self.sizes, self._extents = [sizes[name] for name in self.names], [extents[name] for name in self.names]
        self._lengths = [
            max(ceil_div(each.buffer.shape[each.spans[name].axis], each.spans[name].scale) for each in results)
            for name in self.names
        ]
        self.counts = [ceil_div(length, size) for length, size in zip(self._lengths, self.sizes)]

    def axes(self, member: Member) -> list[int]:
        return [member.spans[name].axis for name in self.names]

    def owned(self, member: Member, index: Index) -> Rectangle:
        """A result that is shorter than the grid lies in its middle, so this may pass its ends.

        An axis of one cell belongs to the first strip, which is a run of its own anyway.
        """
        found = []
        for name, size, length, number in zip(self.names, self.sizes, self._lengths, index):
            axis, scale, _, _ = member.spans[name]
            extent = member.buffer.shape[axis]
            start = number * size * scale - ((length * scale - extent) // 2 if extent > 1 else 0)
            found.append((start, start + size * scale))
        return tuple(found)


class _Read(NamedTuple):
    """A read of a temporary. On each cut axis: its cells at the first index of the cut loops, and their steps."""

    position: int
    buffer: int
    axes: list[tuple[int, int, list[int]]]


class _Cuttable(NamedTuple):
    """For each cut axis: the cells that a box writes, and its loop, which a box of one cell lacks."""

    placed: PlacedBox
    cells: list[tuple[int, int]]
    loops: list[int | None]
    reads: list[_Read]


class _Section(NamedTuple):
    """The part of a box that lies in one of its member's rectangles, and the rectangle that each read finds."""

    member: int
    stage: int
    box: int
    rectangle: int
    starts: tuple[int, ...]
    extents: tuple[int, ...]
    found: tuple[int, ...]


class _Strip(NamedTuple):
    """Two strips with one `outline` do the same in different places, and so do all that lie between them."""

    sections: list[_Section]
    rectangles: list[list[Rectangle]]
    outline: list[object]


class Cutter:
    """`held` are the buffers that lie in a thread's workspace. A member writes either only those, or none of them."""

    def __init__(self, members: Sequence[Member], held: set[int], grid: Grid, buffers: Sequence[Buffer]) -> None:
        self._members, self._held, self._grid, self._buffers = members, held, grid, buffers
        self._writers = {at: number for number, each in enumerate(members) for at in each.written if at in held}
        self._boxes = [[[self._cuttable(each, box) for box in boxes] for boxes in each.boxes] for each in members]
        self._strips: dict[Index, _Strip] = {}
        self.workspace_bytes = 0

    def _cuttable(self, member: Member, placed: PlacedBox) -> _Cuttable:
        box, axes = placed.box, self._grid.axes(member)
        loops = [next(iter(placed.dest.loops_on(axis)), None) for axis in axes]
        reaches = [placed.dest.reach(axis, box.extents) for axis in axes]
        first, reads = [1 if loop in loops else extent for loop, extent in enumerate(box.extents)], []
        for position, (access, place) in enumerate(zip(box.accesses, placed.places)):
            if access.buffer in self._held and access.buffer not in member.written:
                assert place is not None
                moves = [
                    (
                        *place.reach(axis, first),
                        [0 if at is None else place.steps[at] * (place.axes[at] == axis) for at in loops],
                    )
                    for axis in self._grid.axes(self._members[self._writers[access.buffer]])
                ]
                reads.append(_Read(position, access.buffer, moves))
        return _Cuttable(placed, [(low, high + 1) for low, high in reaches], loops, reads)

    def runs(self) -> list[tuple[Index, StripRun]] | None:
        """Each run with the index of its first strip, the largest first. None if there would be too many."""
        found = [*itertools.islice(self._alike([range(count) for count in self._grid.counts]), _MOST_RUNS + 1)]
        if len(found) > _MOST_RUNS:
            return None
        found.sort(key=lambda ranges: -math.prod(map(len, ranges)))
        return [(tuple([each[0] for each in ranges]), self._run(ranges)) for ranges in found]

    def _alike(self, ranges: list[range]) -> Iterator[list[range]]:
        """Differences mostly lie at the edges, so those are tried first."""
        corners = [*itertools.product(*[(each[0], each[-1]) for each in ranges])]
        for axis, along in enumerate(ranges):
            opposite = [(*corner[:axis], along[0], *corner[axis + 1 :]) for corner in corners]
            if any(self._strip(a).outline != self._strip(b).outline for a, b in zip(corners, opposite)):
                is_last = along.stop == self._grid.counts[axis]
                at = 1 if along.start == 0 else len(along) - 1 if is_last else len(along) // 2
                for part in along[:at], along[at:]:
                    yield from self._alike([*ranges[:axis], part, *ranges[axis + 1 :]])
                return
        yield ranges

    def _strip(self, index: Index) -> _Strip:
        if index not in self._strips:
            background.checkpoint()
            self._strips[index] = self._needs(index)
        return self._strips[index]

    def _needs(self, index: Index) -> _Strip:
        rectangles: list[list[Rectangle]] = [[] for _ in self._members]
        needs: list[list[tuple[int, Rectangle]]] = [[] for _ in self._members]
        sections, outline = [], list[object]()
        for number in reversed(range(len(self._members))):
            member, own = self._members[number], rectangles[number]
            if member.written[0] not in self._held:
                own.append(self._grid.owned(member, index))
            outline += [(at, _relative(need, own[at])) for at, need in needs[number]]
            for stage in reversed(range(len(member.stages))):
                for (which, box), (at, rectangle) in itertools.product(
                    enumerate(self._boxes[number][stage]), enumerate(own)
                ):
                    sides = [
                        (high <= start) - (low >= stop) for (low, high), (start, stop) in zip(box.cells, rectangle)
                    ]
                    if any(sides):
                        outline.append(next((axis, side) for axis, side in enumerate(sides) if side))
                        continue
                    cells = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box.cells, rectangle)])
                    starts = tuple([start - low for (start, _), (low, _) in zip(cells, box.cells)])
                    extents, found = tuple([stop - start for start, stop in cells]), []
                    for read in box.reads:
                        need, writer = _needed(read, starts, extents), self._writers[read.buffer]
                        found.append(_merged(need, rectangles[writer]))
                        needs[writer].append((found[-1], need))
                    sections.append(_Section(number, stage, which, at, starts, extents, tuple(found)))
                    outline.append(_relative(cells, rectangle))
        return _Strip(sections[::-1], rectangles, outline)

    def _run(self, ranges: Sequence[range]) -> StripRun:
        background.checkpoint()
        corner = [each[0] for each in ranges]
        first = self._strip(tuple(corner))
        lasts = [self._strip((*corner[:axis], each[-1], *corner[axis + 1 :])) for axis, each in enumerate(ranges)]
        counts, layouts = tuple(map(len, ranges)), self._laid_out(first)
        stages: list[WriteStage | ReduceStage] = []
        for (number, which), same in itertools.groupby(enumerate(first.sections), lambda each: each[1][:2]):
            boxes, origins = [], []
            for at, section in same:
                velocities = [
                    [(end - start) // max(count - 1, 1) for start, end in zip(section.starts, last.sections[at].starts)]
                    for last, count in zip(lasts, counts)
                ]
                boxes.append(self._box(section, counts, velocities, first, layouts))
                origins.append(section.box)
            stage = self._members[number].stages[which]
            if isinstance(stage, ReduceStage):  # its boxes keep their order
                accumulators = tuple([stage.accumulators[origin] for origin in origins[::-1]])
                stages.append(stage._replace(boxes=tuple(boxes[::-1]), accumulators=accumulators))
            else:
                stages.append(stage._replace(boxes=tuple(boxes[::-1]), partial=True))
        return StripRun(counts, tuple(stages))

    def _laid_out(self, strip: _Strip) -> dict[tuple[int, int], tuple[int, tuple[int, ...]]]:
        """The offset and the strides of each rectangle of each held buffer. Room is used again after the last read."""
        last_read: defaultdict[int, int] = defaultdict(int)
        for section in strip.sections:
            for read in self._boxes[section.member][section.stage][section.box].reads:
                last_read[read.buffer] = section.member
        layouts, taken = {}, list[tuple[int, int, int]]()
        for number, member in enumerate(self._members):
            taken = [each for each in taken if each[2] >= number]
            for buffer in self._held.intersection(member.written):
                for at, rectangle in enumerate(strip.rectangles[number]):
                    shape, itemsize = [*member.buffer.shape], self._buffers[buffer].dtype.itemsize
                    for axis, (start, stop) in zip(self._grid.axes(member), rectangle):
                        shape[axis] = stop - start
                    size = _room_for(math.prod(shape) * itemsize)
                    offset = _first_gap(taken, size)
                    taken.append((offset, offset + size, last_read[buffer]))
                    layouts[buffer, at] = offset, packed_strides(self._buffers[buffer], shape)
                    self.workspace_bytes = max(self.workspace_bytes, offset + size)
        return layouts

    def _box(
        self,
        section: _Section,
        counts: Index,
        velocities: Sequence[Sequence[int]],
        strip: _Strip,
        layouts: dict[tuple[int, int], tuple[int, tuple[int, ...]]],
    ) -> Box:
        """The section in every strip of a run. `velocities` say how far its starts move on each of the run's loops."""
        (box, places), _, loops, reads = self._boxes[section.member][section.stage][section.box]
        cut = [(axis, loop) for axis, loop in enumerate(loops) if loop is not None]
        found = {read.position: at for read, at in zip(reads, section.found)}
        extents, still, accesses = [*box.extents], (0,) * len(counts), []
        for axis, loop in cut:
            extents[loop] = section.extents[axis]
        for position, (access, place) in enumerate(zip(box.accesses, places)):
            offset, strides, moves = access.offset, access.strides, still
            if access.buffer in self._held:
                assert place is not None
                writer, at = self._writers[access.buffer], found.get(position, section.rectangle)
                offset, pitches = layouts[access.buffer, at]
                offset += sum([cell * pitch for cell, pitch in zip(place.corner, pitches)])
                for axis, (start, _) in zip(self._grid.axes(self._members[writer]), strip.rectangles[writer][at]):
                    offset -= start * pitches[axis]
                strides = tuple([step * pitches[axis] for axis, step in zip(place.axes, place.steps)])
            elif any(strides):
                moves = tuple([sum([each[axis] * strides[loop] for axis, loop in cut]) for each in velocities])
            offset += sum([section.starts[axis] * strides[loop] for axis, loop in cut])
            accesses.append(Access(access.buffer, offset, moves + strides, access.lookups, access.gathered))
        return box.with_accesses((*counts, *extents), accesses)


def _needed(read: _Read, starts: Index, extents: Index) -> Rectangle:
    need = []
    for low, high, steps in read.axes:
        for step, start, extent in zip(steps, starts, extents):
            first, last = step * start, step * (start + extent - 1)
            low, high = (low + first, high + last) if step > 0 else (low + last, high + first)
        need.append((low, high + 1))
    return tuple(need)


def _merged(need: Rectangle, rectangles: list[Rectangle]) -> int:
    """The position of the rectangle that holds `need`, which is grown or added for it."""
    for at, known in enumerate(rectangles):
        if all(a <= d + _NEAR and c <= b + _NEAR for (a, b), (c, d) in zip(need, known)):
            rectangles[at] = tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(need, known)])
            return at
    rectangles.append(need)
    return len(rectangles) - 1


def _relative(inner: Rectangle, outer: Rectangle) -> Rectangle:
    return tuple([(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer)])


def _room_for(size: int) -> int:
    """Whole lines. A load waits for an earlier store that is nearly a whole number of pages away, so none is."""
    size += -size % _LINE
    return size + (_PAGE // 4 + _LINE - size) % (_PAGE // 2) * (size > _PAGE)


def _first_gap(taken: list[tuple[int, int, int]], size: int) -> int:
    offset = 0
    for start, stop, _ in sorted(taken):
        if start - offset >= size:
            break
        offset = stop
    return offset
