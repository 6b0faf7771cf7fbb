"""The walk over a write stage, in named steps: group the boxes, tile each, choose the stores, block each group."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._support.layout import ceil_div
from restride._support.symbolic import allows, example, recording, unguarded
from restride.backend.groups import Group, alone, group_boxes
from restride.backend.llvm import pool, prefetch, records, staging
from restride.backend.llvm.blocks import BlockShape
from restride.backend.llvm.borders import border_tile
from restride.backend.llvm.peeling import peeled
from restride.backend.llvm.table import Table
from restride.backend.llvm.target import LINE, PAGE
from restride.backend.llvm.tiles import Tile, choose_tile, thin_tile
from restride.backend.llvm.tuning import Tuning
from restride.plan.boxes import canonical, factored, hardest_read, section
from restride.plan.model import Access, Box


class Stores(enum.Enum):
    PLAIN = "through the cache"
    STREAMED = "past the cache, by the kernel itself"
    STAGED = "into the scratch, from which the flush streams them"


class Task(NamedTuple):
    """A group with a tile for each box, the largest box first: it prefetches, and its borders then find their lines.

    `order` has the shared loops from the inside out, as blocks are walked. Within a block, loops go in the
    destination's order unless the task `follows_source`.
    """

    group: Group
    tiles: list[Tile]
    stores: Stores
    block: list[int]
    order: list[int]
    follows_source: bool

    @property
    def walked(self) -> list[int]:
        extents = self.group.boxes[0].extents
        return [loop for loop in self.order if example(self.block[loop]) < example(extents[loop])]

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block) * self.group.cell_bytes

    def in_block(self, box: Box) -> Box:
        return box._replace(extents=(*self.block, *box.extents[self.group.shared :]))


class Scheduler(NamedTuple):
    """`misalignment` is the destination's address modulo a cache line, or None where stores are not to stream."""

    table: Table
    tuning: Tuning
    vector_bytes: int
    in_place: bool
    misalignment: int | None

    def add_unblocked(self, boxes: Sequence[Box], each: int | None = None) -> None:
        """Boxes that run whole, `each` of them to a task or else all in one."""
        each = each or len(boxes)
        for first in range(0, len(boxes), each):
            words, batch = [], boxes[first : first + each]
            for box in batch:
                tile = self._tile(box)
                words += self.table.call(tile, box, outer_loops(box, tile), [()] * len(box.accesses))
            self.table.add_task(words, [], sum(box.bytes_written for box in batch))

    def add_borders(self, boxes: Sequence[Box]) -> None:
        """As one task, so that the others can still advance together."""
        words = []
        for box in boxes:
            tile = border_tile(box, self.vector_bytes)
            words += self.table.call(tile, box, outer_loops(box, tile), [()] * len(box.accesses))
        if words:
            self.table.add_task(words, [], sum(box.bytes_written for box in boxes))

    def add_blocked(self, boxes: list[Box]) -> None:
        if len(boxes) == 1 and self.misalignment is not None and self._add_peeled(boxes[0], self.misalignment):
            return
        tuning, small = self.tuning, []
        groups = map(alone, boxes) if self.in_place else group_boxes(boxes, tuning.largest_cell, tuning.staged_block)
        for group in groups:
            if example(sum(box.bytes_written for box in group.boxes)) <= tuning.small_group:
                small += group.boxes
            else:
                largest_first = sorted(group.boxes, key=lambda box: -example(box.bytes_written))
                self._add_group(group._replace(boxes=largest_first))
        self.add_unblocked(small, ceil_div(tuning.smallest_chunk, tuning.small_group))

    def _add_peeled(self, box: Box, misalignment: int) -> bool:
        parts = peeled(box, misalignment)
        if parts is None or not _writes_whole_lines(parts.body, self._tile(parts.body), misalignment):
            return False
        for each in (parts.body, *parts.corners):
            self._add_group(alone(each))
        self._add_task(self._task(parts.seams, [*map(self._tile, parts.seams.boxes)], Stores.PLAIN))
        return True

    def _tile(self, box: Box) -> Tile:
        return choose_tile(box, self.vector_bytes, exact=self.in_place)

    def _add_group(self, group: Group) -> None:
        tiles = [self._tile(box) for box in group.boxes]
        stores = self._stores(group, tiles)
        if stores is Stores.STREAMED and len(tiles) == 1:
            self._add_task(self._streaming_task(group.boxes[0], tiles[0]))
            return
        task = self._task(group, tiles, stores)
        self._add_task(self._without_remainders(task) if self.in_place else task)

    def _without_remainders(self, task: Task) -> Task:
        """In place, a block that is moved back would be computed twice, so each remainder is added by itself."""
        for loop, size in enumerate(task.block):
            (box,) = task.group.boxes
            whole = box.extents[loop] - box.extents[loop] % size
            if whole < box.extents[loop]:
                self._add_group(alone(canonical(section(box, loop, whole, box.extents[loop]))))
                task = task._replace(group=alone(section(box, loop, 0, whole)))
        return task

    def _stores(self, group: Group, tiles: list[Tile]) -> Stores:
        if (misalignment := self.misalignment) is None:
            return Stores.PLAIN
        if allows(lambda: all(_writes_whole_lines(*pair, misalignment) for pair in zip(group.boxes, tiles))):
            return Stores.STREAMED
        run, _ = _dest_run(group, group.boxes[0].extents)
        return Stores.STAGED if example(run) >= self.tuning.shortest_flush else Stores.PLAIN

    def _task(self, group: Group, tiles: list[Tile], stores: Stores) -> Task:
        lead, tuning = group.boxes[0], self.tuning
        with unguarded():
            lagging = stores is not Stores.STREAMED and any(prefetch.lags(lead, range(len(lead.extents))))
            size = tuning.lagging_block if lagging else tuning.staged_block if stores is Stores.STAGED else tuning.block
            shape = BlockShape(group, tiles, tuning)
            block = shape.choose(size)
        return Task(group, tiles, stores, block, shape.order, lagging)

    def _streaming_task(self, box: Box, tile: Tile) -> Task:
        """Stores of whole lines need no locality, so the source alone decides."""
        halves = self._loop_to_halve(box, tile)
        if halves is not None:
            box = factored(box, halves, box.extents[halves] // 2)
            tile = Tile(tile.kernel, (len(box.extents) - 1, halves))
        with unguarded():
            shape = BlockShape(alone(box), [tile], self.tuning)
            block = shape.following_source(self.tuning.block)
        if halves is not None:
            block[halves] = 2
        return Task(alone(box), [tile], Stores.STREAMED, block, shape.order, follows_source=True)

    def _loop_to_halve(self, box: Box, tile: Tile) -> int | None:
        """Memory serves two distant streams faster than one, so short rows are taken from two halves by turns."""
        plain_rows = tile.loops == (len(box.extents) - 1, None)
        if (
            not plain_rows
            or recording.get() is not None
            or box.extents[-1] * box.dest.strides[-1] > self.tuning.longest_alternating_row
        ):
            return None
        spans = [abs(stride) * extent for extent, stride in zip(box.extents[:-1], box.reads[hardest_read(box)].strides)]
        wide = (loop for loop, span in enumerate(spans) if span >= self.tuning.largest_block)
        return next((loop for loop in wide if box.extents[loop] % 2 == 0), None)

    def _add_task(self, task: Task) -> None:
        group, walked = task.group, task.walked
        layout = _staged_layout(task) if task.stores is Stores.STAGED else None
        words = []
        for whole, tile in zip(group.boxes, task.tiles):
            box = task.in_block(whole)
            block_strides = [[access.strides[loop] for loop in walked] for access in box.accesses]
            if math.prod(tile.kernel.extents) == 1:
                tile = thin_tile(box, self.vector_bytes)
            outer = outer_loops(box, tile, task.follows_source)
            with unguarded():
                ahead = [0, *prefetch.distances(whole, box, tile, outer, walked, self.tuning), *[0] * len(box.tables)]
            if layout:
                strides = (*layout.strides, *box.dest.strides[group.shared :])
                box = box._replace(dest=Access(records.SCRATCH, box.dest.offset - group.cell_offset, strides))
                block_strides[0] = [0] * len(walked)
            words += self.table.call(tile, box, outer, block_strides, ahead, task.stores is Stores.STREAMED)
        if layout:
            words += self._flush(task, layout)
        loops = [(group.boxes[0].extents[loop], task.block[loop]) for loop in walked]
        self.table.add_task(words, loops, task.block_bytes)

    def _flush(self, task: Task, layout: "_StagedLayout") -> list[records.Word]:
        """The call that follows a staged block's kernels. `staging.flush` says what its operands mean."""
        lead, walked, rows = task.group.boxes[0], task.walked, layout.rows
        steps, row_steps = ([lead.dest.strides[loop] for loop in loops] for loops in (walked, rows))
        onward = steps[0] * task.block[walked[0]] if walked else 0
        with unguarded():
            following = prefetch.next_block(task.in_block(lead), walked, task.block_bytes)
        operands = [
            records.Operand(lead.dest.buffer, task.group.cell_offset, onward, (0, 0), steps, row_steps),
            records.Operand(records.SCRATCH, 0, 0, (0, 0), [0] * len(walked), [layout.strides[loop] for loop in rows]),
            following,
        ]
        return records.call_words(pool.flush_address(), (layout.run, 1), [task.block[loop] for loop in rows], operands)


def _writes_whole_lines(box: Box, tile: Tile, misalignment: int) -> bool:
    """Whether every run of every tile is made of whole cache lines, so that the kernel itself can stream."""
    if tile.kernel.run_bytes % LINE:
        return False
    in_run = {loop for loop, stride in zip(tile.loops, tile.kernel.strides[0]) if stride is not None}
    steps = [stride for loop, stride in enumerate(box.dest.strides) if loop not in in_run]
    # Streams that advance in step a whole number of pages apart slow one another down.
    apart = [loop for loop in tile.loops[2:] if loop is not None and loop not in in_run]
    if any(box.extents[loop] > 2 and box.dest.strides[loop] % PAGE == 0 for loop in apart):
        return False
    inner = tile.loops[0] or 0
    row = box.extents[inner] * box.dest.strides[inner]
    return not any(size % LINE for size in (misalignment + box.dest.offset, row, *steps))


def outer_loops(box: Box, tile: Tile, follows_source: bool = False) -> list[int]:
    loops = [loop for loop, extent in enumerate(box.extents) if loop not in tile.loops and extent > 1][::-1]
    if tile.kernel.transposes or follows_source:
        strides = box.reads[hardest_read(box)].strides
        loops.sort(key=lambda loop: abs(example(strides[loop])) or math.inf)
    return loops


def _dest_run(group: Group, block: Sequence[int]) -> tuple[int, list[int]]:
    """The length of a block's contiguous runs in the destination, and its other loops, from the inside out."""
    run, strides = group.cell_bytes, group.boxes[0].dest.strides
    loops = [loop for loop in reversed(range(group.shared)) if block[loop] > 1]
    while loops and strides[loops[0]] == run:
        run *= block[loops.pop(0)]
    return run, loops


class _StagedLayout(NamedTuple):
    """A block in the scratch: runs of `run` bytes along the loops `rows`, with a stride for each shared loop."""

    run: int
    rows: list[int]
    strides: list[int]


def _staged_layout(task: Task) -> _StagedLayout | None:
    """None where the flush cannot take the block. Runs lie an odd number of lines apart, to share no cache set."""
    run, rows = _dest_run(task.group, task.block)
    strides, size = [0] * task.group.shared, task.group.cell_bytes
    for loop in reversed(range(task.group.shared)):
        if rows and loop == rows[0]:
            size = (ceil_div(size + LINE, LINE) // 2 * 2 + 1) * LINE  # with the spare line that the flush needs
        strides[loop], size = size, size * task.block[loop]
    return _StagedLayout(run, rows, strides) if size <= staging.LARGEST_BLOCK and run >= LINE else None
