"""The ways in which overlapping windows combine."""

import numpy as np

from restride._support.dtypes import INT64, Array, DType, is_float, is_number

REDUCTIONS = ("sum", "mean", "max", "min", "last")
COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


def is_defined(reduce: str, dtype: DType) -> bool:
    if reduce in ("max", "min"):
        return dtype.kind in "biumM" or is_float(dtype)
    return reduce == "last" or is_number(dtype) or (reduce == "sum" and dtype.kind in "mO")


def identity_of(reduce: str, dtype: DType) -> Array:
    """The value from which a running total starts."""
    if reduce not in ("max", "min"):
        return np.zeros((), dtype)
    if dtype.kind == "b" or is_float(dtype):
        return np.array(((False, True) if dtype.kind == "b" else (-np.inf, np.inf))[reduce == "min"], dtype)
    limits = np.iinfo(dtype if dtype.kind in "iu" else INT64)
    lowest = limits.min + (dtype.kind in "mM")  # the very lowest time is NaT
    return np.array(limits.max if reduce == "min" else lowest, limits.dtype).view(dtype)
