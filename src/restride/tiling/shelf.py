"""Arrays that are needed again later. Past a budget, those not used for the longest wait in a temporary file."""

import math
import tempfile
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array, DType
from restride.arrays import describe
from restride.runtime import to_host
from restride.tiling.layout import OP
from restride.tiling.pool import Pool
from restride.tiling.workspace import Workspace

MEMORY_BYTES = 16 << 20


class _Slot(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: DType


class Shelf:
    """Maps keys to lists of dense working arrays. The file is made when first needed, and closed by `cleanup`."""

    def __init__(self, workspace: Workspace, budget: float, cleanup: ExitStack) -> None:
        self._workspace, self._budget, self._cleanup = workspace, budget, cleanup
        self.pool = Pool(workspace)
        """Arrays that are discarded or filed go here, so nothing else may refer to one that is on the shelf."""
        self._held: OrderedDict[Hashable, tuple[Sequence[Any], int]] = OrderedDict()
        self._filed: dict[Hashable, list[_Slot]] = {}
        self._free_offsets: dict[int, list[int]] = defaultdict(list)
        self._held_bytes = self._file_bytes = 0

    def take(self, key: Hashable) -> Sequence[Any] | None:
        """Remove the arrays from the shelf."""
        arrays = self._unshelved(key)
        self.discard(key)
        return arrays

    def look(self, key: Hashable) -> Sequence[Any]:
        """Arrays that will not be changed, and so need not be filed again. They are valid until the next call."""
        arrays = self._unshelved(key)
        assert arrays is not None
        self.put(key, arrays)
        return arrays

    def _unshelved(self, key: Hashable) -> Sequence[Any] | None:
        if key in self._held:
            arrays, size = self._held.pop(key)
            self._held_bytes -= size
            return arrays
        slots = self._filed.get(key)
        return None if slots is None else [self._load(slot) for slot in slots]

    def discard(self, key: Hashable) -> None:
        arrays, size = self._held.pop(key, ((), 0))
        self._held_bytes -= size
        self.pool.recycle(arrays)
        for slot in self._filed.pop(key, ()):
            self._free_offsets[_size(slot.shape, slot.dtype)].append(slot.offset)

    def put(self, key: Hashable, arrays: Sequence[Any]) -> None:
        size = sum([array.nbytes for array in arrays])
        self._held[key] = arrays, size
        self._held_bytes += size
        while self._held_bytes > self._budget:
            oldest, (waiting, _) = next(iter(self._held.items()))
            if not all(map(self._workspace.is_plain, waiting)):
                self._budget = math.inf
                return
            slots = self._filed.pop(oldest, None) or [self._save(to_host(array)) for array in waiting]
            self.discard(oldest)
            self._filed[oldest] = slots

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._cleanup.enter_context(tempfile.TemporaryFile(prefix="restride-"))

    def _save(self, array: Array) -> _Slot:
        free = self._free_offsets[array.nbytes]
        if not free:
            free.append(self._file_bytes)
            self._file_bytes += array.nbytes
        slot = _Slot(free.pop(), *describe(array))
        try:
            self._file.seek(slot.offset)
            self._file.write(_bytes_of(array))
            self._file.flush()
        except OSError as error:
            error.add_note(f"{OP}: a wide slab is kept in a temporary file; set TMPDIR to a folder with room for it")
            raise
        return slot

    def _load(self, slot: _Slot) -> Any:
        array = self.pool.empty(slot.shape, slot.dtype)
        self._file.seek(slot.offset)
        self._file.readinto(_bytes_of(to_host(array)))  # type: ignore[attr-defined]
        return array


def _size(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
