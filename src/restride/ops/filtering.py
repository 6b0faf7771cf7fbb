"""Correlation, and the sliding windows that libraries' filters are made of: a pad, and shifted reads of it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from restride._support.dtypes import FLOAT32, FLOAT64, DType, is_float, is_number, native
from restride._support.errors import ShapeError
from restride.graph import Dim, Node, Reduce, Shape, apply, broadcast, cast, dims, reshape
from restride.graph.elementwise import Term
from restride.graph.hints import shared
from restride.graph.movement import sliced
from restride.graph.resampling import rounded_to
from restride.ops.arguments import fill_operand, operand, several_axes
from restride.ops.padding import modes_for, pad_axis
from restride.ops.windows import sliding_window_view

Combine: TypeAlias = Callable[[Term, Term], Term]

# Each way in which a window can cross the border is a box and a kernel. With more, the padded array is stored.
_MOST_BOXES, _WIDEST_IN_PLACE = 9, 7
_MOST_SPELLED_OUT = 128  # taps; more are a loop
_MOST_RUNS, _RADIX = 12, 4  # the runs that make up a result, and those that make up a longer run


def correlate(x: Node, weights: Any, *, axis: Any = None, mode: Any = "constant", fill: Any = 0) -> Node:
    """The weighted sum of the cells around each one. The centre of `weights` is at `extent // 2`.

    `weights` has an axis for each of `axis`, by default the last ones. A tuple of 1-D arrays is a separable filter.
    `mode` and `fill` extend `x` as in `pad`. The dtype is kept: integers round to nearest and saturate.
    """
    factors = _factors(weights)
    count = sum(factor.ndim for factor in factors)
    axes = named_axes(axis, count, x, "correlate", "weights")
    modes = modes_for(mode, count, "correlate")
    check_numbers(x, "correlate")
    value = fill_operand(fill if "constant" in modes else 0, x.dtype, "correlate")
    if 0 in x.shape:
        return x

    def filtered(x: Node, value: Node) -> Node:
        dtype = working_dtype(x.dtype)
        result, value, first = cast(x, dtype), cast(value, dtype), 0
        for factor in factors:
            part, factor = slice(first, first + factor.ndim), shared(cast(factor, dtype))
            window = dict(zip(axes[part], map(operator.index, factor.shape)))
            margins = {axis: (extent // 2, (extent - 1) // 2) for axis, extent in window.items()}
            result = shared(_weighted(extended(result, margins, modes[part], value), factor, window, x.shape))
            if (first := part.stop) < count:  # the next pass sees what this one would have made of the border
                value = shared(apply("multiply", value, reshape(Reduce((factor,), (1,)), ())))
        return result

    return by_parts(filtered, x, value)


def _factors(weights: Any) -> list[Node]:
    is_separable = isinstance(weights, tuple) and any(isinstance(part, Node | list | tuple) for part in weights)
    factors = [*map(operand, weights)] if is_separable else [operand(weights)]
    for factor in factors:
        if not is_number(factor.dtype) or factor.dtype.kind == "c":
            raise TypeError(f"correlate: weights must hold real numbers, not {factor.dtype}")
        if is_separable and factor.ndim != 1:
            raise ShapeError(f"correlate: a tuple of weights must hold 1-D arrays, not one of shape {factor.shape}")
        if not factor.ndim or not dims.is_known(*factor.shape) or 0 in factor.shape:
            raise ShapeError(f"correlate: weights must have axes, of known and positive extents, not {factor.shape}")
    return factors


def _weighted(padded: Node, weights: Node, window: Mapping[int, int], shape: Shape) -> Node:
    if math.prod(window.values()) > _MOST_SPELLED_OUT:
        windows = sliding_window_view(padded, [*window.values()], [*window])
        terms = apply("multiply", windows, broadcast(weights, windows.shape))
        return reshape(Reduce((terms,), (*shape, *[1] * len(window))), shape)
    places = itertools.product(*map(range, window.values()))
    taps = [shifted(padded, dict(zip(window, place)), shape) for place in places]
    return functools.reduce(operator.add, [tap * entry(weights, at, shape) for at, tap in enumerate(taps)]).node


def named_axes(axis: Any, count: int, x: Node, op: str, name: str) -> tuple[int, ...]:
    """The `count` axes for which the argument `name` is meant: by default the last."""
    if axis is None and count > x.ndim:
        raise ShapeError(f"{op}: {name} for {count} axes cannot be used on an array of shape {x.shape}")
    axes = several_axes(range(x.ndim - count, x.ndim) if axis is None else axis, x.ndim, op)
    if len(axes) != count:
        raise ShapeError(f"{op}: {name} for {count} axes cannot be used on the axes {list(axes)}")
    return axes


def check_numbers(x: Node, op: str) -> None:
    if not is_number(x.dtype) or x.dtype.kind == "b":
        raise TypeError(f"{op}: {x.dtype} elements cannot be weighted; cast them to numbers first")


def working_dtype(dtype: DType) -> DType:
    """The narrowest float type that holds every real number of a dtype."""
    return FLOAT32 if dtype.itemsize <= (4 if is_float(dtype) else 2) else FLOAT64


def by_parts(linear: Callable[[Node, Node], Node], x: Node, fill: Node, *, is_near_range: bool = False) -> Node:
    """A linear function of real `x` and `fill` that gives floats, applied to any numbers, with their dtype kept."""
    dtype = native(x.dtype)
    operands = cast(x, dtype), cast(fill, dtype)
    if dtype.kind != "c":
        return cast(rounded_to(linear(*operands), dtype, is_near_range=is_near_range), x.dtype)
    parts = [linear(*[apply(part, each) for each in operands]) for part in ("real", "imag")]
    return cast(apply("complex", *parts), x.dtype)


def extended(x: Node, margins: Mapping[int, tuple[int, int]], modes: Sequence[str], fill: Node) -> Node:
    """`x` with the margins that a window needs on some axes. `fill` has no axes."""
    for (axis, given), mode in zip(margins.items(), modes):
        widths = [width * dims.minimum(x.shape[axis], 1) for width in given]  # an empty axis has no window
        x = pad_axis(x, axis, widths if isinstance(x.shape[axis], Dim) else given, mode, (fill, fill), "correlate")
    window = [before + 1 + after for before, after in margins.values()]
    return x if math.prod(window) <= _MOST_BOXES and max(window) <= _WIDEST_IN_PLACE else shared(x)


def shifted(padded: Node, starts: Mapping[int, int], shape: Shape) -> Term:
    """One tap of every window."""
    for axis, start in starts.items():
        padded = sliced(padded, axis, start, shape[axis])
    return Term(padded)


def entry(table: Node, position: int, shape: Shape) -> Term:
    """One element of a small array, counted in C order, as a term of this shape."""
    flat = reshape(table, (dims.product(table.shape),))
    return Term(broadcast(reshape(sliced(flat, 0, position, 1), ()), shape))


class Runs:
    """Runs of cells along one axis, each combined into one value. Long runs are made of stored shorter ones.

    So the work grows with the logarithm of the length. Runs `may_overlap` in a minimum or a maximum.
    """

    def __init__(self, padded: Node, axis: int, combine: Combine, *, may_overlap: bool, radix: int = _RADIX) -> None:
        self._axis, self._combine, self._may_overlap, self._radix = axis, combine, may_overlap, radix
        self._by_length = {1: padded}

    def of(self, length: int, starts: Mapping[int, int], shape: Shape, most_runs: int = _MOST_RUNS) -> Term:
        """The run of `length` cells that begins at one tap of every window."""
        span, done, parts = 1, 0, []
        while length > most_runs * span:
            span *= self._radix
        while done < length:
            while not self._may_overlap and done + span > length:
                span //= self._radix
            start = starts.get(self._axis, 0) + min(done, length - span)
            parts.append(shifted(self._all_of(span), {**starts, self._axis: start}, shape))
            done += span
        return functools.reduce(self._combine, parts)

    def _all_of(self, length: int) -> Node:
        if length not in self._by_length:
            step = length // self._radix
            shorter = self._all_of(step)
            count = shorter.shape[self._axis] - (length - step)
            parts = [Term(sliced(shorter, self._axis, start, count)) for start in range(0, length, step)]
            self._by_length[length] = shared(functools.reduce(self._combine, parts).node)
        return self._by_length[length]
