"""Anything with a shape, a dtype and slicing: Zarr and HDF5 arrays, for instance."""

import mmap
from typing import Any

import numpy as np

from restride._support.dtypes import DType, native
from restride.arrays.library import Library, Stored, View
from restride.arrays.subarrays import expanded

# The marks of an array whose `dtype` is the one on disk, while its slices are decoded: nibabel's, then netCDF's.
_DECODING_ATTRIBUTES = ("is_proxy", "slope", "scale_factor", "add_offset", "_Unsigned")


class StoredLibrary(Library):
    name = "stored"
    has_results = False

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        """The dtype is that of the array's slices."""
        array = expanded(array)
        shape = tuple(map(int, array.shape))
        if _decodes(array):
            return shape, native(np.asarray(array[(slice(0, 0),) * len(shape) or ...]).dtype)
        return shape, super().describe(array)[1]

    def view(self, array: Any) -> View:
        return Stored(expanded(array), *self.describe(array))


LIBRARY = StoredLibrary()


def _decodes(array: object) -> bool:
    if type(array).__module__.startswith(("xarray.", "dask.")):  # xarray has decoded already, and is slow to say no
        return False
    return any(hasattr(array, name) for name in _DECODING_ATTRIBUTES)


def release_pages(array: Any) -> None:
    """Stop counting the pages of a memory map against this process. Their contents stay in the file's cache."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    # Under copy-on-write, changed pages exist nowhere else.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
