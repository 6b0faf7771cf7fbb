"""Dask arrays. Graphs that read one are run chunk by chunk; a view is asked for only where values are needed now."""

from typing import Any

from restride._support.dtypes import DType
from restride._support.errors import ShapeError
from restride.arrays.stored import StoredLibrary


class DaskLibrary(StoredLibrary):
    name = "dask"

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if not all(isinstance(extent, int) for extent in array.shape):
            raise ShapeError(f"a Dask array of shape {array.shape} needs .compute_chunk_sizes() first")
        return super().describe(array)


LIBRARY = DaskLibrary()
