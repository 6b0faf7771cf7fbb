"""Reading an array between its cells: coordinates, taps and their weights, which every kind of warp is made of."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import INT64, DType
from restride.graph import Dim, Extent, Iota, Node, Shape, broadcast, cast, dims, full, movement, require, reshape
from restride.graph.elementwise import Term
from restride.graph.hints import Samples, shared

INT32 = np.dtype("int32")
_LONGEST_AXIS = 2**29  # on which twice the extent, and a few cells more, fit 32 bits
_FEW_CHANNELS = 4


class Tap(NamedTuple):
    """A cell on one axis for each result. Where it is not `inside`, the fill stands for it."""

    cell: Term
    weight: Term | None = None
    inside: Term | None = None


class Sampler:
    """Reads `x` on some `axes`, at cells that have the shape `grid`. Values have those axes first, then the others."""

    def __init__(self, x: Node, axes: Sequence[int], grid: Shape) -> None:
        self._x, self._axes, self._grid = x, tuple(axes), tuple(grid)
        self._others = [axis for axis in range(x.ndim) if axis not in axes]
        channels = [x.shape[axis] for axis in self._others]
        self.shape = (*grid, *channels)
        self._has_many_channels = dims.less(_FEW_CHANNELS, dims.product(channels)) == 1
        self._columns: dict[Node, Node] = {}
        self._spread: dict[Node, Term] = {}
        for axis in axes:
            if isinstance(extent := x.shape[axis], Dim):
                rule = "warp: an axis of unknown extent may have at most {} cells, not {}"
                self._x = require(self._x, dims.at_least(_LONGEST_AXIS, extent), rule, _LONGEST_AXIS, extent)

    def at(self, cells: Sequence[Term]) -> Term:
        """A cell beyond an axis is read as the nearest one."""
        dtype = max([cell.dtype for cell in cells], key=lambda dtype: dtype.itemsize)
        table = movement.concat([cast(self._column(cell), dtype) for cell in cells], 1)
        return Term(reshape(Samples((self._x, table), self._axes, (1,) * len(cells), "clamp"), self.shape))

    def _column(self, cell: Term) -> Node:
        if cell.node not in self._columns:
            whole = broadcast(self._for_all_channels(cell.apply("maximum", 0).node), self._grid)
            self._columns[cell.node] = reshape(whole, (dims.product(self._grid), 1))
        return self._columns[cell.node]

    def spread(self, term: Term) -> Term:
        """What has the grid's rank, with the shape of the values."""
        if term.node not in self._spread:
            node = self._for_all_channels(term.node)
            self._spread[term.node] = Term(broadcast(reshape(node, node.shape + (1,) * len(self._others)), self.shape))
        return self._spread[term.node]

    def _for_all_channels(self, node: Node) -> Node:
        """One kernel computes a few channels side by side, so only more of them need to have it stored."""
        return shared(node) if self._has_many_channels or node.shape != self._grid else node

    def filled(self, value: Term, conditions: Sequence[Term | None], fill: Node) -> Term:
        """`value` where all the conditions hold. A choice for each costs less than joining them."""
        for condition in filter(None, conditions):
            value = self.spread(condition).apply("where", value, Term(broadcast(fill, self.shape)))
        return value

    def value(self, taps: Sequence[Tap], fill: Node) -> Term:
        """That of one tap on each axis, in the dtype of `fill`."""
        return self.filled(self.at([tap.cell for tap in taps]).cast(fill.dtype), [tap.inside for tap in taps], fill)

    def weighted(self, value: Term, tap: Tap) -> Term:
        return value if tap.weight is None else value * self.spread(tap.weight)

    def blend(self, taps: Sequence[Sequence[Tap]], fill: Node, chosen: Sequence[Tap] = ()) -> Term:
        """The weighted sum over the taps of every axis, of which the last is summed first."""
        if len(chosen) == len(taps):
            return self.value(chosen, fill)
        terms = [self.weighted(self.blend(taps, fill, (*chosen, tap)), tap) for tap in taps[len(chosen)]]
        return functools.reduce(operator.add, terms)

    def placed(self, values: Node) -> Node:
        """With the grid's axes where the sampled ones were. If they differ in number, where the first one was."""
        count = len(self._grid)
        places = self._axes if count == len(self._axes) else [min(self._axes)] * count
        return movement.transpose(values, np.argsort([*places, *self._others], kind="stable").tolist())


def number(value: Extent, like: Term) -> Term:
    """An extent, known or not, with the shape and the dtype of a term."""
    if not isinstance(value, Dim):
        return Term(full(like.node.shape, like.dtype, value))
    following = Term(reshape(movement.sliced(Iota((), value + 2), 0, value + 1, 1), ()))  # `value` may be -1
    return Term(broadcast(shared((following - 1).cast(like.dtype).node), like.node.shape))


def counting(grid: Shape, axis: int, dtype: DType) -> Term:
    """The position on one axis of a grid, with extent 1 on the others."""
    return Term(reshape(cast(Iota((), grid[axis]), dtype), [n if at == axis else 1 for at, n in enumerate(grid)]))


def added(a: Term, b: Term) -> Term:
    """The sum of two parts of a coordinate. One that is the same all along some axis is computed once."""
    shape = [m if n == 1 else n for m, n in zip(a.node.shape, b.node.shape)]
    first, second = (
        part if part.node.shape == tuple(shape) else Term(broadcast(shared(part.node), shape)) for part in (a, b)
    )
    return first + second


def clamped(position: Term, low: Term | float, high: Term | float) -> Term:
    """NaN becomes `low`. Each comparison and its choice are one instruction."""
    raised = (position > low).apply("where", position, position.like(low))
    return (raised < high).apply("where", raised, position.like(high))


def as_cell(whole: Term, extent: Extent) -> Term:
    """A float that is a whole number, within a few periods of the axis, as an integer."""
    return whole.cast(INT64 if dims.less(_LONGEST_AXIS, extent) == 1 else INT32)


def is_inside(cell: Term, extent: Extent) -> Term:
    return cell.apply("maximum", 0).apply("minimum", number(extent - 1, cell)).equals(cell)


def period_of(extent: Extent, mode: str) -> Extent:
    return dims.maximum(extent if mode == "wrap" else 2 * extent if mode == "symmetric" else 2 * extent - 2, 1)


def folded(cell: Term, extent: Extent, mode: str) -> Term:
    """The cell that a pad would copy to one which lies within a period, or at most two cells beyond."""
    if mode in ("constant", "edge"):
        return cell
    period = number(period_of(extent, mode), cell)
    if mode == "wrap":
        return cell + period.only(cell < 0) - period.unless(cell < period)

    def mirrored(cell: Term) -> Term:
        return cell.apply("maximum", -cell if mode == "reflect" else ~cell)

    cell = mirrored(cell)
    return mirrored(cell.apply("minimum", period + (-cell if mode == "reflect" else ~cell)))


def cubic_weights(t: Term, a: float) -> list[Term]:
    """Keys' kernel at the four cells around a position that lies `t` past the second."""
    s = t.like(1) - t
    product, slope = s * t * a, t.like(a + 2)
    near = [(slope * d - (a + 3)) * d * d + 1 for d in (t, s)]
    return [product * s, *near, product * t]
