"""Arithmetic on shapes and strides."""

import ctypes
from collections.abc import Sequence

import numpy as np

from restride._support.dtypes import Array

ARRAY_DATA = object.__basicsize__  # NumPy's ABI puts the data pointer right after the object's header


def address_of(array: Array) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return ctypes.c_size_t.from_address(id(array) + ARRAY_DATA).value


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
