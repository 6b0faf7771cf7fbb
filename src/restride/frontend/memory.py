"""Mutable arrays over an immutable graph.

A `Memory` stands for a buffer, and holds the node of its latest contents. A `View` is a chain of slices, transposes and
reshapes of that node. A write through a view undoes those steps to give the memory a new node, and every other view
is then built again on that.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from restride._support.dtypes import Array
from restride.frontend import layouts
from restride.frontend.layouts import Layout, NeedsCopyError
from restride.graph import Broadcast, Guard, Node, Reshape, Slice, Transpose, Unfold, constant, dims, full, movement
from restride.ops.assignment import updated
from restride.ops.indexing import Span

_VIEW_STEPS = (Slice, Transpose, Reshape, Broadcast, Unfold, Guard)


class AliasError(TypeError):
    """A write cannot be carried to everywhere that NumPy would show it."""


class Memory:
    """`layout` is that of the array that owns the buffer, where it is known.

    A `borrowed` memory is the caller's, and is written only if it `is_argument` of a fused call, which stores what has
    become of `original`. `backing` is a real array with the contents, as long as those depend on no argument.
    """

    __slots__ = ("backing", "borrowed", "escaped", "is_argument", "layout", "node", "original", "stale", "twins")

    def __init__(self, node: Node, layout: Layout | None) -> None:
        self.node = self.original = node
        self.layout = layout
        self.borrowed = False
        self.is_argument = False
        self.backing: Array | None = None
        self.escaped = False
        """Whether real arrays that view `backing` have been handed out."""
        self.twins: list[Memory] = []
        """Memories that may be this one in NumPy, with no known way from the cells of one to those of the other."""
        self.stale = False

    def entangle(self, other: Memory) -> None:
        group = list({id(memory): memory for memory in (self, other, *self.twins, *other.twins)}.values())
        for memory in group:
            memory.twins = group

    def prepare_write(self) -> None:
        if self.borrowed and not self.is_argument:
            raise AliasError(
                "in NumPy this assignment would change the caller's array: write `x = x + ...` in place of `x += ...`"
            )
        if self.escaped or any(twin.borrowed or twin.backing is not None for twin in self.twins if twin is not self):
            raise AliasError(
                "in NumPy this could change another array, which restride cannot tell: write `y = y.copy()` in place of"
                " the view"
            )
        for twin in self.twins:
            twin.stale |= twin is not self
        if self.backing is not None:
            self.node, self.backing = _literal(self.backing), None


class View:
    __slots__ = ("_base", "_node", "layout", "memory", "writable")

    def __init__(self, memory: Memory, node: Node, layout: Layout | None, writable: bool = True) -> None:
        self.memory, self.layout, self.writable = memory, layout, writable
        self._base, self._node = memory.node, node

    @classmethod
    def owning(cls, node: Node, layout: Layout | None) -> View:
        return cls(Memory(node, layout), node, layout)

    @property
    def shaped(self) -> Node:
        """A node with this view's shape and dtype, and perhaps with earlier contents."""
        return self._node

    @property
    def node(self) -> Node:
        if self.memory.stale:
            raise AliasError(
                "in NumPy this tensor could share memory with one that has since been changed in place, and restride "
                "cannot tell whether it does: write `y = y + ...` in place of `y += ...`"
            )
        if self._base is not self.memory.node:
            node = self.memory.node
            for step in self.steps():
                node = replace(step, operands=(node,))
            self._base, self._node = self.memory.node, node
        return self._node

    def steps(self) -> list[Node]:
        """The way from the memory to this view."""
        return cast(list[Node], _steps(self._base, self._node))

    def derived(self, node: Node, *, writable: bool = True) -> View:
        """What NumPy gives for `node`, which views this one's latest node: a view, or for some reshapes a copy."""
        steps = _steps(self._node, node)
        if steps is None:
            return self.twin(node)
        layout = self.layout
        for step in steps:
            if layout is None and isinstance(step, Reshape) and not self._is_surely_view(step):
                return self.twin(node)
            try:
                layout = layouts.viewed(layout, step)
            except NeedsCopyError:
                start = View.owning(step, layouts.dense(step))
                return start.derived(node, writable=writable)
        return View(self.memory, node, layout, self.writable and writable)

    def twin(self, node: Node) -> View:
        """A new array, which in NumPy might be a view of this one."""
        other = View.owning(node, None)
        other.memory.entangle(self.memory)
        return other

    def _is_surely_view(self, step: Reshape) -> bool:
        return [n for n in step.shape if n != 1] == [n for n in step.x.shape if n != 1]

    def write(self, value: Node) -> None:
        """Give every cell of the view a new value."""
        if not self.writable:
            raise ValueError("assignment destination is read-only")
        self.memory.prepare_write()
        if self.node is not value:
            self.memory.node = _unviewed(self.steps(), value)

    def real(self, owner: Array) -> Array:
        """The same view of a real array that holds the memory's contents."""
        return on_array(recipe(self.steps()), owner)


Recipe = tuple[tuple[Any, ...], ...]
"""View steps as calls of NumPy: each a function and its further arguments."""


def recipe(steps: Sequence[Node]) -> Recipe:
    calls: list[tuple[Any, ...]] = []
    for step in steps:
        if isinstance(step, Slice):
            cells = range(step.start, step.start + step.count * step.step, step.step)
            calls.append((_sliced, (*[slice(None)] * step.axis, _as_slice(cells))))
        elif isinstance(step, Transpose):
            calls.append((np.ndarray.transpose, step.axes))
        elif isinstance(step, Reshape):
            calls.append((np.ndarray.reshape, step.shape))
        elif isinstance(step, Broadcast):
            calls.append((np.broadcast_to, step.shape))
        elif isinstance(step, Unfold):
            for grid in step.grids:
                calls.append((_windows, grid.window, grid.axis))
                calls.append((_sliced, (*[slice(None)] * grid.axis, slice(None, None, grid.stride))))
    return tuple(calls)


def on_array(calls: Recipe, array: Array) -> Array:
    for function, *arguments in calls:
        array = function(array, *arguments)
    return array


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


_sliced = np.ndarray.__getitem__
_windows = functools.partial(np.lib.stride_tricks.sliding_window_view, writeable=True)


def _as_slice(cells: range) -> slice:
    return slice(cells.start, cells.stop if cells.stop >= 0 else None, cells.step) if cells else slice(0)


def _steps(base: Node, node: Node) -> list[Node] | None:
    steps: list[Node] = []
    while node is not base:
        if not isinstance(node, _VIEW_STEPS):
            return None
        steps.append(node)
        node = node.x
    return steps[::-1]


def _unviewed(steps: list[Node], value: Node) -> Node:
    """The contents of the memory, once the view that `steps` lead to holds `value`."""
    while steps:
        step = steps.pop()
        if isinstance(step, Slice):
            spans: dict[int, Span] = {step.axis: (step.start, step.step, step.count)}
            while steps and isinstance(earlier := steps[-1], Slice) and earlier.axis not in spans:
                spans[earlier.axis], step = (earlier.start, earlier.step, earlier.count), steps.pop()
            value = updated(step.x, [spans.get(axis, (0, 1, n)) for axis, n in enumerate(step.x.shape)], value)
        elif isinstance(step, Transpose):
            value = movement.transpose(value, [step.axes.index(axis) for axis in range(step.ndim)])
        elif isinstance(step, Reshape):
            value = movement.reshape(value, step.x.shape)
        elif isinstance(step, Guard):
            value = replace(step, operands=(value,))
        elif dims.product(step.shape) == 0:
            value = step.x
        else:
            raise AliasError("this view may hold a cell more than once: assign to a slice in place of it")
    return value


def _literal(array: Array) -> Node:
    """A constant that reads one element, where they are all alike."""
    first = array.ravel()[:1]
    if array.size and not array.dtype.hasobject and array.tobytes() == first.tobytes() * array.size:
        return full(array.shape, array.dtype, first.reshape(()).copy())
    return constant(array.copy(), array.dtype)
