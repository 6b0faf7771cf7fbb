"""Primitives that rearrange elements, and the sum that is a broadcast's adjoint."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from restride._support.dtypes import DType, accumulator
from restride.graph import dims
from restride.graph.casts import constant
from restride.graph.dims import Extent, Shape
from restride.graph.node import Node


@dataclass(eq=False, repr=False)
class Reshape(Node):
    """The same elements in C order, under new extents."""

    extents: Shape

    def result(self) -> tuple[Shape, DType]:
        return self.extents, self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node:
        return reshape(gradient, self.x.shape)


@dataclass(eq=False, repr=False)
class Transpose(Node):
    axes: tuple[int, ...]

    def result(self) -> tuple[Shape, DType]:
        return tuple([self.x.shape[axis] for axis in self.axes]), self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node:
        return Transpose((gradient,), tuple(map(self.axes.index, range(self.ndim))))


@dataclass(eq=False, repr=False)
class Slice(Node):
    """Elements `start + i * step` of one axis, for `i` below `count`. All lie inside; `step` is not 0."""

    axis: int
    start: Extent
    step: Extent
    count: Extent

    def __post_init__(self) -> None:
        # A start or a step that is never used may be too large for any index type.
        if self.count in (0, 1):
            object.__setattr__(self, "step", -1 if self.step == -1 else 1)
            object.__setattr__(self, "start", self.start if self.count else 0)
        super().__post_init__()

    def result(self) -> tuple[Shape, DType]:
        return with_extent(self.x.shape, self.axis, self.count), self.x.dtype

    def ascending(self, gradient: Node) -> tuple[Extent, Node]:
        """The lowest position that is read, and `gradient` in the order of rising positions."""
        count, backward = self.count, dims.less(self.step, 0)
        first = dims.where(backward, self.start + (count - 1) * self.step, self.start)
        start, step = dims.where(backward, count - 1, 0), dims.where(backward, -1, 1)
        return first, sliced(gradient, self.axis, start, count, step)

    def adjoint(self, gradient: Node, position: int) -> Node:
        axis, count = self.axis, self.count
        first, gradient = self.ascending(gradient)
        first = dims.where(dims.equal(count, 0), 0, first)
        gap = dims.maximum(self.step, -self.step) - 1
        if gap != 0:
            # Each element has its period's zeros around it, so that periods begin where the axis does if they can.
            gap = dims.where(dims.less(count, 2), 0, gap)
            lead = dims.minimum(first, gap) if dims.is_known(first, gap) else 0
            first -= lead
            column = reshape(gradient, (*self.shape[: axis + 1], 1, *self.shape[axis + 1 :]))
            periods = zero_pad(column, axis + 1, lead, gap - lead)
            spread = reshape(periods, with_extent(self.shape, axis, count * (gap + 1)))
            gradient = sliced(spread, axis, 0, dims.minimum(spread.shape[axis], self.x.shape[axis] - first))
        padded = zero_pad(gradient, axis, first, self.x.shape[axis] - first - gradient.shape[axis])
        return reshape(padded, self.x.shape)


@dataclass(eq=False, repr=False)
class Concat(Node):
    """Operands of one dtype, end to end along `axis`."""

    axis: int

    @cached_property
    def starts(self) -> list[Extent]:
        """Where each operand begins, and then the whole extent."""
        return [0, *itertools.accumulate([operand.shape[self.axis] for operand in self.operands])]

    def result(self) -> tuple[Shape, DType]:
        return with_extent(self.x.shape, self.axis, self.starts[-1]), self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node:
        operand = self.operands[position]
        return reshape(sliced(gradient, self.axis, self.starts[position], operand.shape[self.axis]), operand.shape)


@dataclass(eq=False, repr=False)
class Broadcast(Node):
    """Axes of extent 1 repeated up to `extents`, which has the operand's rank."""

    extents: Shape

    def result(self) -> tuple[Shape, DType]:
        return self.extents, self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node:
        return Reduce((gradient,), self.x.shape)


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """`op`, which is add, maximum or minimum, over each axis that has extent 1 in `extents`.

    Floats are added in a wider type, and rounded once.
    """

    extents: Shape
    op: str = "add"

    def result(self) -> tuple[Shape, DType]:
        return self.extents, self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        from restride.graph.elementwise import Term  # which is itself built on this module

        if self.op == "add":
            return broadcast(gradient, self.x.shape)
        if self.dtype.kind in "biu":
            return None
        # The elements that tie for the extreme share its gradient evenly.
        x, wide = Term(self.x), accumulator(self.dtype)
        chosen = x.equals(Term(broadcast(self, self.x.shape))) | x.is_nan()
        share = Term(gradient).cast(wide) / Term(Reduce((chosen.cast(wide).node,), self.extents))
        return Term(broadcast(share.cast(self.dtype).node, self.x.shape)).only(chosen).node


def with_extent(shape: Shape, axis: int, extent: Extent) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def reshape(x: Node, shape: Sequence[Extent]) -> Node:
    return x if x.shape == tuple(shape) else Reshape((x,), tuple(shape))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == sorted(axes) else Transpose((x,), tuple(axes))


def sliced(x: Node, axis: int, start: Extent, count: Extent, step: Extent = 1) -> Node:
    return x if (count, step, start) == (x.shape[axis], 1, 0) else Slice((x,), axis, start, step, count)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def broadcast(x: Node, shape: Sequence[Extent]) -> Node:
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return x if x.shape == tuple(shape) else Broadcast((x,), tuple(shape))


def full(shape: Sequence[Extent], dtype: DType, value: object = None) -> Node:
    """One value everywhere; by default the dtype's zero."""
    return broadcast(constant(np.zeros((), dtype) if value is None else value, dtype), shape)


def zero_pad(x: Node, axis: int, before: Extent, after: Extent) -> Node:
    head, tail = ([full(with_extent(x.shape, axis, width), x.dtype)] if width != 0 else [] for width in (before, after))
    return concat([*head, x, *tail], axis)
