"""SciPy's warps at orders 0 and 1. Positions round as in SciPy, since their last bit can decide which cell is read."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._support.dtypes import FLOAT64, DType
from restride.frontend.scipy.routines import (
    CONSTANT,
    GRID_CONSTANT,
    GRID_WRAP,
    MIRROR,
    NEAREST,
    REFLECT,
    WRAP,
    Routine,
    truncated,
)
from restride.graph import Extent, Node, Shape, cast, reshape
from restride.graph.elementwise import Term
from restride.graph.movement import sliced
from restride.ops import sampling
from restride.ops.filtering import entry
from restride.ops.sampling import Sampler, Tap, number
from restride.ops.warping import affine

_FOR_TAPS = {CONSTANT: "reflect", WRAP: "reflect", MIRROR: "reflect", GRID_WRAP: "wrap"}
"""How a tap just beyond an axis is brought back. In the other modes it is the nearest cell."""
_BEYOND_INTEGERS = 2.0**63
_JUST_INSIDE = 1e-15


@dataclass(frozen=True)
class _Warp(Routine):
    order: int

    def sampled(self, x: Node, out: Node, fill: Node, axes: Sequence[int], positions: Sequence[Term]) -> Node:
        """`positions` have the rank of the output's warped axes, and may have extent 1 on some."""
        sampler = Sampler(x, axes, out.shape if len(axes) == x.ndim else tuple([out.shape[axis] for axis in axes]))
        taps, valid = zip(*[self._taps(position, x.shape[axis]) for position, axis in zip(positions, axes)])
        if not self.order and x.dtype == out.dtype and x.dtype != np.int64:  # it only moves cells
            fill = _rounded(Term(fill), x.dtype)
            value = sampler.value([tap for (tap,) in taps], fill)
            return sampler.placed(sampler.filled(value + 0 if x.dtype.kind == "f" else value, valid, fill).node)
        terms = [
            functools.reduce(sampler.weighted, chosen, sampler.value(chosen, fill))
            for chosen in itertools.product(*taps)
        ]
        total = sampler.filled(functools.reduce(operator.add, terms, terms[0].like(0)), valid, fill)
        return sampler.placed(_rounded(total, out.dtype))

    def _taps(self, position: Term, extent: Extent) -> tuple[list[Tap], Term | None]:
        """Also gives where the result is not the fill."""
        position, valid = _brought_inside(position, extent, self.mode)
        start = (position if self.order else position + 0.5).apply("floor")
        near = start.only(start < _BEYOND_INTEGERS) if self.mode == NEAREST else start
        near = near if self.mode == CONSTANT else sampling.clamped(near, -2, number(extent, start))
        first = sampling.as_cell(near, extent)
        before = start.like(1) - (position - start)
        taps = [Tap(first, before), Tap(first + 1, before.like(1) - before)] if self.order else [Tap(first)]
        if self.mode == GRID_CONSTANT:
            return [tap._replace(inside=sampling.is_inside(tap.cell, extent)) for tap in taps], valid
        kept = int(self.mode in (CONSTANT, WRAP))  # there the first tap is inside already
        mode = _FOR_TAPS.get(self.mode, "edge")
        return [
            *taps[:kept],
            *[tap._replace(cell=sampling.folded(tap.cell, extent, mode)) for tap in taps[kept:]],
        ], valid


def _brought_inside(position: Term, extent: Extent, mode: int) -> tuple[Term, Term | None]:
    """A position less than one cell from the axis, and where there is one."""
    if mode in (NEAREST, GRID_CONSTANT):
        return position, None
    size, last = number(extent, position), number(extent - 1, position)
    if mode == CONSTANT:
        inside = sampling.clamped(position, 0, last)
        return inside, inside.equals(position)
    is_before, is_after = position < 0, position > last
    if extent == 1:
        return position.unless(is_before | is_after), position.equals(position)
    period = number({WRAP: extent - 1, GRID_WRAP: extent, REFLECT: 2 * extent, MIRROR: 2 * extent - 2}[mode], position)
    turns = (position / period).apply("trunc")
    rest = position - period * turns
    if mode == WRAP:
        before, after = position + period * (turns.like(1) - turns), rest
    elif mode == GRID_WRAP:
        before, after = position + period * (((position.like(-1) - position) / period).apply("trunc") + 1), rest
    elif mode == MIRROR:
        before, after = (rest + period).replaced(rest > -last, -rest), (period - rest).replaced(rest < size, rest)
    else:
        rest_before = position.replaced(position < -period, rest)
        before = ((-rest_before).apply("maximum", _JUST_INSIDE) - 1).replaced(rest_before < -size, rest_before + period)
        after = (period - rest - 1).replaced(rest < size, rest)
    inside = position.replaced(is_before, before).replaced(is_after, after)
    return inside, (inside > -1) & (turns.apply("absolute") < _BEYOND_INTEGERS)


def _rounded(value: Term, dtype: DType) -> Node:
    """Integers round half away from zero, and saturate."""
    if dtype.kind not in "iu":
        return cast(value.node, dtype)
    limits, raised = np.iinfo(dtype), value + 0.5
    if dtype.kind == "u":
        return truncated(sampling.clamped(raised, 0, limits.max), dtype)
    result = sampling.clamped((value - 0.5).replaced(value > 0, raised), limits.min, limits.max)
    # NaN converts to the least value of a register, whose low bits are zeros.
    return truncated(result.unless(value.is_nan()) if dtype.itemsize < 4 else result, dtype)


@dataclass(frozen=True)
class MapCoordinates(_Warp):
    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        fill, coordinates = others
        self.function(x, None, coordinates, None, None, out, self.order, self.mode, float(fill), 0, None, None)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        fill, coordinates = others
        rows = [Term(reshape(sliced(coordinates, 0, axis, 1), out.shape)).cast(FLOAT64) for axis in range(x.ndim)]
        return self.sampled(x, out, fill, range(x.ndim), rows)


@dataclass(frozen=True)
class Affine(_Warp):
    """The same map on each plane that `axes` span, which may be all of them."""

    axes: tuple[int, ...]

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        fill, matrix, offset = others
        for key in itertools.product(*[[slice(None)] if at in self.axes else range(n) for at, n in enumerate(x.shape)]):
            plane = out if len(self.axes) == x.ndim else out[key]
            self.function(x[key], None, None, matrix, offset, plane, self.order, self.mode, float(fill), 0, None, None)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        fill, matrix, offset = others
        grid: Shape = out.shape if len(self.axes) == x.ndim else tuple([out.shape[axis] for axis in self.axes])
        single = (1,) * len(grid)
        rows = [affine(matrix, row * len(grid), entry(offset, row, single), grid) for row in range(len(self.axes))]
        return self.sampled(x, out, fill, self.axes, rows)


@dataclass(frozen=True)
class ZoomShift(_Warp):
    """With `on_grid`, cells are scaled about their corners and not their centres."""

    on_grid: bool

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        fill, zoom, shift = others
        self.function(x, zoom, shift, out, self.order, self.mode, float(fill), 0, self.on_grid)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        fill, zoom, shift = others
        positions = []
        for axis in range(x.ndim):
            index = sampling.counting(out.shape, axis, FLOAT64)
            moved, factor = index + entry(shift, axis, index.node.shape), entry(zoom, axis, index.node.shape)
            positions.append((moved + 0.5) * factor - 0.5 if self.on_grid else moved * factor)
        return self.sampled(x, out, fill, range(x.ndim), positions)
