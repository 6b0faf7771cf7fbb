"""Ufuncs and operators, with NumPy's keywords."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import ops
from restride._support.errors import ShapeError
from restride._support.symbolic import fixed
from restride._support.trees import map_leaves
from restride.frontend.numpy import masks
from restride.frontend.numpy.checks import check_flags, check_no_booleans, check_out, is_numpy_from
from restride.frontend.numpy.values import (
    as_operand,
    as_scalar,
    as_tensor,
    axis_order,
    in_order,
    laid_out_as,
    tensors_in,
    write,
)
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import numpy_can_run

Rule = Callable[..., Any]

_FEW_VALUES = 16

_BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide},
    **{"mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_OTHERS = {
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert, "eq": np.equal},
    **{"ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


def delivered(result: Tensor, out: Any, casting: str = "same_kind", where: Any = True) -> Tensor:
    """A function's result, or the array that it was to be written into."""
    if out is None:
        if where is not True:
            raise TypeError("where= without out= leaves cells without a value")
        return as_scalar(result)
    if result.ndim > out.ndim:
        raise ShapeError(f"out= has shape {out.shape}, and the result has shape {result.shape}")
    return write(out, result, casting=casting, where=where)


def ufunc(function: np.ufunc, /, *operands: Any, where: Any = True, dtype: Any = None, **options: Any) -> Tensor:
    if len(operands) == function.nin:
        out = options.pop("out", None)
        if type(out) is tuple and len(out) == 1 and out[0] is not ...:
            out = out[0]
    elif len(operands) == function.nin + 1 and operands[-1] is not ... and "out" not in options:
        operands, out = operands[:-1], operands[-1]
    else:
        raise TypeError(f"{function.__name__} takes {function.nin} operands and one out")
    casting, order = options.pop("casting", "same_kind"), options.pop("order", "K")
    if type(options.pop("subok", True)) is not bool or options:
        raise TypeError(f"the options {list(options)} are not fused")
    if casting not in ("same_kind", "unsafe") or order not in ("K", "C", "F"):
        raise TypeError(f"casting={casting!r} with order={order!r} is not fused")
    operands = tuple(map(as_operand, operands))
    if (found := masks.wholes(operands)) and where is True and (out is None or out is operands[0]):
        whole = ufunc(function, *found[1], dtype=dtype)
        if out is None:
            return masks.Selection(whole, found[0])
        if masks.is_pending(out) and whole.shape == out.whole.shape:
            out.whole = whole.astype(out.dtype, casting=casting)
            return out
    result = call(ops.ufunc, function.__name__, *operands, **({} if dtype is None else {"dtype": dtype}))
    result = (
        laid_out_as(function, operands, {}, result) if order == "K" else in_order(result, axis_order(result, order))
    )
    if out is ... and where is True and is_numpy_from(2, 3):
        return result
    casts_in_part = where is not True and isinstance(out, Tensor) and out.dtype != result.dtype
    if casts_in_part and any(operand._view.memory is out._view.memory for operand in tensors_in((operands, where))):
        raise TypeError("NumPy casts the cells of an operand that where= leaves out")
    return delivered(result, out, casting, where)


def _operator(function: np.ufunc, a: Any, b: Any, *, in_place: bool = False) -> Tensor:
    # Scalars, and the arrays of a library with its own promotion, are immutable: `x *= y` is `x = x * y`.
    immutable = isinstance(a, Tensor) and (a._is_scalar or a._promotion is not None)
    out = a if in_place and not immutable else None
    if function is np.power and isinstance(a, Tensor) and not a._is_scalar:
        b = fixed(b)
        shortcut = {(int, 2): np.square, (float, 0.5): np.sqrt, (int, -1): np.reciprocal}
        found = shortcut.get((type(b), b)) if type(b) in (int, float) else None
        if found is np.square or (found and a.dtype.kind in "fc"):
            return ufunc(found, a, out=out)
    if any(isinstance(one, list | tuple) and getattr(other, "_is_scalar", False) for one, other in ((a, b), (b, a))):
        raise TypeError("a scalar may repeat a sequence")
    return ufunc(function, a, b, out=out)


def _outer(function: np.ufunc, a: Any, b: Any, /, **options: Any) -> Tensor:
    if not any(isinstance(each, int | float | complex) for each in (a, b)) or not _has_weak_outer():
        a, b = as_tensor(a), as_tensor(b)
        a = a.reshape(*a.shape, *[1] * b.ndim)
    return ufunc(function, a, b, **options)


def _has_weak_outer() -> bool:
    """Whether a Python number takes the dtype of the other operand there, as it does in newer versions."""
    return np.add.outer(np.zeros(1, np.int8), 0).dtype == np.int8


def clip(a: Any, /, min: Any = None, max: Any = None, out: Any = None) -> Tensor:
    """The method."""
    operands = as_tensor(a), as_operand(min), as_operand(max)
    if min is None and max is None and operands[0].dtype.kind not in "iuf":
        raise TypeError(f"{operands[0].dtype} cannot be clipped without a bound")
    if (found := masks.wholes(operands)) and out is None:
        return masks.Selection(clip(*found[1]), found[0])
    result = call(ops.clip, *operands)
    if result.dtype.kind == "c" and numpy_can_run.get():
        raise TypeError("NumPy orders complex numbers here in a way of its own")
    return delivered(laid_out_as(np.clip, operands, {}, result), out)


def _clip(a: Any, a_min: Any = np._NoValue, a_max: Any = np._NoValue, out: Any = None, **bounds: Any) -> Tensor:
    given = [bound for bound in (a_min, a_max) if bound is not np._NoValue]
    if len(given) == 1:
        raise TypeError("clip takes both of a_min and a_max, or neither")
    return clip(a, **dict(zip(("min", "max"), given)), out=out, **bounds)


def _round(a: Any, decimals: Any = 0, out: Any = None) -> Tensor:
    x = as_tensor(a)
    check_no_booleans(decimals)
    check_out(out, x, same_dtype=True)  # NumPy does each step in it
    if out is not None and x.dtype.kind != "f" and (x.dtype.kind not in "iu" or decimals < 0):
        raise TypeError(f"NumPy cannot do the steps of this rounding in an out= of {x.dtype}")
    return delivered(laid_out_as(np.round, (x, decimals), {}, call(ops.round, x, decimals)), out)


def _where(condition: Any, /, *choices: Any) -> Tensor:
    if not choices:
        raise TypeError("with one argument, its shape depends on the values")
    operands = tuple(map(as_operand, (condition, *choices)))
    if found := masks.wholes(operands):
        return masks.Selection(_where(*found[1]), found[0])
    return laid_out_as(np.where, operands, {}, call(ops.where, *operands))


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    result = laid_out_as(np.copy, (x,), {}, call(ops.nan_to_num, as_tensor(x), nan, posinf, neginf))
    check_flags(copy)
    if copy:
        return as_scalar(result)
    return as_scalar(write(x, result) if result.dtype.kind in "fc" or as_tensor(x)._is_scalar else as_tensor(x))


def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """One comparison for each of a few values."""
    x, values = as_tensor(element), as_tensor(map_leaves(fixed, test_elements))
    check_flags(assume_unique, invert)
    kinds = {x.dtype.kind, values.dtype.kind}
    if not x.ndim or not kinds <= set("biuf") or not isinstance(values.size, int) or not 0 < values.size <= _FEW_VALUES:
        raise TypeError(f"isin is fused for an array of real numbers, and up to {_FEW_VALUES} values")
    if assume_unique or (kinds == set("iu") and np.result_type(x.dtype, values.dtype).kind == "f"):
        raise TypeError("the result depends on the method that NumPy chooses")
    values = call(ops.reshape, values, -1)
    matches = [call(ops.ufunc, "equal", x, values[at]) for at in range(fixed(values.size))]
    found = functools.reduce(operator.or_, matches)
    return ~found if invert else found


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None, axis: int = 0) -> Any:
    """Between ends that are tensors, in NumPy's order of operations."""
    check_no_booleans(num)
    if (num := operator.index(num)) < 0:
        raise ValueError(f"the number of samples must not be negative, not {num}")
    wide = np.result_type(*[getattr(end, "dtype", end) for end in (start, stop)], float(num))
    delta, intervals = ufunc(np.subtract, stop, start, dtype=wide), num - 1 if endpoint else num
    with np.errstate(invalid="ignore"):
        if np.linspace(np.inf, np.inf, 1)[0] == np.inf:  # newer versions take no step between equal infinities
            delta = _where(ufunc(np.equal, start, stop), 0, delta)
    steps = np.arange(num, dtype=wide).reshape(-1, *[1] * delta.ndim)
    if intervals > 0:
        step = delta / intervals
        ramp = _where((step == 0).any(), steps / intervals * delta, steps * step) + start
    else:
        ramp = steps * delta + start
    if endpoint and num > 1:
        ramp[-1, ...] = stop
    ramp = np.moveaxis(np.floor(ramp) if dtype is not None and np.dtype(dtype).kind in "iu" else ramp, 0, axis)
    return ramp.astype(wide if dtype is None else dtype)


_UFUNCS = [function for name in sorted(ops.UFUNCS) if isinstance(function := getattr(np, name, None), np.ufunc)]
RULES: dict[Any, Rule] = {
    **{function: functools.partial(ufunc, function) for function in _UFUNCS},
    **{function.outer: functools.partial(_outer, function) for function in _UFUNCS if function.nin == 2},
    **{getattr(operator, f"__{name}__"): functools.partial(ufunc, function) for name, function in _OTHERS.items()},
    **{getattr(operator, f"__{name}__"): functools.partial(_operator, function) for name, function in _BINARY.items()},
    **{getattr(operator, f"__i{n}__"): functools.partial(_operator, f, in_place=True) for n, f in _BINARY.items()},
    **dict.fromkeys((divmod, np.divmod), lambda a, b, /: (ufunc(np.floor_divide, a, b), ufunc(np.remainder, a, b))),
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.where: _where,
    np.nan_to_num: _nan_to_num,
    np.isin: _isin,
    np.linspace: _linspace,
}
