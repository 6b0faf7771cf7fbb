"""Anything with a shape, a dtype and slicing: Zarr and HDF5 arrays, for instance."""

from typing import Any

from restride.arrays.library import Library, Stored, View


class StoredLibrary(Library):
    name = "stored"
    has_results = False

    def view(self, array: Any) -> View:
        return Stored(array, *self.describe(array))


LIBRARY = StoredLibrary()
