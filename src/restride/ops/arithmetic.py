"""Casts, and the elementwise functions of NumPy that are not ufuncs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import BOOL, FLOAT64, as_dtype, is_float, is_inexact, is_integer
from restride._support.symbolic import example, fixed
from restride.graph import Node, apply, cast, dims, full, require, reshape
from restride.graph.elementwise import Term
from restride.graph.movement import concat, sliced
from restride.ops.arguments import choice, integer, operand
from restride.ops.shaping import broadcast_for, broadcast_together
from restride.ops.ufuncs import WEAK, UnsupportedError, check_dtype, promoted, ufunc

_ORDERS = ("K", "C", "A", "F")  # a layout changes no value, and every result is C-contiguous
_ROUNDS_TO_ZERO = 1e-7  # no larger number does, even in float16


def astype(x: Node, dtype: Any, *, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Node:
    """Cast to another dtype."""
    choice(order, _ORDERS, "astype", "order")
    target = as_dtype(dtype)
    if target.shape:
        raise TypeError(f"astype: the dtype {target} would add axes; cast to {target.base} and broadcast instead")
    unsized = target.itemsize == 0 or (target.kind in "mM" and np.datetime_data(target)[0] == "generic")
    if unsized and target != x.dtype:
        if x.dtype.kind in "OT" or (x.dtype.kind in "SU" and target.kind in "mM"):
            raise TypeError(f"astype: give {target} a size or unit, since from {x.dtype} it would depend on the values")
        target = np.empty(0, x.dtype).astype(target).dtype
    if not np.can_cast(x.dtype, target, casting):
        raise TypeError(f"astype: cannot cast {x.dtype} to {target} by the rule {casting!r}")
    return cast(x, target)


def clip(x: Node, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    """Values kept between two bounds, either of which may be None."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise TypeError("clip: a bound was given twice")
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if is_integer(x.dtype):
        # A Python int beyond the dtype's range limits nothing.
        limits = np.iinfo(x.dtype)
        low = None if low.__class__ is int and low <= limits.min else low
        high = None if high.__class__ is int and high >= limits.max else high
    bounds = [bound if bound is None or bound.__class__ in WEAK else operand(bound) for bound in (low, high)]
    if low is None and high is None:
        return x
    samples = [np.empty(0, bound.dtype) if isinstance(bound, Node) else example(bound) for bound in bounds]
    with np.errstate(over="ignore"):
        dtype = np.clip(np.empty(0, x.dtype), *samples).dtype
    x = cast(x, dtype)
    # Between two scalars NumPy keeps a zero that equals a bound, and so its sign. `maximum` may take either.
    keeps_zeros = is_float(dtype) and all(bound is not None and not getattr(bound, "ndim", 0) for bound in bounds)
    for name, bound, given in zip(("maximum", "minimum"), bounds, (low, high)):
        if bound is None:
            continue
        value, limit = map(Term, broadcast_together([x, promoted(bound, dtype)], "clip"))
        if keeps_zeros and (isinstance(given, Node) or abs(given) < _ROUNDS_TO_ZERO):
            beyond = value < limit if name == "maximum" else limit < value
            x = value.replaced(beyond | limit.is_nan() if isinstance(given, Node) else beyond, limit).node
        else:
            x = value.apply(name, limit).node
    return x


def rint(x: Node) -> Node:
    """Rounded to the nearest whole number, halves to even."""
    return ufunc("rint", x)


def copy(x: Node, order: str = "C") -> Node:
    """The same values. Every result is a new C-contiguous array, so inside a chain this costs nothing."""
    choice(order, _ORDERS, "copy", "order")
    return x


def where(condition: Any, a: Any, b: Any) -> Node:
    """`a` where `condition` is true, and `b` elsewhere."""
    condition = operand(condition)
    choices = [value if type(value) in WEAK else operand(value) for value in map(fixed, (a, b))]
    for node in (condition, *choices):
        if isinstance(node, Node):
            check_dtype("where", node.dtype)
    # NumPy itself converts the Python scalars, since `where` has rules of its own for those that do not fit.
    samples = [np.zeros((), value.dtype) if isinstance(value, Node) else value for value in choices]
    with np.errstate(over="ignore"):
        converted = np.where([True, False], *samples)
    check_dtype("where", converted.dtype)
    nodes = [promoted(v if isinstance(v, Node) else scalar, converted.dtype) for v, scalar in zip(choices, converted)]
    return apply("where", *broadcast_together([cast(condition, BOOL), *nodes], "where"))


def round(x: Node, decimals: Any = 0) -> Node:
    """Rounded to `decimals` places as NumPy does it: scaled, rounded to a whole number and scaled back."""
    check_dtype("round", x.dtype)
    places = int(integer(decimals, "round", "decimals"))
    if not -(2**31) < places < 2**31:
        raise OverflowError(f"round: {places} decimals are too many")
    if is_integer(x.dtype) and places >= 0:
        return x
    if places == 0:
        return rint(x)
    if x.dtype.kind not in "iufc":
        raise UnsupportedError(f"round: {x.dtype} cannot be rounded to {places} decimals")
    if x.dtype.kind == "c":
        return _on_parts(x, lambda part: round(part, places))
    scale = 1.0
    for _ in range(min(abs(places), 400)):  # NumPy's power of ten is a running product, with its rounding
        scale *= 10
    there, back = ("multiply", "divide") if places > 0 else ("divide", "multiply")
    scaled = ufunc(there, cast(x, FLOAT64) if is_integer(x.dtype) else x, scale)
    return cast(ufunc(back, rint(scaled), scale), x.dtype)


def nan_to_num(x: Node, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    """NaN and the infinities replaced: by default, by zero and by the dtype's extremes."""
    check_dtype("nan_to_num", x.dtype)
    if x.dtype.kind == "c":
        return _on_parts(x, lambda part: nan_to_num(part, nan, posinf, neginf))
    if not is_inexact(x.dtype):
        return x
    largest = float(np.nextafter(np.array(np.inf, x.dtype), np.zeros((), x.dtype)))
    given = Term(x)
    cases = (
        (given.is_nan(), nan),
        (given.equals(np.inf), largest if posinf is None else posinf),
        (given.equals(-np.inf), -largest if neginf is None else neginf),
    )
    for found, value in cases:
        value = value if type(value) in WEAK else operand(value)
        if isinstance(value, Node):
            check_dtype("nan_to_num", value.dtype, "biuf")
        stand_in = promoted(value, x.dtype)
        x = apply("where", found.node, broadcast_for(stand_in, x.shape, "nan_to_num"), x)
    return x


def real(x: Node) -> Node:
    check_dtype("real", x.dtype)
    return apply("real", x) if x.dtype.kind == "c" else x


def imag(x: Node) -> Node:
    check_dtype("imag", x.dtype)
    return apply("imag", x) if x.dtype.kind == "c" else full(x.shape, x.dtype)


def _on_parts(x: Node, function: Callable[[Node], Node]) -> Node:
    return apply("complex", function(real(x)), function(imag(x)))


def detach(x: Node) -> Node:
    """The same values, through which no gradient flows."""
    return apply("detach", x)


def view(x: Node, dtype: Any) -> Node:
    """The bytes of `x`, laid out in C order, read as another dtype. A change of item size rescales the last axis."""
    target = as_dtype(dtype)
    if target == x.dtype:
        return x
    for side in (x.dtype, target):
        check_dtype("view", side)
    old, new = x.dtype.itemsize, target.itemsize
    if old != new and not x.ndim:
        raise ValueError("view: an array with no axes can only be read as a dtype of the same item size")
    if x.dtype.kind == target.kind == "c" or (old == new and "c" in (x.dtype.kind, target.kind)):
        parts = view(reshape(x, x.shape or (1,)), "float32")
        return view(parts, target) if x.ndim else reshape(view(parts, target), ())
    if new > old:
        whole = dims.equal(x.shape[-1] % (new // old), 0)
        message = "view: the last axis of shape {} does not hold a whole number of {} elements"
        x = require(x, whole, message, x.shape, str(target), error=ValueError)
    if x.dtype.kind == "c":
        return view(_interleaved([real(x), imag(x)]), target)
    if target.kind == "c":
        return apply("complex", *_deinterleaved(view(x, f"f{new // 2}"), 2))
    if old == new:
        return apply("view", x, full(x.shape, target))
    words, word = Term(view(x, f"u{old}")), np.dtype(f"u{new}")
    shifts = range(0, 8 * max(old, new), 8 * min(old, new))[:: 1 if sys.byteorder == "little" else -1]
    if old > new:
        return view(_interleaved([words.apply("right_shift", shift).cast(word).node for shift in shifts]), target)
    pieces = [
        Term(part).cast(word).apply("left_shift", n) for part, n in zip(_deinterleaved(words.node, len(shifts)), shifts)
    ]
    return view(functools.reduce(Term.__or__, pieces).node, target)


def _interleaved(parts: list[Node]) -> Node:
    """The elements of `parts` in turn, along the last axis."""
    shape = parts[0].shape
    columns = concat([reshape(part, (*shape, 1)) for part in parts], len(shape))
    return reshape(columns, (*shape[:-1], shape[-1] * len(parts)))


def _deinterleaved(x: Node, count: int) -> list[Node]:
    """The opposite of `_interleaved`."""
    return [sliced(x, x.ndim - 1, first, x.shape[-1] // count, count) for first in range(count)]
