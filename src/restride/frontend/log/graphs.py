"""From a key to a graph. A write gives its memory a new node, so the graph has neither views nor writes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from restride import ops
from restride._support import background
from restride._support.layout import dense_strides, is_dense
from restride.frontend.log import regions
from restride.frontend.log.keys import Frame, Key, Role
from restride.frontend.log.operations import Layout
from restride.frontend.log.regions import View
from restride.graph import Node, Source, full, movement, unknowns

_MOST_WRITES_PASSED = 64


class Output(NamedTuple):
    """A node, and the view of a frame that gets it."""

    node: Node
    frame: int
    offset: int
    layout: Layout


class Graph(NamedTuple):
    """`inputs` has the position of the frame that each source reads."""

    inputs: dict[Source, int]
    outputs: list[Output]


def graph_of(key: Key) -> Graph:
    """Raises TypeError or ValueError where the lines have none."""
    contents = [_Contents(frame) for frame in key.frames]
    for operation, *places in key.lines:
        for frame, offset, layout in zip(places[::2], places[1::2], operation.layouts):
            contents[frame].note(offset, layout)
    for operation, *places in key.lines:
        background.checkpoint()
        views = [
            (contents[at], offset, layout) for at, offset, layout in zip(places[::2], places[1::2], operation.layouts)
        ]
        count = len(operation.operands)
        results = operation.form.nodes([each.read(*view) for each, *view in views[:count]], operation.numbers)
        targets = views[count:] if operation.form.target is None else [views[operation.form.target]]
        for (target, offset, layout), node in zip(targets, results, strict=True):
            target.write(offset, layout, node)
    outputs = [Output(node, at, *view) for at, each in enumerate(contents) for node, *view in each.changes()]  # type: ignore[arg-type]
    used = set(unknowns([output.node for output in outputs])[0])
    if any(source.data is None for source in used - {each.source for each in contents}):
        raise TypeError("a result that is used is left to its library")
    return Graph({each.source: at for at, each in enumerate(contents) if each.source in used}, outputs)


def memory_order(layout: Layout) -> list[int]:
    """The axes from the outermost. Those of extent 1 stay in their places."""
    shape, strides, _ = layout
    moving = iter(sorted([axis for axis, extent in enumerate(shape) if extent != 1], key=lambda axis: -strides[axis]))
    return [axis if extent == 1 else next(moving) for axis, extent in enumerate(shape)]


class _Contents:
    """A frame's node has the axes of its one view, or else any shape whose C order is that of the memory."""

    def __init__(self, frame: Frame) -> None:
        self._role, self._layout, self._is_whole = frame
        shape, _, dtype = self._layout
        self._grid = shape if self._is_whole else tuple([shape[axis] for axis in memory_order(self._layout)])
        self.source = Source((), shape, dtype) if self._role in (Role.READ, Role.UPDATED) else None
        self._node = self.source or full(self._grid, dtype)
        self._views: list[View] = []
        self._history: list[tuple[Node, regions.Box, Node]] = []
        """For the latest writes: the node before, the box, and its values."""
        self._writes: list[tuple[int, Layout]] = []
        is_box = not self._is_whole and self.source is not None and not is_dense(shape, self._layout[1], dtype.itemsize)
        self._pitches = [stride // dtype.itemsize for stride in self._layout[1]] if is_box else None
        """Those of the array of which the frame is a box. Its node has the box's cells alone."""

    def note(self, offset: int, layout: Layout) -> None:
        if not self._is_whole and layout[2] == self._layout[2]:
            self._views.append(self._view(offset, layout))

    def read(self, offset: int, layout: Layout) -> Node:
        if self._is_whole:
            return self._node
        node, view = self._as(layout), self._view(offset, layout)
        box = regions.box_of(view, node, self._grids(layout))
        # A read goes past the writes that miss it, and so need not be planned through their joins.
        for before, written, value in self._history[:-_MOST_WRITES_PASSED:-1] if box and node is self._node else ():
            assert box is not None
            if not regions.are_apart(box, written):
                inner = regions.within(box, written)
                if inner is not None and self._is_never_straddled(written):
                    return regions.read(value, view, inner)
                break
            node = before
        return regions.read(node, view, box)

    def _is_never_straddled(self, written: regions.Box) -> bool:
        """A stencil reads across the edge of what was written, and is best served by one stored copy of it all."""
        return all(
            box and (regions.are_apart(box, written) or regions.within(box, written) or regions.within(written, box))
            for box in self._boxes
        )

    @functools.cached_property
    def _boxes(self) -> list[regions.Box | None]:
        return [regions.box_of(view, self._node, self._grids(self._layout)) for view in self._views]

    def write(self, offset: int, layout: Layout, node: Node) -> None:
        if node.shape != layout[0] or node.dtype != layout[2]:
            raise TypeError(f"gives {node!r} where its library gives {layout[2]}{list(layout[0])}")
        self._writes.append((offset, layout))
        if self._is_whole:
            self._node = node
            return
        before = self._as(layout)
        box = regions.box_of(self._view(offset, layout), before, self._grids(layout))
        if box is None:
            raise TypeError("writes through a view that is no box of its array")
        value = regions.in_box(node, box)
        self._history = [*self._history[-_MOST_WRITES_PASSED:], (before, box, value)] if before is self._node else []
        self._node = regions.written(before, box, value)

    def changes(self) -> list[tuple[Node, int, Layout]]:
        """What the program must store: each node with its offset and its layout."""
        if self._role in (Role.READ, Role.DEAD) or not self._writes:
            return []
        if self._role is Role.FILLED:
            node = movement.transpose(self._node, memory_order(self._layout)) if self._is_whole else self._node
            shape: tuple[int, ...] = node.shape  # type: ignore[assignment]
            return [(node, 0, (shape, dense_strides(shape, node.dtype.itemsize), node.dtype))]
        if self._is_whole:
            return [(self._node, 0, self._layout)]
        dtype, writes = self._node.dtype, self._writes
        if all(layout[2] == dtype for _, layout in writes):
            grid: Any = self._grid if self._pitches else self._node.shape
            views = regions.cover([self._view(*each) for each in writes], grid)
            if self._pitches:
                views = [regions.repitched(view, self._units, self._pitches) for view in views]
            size = dtype.itemsize
            writes = [(at * size, (shape, tuple([step * size for step in steps]), dtype)) for at, shape, steps in views]
        return [(self.read(*each), *each) for each in dict.fromkeys(writes)]

    @property
    def _units(self) -> list[int]:
        """The node's strides. An axis of one cell takes no step, so its stride is made to lose to the next."""
        return [unit if extent > 1 else 1 << 62 for extent, unit in zip(self._grid, dense_strides(self._grid))]

    def _view(self, offset: int, layout: Layout) -> View:
        view = _in_elements(offset, layout)
        return view if self._pitches is None else regions.repitched(view, self._pitches, dense_strides(self._grid))

    def _as(self, layout: Layout) -> Node:
        node, dtype = self._node, layout[2]
        if node.dtype == dtype:
            return node
        fits = node.ndim and node.shape[-1] * node.dtype.itemsize % dtype.itemsize == 0
        return ops.view(node if fits else movement.reshape(node, (math.prod(node.shape),)), dtype)

    def _grids(self, layout: Layout) -> Iterator[tuple[int, ...]]:
        if layout[2] == self._layout[2]:
            yield self._grid
            for view in self._views:
                yield from regions.own_grid(view, math.prod(self._grid))


def _in_elements(offset: int, layout: Layout) -> View:
    shape, strides, dtype = layout
    size = dtype.itemsize
    if any(number % size for number in (offset, *strides)):
        raise TypeError("views an array between its elements")
    return View(offset // size, shape, tuple([stride // size for stride in strides]))
