"""What a plan costs in memory: the bytes that it moves, its passes over the data, and its scratch."""

import math
from collections import defaultdict

from restride.plan.model import (
    SCRATCH_ROLES,
    GroupStage,
    Plan,
    ReduceStage,
    ResampleStage,
    Stage,
    WriteStage,
    written_buffers,
)
from restride.plan.strips import strip_bytes

_MINOR_SOURCE = 8  # reading a source that is so many times smaller than the largest again is no further pass


def stage_reads(plan: Plan, stage: Stage) -> dict[int, int]:
    """The bytes that a stage reads of each array. An element that it reads repeatedly counts about once."""
    sizes: defaultdict[int, int] = defaultdict(int)
    if isinstance(stage, GroupStage):
        own = {buffer for member in stage.members for buffer in written_buffers(member)}
        for at, size in [each for member in stage.members for each in stage_reads(plan, member).items()]:
            sizes[at] = max(sizes[at], size)
        return {at: size for at, size in sizes.items() if at not in own}
    for box in stage.boxes:
        for read in box.inputs:
            picked = read.lookups or any(read.gathered)
            count = math.prod([extent for extent, stride in zip(box.extents, read.strides) if stride or picked])
            low, high = box.span(read)
            itemsize = plan.buffers[read.buffer].dtype.itemsize
            sizes[read.buffer] += min(count * itemsize, high - low + itemsize)
    if isinstance(stage, ReduceStage):
        sizes[stage.buffer] = plan.buffers[stage.buffer].nbytes
    elif isinstance(stage, ResampleStage):
        del sizes[stage.strip]
    return {at: min(size, plan.buffers[at].nbytes) for at, size in sizes.items() if plan.buffers[at].shape}


def stage_writes(plan: Plan, stage: Stage) -> int:
    if isinstance(stage, GroupStage):
        members = [
            each for each in stage.members if isinstance(each, WriteStage) and plan.buffers[each.buffer].role != "strip"
        ]
        return sum(stage_writes(plan, member) for member in members)
    buffers = [plan.buffers[position] for position in written_buffers(stage)]
    if isinstance(stage, WriteStage) and stage.partial:
        count = sum(math.prod(box.extents) * box.lanes for box in stage.boxes)
        return count * sum(buffer.dtype.itemsize for buffer in buffers)
    return sum(buffer.nbytes for buffer in buffers)


def bytes_read(plan: Plan) -> int:
    return sum(sum(stage_reads(plan, stage).values()) for stage in plan.stages)


def bytes_written(plan: Plan) -> int:
    return sum(stage_writes(plan, stage) for stage in plan.stages)


def sweeps(plan: Plan) -> int:
    """The most times that separate stages read the same part of one large source."""
    total: defaultdict[int, int] = defaultdict(int)
    spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for stage in plan.stages:
        for at, size in stage_reads(plan, stage).items():
            if plan.buffers[at].role in ("source", "region"):
                total[at] += size
        for box in stage.boxes:
            for read in box.inputs:
                spans[read.buffer].append(box.span(read))
    moved = max([*total.values(), *[stage_writes(plan, stage) for stage in plan.stages]], default=0)
    return max(
        (
            round(size / min(plan.buffers[at].nbytes, _covered(spans[at], plan.buffers[at].dtype.itemsize)))
            for at, size in total.items()
            if size * _MINOR_SOURCE > moved
        ),
        default=1,
    )


def _covered(spans: list[tuple[int, int]], itemsize: int) -> int:
    """The length of the union of some stretches of elements."""
    length, reached = 0, min(spans)[0]
    for low, high in sorted(spans):
        length += max(high + itemsize - max(low, reached), 0)
        reached = max(reached, high + itemsize)
    return length


def lifetimes(plan: Plan) -> list[list[int]]:
    """For each stage, the scratch buffers and fetched regions that no later stage reads."""
    last = {read.buffer: at for at, stage in enumerate(plan.stages) for box in stage.boxes for read in box.reads}
    ended: list[list[int]] = [[] for _ in plan.stages]
    for buffer, position in last.items():
        if plan.buffers[buffer].role in ("region", *SCRATCH_ROLES):
            ended[position].append(buffer)
    return ended


def scratch_bytes(plan: Plan) -> int:
    """The most memory that scratch buffers and fetched regions hold at one time."""
    held = peak = sum(buffer.nbytes for buffer in plan.with_role("region"))
    allocated = set[int]()
    for stage, ended in zip(plan.stages, lifetimes(plan)):
        new = {at for at in written_buffers(stage) if plan.buffers[at].role in SCRATCH_ROLES} - allocated
        allocated |= new
        held += sum(plan.buffers[at].nbytes for at in new)
        strips = strip_bytes(plan, stage) if isinstance(stage, ResampleStage) else 0
        peak = max(peak, held + (stage.workspace_bytes if isinstance(stage, GroupStage) else strips))
        held -= sum(plan.buffers[buffer].nbytes for buffer in ended)
    return peak
