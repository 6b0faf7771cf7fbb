"""The walk over a write stage, in named steps: group the boxes, tile each, block each group, choose its stores."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from restride._support.layout import ceil_div
from restride.backends.groups import Group, alone, group_boxes
from restride.backends.llvm import records, staging
from restride.backends.llvm.blocks import BlockShape
from restride.backends.llvm.table import Table
from restride.backends.llvm.target import LINE, PAGE
from restride.backends.llvm.tiles import Tile, choose_tile, thin_tile
from restride.backends.llvm.tuning import Tuning
from restride.plan.boxes import canonical, main_read, section
from restride.plan.model import Access, Box


class Scheduler(NamedTuple):
    """`misalignment` is the destination's address modulo a cache line, or None where stores are not to stream."""

    table: Table
    tuning: Tuning
    vector_bytes: int
    in_place: bool
    misalignment: int | None

    def add_unblocked(self, boxes: Sequence[Box]) -> None:
        words = []
        for box in boxes:
            tile = self._tile(box)
            words += self.table.call(tile, box, _outer_loops(box, tile), [()] * len(box.accesses))
        self.table.add_jobs(words, [0, len(words)], [], 1)

    def add_blocked(self, boxes: list[Box]) -> None:
        # Each call sets up every read, so sums of many want larger cells.
        wanted = self.tuning.staged_block * max(len(box.reads) for box in boxes)
        for group in map(alone, boxes) if self.in_place else group_boxes(boxes, self.tuning.cell, wanted):
            self._add_group(group)

    def _tile(self, box: Box) -> Tile:
        return choose_tile(box, self.vector_bytes, exact=self.in_place)

    def _add_group(self, group: Group) -> None:
        tiles = [self._tile(box) for box in group.boxes]
        lead = max(group.boxes, key=lambda box: box.bytes_written)
        streams = all(map(self._writes_whole_lines, group.boxes, tiles))
        staged = (
            not streams
            and self.misalignment is not None
            and _dest_run(group, lead.extents)[0] >= self.tuning.shortest_flush
        )
        shape = BlockShape(group, tiles, lead, self.tuning)
        if streams and len(tiles) == 1:
            block = shape.following_source(self.tuning.block)
        else:
            block = shape.choose(self.tuning.staged_block if staged else self.tuning.block)
        uneven = [loop for loop, size in enumerate(block) if lead.extents[loop] % size] if self.in_place else []
        # A block that is moved back would be computed twice, so each remainder becomes a box of its own.
        for loop in uneven:
            extent = lead.extents[loop]
            self._add_group(alone(canonical(section(lead, loop, extent - extent % block[loop], extent))))
            lead = section(lead, loop, 0, extent - extent % block[loop])
        self._add_job(alone(lead) if uneven else group, tiles, block, shape.order, streams, staged)

    def _add_job(
        self, group: Group, tiles: list[Tile], block: list[int], order: list[int], streams: bool, staged: bool
    ) -> None:
        first = group.boxes[0]
        walked = [loop for loop in order if block[loop] < first.extents[loop]]
        run, rows = _dest_run(group, block)
        scratch, size = _scratch_strides(group, block, rows)
        staged = staged and size <= staging.LARGEST_BLOCK and run >= LINE
        words = []
        for whole, tile in zip(group.boxes, tiles):
            box = whole._replace(extents=(*block, *whole.extents[group.shared :]))
            block_strides = [[access.strides[loop] for loop in walked] for access in box.accesses]
            if math.prod(tile.kernel.extents) == 1:
                tile = thin_tile(box, self.vector_bytes)
            outer = _outer_loops(box, tile, streams and len(tiles) == 1)
            ahead = [
                0,
                *[self._ahead(box, tile, outer, walked, whole, read) for read in box.reads],
                *[0] * len(box.tables),
            ]
            if staged:
                strides = (*scratch, *box.dest.strides[group.shared :])
                box = box._replace(dest=Access(records.SCRATCH, box.dest.offset - group.cell_offset, strides))
                block_strides[0] = [0] * len(walked)
            words += self.table.call(tile, box, outer, block_strides, ahead, streams)
        if staged:
            strides = first.dest.strides
            onward = strides[walked[0]] * block[walked[0]] if walked else 0
            steps = [strides[loop] for loop in walked]
            dest = records.Operand(
                first.dest.buffer, group.cell_offset, onward, (), steps, [strides[loop] for loop in rows]
            )
            source = records.Operand(records.SCRATCH, 0, 0, (), [0] * len(walked), [scratch[loop] for loop in rows])
            words += self.table.flush(run, [block[loop] for loop in rows], dest, source)
        loops = [(first.extents[loop], block[loop]) for loop in walked]
        self.table.add_jobs(words, [0, len(words)], loops, math.prod(block) * group.cell_bytes)

    def _writes_whole_lines(self, box: Box, tile: Tile) -> bool:
        """Whether every run of every tile is made of whole cache lines, so that the kernel itself can stream."""
        if self.misalignment is None or tile.kernel.run_bytes % LINE:
            return False
        in_run = {loop for loop, stride in zip(tile.loops, tile.kernel.strides[0]) if stride is not None}
        steps = [stride for loop, stride in enumerate(box.dest.strides) if loop not in in_run]
        # Streams that advance in step a whole number of pages apart slow one another down.
        apart = [loop for loop in tile.loops[2:] if loop is not None and loop not in in_run]
        if any(box.extents[loop] > 2 and box.dest.strides[loop] % PAGE == 0 for loop in apart):
            return False
        inner = tile.loops[0] or 0
        row = box.extents[inner] * box.dest.strides[inner]
        return not any(size % LINE for size in (self.misalignment + box.dest.offset, row, *steps))

    def _ahead(self, box: Box, tile: Tile, outer: list[int], walked: list[int], whole: Box, read: Access) -> int:
        """The distance from a load to the same load some way on in the walk."""
        tiled = [(loop, size) for loop, size in zip(tile.loops[:2], tile.kernel.extents) if loop is not None]
        levels = [(ceil_div(box.extents[loop], size), read.strides[loop] * size) for loop, size in tiled]
        if tile.kernel.backward:
            levels[0] = levels[0][0], -levels[0][1]
        levels = levels[:: -1 if tile.kernel.turned else 1] + [
            (box.extents[loop], read.strides[loop]) for loop in outer
        ]
        levels += [
            (ceil_div(whole.extents[loop], box.extents[loop]), read.strides[loop] * box.extents[loop])
            for loop in walked
        ]
        tile_bytes = max(math.prod(tile.kernel.extents) * box.dtype.itemsize, LINE // 4)
        distance = self.tuning.turned_prefetch if tile.kernel.turned else self.tuning.prefetch
        if len(box.reads) > 4:  # every read has its own stream in flight
            distance //= 2
        return _distance_ahead(levels, ceil_div(distance, tile_bytes))


def _distance_ahead(levels: Iterable[tuple[int, int]], tiles: int) -> int:
    """How far an address moves over about `tiles` tiles, along the innermost level that is long enough to matter."""
    joined: list[tuple[int, int]] = []
    for count, step in levels:
        if joined and abs(step - joined[-1][0] * joined[-1][1]) <= abs(joined[-1][1]) <= 4 * LINE:
            inner, step = joined.pop()
            count *= inner
        if count > 1:
            joined.append((count, step))
    for count, step in joined:
        if count >= 4 * tiles or (count, step) == joined[-1]:
            return tiles * step
        tiles = ceil_div(tiles, count)
    return 0


def _outer_loops(box: Box, tile: Tile, follows_source: bool = False) -> list[int]:
    loops = [loop for loop, extent in enumerate(box.extents) if extent > 1 and loop not in tile.loops][::-1]
    if tile.kernel.turned or follows_source:
        strides = box.reads[main_read(box)].strides
        loops.sort(key=lambda loop: abs(strides[loop]) or math.inf)
    return loops


def _dest_run(group: Group, block: Sequence[int]) -> tuple[int, list[int]]:
    """The length of a block's contiguous runs in the destination, and its other loops, from the inside out."""
    run, strides = group.cell_bytes, group.boxes[0].dest.strides
    loops = [loop for loop in reversed(range(group.shared)) if block[loop] > 1]
    while loops and strides[loops[0]] == run:
        run *= block[loops.pop(0)]
    return run, loops


def _scratch_strides(group: Group, block: Sequence[int], rows: list[int]) -> tuple[list[int], int]:
    """A block's strides in the scratch, and its size there. Rows are an odd number of lines apart, to share no set."""
    strides, size = [0] * group.shared, group.cell_bytes
    for loop in reversed(range(group.shared)):
        if rows and loop == rows[0]:
            size = (ceil_div(size, LINE) | 1) * LINE
        strides[loop], size = size, size * block[loop]
    return strides, size
