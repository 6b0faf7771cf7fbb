"""Casts and arithmetic, with NumPy's promotion."""

from typing import Any

import numpy as np

from restride._support.dtypes import DType, as_dtype, is_integer
from restride.graph import Map, Node, apply, cast, constant
from restride.graph.scalars import SCALARS
from restride.ops.arguments import choice, operand
from restride.ops.shaping import broadcast_together

UFUNCS = frozenset(name for name, row in SCALARS.items() if isinstance(row.reference, np.ufunc))
_ORDERS = ("K", "C", "A", "F")  # a layout changes no value, and every result is C-contiguous
_WEAK = (int, float, complex)


def ufunc(name: str, *operands: Any) -> Node:
    """The NumPy ufunc called `name`. Python scalars take the array's precision, as they do in NumPy."""
    values = [value if type(value) in _WEAK else operand(value) for value in operands]
    given = tuple([value.dtype if isinstance(value, Node) else type(value) for value in values])
    *loop, result = getattr(np, name).resolve_dtypes((*given, None))
    nodes = [_promoted(value, dtype) for value, dtype in zip(values, loop)]
    return Map(tuple(broadcast_together(nodes, name)), name, result)


def _promoted(value: Any, dtype: DType) -> Node:
    if isinstance(value, Node):
        return cast(value, dtype)
    with np.errstate(over="ignore"):
        return constant(value, dtype)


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
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    bounds = [bound if bound is None or type(bound) in _WEAK else operand(bound) for bound in (low, high)]
    if low is None and high is None:
        return x
    samples = [np.empty(0, bound.dtype) if isinstance(bound, Node) else bound for bound in bounds]
    with np.errstate(over="ignore"):
        dtype = np.clip(np.empty(0, x.dtype), *samples).dtype
    x = cast(x, dtype)
    for name, bound in zip(("maximum", "minimum"), bounds):
        if bound is not None:
            x = apply(name, *broadcast_together([x, _promoted(bound, dtype)], "clip"))
    return x


def rint(x: Node) -> Node:
    """Rounded to the nearest whole number, halves to even."""
    return ufunc("rint", x)


def copy(x: Node, order: str = "C") -> Node:
    """The same values. Every result is a new C-contiguous array, so inside a chain this costs nothing."""
    choice(order, _ORDERS, "copy", "order")
    return x
