"""Anything with a shape, a dtype and slicing: Zarr and HDF5 arrays, for instance."""

import mmap
from typing import Any

import numpy as np

from restride.arrays.library import Library, Stored, View


class StoredLibrary(Library):
    name = "stored"
    has_results = False

    def view(self, array: Any) -> View:
        return Stored(array, *self.describe(array))


LIBRARY = StoredLibrary()


def same_storage(a: Any, b: Any) -> bool:
    """Whether two stored arrays are one, even if it was opened twice."""
    if type(a) is not type(b):
        return False
    if hasattr(a, "store_path"):  # Zarr. Two stores may name one directory in different ways.
        roots = [getattr(array.store, "root", None) for array in (a, b)]
        if None not in roots:
            return (roots[0] / a.path).resolve() == (roots[1] / b.path).resolve()
        return str(a.store_path) == str(b.store_path)
    return a is b or (hasattr(a, "id") and a.id == b.id)


def release_pages(array: Any) -> None:
    """Stop counting the pages of a memory map against this process. Their contents stay in the file's cache."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    # Under copy-on-write, changed pages exist nowhere else.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
