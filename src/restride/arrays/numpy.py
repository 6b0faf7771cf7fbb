"""NumPy arrays, memory maps included."""

import math
from typing import Any

import numpy as np

from restride._support import system
from restride._support.dtypes import Array, DType, native
from restride._support.layout import RESULT_ALIGNMENT, address_of
from restride.arrays.library import MASK_REFUSAL, Library, Stored, View, refuse_masked_cells

CACHE_LINE = system.line_bytes()
ALIGNED_FROM = 1 << 18


class NumpyLibrary(Library):
    name = "numpy"
    has_results = False

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if type(array) is not np.ndarray:
            if type(array).__name__ == "MaskedArray":
                raise TypeError(MASK_REFUSAL)
            refuse_masked_cells(array)
        return array.shape, native(array.dtype)

    def view(self, array: Any) -> View:
        if type(array) is not np.ndarray:
            self.describe(array)  # a cached plan asks only for the view, and must refuse a masked array too
            array = np.asarray(array)
        if array.dtype.isnative and not array.dtype.hasobject:
            return array
        return Stored(array, array.shape, native(array.dtype))

    def writable_view(self, array: Any) -> View:
        if not array.flags.writeable:
            raise ValueError("out= is read-only")
        return self.view(array)

    def snapshot(self, array: Any) -> Any:
        return array if isinstance(array, np.memmap) else array.copy("K")


def aligned_empty(shape: tuple[int, ...], dtype: DType, aligned_from: int = ALIGNED_FROM) -> Array:
    """A new array. A large one begins on a cache line, which NumPy's own never do."""
    size = math.prod(shape) * dtype.itemsize
    if size < aligned_from or dtype.hasobject:
        return np.empty(shape, dtype)
    try:
        raw = np.empty(size + RESULT_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(f"cannot allocate {size:,} bytes for a {dtype} array of shape {shape}") from None
    return np.ndarray(shape, dtype, raw, -address_of(raw) % RESULT_ALIGNMENT)


NUMPY = NumpyLibrary()
