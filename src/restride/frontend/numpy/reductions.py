"""Reductions, with NumPy's keywords."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import DType, accumulator
from restride.frontend.numpy.arithmetic import delivered
from restride.frontend.numpy.checks import check_axes, check_flags, check_out, is_numpy_from
from restride.frontend.numpy.values import as_scalar, as_tensor, check_scalar_fits, laid_out_as
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import numpy_can_run

Rule = Callable[..., Any]

_COMBINERS: dict[Any, np.ufunc] = {
    np.sum: np.add,
    np.max: np.maximum,
    np.min: np.minimum,
    np.any: np.logical_or,
    np.all: np.logical_and,
}
# Ranking a lane compares each pair of its cells. Beyond the first length a break is quicker, if there can be one.
_SHORT_LANE, _LONGEST_LANE = 64, 4096


def _reduction(function: Rule, operation: Rule, *names: str) -> Rule:
    """`names` are those of NumPy's positional arguments after the array."""

    def rule(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > len(names) + 1:
            raise TypeError("give initial= and where= by name")
        options = dict(**dict(zip(("a", *names), args)), **kwargs)
        options = {name: value for name, value in options.items() if value is not np._NoValue}
        x, out = as_tensor(options.pop("a")), options.pop("out", None)
        if "initial" in options and (options["initial"] is None or function not in (np.sum, np.min, np.max)):
            raise TypeError("initial= is fused as a number, in a sum, a minimum and a maximum")
        if "where" in options and function not in _COMBINERS and (options["where"] is not True or "dtype" not in names):
            raise TypeError("where= is fused in a sum, a minimum, a maximum, any and all")
        where, initial = options.pop("where", True), options.pop("initial", None)
        check_axes(options.get("axis"))
        check_flags(options.get("keepdims", False))
        if "ddof" in names:
            options["ddof"] = _degrees(*[options.pop(name) for name in ("ddof", "correction") if name in options])
        if out is not None and "dtype" in names:
            options["dtype"] = _dtype_beside(out.dtype, x.dtype, options.get("dtype"), function)
        if function is not np.sum and x.dtype != np.float16 and np.dtype(options.get("dtype")) == np.float16:
            raise TypeError("NumPy would round each step to float16")
        if out is not None and x._is_scalar:
            raise TypeError("a scalar's reduction does not return its out=")
        result = call(operation, _selected(function, x, where, initial), **options)
        if initial is not None:
            result = _COMBINERS[function](result, _as_dtype(initial, result.dtype))
        result = laid_out_as(function, (x,), {k: v for k, v in options.items() if k in ("axis", "keepdims")}, result)
        check_out(out, result, same_dtype=function in (np.argmin, np.argmax))
        return delivered(result, out, "same_kind" if "dtype" in names else "safe")

    return rule


def _degrees(ddof: Any = 0, /) -> Any:
    ddof = ddof.item() if isinstance(ddof, np.generic) else ddof
    if not isinstance(ddof, int | float) or not abs(ddof) < 2**53:
        raise TypeError("ddof= is fused as a real number")
    return ddof


def _dtype_beside(out: DType, source: DType, given: Any, function: Rule) -> DType:
    """The dtype of the terms. NumPy casts its running total to `out` whenever its buffer is full."""
    dtype = np.promote_types(source, out) if given is None else np.dtype(given)
    wraps_alike = function is np.sum and dtype.kind in "iu" and out.kind == dtype.kind
    if not (wraps_alike or (function is np.sum and dtype == out) or (dtype.kind == out.kind and out.kind in "fc")):
        raise TypeError(f"a total of {dtype} in an out= of {out} depends on the size of NumPy's buffer")
    return dtype


def _selected(function: Rule, x: Tensor, where: Any, initial: Any) -> Tensor:
    """`x`, with a value that changes no result in the cells that `where` leaves out."""
    if where is True:
        return x
    neutral = initial if _COMBINERS[function].identity is None else _COMBINERS[function].identity
    if neutral is None:
        raise ValueError("where= needs initial= in a minimum or a maximum")
    mask = call(ops.broadcast_to, as_tensor(where).astype(bool, casting="safe"), x.shape)
    return call(ops.where, mask, x, _as_dtype(neutral, x.dtype))


def _as_dtype(value: Any, dtype: np.dtype[Any]) -> Any:
    if np.ndim(value):
        raise ValueError("initial= takes one value")
    check_scalar_fits(value, dtype)
    return value.astype(dtype) if isinstance(value, Tensor) else np.array(value, dtype)


def _reduce(function: Rule, array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Tensor:
    if not isinstance(options.get("out"), Tensor | None):
        raise TypeError("out= is fused as one array")
    return RULES[function](array, axis, **options, **({} if dtype is None else {"dtype": dtype}))


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if axis is None and not keepdims and not is_numpy_from(2, 3):
        raise TypeError("before NumPy 2.3, the count of a whole array is a Python integer")
    return as_tensor(a).astype(bool).sum(axis, np.intp, keepdims=keepdims)


def _extreme_without_nan(function: Rule, neutral: float) -> Rule:
    def rule(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        x = as_tensor(a)
        if x.dtype.kind not in "biuf":
            raise TypeError(f"{x.dtype} is not fused")
        if x.dtype.kind != "f":
            return function(x, axis, keepdims=keepdims)
        missing = np.isnan(x)
        found = function(np.where(missing, neutral, x), axis, keepdims=keepdims)
        return as_scalar(call(ops.where, missing.all(axis, keepdims=keepdims), np.nan, found))

    return rule


def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    x = as_tensor(a)
    if x.dtype.kind != "f":
        raise TypeError(f"{x.dtype} is not fused")
    present = ~np.isnan(x)
    return (x.sum(axis, keepdims=keepdims, where=present) / present.sum(axis, keepdims=keepdims)).astype(x.dtype)


def _spread_without_nan(*, is_root: bool) -> Rule:
    def rule(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
        x = as_tensor(a)
        if x.dtype.kind in "biu":
            return (np.std if is_root else np.var)(x, axis, ddof=ddof, keepdims=keepdims)
        if x.dtype.kind != "f":
            raise TypeError(f"{x.dtype} is not fused")
        wide, present = x.astype(accumulator(x.dtype)), ~np.isnan(x)
        distances = wide - _nanmean(wide, axis, keepdims=True)
        degrees = present.sum(axis, keepdims=keepdims) - _degrees(ddof)
        variance = ((distances * distances).sum(axis, keepdims=keepdims, where=present) / degrees).astype(wide.dtype)
        variance = call(ops.where, degrees > 0, variance, np.nan)
        return as_scalar((call(ops.ufunc, "sqrt", variance) if is_root else variance).astype(x.dtype))

    return rule


def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Tensor:
    return as_tensor(a).diagonal(offset, axis1, axis2).sum(-1, dtype, out)


def median_of_lanes(x: Tensor, axis: int, keepdims: bool) -> Tensor:
    """The median with no sort: the cell of rank `k` is the least of those that have more than `k` at or below them."""
    length = x.shape[axis]
    if not isinstance(length, int) or length > (_SHORT_LANE if numpy_can_run.get() else _LONGEST_LANE):
        raise TypeError("the median of so many cells is not fused")
    lanes = call(ops.moveaxis, x, axis, -1)
    below, largest = (lanes[..., None, :] <= lanes[..., None]).sum(-1), lanes.max(-1, keepdims=True)
    middle = [np.where(below > rank, lanes, largest).min(-1) for rank in sorted({(length - 1) // 2, length // 2})]
    result = np.stack(middle).mean(0)  # a NaN ranks below nothing, and so brings in the largest, which is NaN
    return call(ops.expand_dims, result, axis) if keepdims else result


_WITH_DTYPE, _WITHOUT = ("axis", "dtype", "out", "keepdims"), ("axis", "out", "keepdims")

RULES: dict[Any, Rule] = {
    **{f: _reduction(f, getattr(ops, f.__name__), *_WITH_DTYPE) for f in (np.sum, np.mean)},
    **{f: _reduction(f, getattr(ops, f.__name__), *_WITH_DTYPE[:3], "ddof", "keepdims") for f in (np.var, np.std)},
    **{f: _reduction(f, getattr(ops, f.__name__), *_WITHOUT) for f in (np.min, np.max, np.any, np.all)},
    **{f: _reduction(f, getattr(ops, f.__name__), "axis", "out") for f in (np.argmin, np.argmax)},
    **{combiner.reduce: functools.partial(_reduce, function) for function, combiner in _COMBINERS.items()},
    np.amin: _reduction(np.min, ops.min, *_WITHOUT),
    np.amax: _reduction(np.max, ops.max, *_WITHOUT),
    np.count_nonzero: _count_nonzero,
    np.nanmin: _extreme_without_nan(np.min, np.inf),
    np.nanmax: _extreme_without_nan(np.max, -np.inf),
    np.nanmean: _nanmean,
    np.nanvar: _spread_without_nan(is_root=False),
    np.nanstd: _spread_without_nan(is_root=True),
    np.trace: _trace,
}
