"""The grid of blocks in which a result is merged, finished and written."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride._support.layout import ceil_div
from restride.tiling.layout import Places

# A block of this size stays in the cache from its division until `finish` has read it.
BLOCK_BYTES = 4 << 20
_WORTH_A_CALL_BYTES = 512 << 10  # from here on, calling a kernel costs little beside its work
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
    periods = [_rounded_up(places[0].extent, units[0]), *[max(axis.size, 1) for axis in places[1:]]]
    while math.prod(min(period, axis.size) for period, axis in zip(periods, places)) * cell_bytes > BLOCK_BYTES:
        divisible = [at for at, period in enumerate(periods) if period > least[at]]
        if not divisible:
            break
        at = max(divisible, key=lambda at: periods[at] / places[at].extent)
        periods[at] = max(periods[at] // 2 // units[at] * units[at], least[at])
    return periods


def stride_periods(places: Sequence[Places], cell_bytes: int) -> list[int] | None:
    """Blocks of one stride, where tiles cover a few of them whole. They take the fewest passes, in the most calls."""
    strides = [axis.stride for axis in places]
    across = [axis.extent / axis.stride for axis in places]
    are_whole = all(count.is_integer() and count <= _MOST_BLOCKS_ACROSS_A_TILE for count in across) and max(across) > 1
    return strides if are_whole and math.prod(strides) * cell_bytes >= _WORTH_A_CALL_BYTES else None


def periods_inside(places: Sequence[Places], cell_bytes: int, chunks: Sequence[int]) -> list[int] | None:
    """Blocks that divide a chunk which several rows of tiles cross, and are about a tile thick. None if it is thin."""
    periods = list(chunks)
    for position, (axis, chunk) in enumerate(zip(places[:-1], chunks)):
        thick = range(min(axis.extent, chunk), axis.extent // _MOST_BLOCKS_ACROSS_A_TILE, -1)
        periods[position] = next((period for period in thick if chunk % period == 0), chunk)
    return periods if periods != list(chunks) and math.prod(chunks) * cell_bytes <= _LARGEST_CHUNK_BYTES else None


def _rounded_up(extent: int, unit: int) -> int:
    return ceil_div(extent, unit) * unit
