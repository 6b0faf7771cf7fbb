"""A group as a stage, which may overwrite what it reads.

A strip stores into such an output only after all its reads. Its *rim*, the cells that other strips read, waits in
a small buffer until the whole group has run.
"""

import math
from collections.abc import Iterator, Sequence

from restride._support.layout import ceil_div, dense_strides
from restride.plan.aliasing import Aliasing
from restride.plan.boxes import canonical, section
from restride.plan.buffers import Buffers, dense
from restride.plan.halos.cutting import Cutter, Grid, Index, Rectangle
from restride.plan.halos.places import Member, Place, packed_strides, place_of
from restride.plan.model import (
    Access,
    Box,
    Buffer,
    GroupStage,
    ReduceStage,
    Role,
    Stage,
    Step,
    StripRun,
    WriteStage,
    written_buffers,
)

_MOST_WORKSPACE_BYTES, _MOST_REPETITION = 16 << 20, 2.5
_LINE = 64
_REASON = "the rims of strips are stored first, because their neighbours still read the old values"

Widths = list[list[int]]
"""Of a rim: at the start and at the end of a strip, on each cut axis."""


def group_stages(
    members: Sequence[Member],
    sizes: dict[int, int],
    extents: dict[int, int],
    buffers: Buffers,
    aliasing: Aliasing,
    later: Sequence[Stage],
) -> list[Stage] | None:
    """The group, and then the stages that must follow all others. None if its strips need far more than expected."""
    known, stages = len(buffers), [stage for member in members for stage in member.stages]
    overwriting = [each for each in members if aliasing.collides(each.stages[0], [*stages, *later])]
    grid = Grid(sizes, extents, [member for member in members if member.is_needed_later])
    ordered, held = _with_copies(members, overwriting, buffers, aliasing)
    cutter = Cutter(ordered, held, grid, buffers)
    runs = cutter.runs() or []
    outputs, last = {buffer for member in overwriting for buffer in member.written}, []
    for member in [member for member in ordered if member.written[0] in outputs]:
        rim = _Rim(member, grid, buffers)
        widths = None if aliasing.collides(member.stages[0], later) else rim.widths(runs, aliasing)
        if widths is None or any(map(any, widths)):
            runs = [(index, rim.set_aside(index, run, widths)) for index, run in runs]
            last += rim.copied_back(max(each.buffer.nbytes for each in members))
    work = sum([_work(box) for _, run in runs for stage in run.stages for box in stage.boxes])
    expected = sum([_work(box) for member in ordered for stage in member.stages for box in stage.boxes])
    is_all_rim = len(members) == 1 and any(buffer.role == "temporary" for buffer in buffers[known:])
    if not runs or is_all_rim or cutter.workspace_bytes > _MOST_WORKSPACE_BYTES or work > _MOST_REPETITION * expected:
        del buffers[known:]
        return None
    for buffer in held:
        buffers[buffer] = buffers[buffer]._replace(role="strip")
    written = {buffer: None for _, run in runs for stage in run.stages for buffer in written_buffers(stage)}
    kept = tuple([buffer for buffer in written if buffer not in held])
    in_place = not aliasing.outputs.isdisjoint(kept)
    return [GroupStage(tuple(stages), tuple([run for _, run in runs]), kept, cutter.workspace_bytes, in_place), *last]


def _work(box: Box) -> int:
    return math.prod(box.extents) * len(box.expression)


def _with_copies(
    members: Sequence[Member], overwriting: Sequence[Member], buffers: Buffers, aliasing: Aliasing
) -> tuple[list[Member], set[int]]:
    """The members in order, and the buffers that lie in the workspace.

    A result that the group reads, or that must wait for the strip's reads, is computed there and then copied.
    """
    read = {access.buffer for member in members for each in member.every_box for access in each.box.inputs}
    twins: dict[int, int] = {}
    ordered, last, held = list[Member](), list[Member](), set[int]()
    for member in members:
        inputs = {access.buffer for each in member.every_box for access in each.box.inputs}
        may_wait = len(member.written) == 1 and inputs.isdisjoint(aliasing.sources)
        is_copied = member.is_needed_later and (member.written[0] in read or (member in overwriting and not may_wait))
        for buffer in member.written if is_copied else ():
            twins[buffer] = buffers.add(buffers[buffer]._replace(role="strip", strides=packed_strides(buffers[buffer])))
        own = _redirected(member, twins, buffers) if is_copied or not inputs.isdisjoint(twins) else member
        own.stages = [aliasing.marked(stage) if isinstance(stage, WriteStage) else stage for stage in own.stages]
        (last if member in overwriting and not is_copied else ordered).append(own)
        if is_copied or not member.is_needed_later:
            held.update(own.written)
        for position, buffer in enumerate(member.written if is_copied else ()):
            (last if member in overwriting else ordered).append(_copy(member, position, twins[buffer], buffers))
    return [*ordered, *last], held


def _in_twin(access: Access, place: Place | None, twin: int, buffers: Buffers) -> Access:
    assert place is not None
    pitches = buffers[twin].strides
    strides = tuple([step * pitches[axis] for axis, step in zip(place.axes, place.steps)])
    return Access(twin, sum([cell * pitch for cell, pitch in zip(place.corner, pitches)]), strides)


def _redirected(member: Member, twins: dict[int, int], buffers: Buffers) -> Member:
    stages = []
    for stage, boxes in zip(member.stages, member.boxes):
        moved = [
            box.with_accesses(
                box.extents,
                [
                    _in_twin(a, at, twins[a.buffer], buffers) if a.buffer in twins else a
                    for a, at in zip(box.accesses, places)
                ],
            )
            for box, places in boxes
        ]
        stage = stage._replace(buffer=twins.get(stage.buffer, stage.buffer), boxes=tuple(moved))
        if isinstance(stage, WriteStage):
            stage = stage._replace(also=tuple([twins.get(buffer, buffer) for buffer in stage.also]))
        stages.append(stage)
    return _like(member, stages, buffers)


def _copy(member: Member, position: int, twin: int, buffers: Buffers) -> Member:
    """From its twin to one of a member's buffers. Where the member writes only a part, so does the copy."""
    target, stage = member.written[position], member.stages[0]
    shape, strides, dtype = buffers[target].shape, buffers[target].strides, buffers[target].dtype
    parts = [(shape, Access(target, 0, strides))]
    if isinstance(stage, WriteStage) and stage.partial:
        dests = [(box, box.reads[box.stores[position - 1]] if position else box.dest) for box, _ in member.boxes[0]]
        parts = [
            ((*box.extents, box.lanes), dest._replace(strides=(*dest.strides, dtype.itemsize))) for box, dest in dests
        ]
    boxes = [
        Box(
            extents,
            dest,
            (_in_twin(dest, place_of(dest, extents, buffers[target]), twin, buffers),),
            _moving(buffers[target]),
        )
        for extents, dest in parts
    ]
    return _like(member, [WriteStage(target, tuple(boxes), partial=True)], buffers)


def _moving(buffer: Buffer) -> tuple[Step]:
    return (Step("read", buffer.dtype, (0,)),)


def _like(member: Member, stages: Sequence[WriteStage | ReduceStage], buffers: Buffers) -> Member:
    other = Member(stages, buffers)
    other.spans = member.spans
    return other


def _cells_between(ends: tuple[int, int], origin: int, step: int) -> tuple[int, int]:
    """The first and the last cell of an output between two cells of its source, of which it has one in each `step`."""
    return ceil_div(ends[0] - origin, step), (ends[1] - origin) // step


class _Rim:
    """That of one output, which `member` writes."""

    def __init__(self, member: Member, grid: Grid, buffers: Buffers) -> None:
        self._member, self._grid, self._buffers = member, grid, buffers
        self._output, self._axes = member.written[0], grid.axes(member)
        self._aside: int | None = None
        self._bytes = 0
        self._back: list[Box] = []

    def widths(self, runs: Sequence[tuple[Index, StripRun]], aliasing: Aliasing) -> Widths | None:
        """None where all of a strip must wait."""
        output, widths = self._member.buffer, [[0, 0] for _ in self._axes]
        for source, offset in aliasing.sources_in(self._output):
            buffer = self._buffers[source]
            own = place_of(Access(source, -offset, output.strides), output.shape, buffer)
            if own is None or own.tangled or buffer.dtype.itemsize != output.dtype.itemsize:
                return None
            if any(own.steps[axis] < 1 or own.loops_on(own.axes[axis]) != [axis] for axis in self._axes):
                return None
            for index, run in runs:
                boxes = [box for stage in run.stages for box in stage.boxes]
                for extents, read in {
                    (box.extents, read) for box in boxes for read in box.inputs if read.buffer == source
                }:
                    if (place := place_of(read, extents, buffer)) is None or place.tangled:
                        return None
                    self._widen(widths, own, place, extents, self._grid.owned(self._member, index))
        for axis, each in zip(self._axes, widths):  # whole lines, so that the kernel of the strip's inside serves
            each[:] = [width + -width % max(_LINE // output.strides[axis], 1) for width in each]
        return widths

    def _widen(self, widths: Widths, own: Place, read: Place, extents: Index, owned: Rectangle) -> None:
        """Let the rims hold what one read of a run takes from other strips than its own.

        A cell that is within some distance of any strip's edge, or of the array's, is so near to its own strip's edge.
        """
        shape, rank = self._member.buffer.shape, len(self._axes)
        for axis in range(len(own.corner)):
            (low, high), (first, last) = read.reach(axis, extents), own.reach(axis, shape)
            if high < first or low > last:
                return
        for loop, (axis, (start, stop), width) in enumerate(zip(self._axes, owned, widths)):
            along, origin = own.axes[axis], own.corner[own.axes[axis]]
            step = own.steps[axis]
            low, high = _cells_between(read.reach(along, extents), origin, step)
            from_ends = min(high + 1, shape[axis]), shape[axis] - max(low, 0)
            wanted = [from_ends[0], 0] if from_ends[0] < from_ends[1] else [0, from_ends[1]]
            moves = [read.steps[at] * (read.axes[at] == along) for at in range(rank)]
            if moves == [step * (stop - start) * (at == loop and extents[at] > 1) for at in range(rank)]:
                low, high = _cells_between(read.reach(along, (1,) * rank + extents[rank:]), origin, step)
                wanted = min([max(high + 1 - stop, 0), max(start - low, 0)], wanted, key=sum)
            width[:] = map(max, width, wanted)

    def set_aside(self, index: Index, run: StripRun, widths: Widths | None) -> StripRun:
        stages = []
        for stage in run.stages:
            if stage.buffer == self._output:
                parts = [part for box in stage.boxes for part in self._parts(box, index, widths)]
                inside = tuple([box for box, is_rim in parts if not is_rim])
                outside = tuple([self._packed(box) for box, is_rim in parts if is_rim])
                stages += [WriteStage(each[0].dest.buffer, each, partial=True) for each in (inside, outside) if each]
            else:
                stages.append(stage)  # type: ignore[arg-type]
        return run._replace(stages=tuple(stages))

    def _parts(self, box: Box, index: Index, widths: Widths | None) -> Iterator[tuple[Box, bool]]:
        """Each with whether it belongs to the rim."""
        rank, owned = len(self._axes), self._grid.owned(self._member, index)
        for axis, (start, stop), (before, after) in zip(self._axes, owned, widths or ()):
            extents = (1,) * rank + box.extents[rank:]
            place = place_of(box.dest, extents, self._member.buffer, box.lanes)
            assert place is not None
            (first, last), loops = place.reach(axis, extents), place.loops_on(axis)
            low = max(max(start, 0) + before, first) - first
            high = min(min(stop, self._member.buffer.shape[axis]) - after, last + 1) - first
            if low >= high:
                yield box, True
                return
            for loop in loops:
                yield from [
                    (section(box, loop, *ends), True) for ends in ((0, low), (high, extents[loop])) if ends[0] < ends[1]
                ]
                box = section(box, loop, low, high)
        yield box, widths is None

    def _packed(self, box: Box) -> Box:
        """The box as it writes to the next free part of the rims' buffer."""
        dtype, extents = self._member.buffer.dtype, (*box.extents, box.lanes)
        if self._aside is None:
            self._aside = self._buffers.add(self._member.buffer)
        packed = Access(self._aside, self._bytes, dense_strides(extents, dtype.itemsize))
        dest = box.dest._replace(strides=(*box.dest.strides, dtype.itemsize))
        self._back.append(canonical(Box(extents, dest, (packed,), _moving(self._member.buffer))))
        self._bytes += box.bytes_written
        return box._replace(dest=packed._replace(strides=packed.strides[:-1]))

    def copied_back(self, pass_bytes: int) -> list[Stage]:
        """Rims of more than half of `pass_bytes` count as a pass."""
        if self._aside is None:
            return []
        output = self._member.buffer
        role: Role = "temporary" if 2 * self._bytes > pass_bytes else "small"
        aside = dense(role, (self._bytes // output.dtype.itemsize,), output.dtype)
        self._buffers[self._aside] = aside._replace(reason=_REASON)
        return [WriteStage(self._output, tuple(self._back), partial=True)]
