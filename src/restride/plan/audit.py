"""Checks and sums over a finished plan."""

import math
from collections.abc import Sequence

from restride._support.layout import reach
from restride.plan.model import Access, AccumulateStage, Box, Plan


def verify(plan: Plan) -> None:
    """Raise unless every address lies inside its buffer, and every write stage has its buffer's size."""
    limits = [reach(buffer.shape, buffer.strides) if buffer.nbytes else (1, 0) for buffer in plan.buffers]

    def check(access: Access, low: int, high: int, itemsize: int) -> None:
        least, greatest = limits[access.buffer]
        if itemsize and (low < least or high + itemsize > greatest + plan.buffers[access.buffer].dtype.itemsize):
            raise AssertionError(f"restride made a faulty plan, and did not run it: {access} leaves its buffer")

    for stage in plan.stages:
        for box in stage.boxes:
            low, high = address_range(box, box.dest)
            if isinstance(stage, AccumulateStage):
                down, up = reach([axis.size for axis in stage.axes], [axis.dest_stride for axis in stage.axes])
                low, high = low + down, high + up
            check(box.dest, low, high, box.lanes * box.dtype.itemsize)
            for access in (*box.reads, *box.tables):
                check(access, *address_range(box, access), plan.buffers[access.buffer].dtype.itemsize)
        written = sum(box.bytes_written for box in stage.boxes)
        if not isinstance(stage, AccumulateStage) and written != plan.buffers[stage.buffer].nbytes:
            raise AssertionError("restride made a faulty plan, and did not run it: its boxes do not fill the result")


def address_range(box: Box, access: Access) -> tuple[int, int]:
    """The least and greatest byte offsets of an access's elements, whatever the tables hold."""
    extents = [*box.extents, *[box.limits[position] + 1 for position, _ in access.lookups]]
    return reach(extents, [*access.strides, *[step for _, step in access.lookups]], access.offset)


def bytes_read(plan: Plan) -> int:
    """What the stages read, with an element that a stage reads repeatedly counted about once."""
    total = 0
    for stage in plan.stages:
        by_buffer: dict[int, int] = {}
        for box in stage.boxes:
            for read in box.reads:
                count = math.prod([extent for extent, stride in zip(box.extents, read.strides) if stride])
                low, high = address_range(box, read)
                itemsize = plan.buffers[read.buffer].dtype.itemsize
                size = math.prod(box.extents) * itemsize if read.lookups else count * itemsize
                by_buffer[read.buffer] = by_buffer.get(read.buffer, 0) + min(size, high - low + itemsize)
        total += sum(min(size, plan.buffers[at].nbytes) for at, size in by_buffer.items() if plan.buffers[at].shape)
    return total


def bytes_written(plan: Plan) -> int:
    return sum(plan.buffers[stage.buffer].nbytes for stage in plan.stages)


def lifetimes(plan: Plan) -> list[list[int]]:
    """For each stage, the temporaries and fetched regions that no later stage reads."""
    last = {read.buffer: at for at, stage in enumerate(plan.stages) for box in stage.boxes for read in box.reads}
    ended: list[list[int]] = [[] for _ in plan.stages]
    for buffer, position in last.items():
        if plan.buffers[buffer].role in ("temporary", "region"):
            ended[position].append(buffer)
    return ended


def scratch_bytes(plan: Plan) -> int:
    """The most memory that temporaries and fetched regions hold at one time."""
    held = peak = sum(buffer.nbytes for buffer in plan.with_role("region"))
    for stage, ended in zip(plan.stages, lifetimes(plan)):
        if plan.buffers[stage.buffer].role == "temporary":
            held += plan.buffers[stage.buffer].nbytes
        peak = max(peak, held)
        held -= sum(plan.buffers[buffer].nbytes for buffer in ended)
    return peak


def works_in_place(plan: Plan, aliased: Sequence[int]) -> bool:
    """Whether the output may be these sources: each element must be read only where it is written."""
    if len(plan.stages) != 1 or isinstance(plan.stages[0], AccumulateStage) or plan.tables:
        return False
    return all(
        read[1:] == box.dest[1:] and box.lanes == 1
        for box in plan.stages[0].boxes
        for read in box.reads
        if read.buffer in aliased
    )
