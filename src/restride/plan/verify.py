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
    Plan,
    ReduceStage,
    ResampleStage,
    WriteStage,
    written_buffers,
)


def verify(plan: Plan) -> None:
    """Raise unless the plan keeps every rule."""
    bounds = [reach(buffer.shape, buffer.strides) if buffer.nbytes else (1, 0) for buffer in plan.buffers]

    def check_inside(access: Access, low: int, high: int, itemsize: int) -> None:
        least, greatest = bounds[access.buffer]
        if itemsize and (low < least or high + itemsize > greatest + plan.buffers[access.buffer].dtype.itemsize):
            raise _faulty(f"{access} leaves its buffer")

    def check_reads(box: Box, stored: tuple[int, ...]) -> None:
        for access in (*box.reads, *box.tables):
            if access.buffer in unwritten and access.buffer not in stored:
                raise _faulty("a buffer is read before it is written")
            check_inside(access, *box.span(access), plan.buffers[access.buffer].dtype.itemsize)

    unwritten = {position for position, buffer in enumerate(plan.buffers) if buffer.role in ("output", *SCRATCH_ROLES)}
    writable = unwritten.copy()
    for stage in plan.stages:
        if isinstance(stage, ResampleStage):
            _check_bands(plan, stage)
            _check_expression(stage.source, (stage.strip,))
            check_reads(stage.source, ())
            stage = stage.writes
        written = written_buffers(stage)
        if not writable.issuperset(written):
            raise _faulty("it writes to a source")
        if isinstance(stage, WriteStage):
            _check_filled(plan, stage)
        elif isinstance(stage, ReduceStage):
            if stage.buffer in unwritten:
                raise _faulty("its totals have no starting value")
            for box, accumulators in zip(stage.boxes, stage.accumulators, strict=True):
                _check_reducing(box, accumulators)
        for box in {box.expression: box for box in stage.boxes}.values():
            _check_expression(box, written)
        for box in stage.boxes:
            if any(extent < 1 for extent in box.extents):
                raise _faulty("a box is empty")
            low, high = box.span(box.dest)
            if isinstance(stage, AccumulateStage):
                down, up = reach([axis.size for axis in stage.axes], [axis.dest_stride for axis in stage.axes])
                low, high = low + down, high + up
            check_inside(box.dest, low, high, box.lanes * box.dtype.itemsize)
            check_reads(box, written[1:])
        unwritten.difference_update(written)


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
