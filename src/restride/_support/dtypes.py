"""Questions about dtypes that NumPy's `kind` alone gets wrong for bfloat16."""

import importlib
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int64", "float32", "float64"))


def as_dtype(value: Any) -> DType:
    """A NumPy dtype from anything that names one, PyTorch's dtypes included."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and value.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")  # registers these names; slow enough to keep out of start-up
    return np.dtype(value)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_inexact(dtype: DType) -> bool:
    return dtype.kind == "c" or is_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_number(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_inexact(dtype)


def accumulator(dtype: DType) -> DType:
    """The dtype in which sums of `dtype` are kept."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def epsilon_of(dtype: DType) -> float:
    """For a float or a complex type. ml_dtypes is slow to import, and is already there for a type of its own."""
    owner = importlib.import_module(dtype.type.__module__)
    return float(owner.finfo(dtype).eps)
