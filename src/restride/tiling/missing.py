"""Masked arrays and netCDF4 variables, read with NaN in their missing cells."""

import math
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType, native
from restride._support.kinds import is_from
from restride.arrays import describe

_SCAN_CELLS = 1 << 22
_MARKS = {"_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"}


class Unmasked:
    def __init__(self, array: Any, dtype: DType) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype
        self.chunks = array.chunking() if is_from(array, "netCDF4") else None

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        return np.ma.filled(self.array[key].astype(self.dtype, copy=False), np.nan)


def unmasked(array: Any) -> Any:
    """`array`, unless it may have missing cells. Integers that have any become floats that hold them."""
    is_in_memory = is_from(array, "numpy", "MaskedArray")
    if is_in_memory and not array.dtype.names and not np.ma.is_masked(array):
        return array.data
    if not (is_in_memory or is_from(array, "netCDF4", "Variable")) or not array.shape:
        return array
    dtype = native(array.dtype) if is_in_memory else describe(array)[1]
    if dtype.kind in "fc":
        return Unmasked(array, dtype)
    if dtype.kind in "iu" and (is_in_memory or _has_missing_cells(array)):
        return Unmasked(array, np.promote_types(dtype, np.float32))
    return array


def _has_missing_cells(variable: Any) -> bool:
    if not variable.mask or _MARKS.isdisjoint(variable.ncattrs()):
        return False
    rows = max(_SCAN_CELLS // max(math.prod(variable.shape[1:]), 1), 1)
    return any(np.ma.is_masked(variable[first : first + rows]) for first in range(0, variable.shape[0], rows))
