"""Arithmetic on shapes and strides."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType

ARRAY_DATA = object.__basicsize__  # NumPy's ABI puts the data pointer right after the object's header

RESULT_ALIGNMENT = 1024
"""Of a large result. A load waits for a streaming store that is a few lines ahead of it in another page, and a result
that began on the next line after NumPy's own offset would be just that."""

_FIRST_ADDRESS = 8  # a buffer cannot begin at 0
_ADDRESS_SPACE: Any = (ctypes.c_char * (sys.maxsize // 16 * 8)).from_address(_FIRST_ADDRESS)
WORDS: memoryview = memoryview(_ADDRESS_SPACE).cast("B").cast("N")  # type: ignore[call-overload]
DATA_WORD = (ARRAY_DATA - _FIRST_ADDRESS) // 8
"""`WORDS[(id(array) >> 3) + DATA_WORD]` is an array's address, for code that cannot afford a call."""


def address_of(array: Array) -> int:
    """`array.ctypes.data`, in a twentieth of the time."""
    return WORDS[(id(array) >> 3) + DATA_WORD]


def array_at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Array:
    """A view that keeps nothing alive."""
    return np.ndarray(shape, dtype, WORDS, address - _FIRST_ADDRESS, strides)


def dense_strides(shape: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    """The strides of a C-ordered array whose elements are `unit` apart."""
    strides = []
    for extent in reversed(shape):
        strides.append(unit)
        unit *= extent
    return tuple(reversed(strides))


def reach(extents: Sequence[int], strides: Sequence[int], offset: int = 0) -> tuple[int, int]:
    """The least and the greatest value of `offset + sum(index * stride)` over a non-empty loop nest."""
    low = high = offset
    for extent, stride in zip(extents, strides):
        if stride < 0:
            low += stride * (extent - 1)
        else:
            high += stride * (extent - 1)
    return low, high


def every_offset(extents: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """`offset + sum(index * stride)` at each index of a loop nest."""
    grid = np.ix_(*map(range, extents))
    return np.asarray(sum((index * stride for index, stride in zip(grid, strides)), offset))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    return all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense_strides(shape, itemsize)))
