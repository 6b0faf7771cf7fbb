"""The walk over a reduce stage: a thread takes a block of totals, and combines all of one box's terms into it."""

import itertools
import math
from collections.abc import Iterator

from restride._support.symbolic import unguarded
from restride.backend.llvm import prefetch, records
from restride.backend.llvm.table import Table, minor_expressions
from restride.backend.llvm.target import LINE, Target
from restride.backend.llvm.tiles import Tile, reducing_tile, totals_tile
from restride.backend.llvm.tuning import Tuning
from restride.backend.lowering import lower, lower_term
from restride.plan.boxes import combining, main_read, section
from restride.plan.model import Box, Plan, ReduceStage

_LEAST_ROW = 1024  # totals that lie side by side in a block, so that it reads long runs of the source


def reducing_tables(plan: Plan, stage: ReduceStage, target: Target, tuning: Tuning, threads: int) -> list[Table]:
    """Tables to run one after another. Boxes may share totals, so only the blocks of one box run at the same time."""
    tables = []
    members = zip(stage.boxes, stage.accumulators)
    for is_small, run in itertools.groupby(members, lambda member: _terms(member[0]) <= tuning.reduce_block):
        lowered = [(lowered_terms(box, count, stage.reduce, target), count) for box, count in run]
        for batch in [lowered] if is_small else [[member] for member in lowered]:
            work = sum(_terms(box) for box, _ in batch)
            tables.append(Table(max(work // (threads * tuning.chunks_per_thread), tuning.reduce_block)))
            tables[-1].minor = minor_expressions(plan, [box for box, _ in batch])
            walk = _Walk(tables[-1], stage.reduce, target, tuning)
            if is_small:
                tables[-1].add_task([word for box, count in batch for word in walk.call(box, box, count)], [], work)
            else:
                walk.add_blocked(*batch[0])
    return [table.finish() for table in tables]


def _terms(box: Box) -> int:
    return math.prod(box.extents)


def lowered_terms(box: Box, accumulators: int, reduce: str, target: Target) -> Box:
    """With accumulators, the kernel does the combining. Otherwise the expression does, as it updates the totals."""
    if accumulators > 1:
        return lower_term(box, native_half=target.native_half)
    (lowered,) = lower(combining(box, reduce), native_half=target.native_half)
    return lowered


class _Walk:
    def __init__(self, table: Table, reduce: str, target: Target, tuning: Tuning) -> None:
        self._table, self._reduce, self._vector_bytes, self._tuning = table, reduce, target.vector_bytes, tuning

    def add_blocked(self, box: Box, accumulators: int) -> None:
        for part, block in self._blocked(box, accumulators):
            loops = [(part.extents[loop], block.extents[loop]) for loop in _walked(part, block)]
            self._table.add_task(self.call(part, block, accumulators), loops, _terms(block))

    def _blocked(self, box: Box, accumulators: int) -> Iterator[tuple[Box, Box]]:
        """Parts of a box, each with its first block. A block that was moved back would count some terms twice."""
        reducing, size = len(box.reducing), box.lanes * box.dtype.itemsize
        room = max(self._tuning.reduce_block // math.prod(box.extents[:reducing]), 1)
        if accumulators == 1:
            room = min(max(room, _LEAST_ROW), self._tuning.block // size)
        for loop in reversed(range(reducing, len(box.extents))):
            extent = box.extents[loop]
            if extent > room:
                length = room if room < LINE else room - room % LINE
                whole = extent - extent % length
                for start, stop in ((0, whole), (whole, extent))[: 1 + (whole < extent)]:
                    part = section(box, loop, start, stop)
                    extents = (*box.extents[:reducing], *[1] * (loop - reducing), min(length, stop - start))
                    yield part, part._replace(extents=(*extents, *box.extents[loop + 1 :]))
                return
            room //= extent
        yield box, box

    def call(self, whole: Box, block: Box, accumulators: int) -> list[records.Word]:
        tile, outer = terms_walk(block, accumulators, self._reduce, self._vector_bytes)
        walked = _walked(whole, block)
        with unguarded():
            ahead = [0, *prefetch.distances(whole, block, tile, outer, walked, self._tuning), *[0] * len(block.tables)]
        block_strides = [[access.strides[loop] for loop in walked] for access in block.accesses]
        return self._table.call(tile, block, outer, block_strides, ahead)


def terms_walk(box: Box, accumulators: int, reduce: str, vector_bytes: int) -> tuple[Tile, list[int]]:
    """The tile of a lowered box, and its other loops."""
    tile = (
        reducing_tile(box, accumulators, reduce, vector_bytes) if accumulators > 1 else totals_tile(box, vector_bytes)
    )
    return tile, _outer_loops(box, tile)


def _walked(whole: Box, block: Box) -> list[int]:
    return [loop for loop in reversed(range(len(whole.extents))) if block.extents[loop] < whole.extents[loop]]


def _outer_loops(box: Box, tile: Tile) -> list[int]:
    """From the inside out, along the source as far as the order of the reducing loops allows."""
    source = box.reads[main_read(box)].strides
    loops = [loop for loop, extent in enumerate(box.extents) if extent > 1 and loop not in tile.loops][::-1]
    reducing = iter([loop for loop in loops if not box.dest.strides[loop]])
    by_source = sorted(loops, key=lambda loop: abs(source[loop]) or math.inf)
    return [loop if box.dest.strides[loop] else next(reducing) for loop in by_source]
