"""Decoding each chunk of a stored array once, however many tiles overlap it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.arrays import Stored
from restride.tiling import files, shelf
from restride.tiling.layout import Box, Cuts, extents_of, replaced, shifted
from restride.tiling.workspace import Workspace

_READ_BYTES = 4 << 20
_MOST_CHUNKS_ACROSS_A_TILE = 4

Index = tuple[int, ...]


class Decoded:
    """Reads a stored array in *units* of whole chunks, and keeps them in *pages* no larger than a tile or two.

    A unit is dropped once the sweep along the first of `cuts` has passed it, unless the last tile's padding needs it.
    """

    def __init__(
        self, source: Stored, chunks: Sequence[int] | None, cuts: Sequence[Cuts], reads_all: bool, cleanup: ExitStack
    ) -> None:
        """Without `chunks`, the source is one compressed stream, which is decoded from end to end when first read.

        If the job `reads_all` of its tiles, a fetch takes along the units of the next ones, since each call has a cost.
        """
        last = cuts[-1]
        is_solid = reads_all and last.stride <= last.window and len(last.starts) > 1
        self._ahead = (last.axis, min(int(last.starts[-1]) + last.window, last.size)) if is_solid else None
        self._source, self._first = source, cuts[0]
        self._is_stream = chunks is None
        tile = [max(extent, 1) for extent in replaced(source.shape, cuts, [axis.window for axis in cuts])]
        self._unit = self._stream_unit() if chunks is None else self._grouped(chunks, tile)
        self._page = [unit if unit <= 2 * extent else extent for unit, extent in zip(self._unit, tile)]
        budget = max(shelf.MEMORY_BYTES, 4 * self._bytes(tile))
        self._shelf = shelf.Shelf(Workspace(np.empty(0)), budget, cleanup)
        self._fetched: set[Index] = set()
        self._passed = 0
        start, unit = int(self._first.starts[-1]), self._unit[self._first.axis]
        parts = self._first.reach(start, start + self._first.window).parts
        self._needed_last = {at for cells in parts for at in range(cells.start // unit, ceil_div(cells.stop, unit))}

    def read(self, box: Box, into: Array) -> None:
        if not into.size:
            return
        self._fetch(box)
        for page in self._pages(box):
            (values,) = self._shelf.look(tuple([cells.start for cells in page]))
            common = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(page, box)]
            into[_within(common, box)] = values[_within(common, page)]

    def pass_to(self, start: int) -> None:
        """No later tile begins before `start` on the first tiled axis."""
        axis = self._first.axis
        passed = start // self._unit[axis]
        if passed > self._passed and not self._is_stream:
            self._passed = passed
            behind = [index for index in self._fetched if index[axis] < passed]
            for index in [index for index in behind if index[axis] not in self._needed_last]:
                self._fetched.remove(index)
                for page in self._pages(self._box(index, index)):
                    self._shelf.discard(tuple([cells.start for cells in page]))

    def _fetch(self, box: Box) -> None:
        if self._is_stream and not self._fetched:
            counts = [range(ceil_div(extent, unit)) for extent, unit in zip(self._source.shape, self._unit)]
            step = self._file_order
            for index in itertools.product(*counts[::step]):
                self._keep(index[::step], index[::step])
        spans = [range(cells.start // unit, ceil_div(cells.stop, unit)) for cells, unit in zip(box, self._unit)]
        missing = [index for index in itertools.product(*spans) if index not in self._fetched]
        if not missing:
            return
        first, last = (tuple(map(bound, zip(*missing))) for bound in (min, max))
        fill_a_box = len(missing) == math.prod(b - a + 1 for a, b in zip(first, last))
        if fill_a_box and len(missing) * self._bytes(self._unit) <= 2 * _READ_BYTES:
            self._keep(first, self._extended(first, last))  # one call lets the library decode them side by side
        else:
            for index in missing:
                self._keep(index, index)

    def _extended(self, first: Index, last: Index) -> Index:
        """The last of some units, moved on along the sweep's fastest axis over units that have not been fetched."""
        if self._ahead is None:
            return last
        (axis, stop), counts = self._ahead, [b - a + 1 for a, b in zip(first, last)]
        most = min(_READ_BYTES, shelf.MEMORY_BYTES // 4)  # more would push the pages in use off the shelf
        room = most * counts[axis] // (math.prod(counts) * self._bytes(self._unit))
        for at in range(last[axis] + 1, min(first[axis] + room, ceil_div(stop, self._unit[axis]))):
            spans = [range(a, b + 1) if other != axis else [at] for other, (a, b) in enumerate(zip(first, last))]
            if not self._fetched.isdisjoint(itertools.product(*spans)):
                break
            last = (*last[:axis], at, *last[axis + 1 :])
        return last

    def _keep(self, first: Index, last: Index) -> None:
        box = self._box(first, last)
        values = self._source.read(box)
        for page in self._pages(box):
            kept = self._shelf.pool.empty(extents_of(page), values.dtype)
            kept[...] = values[_within(page, box)]
            self._shelf.put(tuple([cells.start for cells in page]), [kept])
        self._fetched.update(itertools.product(*[range(a, b + 1) for a, b in zip(first, last)]))

    def _box(self, first: Index, last: Index) -> Box:
        bounds = zip(first, last, self._unit, self._source.shape)
        return tuple([slice(a * unit, min((b + 1) * unit, size)) for a, b, unit, size in bounds])

    def _pages(self, box: Box) -> Iterator[Box]:
        return itertools.product(*map(_pages_on_axis, box, self._unit, self._page, self._source.shape))

    def _bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self._source.dtype.itemsize

    def _grouped(self, chunks: Sequence[int], tile: Sequence[int]) -> list[int]:
        """Chunks much thinner than a tile, such as the strips of a TIFF file, are read several at a time."""
        unit = [max(min(chunk, size), 1) for chunk, size in zip(chunks, self._source.shape)]
        for axis, extent in enumerate(tile):
            wanted = extent // (_MOST_CHUNKS_ACROSS_A_TILE * unit[axis])
            unit[axis] *= max(min(wanted, _READ_BYTES // max(self._bytes(unit), 1)), 1)
        return unit

    @property
    def _file_order(self) -> int:
        """The step that lists a stream's axes from the slowest to the fastest."""
        return -1 if self._source.array.order == "F" else 1

    def _stream_unit(self) -> list[int]:
        """A box that is one run of the file."""
        unit, room = [], _READ_BYTES // self._source.dtype.itemsize
        for extent in self._source.shape[:: -self._file_order]:
            unit.append(max(min(extent, room), 1))
            room //= max(extent, 1)
        return unit[:: -self._file_order]


def decoded(source: Stored, cuts: Sequence[Cuts], reads_all: bool, cleanup: ExitStack) -> Decoded | None:
    """None where the array has no chunks, so that reading a tile decodes nothing else."""
    chunks = files.chunk_shape(source.array, writing=False)
    if chunks is None and not files.is_compressed_stream(source.array):
        return None
    return Decoded(source, chunks, cuts, reads_all, cleanup)


def _pages_on_axis(cells: slice, unit: int, page: int, size: int) -> list[slice]:
    pages, start = [], cells.start - cells.start % unit % page
    while start < cells.stop:
        pages.append(slice(start, min(start + page, start - start % unit + unit, size)))
        start = pages[-1].stop
    return pages


def _within(box: Sequence[slice], outer: Box) -> Box:
    return tuple([shifted(cells, around.start) for cells, around in zip(box, outer)])
