"""Outputs that share memory with sources: what needs no writing, and what must wait in a temporary."""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import dense_strides
from restride.plan.boxes import canonical
from restride.plan.buffers import Buffers, dense
from restride.plan.model import Access, Box, Role, Stage, Step, WriteStage, written_buffers

_MOST_COMPARISONS = 20_000  # of a write with a read; beyond that, all are taken to collide
_MOST_WORK = 10_000  # for NumPy's exact test of one pair
_BORDER_SHARE = 64  # so small a part of a source, like a boundary row, counts as no pass
_REASON = "what is written to out= is stored first, because it would overwrite elements that are still to be read"


class Alias(NamedTuple):
    """The first element of the buffer `source` lies `offset` bytes after that of the buffer `output`."""

    source: int
    output: int
    offset: int


class _Bytes(NamedTuple):
    """The bytes that an access touches, counted from an output's first element."""

    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    low: int
    high: int

    def stand_in(self) -> Array:
        """An array with this layout. Its memory is not there, and is never read."""
        data = self.offset + (1 << 62), True
        interface = {"version": 3, "typestr": "|u1", "shape": self.extents, "strides": self.strides, "data": data}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def meets(self, other: "_Bytes") -> bool:
        if self.high < other.low or other.high < self.low:
            return False
        return bool(np.may_share_memory(self.stand_in(), other.stand_in(), _MOST_WORK))  # type: ignore[arg-type]


class Aliasing:
    def __init__(self, aliases: Sequence[Alias], buffers: Buffers) -> None:
        self._offsets = {(alias.source, alias.output): alias.offset for alias in aliases}
        self.sources, self.outputs = {alias.source for alias in aliases}, {alias.output for alias in aliases}
        self._buffers = buffers

    def sources_in(self, output: int) -> list[tuple[int, int]]:
        """The sources that may share memory with an output, each with the offset of its alias."""
        return [(source, offset) for (source, other), offset in self._offsets.items() if other == output]

    def collides(self, stage: Stage, readers: Sequence[Stage]) -> bool:
        """Whether a stage writes what it or one of the `readers` reads, other than an element's own old value."""
        return bool(self._colliding([stage, *readers], 0))

    def marked(self, stage: WriteStage) -> WriteStage:
        """The stage, knowing whether it works in place."""
        reads = ((box, read, dest) for box in stage.boxes for dest in _dests(box) for read in box.inputs)
        return stage._replace(in_place=bool(self.outputs) and any(self._is_own_element(*each) for each in reads))

    def changes_nothing(self, box: Box) -> bool:
        """Whether a box copies each element onto itself."""
        return len(box.expression) == 1 and self._is_own_element(box, box.reads[0], box.dest)

    def _is_own_element(self, box: Box, read: Access, dest: Access) -> bool:
        offset = self._offsets.get((read.buffer, dest.buffer))
        if offset is None or box.lanes > 1 or read.lookups or any(read.gathered):
            return False
        itemsizes = {self._buffers[access.buffer].dtype.itemsize for access in (read, dest)}
        return len(itemsizes) == 1 and (read.offset + offset, read.strides) == (dest.offset, dest.strides)

    def is_safe(self, stages: Sequence[Stage]) -> bool:
        """Whether every stage can write straight to its buffers."""
        return not any(self._colliding(stages, position) for position in range(len(stages)))

    def ordered(self, stages: Sequence[Stage]) -> list[Stage]:
        """Stages that overwrite sources go last, after all that still read the old values."""
        return sorted(stages, key=lambda stage: not self.outputs.isdisjoint(written_buffers(stage)))

    def resolved(self, stages: Sequence[Stage]) -> list[Stage]:
        """Boxes that would overwrite what is still to be read write to a temporary, which is copied at the end."""
        result: list[Stage] = []
        copies: list[Stage] = []
        for position, stage in enumerate(stages):
            if not isinstance(stage, WriteStage):
                result.append(stage)
                continue
            colliding = self._colliding(stages, position)
            direct = tuple([box for number, box in enumerate(stage.boxes) if number not in colliding])
            if colliding:
                aside, back = self._through_temporary(stage.buffer, [stage.boxes[number] for number in colliding])
                result.append(aside)
                copies.append(back)
            if direct:
                result.append(self.marked(stage._replace(boxes=direct, partial=stage.partial or bool(colliding))))
        return [*result, *copies]

    def _colliding(self, stages: Sequence[Stage], position: int) -> dict[int, None]:
        """The boxes of one stage that write what it or a later stage reads, other than an element's own old value."""
        stage = stages[position]
        colliding: dict[int, None] = {}
        for output in self.outputs.intersection(written_buffers(stage)):
            reads = [
                (box, read, self._bytes(box, read, self._offsets[read.buffer, output]))
                for later in stages[position:]
                for box in later.boxes
                for read in box.inputs
                if (read.buffer, output) in self._offsets
            ]
            for number, writer in enumerate(stage.boxes):
                (dest,) = [dest for dest in _dests(writer) if dest.buffer == output]
                written = self._bytes(writer, dest, 0, writer.lanes)
                if len(reads) * len(stage.boxes) > _MOST_COMPARISONS or any(
                    written.meets(touched) and not (box is writer and self._is_own_element(box, read, dest))
                    for box, read, touched in reads
                ):
                    colliding[number] = None
        return colliding

    def _bytes(self, box: Box, access: Access, shift: int, lanes: int = 1) -> _Bytes:
        size = lanes * self._buffers[access.buffer].dtype.itemsize
        low, high = box.span(access)
        low, high = low + shift, high + shift + size - 1
        if access.lookups or any(access.gathered):
            return _Bytes(low, (high - low + 1,), (1,), low, high)
        loops = [(extent, stride) for extent, stride in zip((*box.extents, size), (*access.strides, 1)) if stride]
        extents, strides = zip(*loops)
        return _Bytes(access.offset + shift, extents, strides, low, high)

    def _through_temporary(self, output: int, boxes: list[Box]) -> tuple[WriteStage, WriteStage]:
        """A stage that packs the boxes' values into a new buffer, and one that copies them from there to the output."""
        dtype = boxes[0].dtype
        count = sum(math.prod(box.extents) * box.lanes for box in boxes)
        largest = max(self._buffers[source].nbytes for source, _ in self.sources_in(output))
        role: Role = "small" if count * dtype.itemsize * _BORDER_SHARE <= largest else "temporary"
        temporary = self._buffers.add(dense(role, (count,), dtype)._replace(reason=_REASON))
        aside, back, offset = [], [], 0
        for box in boxes:
            extents = (*box.extents, box.lanes)
            packed = Access(temporary, offset, dense_strides(extents, dtype.itemsize))
            aside.append(canonical(box._replace(dest=packed._replace(strides=packed.strides[:-1]))))
            dest = box.dest._replace(strides=(*box.dest.strides, dtype.itemsize))
            back.append(canonical(Box(extents, dest, (packed,), (Step("read", dtype, (0,)),))))
            offset += box.bytes_written
        return WriteStage(temporary, tuple(aside)), WriteStage(output, tuple(back), partial=True)


def _dests(box: Box) -> Iterator[Access]:
    yield box.dest
    yield from (box.reads[position] for position in box.stores)
