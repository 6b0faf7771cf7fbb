"""The rules that `model` states for a plan, checked before it first runs. Generated code checks nothing itself."""

import math

import numpy as np

from restride._support.layout import reach
from restride.plan.model import (
    LEAVES,
    SCRATCH_ROLES,
    Access,
    AccumulateStage,
    Box,
    Buffer,
    GroupStage,
    Plan,
    ReduceStage,
    ResampleStage,
    ScanStage,
    WriteStage,
    written_buffers,
)


def verify(plan: Plan) -> None:
    """Raise unless the plan keeps every rule."""
    checker = _Checker(plan)
    for stage in plan.stages:
        if isinstance(stage, GroupStage):
            checker.check_group(stage)
        else:
            checker.check(stage)


class _Checker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._bounds = [_bounds(buffer) for buffer in plan.buffers]
        roles = [buffer.role for buffer in plan.buffers]
        self._unwritten = {position for position, role in enumerate(roles) if role in ("output", *SCRATCH_ROLES)}
        self._writable = self._unwritten | {position for position, role in enumerate(roles) if role == "strip"}

    def check(self, stage: WriteStage | ReduceStage | AccumulateStage | ResampleStage | ScanStage) -> None:
        if isinstance(stage, ResampleStage):
            _check_bands(self._plan, stage)
            _check_expression(stage.source, (stage.strip,))
            self._check_reads(stage.source, ())
            stage = stage.writes
        written = written_buffers(stage)
        if not self._writable.issuperset(written):
            raise _faulty("it writes to a source")
        if isinstance(stage, WriteStage):
            _check_filled(self._plan, stage)
        elif isinstance(stage, ReduceStage):
            if stage.buffer in self._unwritten:
                raise _faulty("its totals have no starting value")
            for box, accumulators in zip(stage.boxes, stage.accumulators, strict=True):
                _check_reducing(box, accumulators)
        elif isinstance(stage, ScanStage):
            for box, end in zip(stage.boxes, stage.ends, strict=True):
                left = [read._replace(offset=read.offset + end) for read in box.reads if read.buffer == stage.totals]
                self._check_reads(box._replace(reads=tuple(left)), ())
        for box in {box.expression: box for box in stage.boxes}.values():
            _check_expression(box, written)
        for box in stage.boxes:
            cells = (0, 0)
            if isinstance(stage, AccumulateStage):
                cells = reach([axis.size for axis in stage.axes], [axis.dest_stride for axis in stage.axes])
            self._check_box(box, written, cells)
        self._unwritten.difference_update(written)

    def check_group(self, group: GroupStage) -> None:
        for member in group.members:
            self.check(member)
        self._unwritten.difference_update(group.written)
        whole = self._bounds
        workspace = 0, group.workspace_bytes
        self._bounds = [workspace if each.role == "strip" else ends for each, ends in zip(self._plan.buffers, whole)]
        for stage in [stage for run in group.runs for stage in run.stages]:
            if not self._writable.issuperset(written := written_buffers(stage)):
                raise _faulty("it writes to a source")
            for box in stage.boxes:
                self._check_box(box, written)
        self._bounds = whole

    def _check_box(self, box: Box, written: tuple[int, ...], cells: tuple[int, int] = (0, 0)) -> None:
        """`cells` are the further offsets at which it may write."""
        if any(extent < 1 for extent in box.extents):
            raise _faulty("a box is empty")
        low, high = box.span(box.dest)
        self._check_inside(box.dest, low + cells[0], high + cells[1], box.lanes * box.dtype.itemsize)
        self._check_reads(box, written[1:])

    def _check_reads(self, box: Box, stored: tuple[int, ...]) -> None:
        for access in (*box.reads, *box.tables):
            if access.buffer in self._unwritten and access.buffer not in stored:
                raise _faulty("a buffer is read before it is written")
            self._check_inside(access, *box.span(access), self._plan.buffers[access.buffer].dtype.itemsize)

    def _check_inside(self, access: Access, low: int, high: int, itemsize: int) -> None:
        start, stop = self._bounds[access.buffer]
        if itemsize and (low < start or high + itemsize > stop):
            raise _faulty(f"{access} leaves its buffer")


def _bounds(buffer: Buffer) -> tuple[int, int]:
    """The offset of its first byte, and that past its last."""
    low, high = reach(buffer.shape, buffer.strides)
    return (low, high + buffer.dtype.itemsize) if buffer.nbytes else (1, 0)


def _faulty(fault: str) -> AssertionError:
    return AssertionError(f"restride made a faulty plan, and did not run it: {fault}")


def _check_expression(box: Box, written: tuple[int, ...]) -> None:
    expression = box.expression
    for position, (op, _, args) in enumerate(expression):
        if max(args) >= (len(box.reads) if op in LEAVES else position):
            raise _faulty("a step uses a value that is not there yet")
        if op in ("gather", "store") and expression[args[0]].op != "address":
            raise _faulty("a gather or a store has no address")
        if op in ("interleave", "same") and position != len(expression) - 1:
            raise _faulty(f"{op} does not end its expression")
    if (box.dest.buffer, *[box.reads[position].buffer for position in box.stores]) != written:
        raise _faulty("a box does not write its stage's buffers")


def _check_filled(plan: Plan, stage: WriteStage) -> None:
    count = sum([math.prod(box.extents) * box.lanes for box in stage.boxes])
    for position in written_buffers(stage):
        size = math.prod(plan.buffers[position].shape)
        if count > size or (count < size and not stage.partial):
            raise _faulty("its boxes do not fill the result")


def _check_bands(plan: Plan, stage: ResampleStage) -> None:
    shape = list(stage.source.extents)
    for axis, band in stage.passes:
        (low,), (high,) = band.reach(np.zeros(1, int), band.length)
        if low < 0 or high >= shape[axis]:
            raise _faulty("a tap leaves its axis")
        shape[axis] = band.length
    if tuple(shape) != plan.buffers[stage.strip].shape:
        raise _faulty("the passes of a resize do not give its shape")


def _check_reducing(box: Box, accumulators: int) -> None:
    reducing = box.reducing
    if reducing != list(range(len(reducing))):
        raise _faulty("the reducing loops do not come first")
    if box.lanes > 1:
        raise _faulty("a reducing box writes several values")
    if accumulators.bit_count() != 1 or accumulators > (box.extents[len(reducing) - 1] if reducing else 1):
        raise _faulty("a run does not fill its accumulators")
