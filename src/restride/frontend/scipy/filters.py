"""SciPy's sliding windows. Sums are taken in float64 and in its order, so that an integer result truncates alike."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._support.dtypes import BOOL, FLOAT64, Array
from restride.frontend.scipy.routines import FILTER_MODES, Routine, truncated
from restride.graph import Node, Reduce, Shape, broadcast, cast
from restride.graph.elementwise import Term
from restride.graph.movement import with_extent
from restride.ops.filtering import Combine, Runs, entry, extended, shifted
from restride.ops.sampling import counting, number

_FEW_TAPS = 27  # a flat footprint with more is cut into runs


@dataclass(frozen=True)
class _OnAxis(Routine):
    axis: int
    size: int
    origin: int

    works_in_place = True

    def padded(self, x: Node, fill: Node) -> Node:
        before = self.size // 2 + self.origin
        return extended(x, {self.axis: (before, self.size - 1 - before)}, [FILTER_MODES[self.mode]], fill)


@dataclass(frozen=True)
class CorrelateAxis(_OnAxis):
    """With a `symmetry` of 1 or -1, the two taps at each distance from the centre share one product."""

    symmetry: int

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        fill, weights = others
        self.function(x, weights, self.axis, out, self.mode, float(fill), self.origin)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        fill, weights = others
        padded, last = self.padded(cast(x, FLOAT64), fill), self.size - 1
        taps = [shifted(padded, {self.axis: start}, x.shape) for start in range(self.size)]
        if self.symmetry:
            pair = operator.add if self.symmetry > 0 else operator.sub
            terms = {last // 2: taps[last // 2]} | {at: pair(taps[at], taps[last - at]) for at in range(last // 2)}
        else:
            terms = {at: taps[at] for at in (last, *range(last))}
        products = [term * entry(weights, at, x.shape) for at, term in terms.items()]
        return truncated(functools.reduce(operator.add, products), out.dtype)

    def largest(self, magnitudes: Sequence[float]) -> float:
        return super().largest(magnitudes) * max(self.size * magnitudes[3], 2)


def symmetry_of(weights: Array) -> int:
    """1 if SciPy takes them for even about their centre, -1 if for odd, and otherwise 0."""
    values = weights.tolist()
    for sign in (1, -1) if len(values) % 2 else ():
        pairs = zip(values[: len(values) // 2], reversed(values))
        if not any(abs(a - sign * b) > np.finfo(float).eps for a, b in pairs):
            return sign
    return 0


@dataclass(frozen=True)
class MeanOnAxis(_OnAxis):
    """SciPy keeps a running sum. So unless all cells are finite, the rest of a line is NaN once one has left it."""

    is_finite: bool

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        self.function(x, self.size, self.axis, out, self.mode, float(others[0]), self.origin)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        padded = self.padded(cast(x, FLOAT64), others[0])
        total = Runs(padded, self.axis, operator.add, may_overlap=False).of(self.size, {}, x.shape)
        # Rounding to float32 hides the error of a reciprocal, and a product is several times quicker.
        mean = total * (1 / self.size) if out.dtype == np.float32 else total / self.size
        if not self.is_finite:
            place = self._places(padded.shape)
            spoilt = place.replaced(Term(padded).apply("absolute") < math.inf, number(padded.shape[self.axis], place))
            first = Reduce((spoilt.node,), with_extent(x.shape, self.axis, 1), "minimum")
            mean = mean.replaced(Term(broadcast(first, x.shape)) < self._places(x.shape), math.nan)
        return truncated(mean, out.dtype)

    def _places(self, shape: Shape) -> Term:
        return Term(broadcast(counting(shape, self.axis, np.dtype("int64")).node, shape))

    def largest(self, magnitudes: Sequence[float]) -> float:
        return super().largest(magnitudes) if self.is_finite else math.inf


def _extreme(dtype: np.dtype[Any], *, is_minimum: bool, keeps_first: bool = False) -> Combine:
    """The lesser or the greater of two. With a tie or NaN it is the second, unless it `keeps_first`."""
    if dtype.kind != "f":
        return lambda a, b: a.apply("minimum" if is_minimum else "maximum", b)

    def chosen(a: Term, b: Term) -> Term:
        a, b = (b, a) if keeps_first else (a, b)
        return (a < b if is_minimum else a > b).apply("where", a, b)

    return chosen


def _compared(x: Node, out: Node) -> Node:
    """SciPy compares float64 values. Another dtype serves as well if it rounds nothing, the fill included."""
    return x if x.dtype == out.dtype and x.dtype.itemsize < 8 else cast(x, FLOAT64)


@dataclass(frozen=True)
class ExtremeOnAxis(_OnAxis):
    """For cells that hold no NaN."""

    is_minimum: bool

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        self.function(x, self.size, self.axis, out, self.mode, float(others[0]), self.origin, self.is_minimum)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        x = _compared(x, out)
        padded, combine = self.padded(x, cast(others[0], x.dtype)), _extreme(x.dtype, is_minimum=self.is_minimum)
        return truncated(Runs(padded, self.axis, combine, may_overlap=True).of(self.size, {}, x.shape), out.dtype)


@dataclass(frozen=True)
class _Windowed(Routine):
    """`footprint` has a byte for each cell of the window, which is 1 for those that count."""

    window: tuple[int, ...]
    origins: tuple[int, ...]
    footprint: bytes

    @functools.cached_property
    def cells(self) -> Array:
        return np.frombuffer(self.footprint, BOOL).reshape(self.window)

    def padded(self, x: Node, fill: Node) -> Node:
        before = [extent // 2 + origin for extent, origin in zip(self.window, self.origins)]
        margins = {axis: (before[axis], extent - 1 - before[axis]) for axis, extent in enumerate(self.window)}
        return extended(x, margins, [FILTER_MODES[self.mode]] * x.ndim, fill)

    def taps(self, padded: Node, shape: Shape) -> Iterator[tuple[int, Term]]:
        """In C order, each after its position in the window."""
        for at, place in enumerate(itertools.product(*map(range, self.window))):
            if self.footprint[at]:
                yield at, shifted(padded, dict(enumerate(place)), shape)

    def extreme(self, x: Node, fill: Node, *, is_minimum: bool) -> Term:
        """Of a flat footprint. NaN wins only in the first tap."""
        combine = _extreme(x.dtype, is_minimum=is_minimum, keeps_first=True)
        padded = self.padded(x, fill)
        if sum(self.footprint) <= _FEW_TAPS:
            return functools.reduce(combine, [tap for _, tap in self.taps(padded, x.shape)])
        result, cells = next(self.taps(padded, x.shape))[1], Term(padded)
        if x.dtype.kind == "f":
            cells = cells.replaced(cells.is_nan(), math.inf if is_minimum else -math.inf)
        runs = Runs(cells.node, len(self.runs[0][0]) - 1, combine, may_overlap=True, radix=2)
        for place, length in self.runs:
            result = combine(result, runs.of(length, dict(enumerate(place)), x.shape, most_runs=2))
        return result

    @functools.cached_property
    def runs(self) -> list[tuple[tuple[int, ...], int]]:
        """The first cell and the length of each stretch of the footprint, along its last axis of several cells."""
        axis = max(axis for axis, extent in enumerate(self.window) if extent > 1)
        edges = np.argwhere(np.diff(self.cells, axis=axis, prepend=False, append=False))[:, : axis + 1].tolist()
        return [(tuple(start), stop[-1] - start[-1]) for start, stop in zip(edges[::2], edges[1::2])]

    def reads(self, *, is_flat: bool) -> int:
        """About how many an extreme takes."""
        taps = self.footprint.count(1)
        return 2 * len(self.runs) if is_flat and taps > _FEW_TAPS else taps


@dataclass(frozen=True)
class Correlate(_Windowed):
    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        fill, weights = others
        self.function(x, weights, out, self.mode, float(fill), self.origins)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        fill, weights = others
        products = [
            tap * entry(weights, at, x.shape) for at, tap in self.taps(self.padded(cast(x, FLOAT64), fill), x.shape)
        ]
        return truncated(functools.reduce(operator.add, products, Term(cast(out, FLOAT64)).like(0)), out.dtype)

    def largest(self, magnitudes: Sequence[float]) -> float:
        return super().largest(magnitudes) * len(self.footprint) * magnitudes[3]


@dataclass(frozen=True)
class Extreme(_Windowed):
    """A last argument has the heights of a footprint that is not flat."""

    is_minimum: bool

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        fill, heights = others[0], others[1] if others[1:] else None
        self.function(x, self.cells, heights, out, self.mode, float(fill), self.origins, self.is_minimum)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        fill = cast(others[0], x.dtype)
        if len(others) == 1:
            x = _compared(x, out)
            return truncated(self.extreme(x, cast(fill, x.dtype), is_minimum=self.is_minimum), out.dtype)
        heights = (-Term(others[1])).node if self.is_minimum else others[1]
        # Only the first tap is raised in float64. The others are raised in the input's dtype, and may wrap.
        (at, first), *rest = self.taps(self.padded(x, fill), x.shape)
        result, narrow = first.cast(FLOAT64) + entry(heights, at, x.shape), truncated(Term(heights), x.dtype)
        combine = _extreme(FLOAT64, is_minimum=self.is_minimum, keeps_first=True)
        for at, tap in rest:
            result = combine(result, (tap + entry(narrow, at, x.shape)).cast(FLOAT64))
        return truncated(result, out.dtype)

    def largest(self, magnitudes: Sequence[float]) -> float:
        return super().largest(magnitudes) + sum(magnitudes[3:])


@dataclass(frozen=True)
class Erode(_Windowed):
    """One binary erosion, or with `inverts` a dilation. A last argument is a mask of the cells that may change."""

    inverts: bool
    has_centre: bool

    def run(self, x: Any, out: Any, /, *others: Any) -> None:
        border, mask = others[0], others[1] if others[1:] else None
        self.function(x, self.cells, mask, out, int(border), self.origins, self.inverts, self.has_centre, 0)

    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        truth = cast(x, BOOL)
        result = self.extreme(truth, cast(others[0], BOOL), is_minimum=not self.inverts)
        for mask in others[1:]:
            result = Term(truth).replaced(Term(cast(mask, BOOL)), result)
        return cast(result.node, out.dtype)

    def largest(self, magnitudes: Sequence[float]) -> float:
        return 1
