"""What to prefetch: for a kernel, a fixed distance from each load; for a flush, the source of the next block."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from restride._support.layout import ceil_div, reach
from restride.backend.llvm import records
from restride.backend.llvm.target import LINE, PAGE
from restride.backend.llvm.tiles import Tile
from restride.backend.llvm.tuning import Tuning
from restride.plan.boxes import main_read
from restride.plan.model import Access, Box

_MANY_READS = 5
_LEAST_TILE_BYTES = LINE // 4  # a smaller tile takes as long as one of this size
_NEAR = 4 * LINE  # a level with steps this short runs on into the next, if that begins within a step of its end
_LONG_LEVEL = 4  # in prefetch distances; on a shorter level, too many prefetches would fall beyond its end
_LONGEST_LAG = 3  # turns of a loop
_SHORT_ROW = PAGE // 4


def distances(whole: Box, block: Box, tile: Tile, outer: list[int], walked: list[int], tuning: Tuning) -> list[int]:
    """For each read, the distance from a load to the same load some way on in the walk."""
    kernel = tile.kernel
    tiled = [
        (loop, size) for loop, size in zip(tile.loops[: 1 + kernel.transposes], kernel.extents) if loop is not None
    ]
    # Each level of the walk, from the inside out: its loop, its number of turns, and the indices in one turn.
    direction = -1 if kernel.backward else 1
    walk = [(loop, ceil_div(block.extents[loop], size), direction * size) for loop, size in reversed(tiled)]
    walk += [(loop, block.extents[loop], 1) for loop in outer]
    walk += [(loop, ceil_div(whole.extents[loop], block.extents[loop]), block.extents[loop]) for loop in walked]
    distance = tuning.transposed_prefetch if kernel.transposes else tuning.prefetch
    if len(block.reads) >= _MANY_READS:  # every read has its own stream in flight
        distance //= 4
    tiles = ceil_div(distance, max(math.prod(kernel.extents) * block.dtype.itemsize, _LEAST_TILE_BYTES))
    return [
        _travel([(turns, read.strides[loop] * step) for loop, turns, step in walk], tiles) + lag
        for read, lag in zip(block.reads, lags(block, outer[1:]))
    ]


def foremost(box: Box, reads: Sequence[int]) -> tuple[int, ...]:
    """Those of some reads that come to a line first. The other taps of a stencil then find it in cache."""
    moving = sorted([read for read in reads if any(box.reads[read].strides)], key=lambda read: -box.reads[read].offset)
    found: list[int] = []
    for read in moving:
        own, reached = box.reads[read], box.span(box.reads[read])[1]
        leaders = [box.reads[other] for other in found if box.reads[other].moved(0, ()) == own.moved(0, ())]
        if not any(leader.strides == own.strides and leader.offset <= reached + _NEAR for leader in leaders):
            found.append(read)
    return tuple(sorted(found))


def _travel(levels: Iterable[tuple[int, int]], tiles: int) -> int:
    """How far an address moves over about `tiles` tiles, along the innermost level that is long enough to matter."""
    joined: list[tuple[int, int]] = []
    for count, step in levels:
        if joined and abs(step - joined[-1][0] * joined[-1][1]) <= abs(joined[-1][1]) <= _NEAR:
            inner, step = joined.pop()
            count *= inner
        if count > 1:
            joined.append((count, step))
    for count, step in joined:
        if count >= _LONG_LEVEL * tiles or (count, step) == joined[-1]:
            return tiles * step
        tiles = ceil_div(tiles, count)
    return 0


def lags(box: Box, loops: Sequence[int]) -> list[int]:
    """How far each read is behind one that takes another part of the same short rows, a few turns of a loop earlier.

    That is how small windows overlap. Memory is much faster when asked for whole rows, so each read prefetches its
    part of the row that the foremost is reading.
    """
    places = sorted((read.buffer, read.offset) for read in box.reads)

    def lands_beside_another(read: Access, shift: int) -> bool:
        low, high = ((read.buffer, read.offset + shift + side * _SHORT_ROW) for side in (-1, 1))
        return bisect_right(places, low) < bisect_left(places, high)

    def lag(read: Access) -> int:
        strides = [read.strides[loop] for loop in loops if abs(read.strides[loop]) > PAGE]
        shifts = [turns * stride for stride in strides for turns in range(1, _LONGEST_LAG + 1)]
        return max((shift for shift in shifts if lands_beside_another(read, shift)), key=abs, default=0)

    return [lag(read) for read in box.reads] if len(places) > 1 else [0]


def next_block(block: Box, walked: Sequence[int], written: int) -> records.Operand:
    """The source of the next block as evenly spaced runs, of which a flush prefetches `ahead` bytes with each line."""
    read = block.reads[main_read(block)]
    run, count, pitch = 1, 1, 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(read.strides, block.extents) if s and n > 1):
        if count == 1 and stride <= run + 2 * LINE:
            run += stride * (extent - 1)
        elif count == 1 or stride == pitch * count:
            count, pitch = count * extent, pitch or stride
    run += LINE * (count > 1)
    steps = [read.strides[loop] for loop in walked]
    start = reach(block.extents, read.strides, read.offset)[0] + (steps[0] * block.extents[walked[0]] if walked else 0)
    pace = min(ceil_div(run * count * LINE, written), 2 * LINE)
    return records.Operand(read.buffer, start, pace, (run, pitch), steps, [0] * len(block.extents))
