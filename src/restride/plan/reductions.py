"""Long reductions as stages. The order of terms is fixed here, so that it depends on no backend and no thread count.

A box with many terms for each total is first reduced to partial totals, which are then reduced in the same way.
That gives threads independent work, fills vectors where few totals lie side by side, and keeps sums accurate.
"""

import math

from restride._support.reductions import COMBINERS, identity_of
from restride.plan.boxes import (
    ExpressionBuilder,
    balanced_tree,
    canonical,
    factored,
    main_read,
    reversed_loop,
    section,
    spelled_out,
    with_loops,
    without_loop,
)
from restride.plan.buffers import Buffers, dense
from restride.plan.model import Access, Box, ReduceStage, Stage, Step, WriteStage

_LEAST_ACCUMULATORS, _ACCUMULATOR_BYTES = 16, 64
_MAX_UNROLLED_READS, _MAX_UNROLLED_STEPS = 64, 256
# The terms that one accumulator takes before it becomes a partial total. Where each addition rounds at the precision
# of the result, runs are as short as those of NumPy's pairwise sum.
_RUN, _ROUNDING_RUN, _ROUNDING_COLUMN = 256, 16, 64
_SHORT_ROW, _WIDENED_ROW = 64, 192  # of totals that lie side by side
_WORTH_VECTORS = 1 << 13  # terms of a box; fewer are added one by one in less time than a further stage takes
_LEAST_SHRINKING = 8  # partial totals are worth their traffic only if each stands for so many terms


def reduce_stages(buffer: int, boxes: list[Box], reduce: str, buffers: Buffers, *, rounds: bool) -> list[Stage]:
    """Stages that fill `buffer` with the reduction of the boxes. `rounds` says that totals have no spare precision."""
    stages: list[Stage] = []
    last = []
    for box in boxes:
        box = _without_short_runs(_in_source_order(box), reduce)
        while (divided := _through_partial_totals(box, buffers, rounds)) is not None:
            parts, box = divided
            stages += _stages(parts[0].dest.buffer, parts, reduce, buffers)
            box = _without_short_runs(_in_source_order(box), reduce)
        last.append(box)
    return [*stages, *_stages(buffer, last, reduce, buffers)]


def _stages(buffer: int, boxes: list[Box], reduce: str, buffers: Buffers) -> list[Stage]:
    shape, dtype = buffers[buffer].shape, buffers[buffer].dtype
    start = Access(buffers.constant(identity_of(reduce, dtype)), 0, (0,) * len(shape))
    fill = Box(shape, Access(buffer, 0, buffers[buffer].strides), (start,), (Step("read", dtype, (0,)),))
    boxes = [_in_source_order(box) for box in boxes]
    return [
        WriteStage(buffer, (canonical(fill),)),
        ReduceStage(buffer, tuple(map(_reducing_first, boxes)), reduce, tuple(map(_accumulators, boxes))),
    ]


def _in_source_order(box: Box) -> Box:
    """The fewest loops, from the main read's longest stride to its shortest. On a tie, a reducing loop is outside."""
    source = box.reads[main_read(box)].strides
    for loop in box.reducing:
        box = reversed_loop(box, loop) if source[loop] < 0 else box
    loops = [loop for loop, extent in enumerate(box.extents) if extent > 1]
    loops.sort(
        key=lambda loop: (-(abs(source[loop]) or math.inf), box.dest.strides[loop] != 0, -box.dest.strides[loop])
    )
    box = with_loops(box, loops)
    for loop in reversed(range(len(loops) - 1)):
        inner = box.extents[loop + 1]
        if all(access.strides[loop] == access.strides[loop + 1] * inner for access in box.accesses):
            extents = (*box.extents[:loop], box.extents[loop] * inner, *box.extents[loop + 2 :])
            box = without_loop(box, loop)._replace(extents=extents)
    return box


def _reducing_first(box: Box) -> Box:
    return with_loops(box, sorted(range(len(box.extents)), key=lambda loop: -(box.dest.strides[loop] or math.inf)))


def _reduces_along_source(box: Box) -> bool:
    """Whether the innermost loop reduces, and can be taken several indices at a time."""
    return bool(box.extents) and not any(access.strides[-1] for access in (box.dest, *box.tables))


def _accumulators(box: Box) -> int:
    if not _reduces_along_source(box) or box.extents[-1] < _LEAST_ACCUMULATORS:
        return 1
    wanted = max(_ACCUMULATOR_BYTES // box.dtype.itemsize, _LEAST_ACCUMULATORS)
    return 1 << min(wanted, box.extents[-1]).bit_length() - 1


def _without_short_runs(box: Box, reduce: str) -> Box:
    """Innermost reducing loops that would not fill the accumulators become part of the expression."""
    if not _reduces_along_source(box) or (count := box.extents[-1]) >= _LEAST_ACCUMULATORS:
        return box
    if count * len(box.reads) > _MAX_UNROLLED_READS or count * len(box.expression) > _MAX_UNROLLED_STEPS:
        return box
    builder, loop = ExpressionBuilder[Access](), len(box.extents) - 1
    balanced_tree(spelled_out(box, loop, builder), lambda *pair: builder.step(COMBINERS[reduce], box.dtype, pair))
    unrolled = without_loop(box, loop)._replace(reads=builder.reads, expression=builder.expression)
    return _without_short_runs(_in_source_order(unrolled), reduce)


def _through_partial_totals(box: Box, buffers: Buffers, rounds: bool) -> tuple[list[Box], Box] | None:
    """Boxes that reduce into new partial totals, and the box that reduces those. None where that would not help."""
    reducing = box.reducing
    terms = math.prod([box.extents[loop] for loop in reducing])
    if terms < _LEAST_SHRINKING:
        return None
    parts, accumulators = [box], _accumulators(box)
    is_large = math.prod(box.extents) >= _WORTH_VECTORS
    if is_large and (width := _width(box, terms)) > 1:
        parts = _split(parts, reducing[-1], width)
    run = _RUN if not rounds else _ROUNDING_RUN if accumulators > 1 else _ROUNDING_COLUMN
    room = run * accumulators
    for position, loop in reversed(list(enumerate(reducing))):
        if parts[0].extents[loop] > 2 * room:
            parts = _split(parts, loop, max(room, 1))
            reducing = [inner + 1 for inner in reducing[position:]]
            break
        room //= parts[0].extents[loop]
    # Totals in the source's order can be updated as vectors.
    source, itemsize = box.reads[main_read(box)].strides[-1], box.read_dtypes[main_read(box)].itemsize
    scattered = box.dest.strides[-1] > box.dtype.itemsize and abs(source) == itemsize
    if parts[0] is box and not (is_large and scattered and box.extents[-1] >= _LEAST_ACCUMULATORS):
        return None
    kept = [loop for loop in range(len(parts[0].extents)) if loop not in reducing]
    outer = with_loops(parts[0], kept)
    totals = buffers.add(dense("totals", outer.extents, box.dtype))
    strides = dict(zip(kept, buffers[totals].strides))
    dest = Access(totals, 0, tuple([strides.get(loop, 0) for loop in range(len(parts[0].extents))]))
    last = Box(
        outer.extents, outer.dest, (Access(totals, 0, buffers[totals].strides),), (Step("read", box.dtype, (0,)),)
    )
    return [part._replace(dest=dest) for part in parts], last


def _width(box: Box, terms: int) -> int:
    """How many copies of a short row of totals, such as a pixel's channels, to keep side by side."""
    loop = box.reducing[-1]
    row = math.prod(box.extents[loop + 1 :])
    source = box.reads[main_read(box)].strides
    if not 1 < row < _SHORT_ROW or box.tables or abs(source[loop]) < abs(source[-1]) * row:  # windows that overlap
        return 1
    most = min(2 * _WIDENED_ROW // row - 1, box.extents[loop], terms // _LEAST_SHRINKING)
    return 1 << most.bit_length() - 1 if most * row >= _LEAST_ACCUMULATORS else 1


def _split(boxes: list[Box], loop: int, size: int) -> list[Box]:
    """One loop as two, with the inner of extent `size`. A remainder is a further box of the same rank."""
    parts = []
    for box in boxes:
        extent = box.extents[loop]
        whole = extent - extent % size
        stretches = [(start, stop) for start, stop in ((0, whole), (whole, extent)) if start < stop]
        parts += [factored(section(box, loop, start, stop), loop, min(size, stop - start)) for start, stop in stretches]
    return parts
