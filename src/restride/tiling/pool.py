"""Memory for blocks, which is used again and again during a job, and goes back to the system after it."""

import math
import mmap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride.arrays import describe
from restride.tiling.workspace import Workspace

_MAPPED_FROM_BYTES = 1 << 20


class Pool:
    """Spare arrays are freed as others are made, so they never raise the peak of memory."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._spare: list[tuple[tuple[tuple[int, ...], DType], Any]] = []

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        size = math.prod(shape) * dtype.itemsize
        if size < _MAPPED_FROM_BYTES or dtype.hasobject or not self._workspace.is_on_host:
            return self._workspace.empty(shape, dtype)
        for position in reversed(range(len(self._spare))):  # the latest may still be in cache
            if self._spare[position][0] == (shape, dtype):
                return self._spare.pop(position)[1]
        freed = 0
        while self._spare and freed < size:
            freed += self._spare.pop(0)[1].nbytes
        return self._workspace.adopted(_mapped(shape, dtype, size))

    def recycle(self, arrays: Iterable[Any]) -> None:
        """Nothing else may refer to the arrays."""
        large = [array for array in arrays if array.nbytes >= _MAPPED_FROM_BYTES]
        self._spare += [(describe(array), array) for array in large if self._workspace.is_plain(array)]

    def clear(self) -> None:
        self._spare.clear()


def _mapped(shape: tuple[int, ...], dtype: DType, size: int) -> Array:
    """An array with pages of its own. `malloc` keeps those of a freed block while any small object lies above it."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only advice, which not every system takes
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)
