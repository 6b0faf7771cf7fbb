"""Finished boxes: their expressions, their canonical form, and the joining of siblings."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from restride._support.dtypes import DType
from restride._support.layout import reach
from restride._support.reductions import COMBINERS
from restride._support.symbolic import example
from restride.plan.model import (
    LEAVES,
    Access,
    Box,
    Expression,
    GroupStage,
    ResampleStage,
    ScanStage,
    Stage,
    Step,
    WriteStage,
)

MAX_LANES = 8
_MAX_LANES_STEPS = 512
MAX_BUFFERS = 60
"""The arrays that one box may use on a device. OpenCL promises room for the arguments of only 63."""

WIDE_STENCIL = 32
"""With so many reads, a stage's borders share one kernel on the CPU."""
_FAR_STEP = 64  # bytes
_BORDER_SHARE, _FEW_CELLS = 4, 1 << 12

Read = TypeVar("Read", bound=Hashable)
Key = TypeVar("Key", bound=Hashable)


class ExpressionBuilder(Generic[Read]):
    """Builds an expression in which equal reads and equal steps appear once."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}
        self._reads: dict[tuple[Read, DType, str], int] = {}

    def read(self, access: Read, dtype: DType, op: str = "read") -> int:
        """A leaf: the element at `access`, or with the op `address` its place."""
        return self.step(op, dtype, (self._reads.setdefault((access, dtype, op), len(self._reads)),))

    def step(self, op: str, dtype: DType, args: Sequence[int]) -> int:
        return self._steps.setdefault(Step(op, dtype, tuple(args)), len(self._steps))

    def replay(self, expression: Expression, reads: Sequence[Read]) -> int:
        values: list[int] = []
        for op, dtype, args in expression:
            if op in LEAVES:
                values.append(self.read(reads[args[0]], dtype, op))
            else:
                values.append(self.step(op, dtype, [values[arg] for arg in args]))
        return values[-1]

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple([access for access, _, _ in self._reads])

    @property
    def expression(self) -> Expression:
        return tuple(self._steps)


def balanced_tree(values: Sequence[int], combine: Callable[[int, int], int]) -> int:
    """Neighbours combined in pairs until one value is left, which rounds less than a running total."""
    while len(values) > 1:
        values = [*map(combine, values[::2], values[1::2]), *values[len(values) // 2 * 2 :]]
    return values[0]


def spelled_out(box: Box, loop: int, builder: ExpressionBuilder[Access]) -> list[int]:
    """The box's value at each index of one loop, as steps of a box without that loop. No table may move on it."""
    singles = [without_loop(section(box, loop, index, index + 1), loop) for index in range(box.extents[loop])]
    return [builder.replay(single.expression, single.reads) for single in singles]


def combining(box: Box, reduce: str) -> Box:
    """The box with the reduction in its expression, whose last read is then the destination itself."""
    if reduce == "last":
        return box
    term = len(box.expression) - 1
    steps = Step("read", box.dtype, (len(box.reads),)), Step(COMBINERS[reduce], box.dtype, (term + 1, term))
    return box._replace(reads=(*box.reads, box.dest), expression=box.expression + steps)


def complete_boxes(stage: Stage) -> Sequence[Box]:
    """A stage's boxes, with all of its arithmetic in their expressions."""
    if isinstance(stage, GroupStage):
        return [box for member in stage.members for box in complete_boxes(member)]
    if isinstance(stage, WriteStage | ResampleStage | ScanStage):
        return stage.boxes
    return [combining(box, stage.reduce) for box in stage.boxes]


def canonical(box: Box, *, joins: bool = True) -> Box:
    """The same box with the fewest loops, which walk the destination forward from its outermost stride."""
    accesses = box.accesses
    offsets = [access.offset for access in accesses]
    loops = []
    for extent, *strides in zip(box.extents, *[access.strides for access in accesses]):
        if extent > 1:
            if strides[0] < 0:
                offsets = [offset + stride * (extent - 1) for offset, stride in zip(offsets, strides)]
                strides = [-stride for stride in strides]
            loops.append((strides, extent))
    loops.sort(reverse=True)
    joined: list[tuple[list[int], int]] = []
    for strides, extent in loops:
        if joins and joined and joined[-1][0] == [stride * extent for stride in strides]:
            extent *= joined.pop()[1]
        joined.append((strides, extent))
    return box.with_accesses(
        tuple([extent for _, extent in joined]),
        [
            access.moved(offset, tuple([strides[position] for strides, _ in joined]))
            for position, (access, offset) in enumerate(zip(accesses, offsets))
        ],
    )


def among_borders(sizes: Sequence[int]) -> list[bool]:
    """For each box's number of cells: whether it is one of the smallest, which together hold a minor share."""
    sizes, found = [*map(example, sizes)], [False] * len(sizes)
    room = max(sum(sizes) // _BORDER_SHARE, _FEW_CELLS)
    for position in sorted(range(len(sizes)), key=sizes.__getitem__)[:-1]:
        room -= sizes[position]
        found[position] = room >= 0
    return found


def main_read(box: Box) -> int:
    """The read that touches the most memory."""
    if len(box.reads) == 1:
        return 0
    sizes = _read_sizes(box)
    return sizes.index(max(sizes))


def hardest_read(box: Box) -> int:
    """Of the reads of a canonical box that touch the most memory, one that is transposed, if there is one."""
    main = main_read(box)
    if len(box.reads) == 1 or len(box.extents) < 2:
        return main
    sizes = [*map(example, _read_sizes(box))]
    steps = [abs(example(read.strides[-1])) * (size == sizes[main]) for read, size in zip(box.reads, sizes)]
    return steps.index(max(steps)) if steps[main] < _FAR_STEP <= max(steps) else main


def _read_sizes(box: Box) -> list[int]:
    sizes = [
        dtype.itemsize * math.prod([extent for extent, stride in zip(box.extents, read.strides) if stride])
        for read, dtype in zip(box.reads, box.read_dtypes)
    ]
    for step in box.expression:
        if step.op == "address":
            sizes[step.args[0]] = -1
    return sizes


def section(box: Box, loop: int, start: int, stop: int) -> Box:
    """Only the indices from `start` to `stop` of one loop."""
    moved = [access.moved(access.offset + start * access.strides[loop], access.strides) for access in box.accesses]
    return box.with_accesses((*box.extents[:loop], stop - start, *box.extents[loop + 1 :]), moved)


def factored(box: Box, loop: int, inner: int) -> Box:
    """One loop as two, of which the second has extent `inner`."""
    extents = (*box.extents[:loop], box.extents[loop] // inner, inner, *box.extents[loop + 1 :])
    accesses = [
        a._replace(strides=(*a.strides[:loop], a.strides[loop] * inner, *a.strides[loop:])) for a in box.accesses
    ]
    return box.with_accesses(extents, accesses)


def with_a_loop_for_each_axis(box: Box, position: int, pitches: Sequence[int]) -> Box:
    """The box with those loops factored that run through several axes of the buffer of one of its accesses.

    `pitches` are that buffer's strides, from the longest.
    """
    for pitch in pitches:
        for loop in reversed(range(len(box.extents))):
            stride = abs(box.accesses[position].strides[loop])
            inner, rest = divmod(pitch, stride or 1)
            if stride and not rest and 1 < inner < box.extents[loop] and box.extents[loop] % inner == 0:
                box = factored(box, loop, inner)
    return box


def without_loop(box: Box, loop: int) -> Box:
    """The first index of one loop."""
    kept = [a.moved(a.offset, a.strides[:loop] + a.strides[loop + 1 :]) for a in box.accesses]
    return box.with_accesses(box.extents[:loop] + box.extents[loop + 1 :], kept)


def with_loops(box: Box, loops: Sequence[int]) -> Box:
    """These loops in this order, at the first index of the others."""
    accesses = [a.moved(a.offset, tuple([a.strides[loop] for loop in loops])) for a in box.accesses]
    return box.with_accesses(tuple([box.extents[loop] for loop in loops]), accesses)


def reversed_loop(box: Box, loop: int) -> Box:
    """One loop run from its end."""
    last = section(box, loop, box.extents[loop] - 1, box.extents[loop])
    accesses = [a.moved(a.offset, (*a.strides[:loop], -a.strides[loop], *a.strides[loop + 1 :])) for a in last.accesses]
    return box.with_accesses(box.extents, accesses)


def sharing_lanes(box: Box) -> Box:
    """A canonical box with its short innermost loop spelled out, so that what the channels share is computed once."""
    loop = len(box.extents) - 1
    if loop < 1 or box.lanes > 1 or not 1 < _run(box) <= MAX_LANES or any(t.strides[loop] for t in box.tables):
        return box
    builder = ExpressionBuilder[Access]()
    builder.step("interleave", box.dtype, spelled_out(box, loop, builder))
    joint = without_loop(box, loop)._replace(reads=builder.reads, expression=builder.expression)
    return joint if len(joint.expression) <= _MAX_LANES_STEPS else box


def join_siblings(boxes: list[Box]) -> list[Box]:
    """Canonical boxes, of which those that share cache lines are joined, so that each line is visited once."""
    if len(boxes) > 1:  # siblings have the same loops only until each box's own are joined
        boxes = _interleave([canonical(box, joins=False) for box in boxes])
    boxes = [canonical(box) for box in boxes]
    while len(boxes) > 1:
        before, boxes = len(boxes), _stack(boxes)
        if len(boxes) == before:
            break
    return sorted(boxes, key=lambda box: box.dest.offset)


def _families(keyed: Iterable[tuple[Key, Box]]) -> dict[Key, list[Box]]:
    families: dict[Key, list[Box]] = {}
    for key, box in sorted(keyed, key=lambda item: item[1].dest.offset):
        families.setdefault(key, []).append(box)
    return families


def _stack(boxes: list[Box]) -> list[Box]:
    """Equal boxes that read between one another's elements, at equal distances, become one with a further loop.

    Thin borders stay apart: they gain nothing, and are best walked beside the rows that they belong to.
    """
    result, total = [], sum(box.bytes_written for box in boxes)
    shapes = ((box.extents, box.expression, box.limits, *[a._replace(offset=0) for a in box.accesses]) for box in boxes)
    for family in _families(zip(shapes, boxes)).values():
        if 2 * len(family) * family[0].bytes_written < total:
            result += family
            continue
        position = 0
        while position < len(family):
            first, count = family[position], 1
            steps = _distance(first, family[min(position + 1, len(family) - 1)])
            spans = [reach(first.extents, read.strides) for read in first.reads]
            if any(0 < abs(step) < high - low for step, (low, high) in zip(steps[1:], spans)):
                while position + count < len(family) and steps == _distance(*family[position + count - 1 :][:2]):
                    count += 1
                grown = [a._replace(strides=(step, *a.strides)) for a, step in zip(first.accesses, steps)]
                first = canonical(first.with_accesses((count, *first.extents), grown))
            result.append(first)
            position += count
    return result


def _distance(a: Box, b: Box) -> list[int]:
    return [second.offset - first.offset for first, second in zip(a.accesses, b.accesses)]


def _interleave(boxes: list[Box]) -> list[Box]:
    """Boxes that take turns along the destination become one, which writes whole runs."""
    itemsize = boxes[0].dtype.itemsize
    result, keyed = [], []
    for box in boxes:
        rank = len(box.extents) - (_run(box) > 1)
        if (
            rank
            and not box.tables
            and box.dest.strides[rank - 1] in range(2 * itemsize, MAX_LANES * itemsize + 1, itemsize or 1)
        ):
            keyed.append(((box.extents[: rank - 1], box.dest.strides[:rank]), box))
        else:
            result.append(box)
    for (outer, strides), family in _families(keyed).items():
        turn: list[Box] = []
        for box in family:
            if turn and box.dest.offset != turn[-1].dest.offset + _run(turn[-1]) * itemsize:
                result, turn = result + turn, []
            turn.append(box)
            if sum(map(_run, turn)) * itemsize == strides[-1]:
                result += _interleaved(turn, len(outer))
                turn = []
        result += turn
    return result


def _run(box: Box) -> int:
    return box.extents[-1] if box.extents and box.dest.strides[-1] == box.dtype.itemsize else 1


def _interleaved(turn: list[Box], loop: int) -> list[Box]:
    if len(turn) == 1 or len({read.buffer for box in turn for read in box.reads}) > MAX_BUFFERS:
        return turn
    common = min(box.extents[loop] for box in turn)
    builder, values = ExpressionBuilder[Access](), []
    for box in turn:
        for lane in range(_run(box)):
            single = without_loop(section(box, loop + 1, lane, lane + 1), loop + 1) if _run(box) > 1 else box
            values.append(builder.replay(single.expression, single.reads))
    builder.step("interleave", turn[0].dtype, values)
    dest = turn[0].dest._replace(strides=turn[0].dest.strides[: loop + 1])
    joint = Box((*turn[0].extents[:loop], common), dest, builder.reads, builder.expression)
    rests = [section(box, loop, common, box.extents[loop]) for box in turn if box.extents[loop] > common]
    return [joint, *rests]
