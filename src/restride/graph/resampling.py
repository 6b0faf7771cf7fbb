"""The primitive that resizes: a banded matrix for each of some axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from restride._support.bands import BYTE_MAX, Band, Pass, is_summed
from restride._support.dtypes import FLOAT32, FLOAT64, Array, DType, is_float
from restride._support.symbolic import is_symbolic
from restride.graph import dims
from restride.graph.casts import cast, constant
from restride.graph.dims import Extent, Shape
from restride.graph.elementwise import Term, apply
from restride.graph.filters import Filter, Transposed, band_of
from restride.graph.movement import Reduce, broadcast, full, reshape, transpose, with_extent
from restride.graph.node import Node, rebuild
from restride.graph.windows import Crops

_SPELLED_OUT_TAPS = 8
_LONG_SUM = 128  # cells for each result; more would round too often in float32


class Resized(NamedTuple):
    """An axis, its new extent, and the filter that takes it there."""

    axis: int
    extent: Extent
    filter: Filter


@dataclass(eq=False, repr=False)
class Resample(Node):
    """One pass for each of `axes`, none of which is empty.

    Filters that pick move any dtype. Others sum float32 or float64, or int32 where their bands are in fixed point.
    Passes follow `axes` if `order` is 1, and go backward if it is -1. With 0, axes that shrink go first, from the
    outside in, and those that grow follow from the inside out, which gives the last axis the fewest rows.
    """

    axes: tuple[Resized, ...]
    order: Extent = 0

    def result(self) -> tuple[Shape, DType]:
        extents = {each.axis: each.extent for each in self.axes}
        return tuple([extents.get(axis, extent) for axis, extent in enumerate(self.x.shape)]), self.x.dtype

    @property
    def picks(self) -> bool:
        return all(each.filter.picks for each in self.axes)

    def passes(self, bound: Callable[[Any], Any] = lambda known: known) -> list[Pass]:
        """Those that change anything. `bound` gives the values of unknown extents, where the node has some."""
        found = []
        for axis, extent, filter in bound(self.axes):
            size, count = (n if is_symbolic(n) else operator.index(n) for n in (bound(self.x.shape[axis]), extent))
            band = filter.band(size, count) if is_symbolic(count) else band_of(filter, size, count)
            if not band.is_identity(size):
                found.append(((count > size, -axis if count > size else axis), Pass(axis, band)))
        order = operator.index(bound(self.order))
        return [each for _, each in (found[::order] if order else sorted(found, key=operator.itemgetter(0)))]

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        if self.dtype.kind in "iu" and not self.picks:
            return None
        back = [Resized(axis, self.x.shape[axis], Transposed(filter)) for axis, _, filter in reversed(self.axes)]
        return cast(weighted(gradient, back), self.dtype)


def weighted(x: Node, axes: Sequence[Resized], order: Extent = 0) -> Node:
    """Numbers of any dtype, resized in the narrowest float type that holds them."""
    if x.dtype.kind == "c":
        return apply("complex", *[weighted(apply(part, x), axes, order) for part in ("real", "imag")])
    is_narrow = x.dtype.itemsize <= (4 if is_float(x.dtype) else 2)
    is_long = any(dims.less(_LONG_SUM * each.extent, x.shape[each.axis]) == 1 for each in axes)
    return Resample((cast(x, FLOAT32 if is_narrow and not is_long else FLOAT64),), tuple(axes), order)


def without_resampling(outputs: Sequence[Node]) -> list[Node]:
    """A bound graph in which each resize is written with other primitives. Its tables are new constants."""
    return rebuild(outputs, lambda node: spelled_out(node) if isinstance(node, Resample) else node)


def spelled_out(node: Resample) -> Node:
    x = node.x
    for axis, band in node.passes():
        x = _taken(x, axis, band.cells[:, 0]) if node.picks else _summed(x, axis, band)
    return x


def _taken(x: Node, axis: int, cells: Array) -> Node:
    rows = Crops((x, constant(cells.reshape(-1, 1).copy())), (axis,), (1,), "clamp")
    moved = transpose(rows, [*range(1, axis + 1), 0, *range(axis + 1, rows.ndim)])
    return reshape(moved, (*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :]))


def _summed(x: Node, axis: int, band: Band) -> Node:
    def terms(cells: Array, weights: Array) -> Term:
        values = Term(_taken(x, axis, cells))
        shape_of_column = weights.shape + (1,) * (x.ndim - axis - 1)
        column = constant(weights.reshape(shape_of_column).copy(), x.dtype)
        factor = Term(broadcast(column, values.node.shape))
        if band.bits or (used := is_summed(weights)).all():
            return values * factor
        if weights[used].all():
            return (values * factor).unless(factor.equals(0))
        return (values * factor).unless(Term(broadcast(constant(~used.reshape(shape_of_column)), values.node.shape)))

    shape = with_extent(x.shape, axis, len(band.cells))
    if band.taps <= _SPELLED_OUT_TAPS:
        total = functools.reduce(operator.add, map(terms, band.cells.T, band.weights.T), Term(full(shape, x.dtype)))
    else:
        every = terms(band.cells, band.weights).node
        total = Term(reshape(Reduce((every,), with_extent(every.shape, axis + 1, 1)), shape))
    if band.bits:
        rounded = (total + (1 << band.bits - 1)).apply("right_shift", band.bits)
        total = rounded.apply("maximum", 0).apply("minimum", BYTE_MAX)
    return total.node


def rounded_to(x: Node, dtype: DType, *, is_near_range: bool = False) -> Node:
    """Floats in another dtype. Integers round to nearest, and saturate.

    Values that are known to be finite and `is_near_range` can be clamped as integers, which is quicker.
    """
    if dtype.kind not in "iu":
        return cast(x, dtype)
    limits, value = np.iinfo(dtype), Term(x).apply("rint")
    if is_near_range and dtype.itemsize <= 2:
        return value.cast(np.dtype("int32")).apply("maximum", limits.min).apply("minimum", limits.max).cast(dtype).node
    ceiling = float(limits.max) if float(limits.max) == limits.max else np.nextafter(float(limits.max), 0)
    result = value.apply("maximum", limits.min).apply("minimum", ceiling).cast(dtype)
    return (result if ceiling == limits.max else result.replaced(value > ceiling, limits.max)).node
