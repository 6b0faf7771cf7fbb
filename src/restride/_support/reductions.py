"""The ways in which terms combine, in a reduction or where windows overlap."""

import numpy as np

from restride._support.dtypes import FLOAT32, FLOAT64, INT64, Array, DType, is_float, is_number, native

REDUCTIONS = ("sum", "mean", "max", "min", "last")
COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}
REDUCTION_BY = {op: reduce for reduce, op in COMBINERS.items()}


def is_defined(reduce: str, dtype: DType) -> bool:
    if reduce in ("max", "min"):
        return dtype.kind in "biumM" or is_float(dtype)
    return reduce == "last" or is_number(dtype) or (reduce == "sum" and dtype.kind in "mO")


def identity_of(reduce: str, dtype: DType) -> Array:
    """The value from which a running total starts."""
    if reduce not in ("max", "min"):
        return np.zeros((), dtype)
    if dtype.kind == "c":
        return np.array(complex(np.inf, np.inf) if reduce == "min" else complex(-np.inf, -np.inf), dtype)
    if dtype.kind == "b" or is_float(dtype):
        return np.array(((False, True) if dtype.kind == "b" else (-np.inf, np.inf))[reduce == "min"], dtype)
    limits = np.iinfo(dtype if dtype.kind in "iu" else INT64)
    lowest = limits.min + (dtype.kind in "mM")  # the very lowest time is NaT
    return np.array(limits.max if reduce == "min" else lowest, limits.dtype).view(dtype)


def total_dtype(reduce: str, dtype: DType, *, wide: bool) -> DType:
    """The dtype in which terms are combined: at least float32 for floats, and for a `wide` sum at least float64."""
    if not is_float(dtype) and dtype.kind != "c":
        return native(dtype)
    least = FLOAT64 if wide and reduce == "sum" else FLOAT32
    return least if dtype.itemsize < 4 else np.promote_types(dtype, least)
