"""Finished boxes: made from pieces, put in canonical form, and joined with their siblings."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from restride._support.layout import reach
from restride.plan.model import Access, Box, Buffer, Expression, Step
from restride.plan.piece import DEST, RESULT, Piece

MAX_LANES = 8


class ExpressionBuilder:
    """Builds an expression in which equal reads and equal steps appear once."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}
        self._reads: dict[tuple[Access, Any], int] = {}

    def read(self, access: Access, dtype: Any) -> int:
        return self.step("read", dtype, (self._reads.setdefault((access, dtype), len(self._reads)),))

    def step(self, op: str, dtype: Any, args: Sequence[int]) -> int:
        return self._steps.setdefault(Step(op, dtype, tuple(args)), len(self._steps))

    def replay(self, expression: Expression, reads: Sequence[Access]) -> int:
        values: list[int] = []
        for op, dtype, args in expression:
            made = self.read(reads[args[0]], dtype) if op == "read" else self.step(op, dtype, [values[a] for a in args])
            values.append(made)
        return values[-1]

    @property
    def reads(self) -> tuple[Access, ...]:
        return tuple([access for access, _ in self._reads])

    @property
    def expression(self) -> Expression:
        return tuple(self._steps)


def box_of(piece: Piece, buffers: Sequence[Buffer]) -> Box:
    """The box of a piece whose leaves have all reached buffers."""
    loops = [loop for loop, tag in enumerate(piece.tags) if tag <= 0]
    looked_up = [loop for loop, tag in enumerate(piece.tags) if tag > 0 and piece.extents[loop] > 1]

    def access(slot: int, buffer: int) -> Access:
        offset, *steps = piece.rows[slot]
        lookups = tuple([(position, steps[loop]) for position, loop in enumerate(looked_up) if steps[loop]])
        return Access(buffer, offset, tuple([steps[loop] * (piece.extents[loop] > 1) for loop in loops]), lookups)

    builder, definitions = ExpressionBuilder(), {step[0]: step[1:] for step in piece.steps}
    values: dict[int, int] = {}
    pending = [RESULT]
    while pending:
        slot = pending[-1]
        if slot in piece.targets:
            values[slot] = builder.read(access(slot, piece.targets[slot]), buffers[piece.targets[slot]].dtype)
        else:
            op, dtype, args = definitions[slot]
            missing = [arg for arg in reversed(args) if arg not in values]
            if missing:
                pending += missing
                continue
            values[slot] = values[args[0]] if op == "same" else builder.step(op, dtype, [values[arg] for arg in args])
        pending.pop()
    return Box(
        tuple([piece.extents[loop] for loop in loops]),
        access(DEST, piece.draft.buffer),
        builder.reads,
        builder.expression,
        tuple([access(piece.tags[loop], piece.targets[piece.tags[loop]]) for loop in looked_up]),
        tuple([piece.extents[loop] - 1 for loop in looked_up]),
    )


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
            Access(access.buffer, offset, tuple([strides[position] for strides, _ in joined]), access.lookups)
            for position, (access, offset) in enumerate(zip(accesses, offsets))
        ],
    )


def main_read(box: Box) -> int:
    """The read that touches the most memory."""
    if len(box.reads) == 1:
        return 0
    sizes = [
        dtype.itemsize * math.prod([extent for extent, stride in zip(box.extents, read.strides) if stride])
        for read, dtype in zip(box.reads, box.read_dtypes)
    ]
    return sizes.index(max(sizes))


def section(box: Box, loop: int, start: int, stop: int) -> Box:
    """Only the indices from `start` to `stop` of one loop."""
    moved = [
        Access(b, offset + start * strides[loop], strides, lookups) for b, offset, strides, lookups in box.accesses
    ]
    return box.with_accesses((*box.extents[:loop], stop - start, *box.extents[loop + 1 :]), moved)


def factored(box: Box, loop: int, inner: int) -> Box:
    """One loop as two, of which the second has extent `inner`."""
    extents = (*box.extents[:loop], box.extents[loop] // inner, inner, *box.extents[loop + 1 :])
    accesses = [
        a._replace(strides=(*a.strides[:loop], a.strides[loop] * inner, *a.strides[loop:])) for a in box.accesses
    ]
    return box.with_accesses(extents, accesses)


def without_loop(box: Box, loop: int) -> Box:
    """The first index of one loop."""
    kept = [Access(b, offset, s[:loop] + s[loop + 1 :], lookups) for b, offset, s, lookups in box.accesses]
    return box.with_accesses(box.extents[:loop] + box.extents[loop + 1 :], kept)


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


def _families(keyed: Iterable[tuple[Any, Box]]) -> dict[Any, list[Box]]:
    families: dict[Any, list[Box]] = {}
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
    if len(turn) == 1:
        return turn
    common = min(box.extents[loop] for box in turn)
    builder, values = ExpressionBuilder(), []
    for box in turn:
        for lane in range(_run(box)):
            single = without_loop(section(box, loop + 1, lane, lane + 1), loop + 1) if _run(box) > 1 else box
            values.append(builder.replay(single.expression, single.reads))
    builder.step("interleave", turn[0].dtype, values)
    dest = turn[0].dest._replace(strides=turn[0].dest.strides[: loop + 1])
    joint = Box((*turn[0].extents[:loop], common), dest, builder.reads, builder.expression)
    rests = [section(box, loop, common, box.extents[loop]) for box in turn if box.extents[loop] > common]
    return [joint, *rests]
