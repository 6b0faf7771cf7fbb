"""The strides that NumPy would give each value. They decide what is a view, and a function may ask for them."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from restride._support.layout import dense_strides, is_dense
from restride.graph import Broadcast, Node, Reshape, Slice, Transpose, Unfold, dims


class Layout(NamedTuple):
    """`strides` and `offset` count bytes, from the first element of the array that owns the memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    offset: int = 0

    @property
    def is_c_contiguous(self) -> bool:
        return 0 in self.shape or is_dense(self.shape, self.strides, self.itemsize)

    @property
    def is_f_contiguous(self) -> bool:
        return 0 in self.shape or is_dense(self.shape[::-1], self.strides[::-1], self.itemsize)

    @property
    def is_descending(self) -> bool:
        """Whether the axes that move are in C order, so that what is computed from this array is too."""
        steps = [abs(stride) for extent, stride in zip(self.shape, self.strides) if extent > 1 and stride]
        return steps == sorted(steps, reverse=True)

    def axis_order(self, order: str = "K") -> list[int]:
        """The axes from the outermost in memory, for a copy with NumPy's `order`."""
        axes = list(range(len(self.shape)))
        if order == "C" or (order != "F" and self.is_c_contiguous):
            return axes
        if order == "F" or self.is_f_contiguous:
            return axes[::-1]
        return axes if order == "A" else sorted(axes, key=lambda axis: -abs(self.strides[axis]))


def dense(node: Node, axes: Sequence[int] | None = None) -> Layout | None:
    """The layout of a new array, whose axes lie in memory in the order `axes`. None where an extent is unknown."""
    if not dims.is_known(*node.shape):
        return None
    shape, itemsize = cast(tuple[int, ...], node.shape), node.dtype.itemsize
    if axes is None:
        return Layout(shape, dense_strides(shape, itemsize), itemsize)
    strides = dict(zip(axes, dense_strides([shape[axis] for axis in axes], itemsize)))
    return Layout(shape, tuple([strides[axis] for axis in range(len(shape))]), itemsize)


class NeedsCopyError(Exception):
    """No strides give a reshape, so NumPy copies."""


def viewed(layout: Layout | None, step: Node) -> Layout | None:
    """The layout of a step that views an array with this layout. None where an extent or a position is unknown."""
    if layout is None or not dims.is_known(*step.shape):
        return None
    shape, strides, offset = cast(tuple[int, ...], step.shape), list(layout.strides), layout.offset
    if isinstance(step, Slice):
        if not isinstance(step.start, int) or not isinstance(step.step, int):
            return None
        offset += step.start * strides[step.axis]
        strides[step.axis] *= step.step
    elif isinstance(step, Transpose):
        strides = [strides[axis] for axis in step.axes]
    elif isinstance(step, Broadcast):
        strides = [stride * (extent != 1) for extent, stride in zip(layout.shape, strides)]
    elif isinstance(step, Unfold):
        for grid in step.grids:
            strides.append(strides[grid.axis] * cast(int, grid.dilation))
            strides[grid.axis] *= cast(int, grid.stride)
    elif isinstance(step, Reshape):
        strides = reshaped_strides(layout, shape)
    return Layout(shape, tuple(strides), layout.itemsize, offset)


def reshaped_strides(layout: Layout, shape: tuple[int, ...]) -> list[int]:
    """Each new axis must lie within one run of old axes that step through memory evenly."""
    if 0 in shape:
        return list(dense_strides(shape, layout.itemsize))
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(layout.shape, layout.strides):
        if extent > 1:
            joins = runs and runs[-1][1] == stride * extent
            runs.append((runs.pop()[0] * extent if joins else extent, stride))
    strides, left, stride = [], 1, layout.itemsize
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, stride = runs.pop()
        if left % extent:
            raise NeedsCopyError
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return strides[::-1]
