"""Reductions over whole axes, with NumPy's arguments and dtypes."""

import builtins
import functools
from typing import Any

import numpy as np

from restride._support.dtypes import BOOL, FLOAT64, INT64, DType, accumulator, as_dtype, is_float, is_inexact, native
from restride.graph import Extent, Iota, Node, Reduce, broadcast, cast, dims, full, require, reshape
from restride.graph.elementwise import Term
from restride.graph.movement import with_extent
from restride.ops.arguments import one_axis, several_axes
from restride.ops.ufuncs import check_dtype

Axes = tuple[int, ...]

_NARROW = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32", "uint32")))


def sum(x: Node, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Node:
    x, axes = _checked(x, axis, "sum")
    default = x.dtype if is_inexact(x.dtype) else np.dtype(np.uint if x.dtype.kind == "u" else np.int_)
    return _finished(_total(x, axes, _chosen(dtype, default, "sum")), axes, keepdims)


def mean(x: Node, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Node:
    x, axes = _checked(x, axis, "mean")
    target = _chosen(dtype, x.dtype if is_inexact(x.dtype) else FLOAT64, "mean")
    return _finished(cast(_mean(x, axes, accumulator(target)), target), axes, keepdims)


def var(x: Node, axis: Any = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Node:
    variance, target, axes = _variance(x, axis, dtype, ddof, "var")
    return _finished(variance.cast(target).node, axes, keepdims)


def std(x: Node, axis: Any = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Node:
    variance, target, axes = _variance(x, axis, dtype, ddof, "std")
    return _finished(variance.apply("sqrt").cast(target).node, axes, keepdims)


def max(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    return _extreme(x, axis, keepdims, "maximum")


def min(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    return _extreme(x, axis, keepdims, "minimum")


def argmax(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    return _position(x, axis, keepdims, "maximum")


def argmin(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    return _position(x, axis, keepdims, "minimum")


def any(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    x, axes = _checked(x, axis, "any")
    return _finished(_reduced(cast(x, BOOL), axes, "maximum"), axes, keepdims)


def all(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    x, axes = _checked(x, axis, "all")
    return _finished(_reduced(cast(x, BOOL), axes, "minimum"), axes, keepdims)


def _checked(x: Node, axis: Any, name: str, kinds: str = "biufc") -> tuple[Node, Axes]:
    x = cast(x, native(x.dtype))
    check_dtype(name, x.dtype, kinds)
    # A ufunc's reduction, unlike a statistic, lets an array with no axes name its first or last.
    lenient = not x.ndim and name not in ("mean", "var", "std") and isinstance(axis, int) and axis in (0, -1)
    return x, tuple(range(x.ndim)) if axis is None or lenient else several_axes(axis, x.ndim, name)


def _chosen(dtype: Any, default: DType, name: str, kinds: str = "biufc") -> DType:
    target = default if dtype is None else as_dtype(dtype)
    check_dtype(name, target, kinds)
    return target


def _reduced(x: Node, axes: Axes, op: str) -> Node:
    """Every reduced axis is kept, with extent 1."""
    shape = tuple([1 if axis in axes else extent for axis, extent in enumerate(x.shape)])
    return x if shape == x.shape else Reduce((x,), shape, op)


def _finished(x: Node, axes: Axes, keepdims: bool) -> Node:
    return x if keepdims else reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def _count(x: Node, axes: Axes) -> Extent:
    return dims.product([x.shape[axis] for axis in axes])


def _narrowest(low: int, high: int) -> DType | None:
    return next((dtype for dtype in _NARROW if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max), None)


def _total(x: Node, axes: Axes, dtype: DType) -> Node:
    """A sum in `dtype`. Small integers add exactly in a narrow type, of which a vector holds more."""
    count = _count(x, axes)
    if dtype == BOOL:
        return _reduced(cast(x, BOOL), axes, "maximum")
    if x.dtype.kind in "biu" and isinstance(count, int):
        low, high = (0, 1) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        exact = _narrowest(low * count, high * count)
        if exact is not None and exact.itemsize <= dtype.itemsize:
            return cast(_reduced(cast(x, exact), axes, "add"), dtype)
    return _reduced(cast(x, dtype), axes, "add")


def _per_element(total: Node, x: Node, axes: Axes, fewer: float = 0) -> Node:
    """`total` divided by the number of elements of `x` that went into each of its own, less `fewer`."""
    count = _count(x, axes)
    if isinstance(count, int):
        divisor = builtins.max(count - fewer, 0)
        narrow = is_inexact(total.dtype) and (
            (divisor.__class__ is int and divisor <= 2**24) or float(np.float32(divisor)) == divisor
        )
        wide = Term(total).cast(total.dtype if narrow else np.promote_types(total.dtype, FLOAT64))
        return (wide / divisor).cast(total.dtype).node
    # An unknown extent becomes a value by counting along that axis alone.
    lengths = [Term(Reduce((full((x.shape[axis],), INT64, 1),), (1,))) for axis in axes]
    wide = Term(total).cast(total.dtype if is_inexact(total.dtype) else FLOAT64)
    counted = (functools.reduce(Term.__mul__, lengths).cast(FLOAT64) - fewer).apply("maximum", 0).cast(wide.dtype)
    return (wide / Term(broadcast(reshape(counted.node, ()), total.shape))).cast(total.dtype).node


def _mean(x: Node, axes: Axes, dtype: DType) -> Node:
    return _per_element(_total(x, axes, dtype), x, axes)


def _variance(x: Node, axis: Any, dtype: Any, ddof: float, name: str) -> tuple[Term, DType, Axes]:
    """The mean squared distance from the mean, in two passes; the result's dtype; and the axes."""
    x, axes = _checked(x, axis, name, "biufc" if dtype is None else "biuf")
    parts = [Term(x).apply(part).node for part in ("real", "imag")] if x.dtype.kind == "c" else [x]
    target = _chosen(dtype, parts[0].dtype if is_inexact(x.dtype) else FLOAT64, name, "f")
    wide = np.promote_types(accumulator(parts[0].dtype), accumulator(target))
    distances = [Term(part).cast(wide) - Term(broadcast(_mean(part, axes, wide), x.shape)) for part in parts]
    squares = functools.reduce(Term.__add__, [distance * distance for distance in distances])
    return Term(_per_element(_reduced(squares.node, axes, "add"), x, axes, ddof)), target, axes


def _extreme(x: Node, axis: Any, keepdims: bool, op: str) -> Node:
    x, axes = _checked(x, axis, op[:3], "biuf")
    message = f"zero-size array to reduction operation {op} which has no identity"
    x = require(x, dims.less(0, _count(x, axes)), message, error=ValueError)
    return _finished(_reduced(x, axes, op), axes, keepdims)


def _position(x: Node, axis: Any, keepdims: bool, op: str) -> Node:
    """The least index at which an element is the extreme. Where there is a NaN, only NaNs are."""
    name = f"arg{op[:3]}"
    if axis is None or not x.ndim:
        flat = _position(reshape(x, [dims.product(x.shape)]), 0 if axis is None else axis, False, op)
        return reshape(flat, [1] * x.ndim) if keepdims else flat
    x, (along,) = _checked(x, one_axis(axis, x.ndim, name), name, "biuf")
    count = x.shape[along]
    x = require(x, dims.less(0, count), f"attempt to get {name} of an empty sequence", error=ValueError)
    found = Term(x).equals(Term(broadcast(_reduced(x, (along,), op), x.shape)))
    if is_float(x.dtype):
        found |= Term(x).is_nan()
    narrow = _narrowest(0, count - 1) if isinstance(count, int) else None
    indices = reshape(cast(Iota((), count), narrow or INT64), with_extent((1,) * x.ndim, along, count))
    # Some element is always found, so the others may claim the last index, which shows the result to be in range.
    last = count - 1 if isinstance(count, int) else np.iinfo(INT64).max
    candidates = Term(full(x.shape, indices.dtype, last)).replaced(found, Term(broadcast(indices, x.shape)))
    return _finished(cast(_reduced(candidates.node, (along,), "minimum"), np.dtype(np.intp)), (along,), keepdims)
