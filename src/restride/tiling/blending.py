"""The arithmetic of merging tiles: the same terms, in the same order and precision, as `fold`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import FLOAT64, INT64, Array, DType, accumulator, is_inexact, is_number
from restride._support.errors import ShapeError
from restride._support.reductions import REDUCTIONS, identity_of, is_defined
from restride.frontend.functions import copy
from restride.frontend.fused import fuse
from restride.frontend.tensor import Tensor, as_array, call
from restride.graph import Node, apply, broadcast, full
from restride.ops.arguments import choice
from restride.ops.merging import window_weights
from restride.runtime import to_host
from restride.tiling.layout import OP, Cuts, Places, spread

_HALF = 2**32


def checked_weights(reduce: str, weights: Any, rank: int) -> str | Array | None:
    """A name, or an array on the host. This is all that can be checked before the function has run."""
    choice(reduce, REDUCTIONS, OP, "reduce")
    if weights is None:
        return None
    if reduce not in ("sum", "mean"):
        raise ValueError(f"{OP}: weights need reduce='mean' or 'sum', not {reduce!r}")
    if isinstance(weights, str):
        return choice(weights, ("gaussian", "hann"), OP, "weights")
    array = to_host(as_array(weights)).copy()
    if not is_number(array.dtype) or array.dtype.kind == "c":
        raise TypeError(f"{OP}: weights must be real numbers, not {array.dtype}")
    if array.ndim != rank:
        raise ShapeError(f"{OP}: weights have shape {array.shape}, and must have the window's {rank} axes")
    return array


def tile_weights(weights: str | Array, cuts: Sequence[Cuts], extents: Sequence[int], rank: int) -> Array:
    """Weights for tiles of the result, with extent 1 on each axis that is not tiled."""
    window = tuple(axis.window for axis in cuts)
    if isinstance(weights, str):
        weights = window_weights(weights, extents)
    elif weights.shape == window:
        weights = weights[np.ix_(*map(_nearest_cells, cuts, extents))]
    elif weights.shape != tuple(extents):
        raise ShapeError(f"{OP}: weights have shape {weights.shape}, and must have the window's shape {window}")
    return weights.transpose(np.argsort([axis.axis for axis in cuts])).reshape(spread(rank, cuts, extents, 1))


def _nearest_cells(cuts: Cuts, extent: int) -> Array:
    """The cell of the window under each cell of a tile of the result."""
    cells = np.arange(extent)
    return (
        cells + cuts.margin
        if extent == cuts.window - 2 * cuts.margin
        else (2 * cells + 1) * cuts.window // (2 * extent)
    )


class Blend:
    """How tiles of one dtype are merged.

    Each of `steps` updates a running total of dtype `wide`, which begins at `identity`. `resolve` makes results of
    the totals and, where `divides`, of the factors of each cell's total weight.
    """

    def __init__(self, dtype: DType, reduce: str, weighted: bool, places: Sequence[Places]) -> None:
        if not is_defined(reduce, dtype):
            raise TypeError(f"{OP}: reduce={reduce!r} is not defined for {dtype}; labels need reduce='last'")
        if weighted and reduce == "sum" and not is_inexact(dtype):
            raise ValueError(f"{OP}: weights need reduce='mean', or a sum of floats, not the sum of {dtype}")
        if not weighted and not any(axis.overlaps for axis in places):
            reduce = "last"  # every reduction of one value is that value
        wide = FLOAT64 if reduce == "mean" and not is_inexact(dtype) else accumulator(dtype)
        self.wide = dtype if reduce == "last" else wide
        self.weight_dtype = np.empty(0, self.wide).real.dtype if weighted or reduce == "mean" else INT64
        self.steps: list[Callable[..., Any]] = [_add_weighted if weighted else _STEPS[reduce]]
        self.divides = reduce == "mean" or (reduce in ("max", "min") and not all(axis.covered for axis in places))
        resolve = _mean if reduce == "mean" else _where_covered if self.divides else _cast
        if reduce == "mean" and dtype.kind in "iu" and dtype.itemsize == 8 and not weighted:
            self.wide, self.steps, resolve = INT64, [_add_high, _add_low], _exact_mean
        self.identity = identity_of(reduce, self.wide)
        self.resolve = functools.partial(resolve, dtype)


@fuse
def filled(value: Tensor, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(value, shape)


@fuse
def add(total: Tensor, tile: Tensor) -> Tensor:
    return total + tile.astype(total.dtype)


@fuse
def _add_weighted(total: Tensor, tile: Tensor, weights: Tensor) -> Tensor:
    return total + tile.astype(total.dtype) * weights


_STEPS: dict[str, Callable[..., Any]] = {
    "sum": add,
    "mean": add,
    "max": fuse(lambda total, tile: np.maximum(total, tile.astype(total.dtype))),
    "min": fuse(lambda total, tile: np.minimum(total, tile.astype(total.dtype))),
    "last": lambda total, tile, out=None: copy(tile, out=out),
}


@fuse
def _cast(dtype: DType, total: Tensor) -> Tensor:
    return total.astype(dtype)


@fuse
def _where_covered(dtype: DType, total: Tensor, *depths: Tensor) -> Tensor:
    return call(_unless_zero, _product(depths), total.astype(dtype), 0)


@fuse
def _mean(dtype: DType, total: Tensor, *factors: Tensor) -> Tensor:
    weight = _product(factors)
    mean: Any = total / call(_unless_zero, weight, weight, 1)
    return call(_unless_zero, weight, (mean if is_inexact(dtype) else np.rint(mean)).astype(dtype), 0)


# Sums of 64-bit integers fit no dtype, so their two halves are added apart, and divided in base 2**32.
@fuse
def _add_high(total: Tensor, tile: Tensor) -> Tensor:
    return total + _quotient(tile, _HALF)


@fuse
def _add_low(total: Tensor, tile: Tensor) -> Tensor:
    return total + (tile.astype(INT64) - _quotient(tile, _HALF) * _HALF)


@fuse
def _exact_mean(dtype: DType, high: Tensor, low: Tensor, *depths: Tensor) -> Tensor:
    count = _product(depths).clip(1)
    high_mean = _quotient(high, count)
    carried = (high - high_mean * count.astype(INT64)) * _HALF
    return (high_mean * _HALF + _quotient(carried + low, count)).astype(dtype)


def _quotient(numerator: Any, denominator: Any) -> Tensor:
    return np.rint(numerator.astype(FLOAT64) / denominator).astype(INT64)


def _product(factors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, factors)


def _unless_zero(test: Node, x: Node, otherwise: int) -> Node:
    zero = apply("equal", broadcast(test, x.shape), full(x.shape, test.dtype))
    return apply("where", zero, full(x.shape, x.dtype, otherwise), x)
