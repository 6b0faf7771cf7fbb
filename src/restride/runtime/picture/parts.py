"""The offsets and strides of a box, turned back into bounds on each axis of its buffers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride.plan.model import Access, AccumulateStage, Box, Buffer, Plan, Stage

_SAMPLES = 64


class Span(NamedTuple):
    """The positions from `low` to `high` that a box touches on one axis. `step` is 0 where it follows a table."""

    low: int
    high: int
    step: int


Region = tuple[Span, ...]


class Part(NamedTuple):
    """A box, with each region that it reads beside the position of that buffer."""

    box: Box
    filled: Region
    reads: list[tuple[int, Region]]


def connected(target: Buffer, box: Box) -> list[Box]:
    """One box may fill places that lie far apart, such as both borders of an image. Those are drawn separately."""

    def area(box: Box) -> int:
        return math.prod(span.high - span.low + 1 for span in _region_of(target, box.dest, box.extents))

    pieces = [box]
    for loop in [loop for loop, extent in enumerate(box.extents) if extent == 2 and not box.tables][:6]:
        extents = (*pieces[0].extents[:loop], 1, *pieces[0].extents[loop + 1 :])
        halves = [
            piece.with_accesses(extents, [a._replace(offset=a.offset + half * a.strides[loop]) for a in piece.accesses])
            for piece in pieces
            for half in (0, 1)
        ]
        if 2 * area(halves[0]) < area(pieces[0]):
            pieces = halves
    return pieces


def part_of(plan: Plan, stage: Stage, box: Box) -> Part:
    target = plan.buffers[stage.buffer]
    if isinstance(stage, AccumulateStage):
        filled = tuple(Span(0, extent - 1, 1) for extent in target.shape)
    else:
        lanes = box.dest._replace(strides=(*box.dest.strides, target.dtype.itemsize))
        filled = _region_of(target, lanes, (*box.extents, box.lanes))
    reads = [(read.buffer, _region_of(plan.buffers[read.buffer], read, box.extents)) for read in box.reads]
    return Part(box, filled, reads)


def _region_of(buffer: Buffer, access: Access, extents: Sequence[int]) -> Region:
    """The bounds, axis by axis, of what a loop nest touches."""
    first = _coordinates(buffer, np.array([access.offset]))[:, 0]
    low, high, gaps = first.copy(), first.copy(), np.zeros_like(first)
    forward, whole, order = np.zeros(len(first), bool), np.zeros(len(first), bool), _slowest_first(buffer)
    for extent, stride in zip(extents, access.strides):
        steps = np.union1d(np.arange(min(extent, _SAMPLES)), (extent - 1) - np.arange(min(extent, _SAMPLES)))
        moves = _coordinates(buffer, access.offset + steps * stride) - first[:, None]
        low, high = low + moves.min(axis=1), high + moves.max(axis=1)
        if extent < 2 or (moves == moves[:, 1:2] * steps).all():
            gaps, forward = np.gcd(gaps, moves[:, min(extent - 1, 1)]), forward | (moves[:, -1] > 0)
            continue
        # A loop that runs across several axes wraps around all but the slowest of them.
        slowest = int(moves[order].any(axis=1).argmax())
        for rank, axis in enumerate(order[slowest:]):
            pitch = buffer.strides[axis]
            if moves[axis].any() or abs(pitch) >= abs(stride):
                gap = math.gcd(stride // pitch, buffer.shape[axis]) if rank and stride % pitch == 0 else 1
                gaps[axis] = math.gcd(gaps[axis], gap)
                whole[axis] |= rank > 0
                forward[axis] |= stride * pitch > 0
    looked_up = {abs(step) for _, step in access.lookups}
    last = access.offset + sum((extent - 1) * stride for extent, stride in zip(extents, access.strides))
    corner = _coordinates(buffer, np.array([last]))[:, 0]
    spans = []
    for axis, extent in enumerate(buffer.shape):
        if abs(buffer.strides[axis]) in looked_up and extent > 1:
            spans.append(Span(0, extent - 1, 0))
            continue
        gap = int(gaps[axis]) or 1
        start, end = int(min(low[axis], corner[axis])), int(max(high[axis], corner[axis]))
        if start < 0 or end >= extent:
            start, end, gap = 0, extent - 1, 1
        elif whole[axis]:
            start, end = start % gap, extent - 1 - (extent - 1 - start) % gap
        spans.append(Span(start, end, gap if forward[axis] or start == end else -gap))
    return tuple(spans)


def _slowest_first(buffer: Buffer) -> list[int]:
    moving = [axis for axis, extent in enumerate(buffer.shape) if extent > 1 and buffer.strides[axis]]
    return sorted(moving, key=lambda axis: -abs(buffer.strides[axis]))


def _coordinates(buffer: Buffer, offsets: np.ndarray) -> np.ndarray:
    """The index on each axis of the elements at these byte offsets."""
    result = np.zeros((len(buffer.shape), len(offsets)), np.int64)
    rest = offsets - sum(min(stride, 0) * (extent - 1) for extent, stride in zip(buffer.shape, buffer.strides))
    for axis in _slowest_first(buffer):
        stride, last = buffer.strides[axis], buffer.shape[axis] - 1
        index = np.clip(rest // abs(stride), 0, last)
        result[axis], rest = index if stride > 0 else last - index, rest - index * abs(stride)
    return result
