"""The walk over a halo group. Each run of strips is a task, whose calls take one strip through all of its stages."""

from collections.abc import Sequence

from restride._support import background
from restride._support.dtypes import Array
from restride.backend import StageRunner
from restride.backend.llvm import prefetch, records, workspaces
from restride.backend.llvm.borders import border_tile, with_borders_apart
from restride.backend.llvm.reduce import lowered_terms, terms_walk
from restride.backend.llvm.schedule import outer_loops
from restride.backend.llvm.table import Table, minor_expressions
from restride.backend.llvm.target import Target
from restride.backend.llvm.tiles import Tile, choose_tile
from restride.backend.llvm.tuning import Tuning
from restride.backend.lowering import lower
from restride.plan.boxes import canonical, with_loops
from restride.plan.model import Access, Box, GroupStage, Plan, ReduceStage, StripRun, WriteStage


def group_runner(plan: Plan, stage: GroupStage, target: Target, tuning: Tuning, threads: int) -> StageRunner:
    walk = _Walk(plan, stage, target, tuning, threads)
    for run in stage.runs:
        walk.add(run)
    table = walk.table.finish()

    def run_group(arrays: tuple[Array, ...], tables: Sequence[Array]) -> None:
        table.run((*arrays, workspaces.workspace(stage.workspace_bytes, threads)), threads)

    return run_group


class _Walk:
    def __init__(self, plan: Plan, stage: GroupStage, target: Target, tuning: Tuning, threads: int) -> None:
        self._plan, self._target, self._tuning, self._threads = plan, target, tuning, threads
        self._workspace = len(plan.buffers)
        self.table = Table(1 + sum(run.strips for run in stage.runs) // (threads * tuning.chunks_per_thread))
        self.table.minor = minor_expressions(plan, [part for box in stage.boxes for part in self._lowered(box)])

    def _lowered(self, box: Box) -> list[Box]:
        return lower(box, native_half=self._target.native_half)

    def add(self, run: StripRun) -> None:
        words, rank = workspaces.opening_words(self._workspace, self._workspace + 1, self._threads), len(run.counts)
        for stage in run.stages:
            background.checkpoint()
            words += self._reducing(stage, rank) if isinstance(stage, ReduceStage) else self._writing(stage, rank)
        words[records.SIZE] = len(words)
        self.table.add_task(words, [(count, 1) for count in reversed(run.counts)], 1)

    def _writing(self, stage: WriteStage, rank: int) -> list[records.Word]:
        words, vector_bytes = [], self._target.vector_bytes
        for boxes, are_borders in zip(with_borders_apart(list(stage.boxes)), (False, True)):
            for part in [part for box in boxes for part in self._lowered(box)]:
                kinds, box = _in_one_strip(part, rank)
                box = canonical(box)
                tile = (
                    border_tile(box, vector_bytes)
                    if are_borders
                    else choose_tile(box, vector_bytes, exact=stage.in_place)
                )
                words += self._call(tile, box, outer_loops(box, tile), kinds)
        return words

    def _reducing(self, stage: ReduceStage, rank: int) -> list[records.Word]:
        words = []
        for box, accumulators in zip(stage.boxes, stage.accumulators):
            kinds, box = _in_one_strip(box, rank)
            box = with_loops(box, [loop for loop, extent in enumerate(box.extents) if extent > 1])
            box = lowered_terms(box, accumulators, stage.reduce, self._target)
            tile, outer = terms_walk(box, accumulators, stage.reduce, self._target.vector_bytes)
            words += self._call(tile, box, outer, kinds)
        return words

    def _call(
        self, tile: Tile, box: Box, outer: list[int], kinds: Sequence[tuple[int, tuple[int, ...]]]
    ) -> list[records.Word]:
        buffers = [kinds[access.buffer][0] for access in box.accesses]
        is_held = [self._plan.buffers[buffer].role == "strip" for buffer in buffers]
        moves = [kinds[access.buffer][1][::-1] for access in box.accesses]
        prefetched = prefetch.foremost(box, [read for read in range(len(box.reads)) if not is_held[1 + read]])
        tile = tile._replace(kernel=tile.kernel._replace(prefetched=prefetched))
        distances = prefetch.distances(box, box, tile, outer, [], self._tuning) if prefetched else None
        ahead = distances and [0, *distances, *[0] * len(box.tables)]
        accesses = [
            access._replace(buffer=self._workspace if held else buffer)
            for access, buffer, held in zip(box.accesses, buffers, is_held)
        ]
        return self.table.call(tile, box.with_accesses(box.extents, accesses), outer, moves, ahead)


def _in_one_strip(box: Box, rank: int) -> tuple[list[tuple[int, tuple[int, ...]]], Box]:
    """Accesses share a pointer only if they move alike from strip to strip, so each such *kind* counts as a buffer."""
    kinds: dict[tuple[int, tuple[int, ...]], int] = {}
    accesses = [
        Access(kinds.setdefault((buffer, strides[:rank]), len(kinds)), offset, strides[rank:], *rest)  # type: ignore[arg-type]
        for buffer, offset, strides, *rest in box.accesses
    ]
    return [*kinds], box.with_accesses(box.extents[rank:], accesses)
