"""Results that are computed from the same reads, joined into one stage that reads once and stores several times."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from restride.plan.boxes import MAX_BUFFERS, ExpressionBuilder, main_read
from restride.plan.limits import is_computable
from restride.plan.model import Access, Box, Buffer, Stage, Step, WriteStage

_MAX_STORES = 8  # a processor can combine only so many streams of stores
_MAX_STEPS = 640


def with_shared_reads(stages: Sequence[Stage], buffers: Sequence[Buffer]) -> list[Stage]:
    """A joint stage takes the place of the last of its members, so none is a result that another stage reads."""
    read = {access.buffer for stage in stages for box in stage.boxes for access in box.inputs}
    alike: defaultdict[Hashable, list[list[int]]] = defaultdict(list)
    result: dict[int, Stage] = {}
    members: dict[int, WriteStage] = {}
    for position, stage in enumerate(stages):
        result[position] = stage
        is_last = buffers[stage.buffer].role == "output" and stage.buffer not in read
        if isinstance(stage, WriteStage) and is_last and _can_share(stage) and not _copies_temporary(stage, buffers):
            members[position] = stage
            layout = _layout(stage)
            known = [read for read in _main_accesses(stage) if (layout, read) in alike]
            groups = alike[layout, (known or _main_accesses(stage))[0]]
            for each in _main_accesses(stage):
                alike.setdefault((layout, each), groups)
            if groups and _fit_together([*[members[member] for member in groups[-1]], stage]):
                groups[-1].append(position)
            else:
                groups.append([position])
    for group in [
        group for groups in {id(each): each for each in alike.values()}.values() for group in groups if len(group) > 1
    ]:
        for member in group[:-1]:
            del result[member]
        result[group[-1]] = _joined([members[member] for member in group])
    return list(result.values())


def _can_share(stage: WriteStage) -> bool:
    plain = all(box.lanes == 1 and not box.tables for box in stage.boxes)
    return plain and all(map(is_computable, {step.dtype for box in stage.boxes for step in box.expression}))


def _copies_temporary(stage: WriteStage, buffers: Sequence[Buffer]) -> bool:
    """It has no arithmetic to share, and in a halo group finds its operand in cache."""
    box, read = _largest(stage)
    return len(box.expression) == 1 and buffers[read.buffer].role == "temporary"


def _layout(stage: WriteStage) -> Hashable:
    """Equal for stages whose boxes write the same elements of their buffers, whatever the dtypes."""
    return tuple(
        (box.extents, *[divmod(size, box.dtype.itemsize) for size in (box.dest.offset, *box.dest.strides)])
        for box in stage.boxes
    )


def _largest(stage: WriteStage) -> tuple[Box, Access]:
    box = max(stage.boxes, key=lambda box: box.bytes_written)
    return box, box.reads[main_read(box)]


def _main_accesses(stage: WriteStage) -> list[Hashable]:
    """The buffer that a stage reads most, and how it moves through that. Then others through which it moves alike."""
    box, main = _largest(stage)
    others = [read for read in box.reads if read.strides == main.strides and read.offset == main.offset]
    return [(read.buffer, read.strides) for read in (main, *others)] if any(main.strides) else [object()]


def _fit_together(stages: list[WriteStage]) -> bool:
    """Whether the last stage reads mostly where the first does, and one kernel for them all is not too large."""
    (low, high), (start, _) = (box.span(read) for box, read in map(_largest, (stages[0], stages[-1])))
    if sum(stage.boxes[0].dtype.kind == "c" for stage in stages) > 1:  # a `store` step writes one number
        return False
    if len(stages) > _MAX_STORES or 2 * abs(start - low) > high - low:
        return False
    for boxes in zip(*[stage.boxes for stage in stages]):
        arrays = {access.buffer for box in boxes for access in box.accesses}
        if len(arrays) > MAX_BUFFERS or len(_joined_box(boxes).expression) > _MAX_STEPS:
            return False
    return True


def _joined(stages: list[WriteStage]) -> WriteStage:
    # With the narrowest dtype leading, a tile that fills whole cache lines of its result does so for all.
    lead, *others = stages = sorted(
        stages, key=lambda stage: (stage.boxes[0].dtype.kind != "c", stage.boxes[0].dtype.itemsize)
    )
    boxes = tuple(map(_joined_box, zip(*[stage.boxes for stage in stages])))
    return WriteStage(lead.buffer, boxes, tuple([other.buffer for other in others]), any(s.partial for s in stages))


def _joined_box(boxes: Sequence[Box]) -> Box:
    lead, *others = boxes
    builder = ExpressionBuilder[Access]()
    for box in others:
        value = builder.replay(box.expression, box.reads)
        builder.step("store", box.dtype, (builder.read(box.dest, box.dtype, "address"), value))
    result = builder.replay(lead.expression, lead.reads)
    if result != len(builder.expression) - 1:  # the result is the last step, and another value may have needed it
        return lead._replace(reads=builder.reads, expression=(*builder.expression, Step("same", lead.dtype, (result,))))
    return lead._replace(reads=builder.reads, expression=builder.expression)
