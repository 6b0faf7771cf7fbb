"""Windows on a regular grid or at run-time positions, and the merges that are their adjoints."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import INT64, Array, DType, accumulator, is_inexact
from restride.graph import dims
from restride.graph.casts import cast
from restride.graph.dims import Extent, Shape
from restride.graph.elementwise import apply, masked
from restride.graph.movement import broadcast, full, reshape
from restride.graph.node import Iota, Node


class Grid(NamedTuple):
    """`count` windows along an axis of extent `size`.

    Window `i` starts at `min(i * stride, size - span)`: only a shifted last window meets that limit.
    """

    axis: int
    size: Extent
    count: Extent  # type: ignore[assignment]
    window: Extent
    stride: Extent
    dilation: Extent

    @property
    def span(self) -> Extent:
        return (self.window - 1) * self.dilation + 1

    def bounded(self) -> Grid:
        """The same windows, without a stride or a dilation that is never taken and may fit no index type."""
        if not dims.is_known(*self):
            return self
        return self._replace(
            stride=dims.minimum(self.stride, self.size), dilation=dims.minimum(self.dilation, self.size)
        )


@dataclass(eq=False, repr=False)
class Unfold(Node):
    """Window positions take the place of each grid's axis, and the windows' own axes go last."""

    grids: tuple[Grid, ...]

    def result(self) -> tuple[Shape, DType]:
        positions = _with_extents(self.x.shape, {grid.axis: grid.count for grid in self.grids})
        return positions + tuple(grid.window for grid in self.grids), self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node:
        wide = _widened(gradient)
        return cast(Fold((wide,), "sum", np.zeros((), wide.dtype), self.grids), self.dtype)


@dataclass(eq=False, repr=False)
class Crops(Node):
    """One window of `x` for each row of the second operand, an integer array of shape (windows, len(axes)).

    `bounds` says what a start outside the axis means: `raise`, `clamp`, `wrap`, or `index` (count from the end
    if negative, then raise).
    """

    axes: tuple[int, ...]
    window: Shape
    bounds: str

    def result(self) -> tuple[Shape, DType]:
        count = self.operands[1].shape[0]
        return (count, *_with_extents(self.x.shape, dict(zip(self.axes, self.window)))), self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        if position:
            return None
        wide, size = _widened(gradient), tuple(self.x.shape[axis] for axis in self.axes)
        total = Paste((wide, self.operands[1]), "sum", np.zeros((), wide.dtype), self.axes, size, self.bounds)
        return cast(total, self.dtype)


@dataclass(eq=False, repr=False)
class Merge(Node):
    """Windows combined into one array by `reduce`: sum, max, min or last, in C order of the windows.

    A sum starts from zero. A cell that no window covers gets `fill`.
    """

    reduce: str
    fill: Array

    def windows_of(self, canvas: Node) -> Node:
        """Cut an array of this node's shape into the windows that this node merges."""
        raise NotImplementedError

    def position_axes(self) -> tuple[int, ...]:
        """The operand's axes that count windows, most significant first."""
        raise NotImplementedError

    def merging(self, windows: Node, reduce: str) -> Node:
        """The same merge of other windows, with zero where none covers."""
        return replace(self, operands=(windows, *self.operands[1:]), reduce=reduce, fill=np.zeros((), windows.dtype))

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        if position:
            return None
        if self.reduce == "sum":
            return self.windows_of(gradient)
        if self.reduce == "last" or not is_inexact(self.dtype):
            return masked(self.windows_of(gradient), self._last_winner())
        winners = apply("equal", self.x, self.windows_of(self))
        ties = self.merging(cast(winners, accumulator(self.dtype)), "sum")
        share = cast(apply("divide", _widened(gradient), ties), self.dtype)
        return masked(self.windows_of(share), winners)

    def _last_winner(self) -> Node:
        """Where a window is the last one to hold the result's value."""
        shape, axes = self.x.shape, self.position_axes()
        serial = reshape(
            Iota((), dims.product(shape[axis] for axis in axes)),
            [extent if axis in axes else 1 for axis, extent in enumerate(shape)],
        )
        serial = broadcast(serial, shape)
        if self.reduce != "last":
            serial = apply("where", apply("equal", self.x, self.windows_of(self)), serial, full(shape, INT64, -1))
        return apply("equal", serial, self.windows_of(self.merging(serial, "max")))


@dataclass(eq=False, repr=False)
class Fold(Merge):
    """The merge of windows laid out as `Unfold` gives them."""

    grids: tuple[Grid, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "grids", tuple(map(Grid.bounded, self.grids)))
        super().__post_init__()

    def result(self) -> tuple[Shape, DType]:
        positions = self.x.shape[: self.x.ndim - len(self.grids)]
        return _with_extents(positions, {grid.axis: grid.size for grid in self.grids}), self.x.dtype

    def windows_of(self, canvas: Node) -> Node:
        return reshape(Unfold((canvas,), self.grids), self.x.shape)

    def position_axes(self) -> tuple[int, ...]:
        return tuple(sorted(grid.axis for grid in self.grids))


@dataclass(eq=False, repr=False)
class Paste(Merge):
    """The merge of windows laid out as `Crops` gives them, into a canvas with extents `size` on `axes`."""

    axes: tuple[int, ...]
    size: Shape
    bounds: str

    @property
    def window(self) -> Shape:
        return tuple(self.x.shape[axis + 1] for axis in self.axes)

    def result(self) -> tuple[Shape, DType]:
        return _with_extents(self.x.shape[1:], dict(zip(self.axes, self.size))), self.x.dtype

    def windows_of(self, canvas: Node) -> Node:
        return reshape(Crops((canvas, self.operands[1]), self.axes, self.window, self.bounds), self.x.shape)

    def position_axes(self) -> tuple[int, ...]:
        return (0,)


def _with_extents(shape: Shape, extents: dict[int, Extent]) -> Shape:
    return tuple([extents.get(axis, extent) for axis, extent in enumerate(shape)])


def _widened(x: Node) -> Node:
    return cast(x, accumulator(x.dtype))
