"""Dask arrays. Graphs that read one are run chunk by chunk; a view is asked for only where values are needed now."""

import itertools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.errors import ShapeError
from restride._support.layout import ceil_div
from restride.arrays.library import values_of
from restride.arrays.stored import StoredLibrary

Index: TypeAlias = tuple[int, ...]


class DaskLibrary(StoredLibrary):
    name = "dask"

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if not all(isinstance(extent, int | np.integer) for extent in array.shape):
            raise ShapeError(f"a Dask array of shape {array.shape} needs .compute_chunk_sizes() first")
        if type(array._meta).__name__ == "MaskedArray":
            raise TypeError("a Dask array of masked chunks would lose its mask: pass dask.array.ma.filled of it")
        return super().describe(array)

    def takes_part(self, array: Any) -> bool:
        return True

    def snapshot(self, array: Any) -> Any:
        # Assignment replaces a graph, so only that is copied. A query plan cannot be assigned to.
        return array if hasattr(array, "expr") else array.copy()


class Chunks:
    """A stored array made of some of a Dask array's chunks.

    A fetch is a box around the cells that are needed, so it may reach chunks that are not there: those read as zero.
    """

    def __init__(self, edges: Sequence[Sequence[int]], dtype: DType, chunks: Mapping[Index, Array]) -> None:
        self.shape = tuple(axis[-1] for axis in edges)
        self.dtype = dtype
        self._edges, self._chunks = edges, chunks

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        parts = list(itertools.product(*map(_parts, self._edges, region)))
        result = np.zeros([len(range(extent)[cells]) for extent, cells in zip(self.shape, region)], self.dtype)
        for part in parts:
            index, inside, target = zip(*part) if part else ((), (), ())
            if index in self._chunks:
                values = values_of(np.asanyarray(self._chunks[index])[(*inside, ...)], self.dtype)
                if len(parts) == 1:
                    return values
                result[target] = values
        return result


def chunk_edges(chunks: Sequence[Sequence[int]]) -> list[list[int]]:
    """On each axis, where each chunk begins, and then the extent."""
    return [[0, *itertools.accumulate(map(int, sizes))] for sizes in chunks]


def chunks_under(edges: Sequence[Sequence[int]], region: Sequence[slice]) -> list[Index]:
    """The chunks that hold a cell of the region."""
    return list(itertools.product(*[[part[0] for part in _parts(*axis)] for axis in zip(edges, region)]))


def _parts(edges: Sequence[int], cells: slice) -> list[tuple[int, slice, slice]]:
    """Each chunk that holds any of `cells`: its number, those cells within it, and their place among all `cells`."""
    start, stop, step = cells.indices(edges[-1])
    parts, done = [], 0
    while start < stop:
        number = bisect_right(edges, start) - 1
        end = min(stop, edges[number + 1])
        count = ceil_div(end - start, step)
        parts.append((number, slice(start - edges[number], end - edges[number], step), slice(done, done + count)))
        start, done = start + count * step, done + count
    return parts


LIBRARY = DaskLibrary()
