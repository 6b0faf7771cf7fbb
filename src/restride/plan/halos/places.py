"""Accesses in the coordinates of their buffers, and the stages of a group seen that way."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from restride.plan.boxes import with_a_loop_for_each_axis
from restride.plan.model import Access, Box, Buffer, ReduceStage, WriteStage, written_buffers


class Place(NamedTuple):
    """An access begins at the cell `corner`, and loop `i` moves it `steps[i]` cells along `axes[i]`.

    On the `tangled` axes it runs over the end of one and into the next, so none of them can be cut.
    """

    corner: tuple[int, ...]
    axes: tuple[int, ...]
    steps: tuple[int, ...]
    tangled: frozenset[int]

    def reach(self, axis: int, extents: Sequence[int]) -> tuple[int, int]:
        """The first and the last cell on one axis."""
        low = high = self.corner[axis]
        for along, step, extent in zip(self.axes, self.steps, extents):
            if along == axis:
                low, high = low + min(step, 0) * (extent - 1), high + max(step, 0) * (extent - 1)
        return low, high

    def loops_on(self, axis: int) -> list[int]:
        return [loop for loop, step in enumerate(self.steps) if step and self.axes[loop] == axis]

    def can_cut(self, axis: int) -> bool:
        """Whether a destination fills a solid stretch of an axis, with at most one loop."""
        return axis not in self.tangled and [self.steps[loop] for loop in self.loops_on(axis)] in ([], [1])


@functools.lru_cache(256)
def axes_by_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int] | None:
    """The axes that have several cells, from the outermost. None unless each stride clears the axes inside it."""
    axes = sorted([axis for axis, extent in enumerate(shape) if extent > 1], key=strides.__getitem__, reverse=True)
    covered = 0
    for axis in reversed(axes):
        if strides[axis] <= covered:
            return None
        covered += strides[axis] * (shape[axis] - 1)
    return axes


def packed_strides(buffer: Buffer, shape: Sequence[int] = ()) -> tuple[int, ...]:
    """Those of a dense array of the buffer's shape, or of a part of that, whose axes lie in the buffer's order."""
    strides, size = [0] * len(buffer.shape), buffer.dtype.itemsize
    for axis in reversed(axes_by_stride(buffer.shape, buffer.strides) or ()):
        strides[axis], size = size, size * (shape or buffer.shape)[axis]
    return tuple(strides)


def place_of(access: Access, extents: Sequence[int], buffer: Buffer, lanes: int = 1) -> Place | None:
    """None where a loop moves along two axes at once, or the data decides where the access goes."""
    shape, pitches = buffer.shape, buffer.strides
    order = axes_by_stride(shape, pitches)
    if not order or access.lookups or any(access.gathered):
        return None
    corner, rest = [0] * len(shape), access.offset
    for axis in order:
        corner[axis], rest = divmod(rest, pitches[axis])
    lows, highs, axes, steps = corner.copy(), corner.copy(), [], []
    for extent, stride in zip(extents, access.strides):
        stride *= extent > 1
        axis = next((axis for axis in order if pitches[axis] <= abs(stride)), order[0])
        step, misses = divmod(stride, pitches[axis])
        rest |= misses
        (highs if step > 0 else lows)[axis] += step * (extent - 1)
        axes.append(axis)
        steps.append(step)
    highs[order[-1]] += lanes - 1
    tangled = {order[-1]} if lanes > 1 else set()
    for inner, outer in zip(order[::-1], order[-2::-1]):
        if lows[inner] < 0 or highs[inner] >= shape[inner]:
            rest |= pitches[outer] - pitches[inner] * shape[inner]
            lows[outer], highs[outer] = (ends[outer] + ends[inner] // shape[inner] for ends in (lows, highs))
            tangled |= {inner, outer}
    return None if rest else Place(tuple(corner), tuple(axes), tuple(steps), frozenset(tangled))


class PlacedBox(NamedTuple):
    """`places` has one entry for each access. It is None too for a buffer that no stage writes."""

    box: Box
    places: tuple[Place | None, ...]

    @property
    def dest(self) -> Place:
        assert self.places[0] is not None
        return self.places[0]


def placed(box: Box, buffers: Sequence[Buffer]) -> PlacedBox:
    box = with_a_loop_for_each_axis(box, 0, sorted(buffers[box.dest.buffer].strides, reverse=True))
    places = [
        place_of(access, box.extents, buffers[access.buffer], 1 if position else box.lanes)
        if buffers[access.buffer].role not in ("source", "constant")
        else None
        for position, access in enumerate(box.accesses)
    ]
    return PlacedBox(box, tuple(places))


class Span(NamedTuple):
    """What a strip takes of one axis of a buffer, if the strip has `n` cells from `start` on one of the group's axes.

    It is about the cells from `scale * start + low` up to `scale * (start + n) + high`.
    """

    axis: int
    scale: int
    low: int
    high: int


class Member:
    """The stages that write one buffer, or several that lie alike. Totals have two: one fills them, and one reduces."""

    def __init__(self, stages: Sequence[WriteStage | ReduceStage], buffers: Sequence[Buffer]) -> None:
        self.stages, self.written = stages, written_buffers(stages[0])
        self.buffer = buffers[self.written[0]]
        self.boxes = [[placed(box, buffers) for box in stage.boxes] for stage in stages]
        self.spans: dict[int, Span] = {}
        """For each of its group's axes."""
        self.is_needed_later = False

    @property
    def every_box(self) -> list[PlacedBox]:
        return [box for boxes in self.boxes for box in boxes]

    @functools.cached_property
    def cuttable(self) -> list[int]:
        """The axes that it can be cut along, from the outermost."""
        dests = [box.places[at] for box in self.every_box for at in (0, *[1 + store for store in box.box.stores])]
        order = axes_by_stride(self.buffer.shape, self.buffer.strides) or []
        return [axis for axis in order if all(dest is not None and dest.can_cut(axis) for dest in dests)]

    @functools.cached_property
    def work(self) -> int:
        """Its steps, times the bytes that each computes."""
        boxes = [each.box for each in self.every_box]
        moving = [
            sum(step.op != "read" or any(box.reads[step.args[0]].strides) for step in box.expression) for box in boxes
        ]
        return sum(steps * math.prod(box.extents) * box.dtype.itemsize for box, steps in zip(boxes, moving))
