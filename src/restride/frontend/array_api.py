"""The array API namespace of a `Tensor`: the standard's names and defaults, on NumPy's functions that it fuses."""

import builtins
from typing import Any

import numpy as np
from numpy import (
    add,
    astype,
    bool,
    broadcast_to,
    clip,
    complex64,
    complex128,
    divide,
    finfo,
    flip,
    float32,
    float64,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    isdtype,
    maximum,
    minimum,
    moveaxis,
    multiply,
    negative,
    newaxis,
    repeat,
    reshape,
    roll,
    squeeze,
    stack,
    subtract,
    take,
    tile,
    uint8,
    uint16,
    uint32,
    uint64,
    unstack,
)
from numpy import concatenate as concat
from numpy import transpose as permute_dims

from restride.graph import dims

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
__array_api_version__ = VERSIONS[-1]

__all__ = [
    "add",
    "asarray",
    "astype",
    "bool",
    "broadcast_arrays",
    "broadcast_to",
    "clip",
    "complex64",
    "complex128",
    "concat",
    "divide",
    "expand_dims",
    "finfo",
    "flip",
    "float32",
    "float64",
    "iinfo",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "matrix_transpose",
    "maximum",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "newaxis",
    "permute_dims",
    "positive",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "squeeze",
    "stack",
    "subtract",
    "take",
    "tile",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unstack",
]


def asarray(obj: Any, /, *, dtype: Any = None, device: None = None, copy: builtins.bool | None = None) -> Any:
    """A tensor stays one. Other data becomes a NumPy array, which operations take as a constant."""
    if getattr(type(obj), "__module__", None) != "restride":
        return np.asarray(obj, dtype, device=device, copy=copy)
    return obj.astype(obj.dtype if dtype is None else dtype, copy=builtins.bool(copy))


def broadcast_arrays(*arrays: Any) -> list[Any]:
    shape: list[Any] = [1] * max((array.ndim for array in arrays), default=0)
    for array in arrays:
        for axis, extent in enumerate(array.shape, len(shape) - array.ndim):
            shape[axis] = dims.where(dims.equal(shape[axis], 1), extent, shape[axis])
    return [broadcast_to(array, shape) for array in arrays]


def expand_dims(x: Any, /, axis: Any = 0) -> Any:
    return np.expand_dims(x, axis)


def matrix_transpose(x: Any, /) -> Any:
    return np.swapaxes(x, -1, -2)


def positive(x: Any, /) -> Any:
    return +x


def result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(
        *[item if isinstance(item, type) else getattr(item, "dtype", item) for item in arrays_and_dtypes]
    )


def round(x: Any, /) -> Any:
    return x.copy() if x.dtype.kind in "iu" else np.rint(x)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"the array API's {name} is not an operation that restride can fuse")
