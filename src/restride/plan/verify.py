"""The rules that `model` states for a plan, checked before it first runs. Generated code checks nothing itself."""

import math

from restride._support.layout import reach
from restride.plan.model import (
    LEAVES,
    SCRATCH_ROLES,
    Access,
    AccumulateStage,
    Box,
    Expression,
    Plan,
    ReduceStage,
    WriteStage,
    written_buffers,
)


def verify(plan: Plan) -> None:
    """Raise unless the plan keeps every rule."""
    bounds = [reach(buffer.shape, buffer.strides) if buffer.nbytes else (1, 0) for buffer in plan.buffers]

    def check_inside(access: Access, low: int, high: int, itemsize: int) -> None:
        least, greatest = bounds[access.buffer]
        if itemsize and (low < least or high + itemsize > greatest + plan.buffers[access.buffer].dtype.itemsize):
            _require(False, f"{access} leaves its buffer")

    unwritten = {position for position, buffer in enumerate(plan.buffers) if buffer.role in ("output", *SCRATCH_ROLES)}
    writable = unwritten.copy()
    for stage in plan.stages:
        _require(writable.issuperset(written_buffers(stage)), "it writes to a source")
        for box in stage.boxes:
            _require(box.dest.buffer == stage.buffer, "a box writes outside its stage's buffer")
            low, high = box.span(box.dest)
            if isinstance(stage, AccumulateStage):
                down, up = reach([axis.size for axis in stage.axes], [axis.dest_stride for axis in stage.axes])
                low, high = low + down, high + up
            check_inside(box.dest, low, high, box.lanes * box.dtype.itemsize)
            for access in (*box.reads, *box.tables):
                check_inside(access, *box.span(access), plan.buffers[access.buffer].dtype.itemsize)
            _require(
                unwritten.isdisjoint([read.buffer for read in box.inputs]), "a buffer is read before it is written"
            )
        for expression, reads in {(box.expression, len(box.reads)) for box in stage.boxes}:
            _check_expression(expression, reads)
        if isinstance(stage, WriteStage):
            _check_write(plan, stage)
        elif isinstance(stage, ReduceStage):
            _require(stage.buffer not in unwritten, "its totals have no starting value")
            for box, accumulators in zip(stage.boxes, stage.accumulators, strict=True):
                _check_reducing(box, accumulators)
        unwritten.difference_update(written_buffers(stage))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(f"restride made a faulty plan, and did not run it: {fault}")


def _check_expression(expression: Expression, reads: int) -> None:
    for position, (op, _, args) in enumerate(expression):
        _require(max(args) < (reads if op in LEAVES else position), "a step uses a value that is not there yet")
        if op in ("gather", "store"):
            _require(expression[args[0]].op == "address", "a gather or a store has no address")
        elif op == "interleave":
            _require(position == len(expression) - 1, "an interleave does not end its expression")


def _check_write(plan: Plan, stage: WriteStage) -> None:
    written, size = sum(box.bytes_written for box in stage.boxes), plan.buffers[stage.buffer].nbytes
    _require(written <= size if stage.partial else written == size, "its boxes do not fill the result")
    for box in stage.boxes:
        stored = sorted([box.reads[position].buffer for position in box.stores])
        _require(stored == sorted(stage.also), "a box does not store to each of its stage's buffers")
    if not stage.partial:
        sizes = {math.prod(plan.buffers[position].shape) for position in written_buffers(stage)}
        _require(len(sizes) == 1, "its boxes do not fill the result")


def _check_reducing(box: Box, accumulators: int) -> None:
    reducing = box.reducing
    _require(reducing == list(range(len(reducing))), "the reducing loops do not come first")
    _require(box.lanes == 1 and not box.stores, "a reducing box writes several values")
    run = box.extents[len(reducing) - 1] if reducing else 1
    _require(accumulators.bit_count() == 1 and accumulators <= run, "a run does not fill its accumulators")
