"""Arguments that the operations would take, but NumPy refuses or reads in a way of its own. A rule raises on these."""

import functools
from typing import Any

import numpy as np

from restride._support.dtypes import DType
from restride._support.trees import leaves_of

_VERSION = np.lib.NumpyVersion(np.__version__)


def is_numpy_from(major: int, minor: int) -> bool:
    return (_VERSION.major, _VERSION.minor) >= (major, minor)


def kind_of(value: Any) -> str:
    """The kind of an array's or a NumPy scalar's dtype, "b" for a bool, and otherwise nothing."""
    return "b" if type(value) is bool else getattr(getattr(value, "dtype", None), "kind", "")


def check_flags(*flags: Any) -> None:
    """Some of NumPy's functions take any truth value, some an integer and some only a bool."""
    for flag in flags:
        if type(flag) is not bool and not (flag.__class__ is int and flag in (0, 1)):
            raise TypeError(f"expected True or False, not a {type(flag).__name__}")


def check_no_booleans(*values: Any) -> None:
    """For axes, extents and counts."""
    if any(kind_of(leaf) == "b" for leaf in leaves_of(values)):
        raise TypeError("an integer is required, not a boolean")


def check_arrays(*values: Any) -> None:
    if not all(hasattr(value, "shape") for value in values):
        raise TypeError("an array is required, not a sequence or a number")


def check_axes(axis: Any) -> None:
    """Several axes come as a tuple, and as no other sequence."""
    if isinstance(axis, list | range) or getattr(axis, "ndim", 0) > 0:
        raise TypeError(f"axis must be an integer or a tuple of integers, not a {type(axis).__name__}")
    check_no_booleans(axis)


def check_out(out: Any, result: Any, *, same_dtype: bool = False) -> None:
    """For a function that does not broadcast into `out=`."""
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out= has shape {out.shape}, and the result has shape {result.shape}")
    if out is not None and same_dtype and out.dtype != result.dtype:
        raise TypeError(f"out= has dtype {out.dtype}, and the result has dtype {result.dtype}")


def order_of(order: Any, default: str) -> str:
    if order is None:
        return default
    if type(order) is not str or order.upper() not in ("K", "C", "A", "F"):
        raise ValueError(f"order must be one of C, F, A and K, not {order!r}")
    return order.upper()


@functools.cache
def takes_every_scalar(target: DType, source: DType) -> bool:
    """NumPy casts an array that is assigned, but raises for some scalars that do not fit."""
    if target.kind not in "iu" or source.kind not in "iufc":
        return True
    extremes = (np.iinfo(source).min, np.iinfo(source).max) if source.kind in "iu" else (np.nan, np.inf)
    try:
        with np.errstate(all="ignore"):
            for extreme in extremes:
                np.empty(1, target)[0] = source.type(extreme).real
    except (OverflowError, TypeError, ValueError):
        return False
    return True
