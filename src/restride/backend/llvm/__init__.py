"""The CPU backend: kernels generated as LLVM IR, walked block by block on a pool of threads."""

import functools
from collections.abc import Sequence

from restride._support.dtypes import Array
from restride._support.layout import address_of
from restride._support.symbolic import greatest, unguarded
from restride.backend import StageRunner
from restride.backend.llvm import pool, staging
from restride.backend.llvm.accumulate import Accumulator
from restride.backend.llvm.borders import with_borders_apart
from restride.backend.llvm.halos import group_runner
from restride.backend.llvm.reduce import reducing_tables
from restride.backend.llvm.resample import resampler
from restride.backend.llvm.scan import scanning_tables
from restride.backend.llvm.schedule import Scheduler
from restride.backend.llvm.table import Table, minor_expressions
from restride.backend.llvm.target import LINE, host
from restride.backend.llvm.tuning import tuning_for
from restride.backend.lowering import lower, unsupported
from restride.plan import traffic as plan_traffic
from restride.plan.accumulate import identity
from restride.plan.boxes import canonical, section
from restride.plan.model import (
    AccumulateStage,
    Box,
    GroupStage,
    Plan,
    ReduceStage,
    ResampleStage,
    ScanStage,
    Stage,
    WriteStage,
)
from restride.plan.strips import strips_of


def open_device(choice: object) -> None:
    return None


def refusal(plan: Plan, device: None) -> str | None:
    return unsupported(plan)


def prepare(plan: Plan, stage: Stage, device: None, threads: int) -> StageRunner:
    if isinstance(stage, GroupStage):
        return group_runner(plan, stage, host(), tuning_for(host()), threads)
    if isinstance(stage, ReduceStage):
        return _one_by_one(reducing_tables(plan, stage, host(), tuning_for(host()), threads), threads)
    if isinstance(stage, ScanStage):
        return _one_by_one(scanning_tables(plan, stage, host(), tuning_for(host()), threads), threads)
    if isinstance(stage, ResampleStage):
        return _resampler(plan, stage, threads)
    return _writer(plan, stage, threads) if isinstance(stage, WriteStage) else _accumulator(plan, stage, threads)


class Writing:
    """What the tables of a write stage have in common, wherever its destination lies."""

    def __init__(self, plan: Plan, stage: WriteStage, threads: int) -> None:
        self._target, self._threads, self._in_place = host(), threads, stage.in_place
        boxes, self._borders = (
            [canonical(part) for box in each for part in lower(box, native_half=self._target.native_half)]
            for each in with_borders_apart(list(stage.boxes))
        )
        self._boxes = [part for box in boxes for part in _in_whole_lines(box)] if stage.also else boxes
        self._minor = minor_expressions(plan, [*self._boxes, *self._borders])
        tuning = tuning_for(self._target)
        with unguarded():
            written = sum(box.bytes_written for box in boxes)  # of the first destination, by which blocks are measured
            traffic = plan_traffic.stage_writes(plan, stage) + sum(plan_traffic.stage_reads(plan, stage).values())
            balanced = written * 4 // 3 < traffic < written * 4  # reads and writes are each over a quarter of it
            may_stream = not stage.in_place and (tuning.streams_mostly_writes or traffic > written * 4 // 3)
        self.streams = may_stream and traffic >= tuning.streams_from
        self.is_blocked = traffic > tuning.unblocked_up_to
        # Small blocks let reads overlap streaming stores, and only cost calls unless there is much of both.
        self._tuning = tuning if self.streams and balanced else tuning._replace(staged_block=tuning.block)
        self._written, self._traffic = written, traffic

    def table(self, misalignment: int | None) -> Table:
        tuning, written, traffic = self._tuning, self._written, self._traffic
        share = written // (self._threads * tuning.chunks_per_thread)
        table = Table(greatest(share, tuning.smallest_chunk * written // traffic))
        table.minor = self._minor
        scheduler = Scheduler(table, tuning, self._target.vector_bytes, self._in_place, misalignment)
        (scheduler.add_blocked if self.is_blocked else scheduler.add_unblocked)(self._boxes)
        scheduler.add_borders(self._borders)
        return table.finish(tuning.round * written // traffic)


def _writer(plan: Plan, stage: WriteStage, threads: int) -> StageRunner:
    writing = Writing(plan, stage, threads)
    table_for = functools.cache(writing.table)

    def run_streaming(arrays: tuple[Array, ...], tables: Sequence[Array]) -> None:
        # One flag makes all of a kernel's stores stream, so several destinations must be aligned alike.
        first, *others = [address_of(arrays[buffer]) % LINE for buffer in (stage.buffer, *stage.also)]
        table_for(None if others and any([first, *others]) else first).run(arrays, threads)

    run = pool.run_alone(False)  # for a microsecond of work, taking the GIL back could cost far more
    if writing.streams:
        table_for(0)  # new results are aligned, and the first run should find their kernels compiled
        return run_streaming
    table = table_for(None)
    if writing.is_blocked:
        return lambda arrays, tables: table.run(arrays, threads)
    return lambda arrays, tables: run(table.address, arrays, staging.local.scratch)


def _in_whole_lines(box: Box) -> list[Box]:
    """Only the kernel itself can stream to several destinations, so one long row is cut after its last whole line."""
    whole = box.extents[0] // LINE * LINE if len(box.extents) == 1 else 0
    if whole < LINE * LINE or whole == box.extents[0]:
        return [box]
    return [section(box, 0, 0, whole), canonical(section(box, 0, whole, box.extents[0]))]


def _one_by_one(in_order: Sequence[Table], threads: int) -> StageRunner:
    def run(arrays: tuple[Array, ...], tables: Sequence[Array]) -> None:
        for table in in_order:
            table.run(arrays, threads)

    return run


def _resampler(plan: Plan, stage: ResampleStage, threads: int) -> StageRunner:
    strips, others = strips_of(plan, stage)
    resample = resampler(plan, stage, strips, host(), threads)
    if not others:
        return resample
    write = _writer(plan, stage.writes._replace(boxes=tuple(others), partial=True), threads)

    def run(arrays: tuple[Array, ...], tables: Sequence[Array]) -> None:
        resample(arrays, tables)
        write(arrays, tables)

    return run


def _accumulator(plan: Plan, stage: AccumulateStage, threads: int) -> StageRunner:
    accumulator = Accumulator(stage, len(plan.buffers), host(), tuning_for(host()))
    constants = stage.fill, identity(stage)
    fixed = accumulator.table(None) if stage.table is None else None

    def run(arrays: tuple[Array, ...], tables: Sequence[Array]) -> None:
        starts = None if stage.table is None else tables[stage.table]
        (fixed or accumulator.table(starts)).run((*arrays, *constants, starts), threads)

    return run
