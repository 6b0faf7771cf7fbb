"""Putting finished blocks together into the large chunks of a stored result, such as Zarr's shards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from restride._support.dtypes import Array
from restride.tiling import shelf
from restride.tiling.layout import Box, extents_of, shifted
from restride.tiling.workspace import Workspace


class Assembler:
    """Each block lies inside one chunk, and waits until that is complete. It goes to the temporary file at most once.

    As a block of running totals, a whole chunk would go there and back for every row of tiles that crosses it.
    """

    def __init__(self, chunks: Sequence[int], sizes: Sequence[int], cleanup: ExitStack) -> None:
        """Both have an entry for each tiled axis."""
        self._chunks, self._sizes = chunks, sizes
        self._shelf = shelf.Shelf(Workspace(np.empty(0)), shelf.MEMORY_BYTES, cleanup)
        self._waiting: dict[tuple[int, ...], list[Box]] = defaultdict(list)

    def complete_rows(self, rows: int) -> int:
        """How many of the first axis's finished `rows` are in complete chunks."""
        return rows if rows == self._sizes[0] else rows - rows % self._chunks[0]

    def add(self, box: Box, block: Array, axes: Sequence[int]) -> tuple[Box, Array] | None:
        """The block's chunk, if that is now complete. `axes` are the block's tiled ones. The block is ours to keep."""
        corner = tuple([cells.start - cells.start % extent for cells, extent in zip(box, self._chunks)])
        whole = tuple([slice(at, min(at + n, size)) for at, n, size in zip(corner, self._chunks, self._sizes)])
        parts = self._waiting[corner]
        parts.append(box)
        if sum(math.prod(extents_of(part)) for part in parts) < math.prod(extents_of(whole)):
            self._shelf.put(_corner(box), [np.ascontiguousarray(block)])
            return None
        extents = dict(zip(axes, extents_of(whole)))
        chunk = np.empty([extents.get(axis, extent) for axis, extent in enumerate(block.shape)], block.dtype)
        for part in self._waiting.pop(corner):
            cells = dict(zip(axes, map(shifted, part, corner)))
            (values,) = self._shelf.take(_corner(part)) or [block]
            chunk[tuple([cells.get(axis, slice(None)) for axis in range(block.ndim)])] = values
        return whole, chunk


def _corner(box: Box) -> tuple[int, ...]:
    return tuple([cells.start for cells in box])
