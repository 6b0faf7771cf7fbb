"""The arithmetic of merging windows that overlap, which `fold`, `paste` and `map_tiles` share.

The caller keeps running totals, in whatever way suits it. This module says what goes into each total, and how the
totals become the result.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import FLOAT64, INT64, Array, DType, accumulator, is_inexact, is_integer, is_number
from restride._support.reductions import REDUCTIONS, is_defined
from restride.graph import Node, apply, broadcast, cast, full
from restride.ops.arguments import choice

NAMED_WEIGHTS = ("gaussian", "hann")

# No dtype holds a sum of 64-bit integers. Each is split into `high * _BASE + low`, and the halves are merged apart.
_BASE = 2**32


class Total(NamedTuple):
    """One running total: the windows' `term(values, weights)`, combined by `reduce` in `dtype`."""

    reduce: str
    dtype: DType
    term: Callable[[Node, Node | None], Node]


@dataclass(frozen=True)
class Blend:
    """How windows of `dtype` are merged by `reduce`.

    Where the totals `may_overflow`, the caller scales the weights by `ops.headroom`, or gives each window a `share`.
    A mean of floats that `skips_nan` has a second total: the weight of the values that are not NaN.
    """

    dtype: DType
    reduce: str
    weighted: bool
    share: float = 1.0
    skips_nan: bool = False

    def check(self, op: str) -> None:
        choice(self.reduce, REDUCTIONS, op, "reduce")
        if not is_defined(self.reduce, self.dtype):
            raise TypeError(f"{op}: reduce={self.reduce!r} is not defined for {self.dtype}; labels need reduce='last'")
        if self.weighted and not (self.reduce == "mean" or (self.reduce == "sum" and is_inexact(self.dtype))):
            raise ValueError(
                f"{op}: weights need reduce='mean', or a sum of floats, not the {self.reduce} of {self.dtype}"
            )

    @property
    def weight_dtype(self) -> DType:
        """The dtype of the weights, and of a mean's divisor."""
        return np.empty(0, self._wide).real.dtype

    @property
    def may_overflow(self) -> bool:
        """Whether the totals of a mean can leave their range while the mean does not."""
        has_room = self.dtype == np.float16 or self.dtype.itemsize == 1
        return self.reduce == "mean" and is_inexact(self.dtype) and (self.weighted or not has_room)

    @property
    def totals(self) -> list[Total]:
        if self.skips_nan:
            (plain,) = replace(self, skips_nan=False).totals
            return [
                plain._replace(term=lambda x, weights: plain.term(_unless_nan(x, x), weights)),
                Total("sum", self.weight_dtype, lambda x, weights: _weighted(_known(x, self.weight_dtype), weights)),
            ]
        if not self._splits:
            reduce = "sum" if self.reduce == "mean" else self.reduce
            return [Total(reduce, self._wide, lambda x, weights: _weighted(self._shared(cast(x, self._wide)), weights))]
        if not self.weighted:
            return [
                Total("sum", INT64, lambda x, _: cast(_high(x), INT64)),
                Total("sum", INT64, lambda x, _: _low(x)),
            ]
        return [
            Total("sum", FLOAT64, lambda x, weights: _weighted(_high(x), weights)),
            Total("sum", FLOAT64, lambda x, weights: _weighted(cast(_low(x), FLOAT64), weights)),
            Total("min", FLOAT64, lambda x, weights: _counted(_high(x), weights, np.inf)),
            Total("max", FLOAT64, lambda x, weights: _counted(_high(x), weights, -np.inf)),
        ]

    def mean(self, totals: Sequence[Node], weight: Node, fill: object) -> Node:
        """The mean, given each cell's total `weight`, or its number of windows. Where that is 0, `fill`."""
        if self.skips_nan:
            return unless_zero(weight, replace(self, skips_nan=False).mean(totals[:1], totals[1], np.nan), fill)
        weight = broadcast(weight, totals[0].shape)
        divisor = unless_zero(weight, weight, 1)
        if is_inexact(self.dtype):
            mean = apply("divide", totals[0], cast(self._shared(divisor), self._wide))
            if self.weighted and self.dtype == self.weight_dtype:
                mean = _saturated(mean, totals[0])
        elif self._splits:
            mean = (
                _joined_weighted_mean(totals, divisor, self.dtype) if self.weighted else _long_division(totals, divisor)
            )
        else:
            mean = _rounded_quotient(totals[0], divisor)
            if self.weighted and is_integer(self.dtype):  # a negative weight can take a mean out of range
                limits = np.iinfo(self.dtype)
                mean = _clipped(mean, _like(mean, limits.min), _like(mean, limits.max))
        return unless_zero(weight, cast(mean, self.dtype), fill)

    def _shared(self, x: Node) -> Node:
        return x if self.share == 1 else apply("multiply", x, _like(x, self.share))

    @property
    def _wide(self) -> DType:
        if self.reduce == "last":
            return self.dtype
        return FLOAT64 if self.reduce == "mean" and not is_inexact(self.dtype) else accumulator(self.dtype)

    @property
    def _splits(self) -> bool:
        return self.reduce == "mean" and is_integer(self.dtype) and self.dtype.itemsize == 8


def check_weight_dtype(dtype: DType, op: str) -> None:
    if not is_number(dtype) or dtype.kind == "c":
        raise TypeError(f"{op}: weights must be real numbers, not {dtype}")


def window_weights(name: str, window: Sequence[int]) -> Array:
    """The float64 weights called "gaussian" or "hann", for a window of this shape."""
    if name == "hann":
        profiles = [np.sin(np.pi * (np.arange(n) + 0.5) / n) ** 2 for n in window]
    else:
        profiles = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in window]
    weights = functools.reduce(np.multiply.outer, profiles, np.ones(()))
    return weights if name == "hann" else np.maximum(weights, 1e-3)


def unless_zero(test: Node, x: Node, otherwise: object) -> Node:
    """`x`, but `otherwise` where `test` is zero."""
    zero = apply("equal", broadcast(test, x.shape), full(x.shape, test.dtype))
    return apply(
        "where", zero, broadcast(otherwise, x.shape) if isinstance(otherwise, Node) else _like(x, otherwise), x
    )


def _unless_nan(test: Node, x: Node) -> Node:
    return apply("where", apply("equal", test, test), x, _like(x, 0))


def _known(x: Node, dtype: DType) -> Node:
    return _unless_nan(x, full(x.shape, dtype, 1))


def _weighted(x: Node, weights: Node | None) -> Node:
    return x if weights is None else apply("multiply", x, broadcast(cast(weights, x.dtype), x.shape))


def _saturated(mean: Node, total: Node) -> Node:
    """Rounding can take a weighted mean of the greatest floats to infinity. Only an infinite `total` stays there."""
    greatest = _like(mean, np.finfo(mean.dtype).max)
    size, size_of_total = apply("absolute", mean), apply("absolute", total)
    overflowed = apply("bitwise_and", apply("less", greatest, size), apply("less_equal", size_of_total, greatest))
    return apply("where", overflowed, apply("copysign", greatest, mean), mean)


def _counted(x: Node, weights: Node | None, otherwise: float) -> Node:
    return x if weights is None else unless_zero(weights, x, otherwise)


def _high(x: Node) -> Node:
    """The high half, as a float. It is rounded, so small numbers of either sign have none."""
    wide = cast(x, FLOAT64)
    return _rounded_quotient(wide, _like(wide, _BASE))


def _low(x: Node) -> Node:
    return apply("subtract", cast(x, INT64), _scaled(cast(_high(x), INT64)))


def _long_division(totals: Sequence[Node], count: Node) -> Node:
    """The exact mean, rounded, from the sums of the two halves."""
    high_sum, low_sum = totals
    high = cast(_rounded_quotient(high_sum, count), INT64)
    carried = _scaled(apply("subtract", high_sum, apply("multiply", high, cast(count, INT64))))
    return apply("add", _scaled(high), cast(_rounded_quotient(apply("add", carried, low_sum), count), INT64))


def _joined_weighted_mean(totals: Sequence[Node], weight: Node, dtype: DType) -> Node:
    """The mean from the weighted sums of the two halves, kept inside `dtype`.

    A rounding error in the high half would count 2**32 times, so where all high halves agree, that value is taken.
    """
    high_sum, low_sum, least, greatest = totals
    high = apply("where", apply("equal", least, greatest), least, apply("divide", high_sum, weight))
    low = apply("divide", low_sum, weight)
    limits = np.iinfo(dtype)
    first, past = (_like(high, limit // _BASE) for limit in (limits.min, limits.max + 1))
    whole = _clipped(apply("rint", apply("add", high, apply("divide", low, _like(low, _BASE)))), first, past)

    def above_whole(value: Node) -> Node:
        return _scaled(apply("subtract", value, whole))

    rest = apply("rint", apply("add", above_whole(high), low))
    rest = _clipped(rest, above_whole(first), apply("subtract", above_whole(past), _like(rest, 1)))
    return apply("add", _scaled(cast(whole, INT64)), cast(rest, INT64))


def _rounded_quotient(numerator: Node, denominator: Node) -> Node:
    return apply("rint", apply("divide", cast(numerator, FLOAT64), denominator))


def _scaled(x: Node) -> Node:
    return apply("multiply", x, _like(x, _BASE))


def _clipped(x: Node, least: Node, greatest: Node) -> Node:
    return apply("minimum", apply("maximum", x, least), greatest)


def _like(x: Node, value: object) -> Node:
    return full(x.shape, x.dtype, value)
