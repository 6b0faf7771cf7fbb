"""A log's lines as a key: all that a program depends on, and no address or value."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._support.layout import dense_strides, is_dense
from restride.frontend.log.lines import lines_of, views_of
from restride.frontend.log.memories import extent_of
from restride.frontend.log.operations import Layout, Operation
from restride.frontend.log.regions import View, cells_of, own_grid
from restride.frontend.log.replay import Batch


class Role(enum.IntEnum):
    READ = enum.auto()
    """It had contents before. If lines change them, nobody else will see it."""
    UPDATED = enum.auto()
    FILLED = enum.auto()
    """A late memory that is alive."""
    SPARSE = enum.auto()
    """The same, of which only the written parts may be touched."""
    DEAD = enum.auto()


Frame = tuple[Role, Layout, bool]
"""The part of a memory that a program sees, and whether every line uses exactly that view of it."""


class Key(NamedTuple):
    """Each line is an operation, and then a frame's position and an offset in it for each operand and result."""

    frames: tuple[Frame, ...]
    lines: tuple[tuple[Any, ...], ...]

    def family(self) -> object:
        """Equal for keys that differ only in their `sizes`."""
        frames = [(role, len(layout[0]), layout[2], is_whole) for role, layout, is_whole in self.frames]
        return *frames, *[(line[0].form, line[1::2]) for line in self.lines]

    def sizes(self) -> list[Any]:
        sizes: list[Any] = []
        for _, (shape, strides, _), _ in self.frames:
            sizes += shape
            sizes += strides
        for line in self.lines:
            sizes += line[0].sizes
            sizes += line[2::2]
        return sizes

    def with_sizes(self, sizes: Sequence[Any]) -> Key:
        rest = iter(sizes)

        def taken(like: Sequence[Any]) -> tuple[Any, ...]:
            return tuple([next(rest) for _ in like])

        def resized(layout: Layout) -> Layout:
            return taken(layout[0]), taken(layout[1]), layout[2]

        frames = tuple([(role, resized(layout), is_whole) for role, layout, is_whole in self.frames])
        lines = []
        for old, *places in self.lines:
            new = Operation(old.form, taken(old.numbers), [*map(resized, old.operands)], [*map(resized, old.results)])
            places[1::2] = taken(places[1::2])
            lines.append((new, *places))
        return Key(frames, tuple(lines))


def key_of(batch: Batch) -> tuple[Key, list[int], list[int]]:
    """Also gives the offset of each frame in its memory, and the memories whose whole layout it rests on."""
    lines, memories = lines_of(batch.flat, batch.memories, batch.constants)
    used, written = views_of(lines), {memory for line in lines for memory in line.written}
    frames, origins, spread = [], [], []
    for memory, owner in itertools.zip_longest(memories, batch.alive):
        views = [*used.get(memory, ())]
        is_kept = owner is not None and memory in written
        if memory.is_late:
            role = Role.DEAD if not is_kept else Role.SPARSE if memory.is_sparse else Role.FILLED
            origin, layout, is_whole = 0, memory.layout, views == [(0, memory.layout)]
        else:
            role, is_whole = Role.UPDATED if is_kept else Role.READ, len(views) < 2
            origin, layout = views[0] if views else (0, ((), (), memory.layout[2]))
            if not is_whole:
                origin, layout = _part_with(memory.layout, [(offset - memory.start, each) for offset, each in views])
                origin += memory.start
                spread.append(memory.index)
        frames.append((role, layout, is_whole))
        origins.append(origin)
    keyed = [
        (operation, *[n for each, offset in zip(found, offsets) for n in (each.index, offset - origins[each.index])])
        for operation, found, offsets in lines
    ]
    return Key(tuple(frames), tuple(keyed)), origins, spread


def _stretch_with(whole: Layout, views: Sequence[tuple[int, Layout]]) -> tuple[int, Layout]:
    """For an array that says nothing of how its views see it, as the bytes of a file do. It has whole rows, if any."""
    lows, highs = zip(*[extent_of(*view) for view in views])
    _, (_, strides, dtype) = views[0]
    low, size = min(lows), max(highs) - min(lows)
    row = max([*map(abs, strides), dtype.itemsize])
    size += -size % row if low + size + -size % row <= extent_of(0, whole)[1] else 0
    return low, ((size // dtype.itemsize,), (dtype.itemsize,), dtype)


def _part_with(whole: Layout, views: Sequence[tuple[int, Layout]]) -> tuple[int, Layout]:
    """A box of an array that holds these views of it. So each image of a stack, or each plane, makes the same key."""
    shape, strides, dtype = whole
    axes = sorted([axis for axis in range(len(shape)) if shape[axis] > 1], key=strides.__getitem__, reverse=True)
    shape, strides = tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes])
    dtypes = {layout[2] for _, layout in views}
    if not axes or not is_dense(shape, strides, dtype.itemsize) or dtype not in dtypes:
        return _stretch_with(whole, views)
    if len(shape) == 1:  # it may have been reshaped
        seen = [View(0, extents, tuple([step // dtype.itemsize for step in steps])) for _, (extents, steps, _) in views]
        shape = next(
            (grid for view in seen for grid in own_grid(view, shape[0]) if len(grid) == len(view.shape)), shape
        )
        strides = dense_strides(shape, dtype.itemsize)
    if len(shape) == 1:
        return 0, (shape, strides, dtype)
    lows, highs = zip(*[extent_of(*view) for view in views])
    first, stop = min(lows) // strides[0], -(-max(highs) // strides[0])
    if (stop - first) * 2 > shape[0]:
        first, stop = 0, shape[0]
    starts, counts = [first] + [0] * (len(shape) - 1), [stop - first, *shape[1:]]
    boxes = [cells_of(offset, layout, shape, strides) if layout[2] == dtype else None for offset, layout in views]
    for axis in range(1, len(shape)) if None not in boxes else ():
        first, last = min(box[axis][0] for box in boxes if box), max(box[axis][1] for box in boxes if box)
        if (last + 1 - first) * 2 <= shape[axis]:
            starts[axis], counts[axis] = first, last + 1 - first
    return sum(map(operator.mul, starts, strides)), (tuple(counts), strides, dtype)
