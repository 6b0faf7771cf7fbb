"""The grid of blocks in which a result is merged, finished and written."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride._support.layout import ceil_div
from restride.tiling.layout import Places

# A block of this size stays in the cache from its division until `finish` has read it.
BLOCK_BYTES = 4 << 20
# From this size on, a kernel's call costs little beside its work, and blocks are as small as the strides allow.
_WORTH_A_CALL_BYTES = 512 << 10
_LARGEST_CHUNK_BYTES = 256 << 20
_MOST_BLOCKS_ACROSS_A_TILE = 3


class Piece(NamedTuple):
    """What a tile and a block have in common on one axis: those cells of the block, and those of the tile."""

    block: int
    cells: slice
    taps: slice
    is_whole: bool
    is_last: bool


class Blocks:
    """One axis of the result from `start` on, cut at the multiples of `period`.

    A block is complete after the last tile that keeps any of it. With `in_place`, it waits for the last that reads it.
    """

    def __init__(self, places: Places, period: int, start: int, in_place: bool) -> None:
        self.places, self._period, self._start = places, period, start
        count = max(ceil_div(places.size, period), 1)
        first = count if 0 < start == places.size else start // period
        following = (places.origins if in_place else places.low)[1:]
        complete = np.where((following < places.size) | (places.size == 0), following // period, count)
        self._complete_before = np.array([first, *complete, count]).clip(min=first)

    def cells(self, block: int) -> slice:
        return slice(max(block * self._period, self._start), min((block + 1) * self._period, self.places.size))

    def completed_by(self, tile: int) -> range:
        return range(self._complete_before.item(tile), self._complete_before.item(tile + 1))

    def complete_after(self, tile: int) -> int:
        """How many cells are in complete blocks after that tile."""
        return max(min(self.completed_by(tile).stop * self._period, self.places.size), self._start)

    def pieces(self, tile: int) -> list[Piece]:
        places = self.places
        origin, low, high = places.origins.item(tile), max(places.low.item(tile), self._start), places.high.item(tile)
        pieces, complete = [], self._complete_before.item(tile + 1)
        while low < high:
            block = low // self._period
            cells = self.cells(block)
            stop = min(high, cells.stop)
            inside, taps = slice(low - cells.start, stop - cells.start), slice(low - origin, stop - origin)
            pieces.append(Piece(block, inside, taps, (low, stop) == (cells.start, cells.stop), block < complete))
            low = stop
        return pieces


def block_periods(places: Sequence[Places], cell_bytes: int, chunks: Sequence[int] | None) -> list[int]:
    """The extents of a block: a slab about one tile thick, halved until it is small.

    They are whole chunks of the output, so that each is written once. Without those they are whole strides, so that
    tiles meet blocks in few ways, and often cover them.
    """
    if chunks is not None and math.prod(chunks) * cell_bytes > _LARGEST_CHUNK_BYTES:
        chunks = None
    units = chunks or [axis.stride for axis in places]
    least = [_rounded_up(max(axis.extent // _MOST_BLOCKS_ACROSS_A_TILE, 1), unit) for axis, unit in zip(places, units)]
    if chunks is None and any(axis.overlaps for axis in places) and is_large(places, cell_bytes):
        return least
    periods = [_rounded_up(places[0].extent, units[0]), *[max(axis.size, 1) for axis in places[1:]]]
    while math.prod(min(period, axis.size) for period, axis in zip(periods, places)) * cell_bytes > BLOCK_BYTES:
        divisible = [at for at, period in enumerate(periods) if period > least[at]]
        if not divisible:
            break
        at = max(divisible, key=lambda at: periods[at] / places[at].extent)
        periods[at] = max(periods[at] // 2 // units[at] * units[at], least[at])
    return periods


def is_large(places: Sequence[Places], cell_bytes: int) -> bool:
    """Whether tiles are best merged stride by stride, in the fewest passes, rather than in the fewest calls."""
    return math.prod(min(axis.stride, axis.size) for axis in places) * cell_bytes >= _WORTH_A_CALL_BYTES


def _rounded_up(extent: int, unit: int) -> int:
    return ceil_div(extent, unit) * unit
