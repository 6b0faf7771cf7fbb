"""Scan stages: how a piece that reads a scan becomes one, and how its boxes hand their totals on.

The piece goes on to pull the scan's terms, so one pass computes the terms, the totals and whatever reads those. Until
its boxes are finished, it reads a buffer that has the total before each term, with the identity as its `value`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Sequence

from restride._support.layout import dense_strides
from restride._support.symbolic import cells, example
from restride.graph import Node, Scan
from restride.plan.bound import shape_of
from restride.plan.boxes import canonical, join_siblings, without_loop
from restride.plan.buffers import Buffers, dense
from restride.plan.model import LEAVES, Access, Box, Buffer, ScanStage, Stage, Step, WriteStage
from restride.plan.piece import FREE, ORDERED, Piece, Row, combine
from restride.plan.regions import Region
from restride.plan.rules import Context, pull
from restride.plan.splitting import quotient

_MOST_REPEATS = 2  # of the scan, for readers that need the same totals; beyond that, storing them costs less


def can_join(node: Scan, pieces: Sequence[Piece], aliased: Container[int]) -> bool:
    """Whether each piece can compute the totals that it reads. A scan stage cannot write to an `aliased` buffer."""
    for piece in pieces:
        slots, draft = piece.reads_of(node), piece.draft
        is_plain = not any(piece.tags) and draft.reduction is None and draft.buffer not in aliased
        if len(slots) > 1 or not is_plain or _scanned_loops(node, piece, piece.rows[slots[0]]) is None:
            return False
    evaluations = sum([math.prod(map(example, piece.extents)) for piece in pieces])
    return evaluations <= _MOST_REPEATS * math.prod(map(example, shape_of(node)))


def from_start(node: Node, region: Region) -> Region:
    """The part of a node that is computed along with a region of it."""
    if not isinstance(node, Scan):
        return region
    return tuple([cells(0, part.stop) if axis == node.axis else part for axis, part in enumerate(region)])


def _scanned_loops(node: Scan, piece: Piece, row: Row) -> list[int] | None:
    """The loop that takes a read over the start of the axis cell by cell, or none if it reads only the first cell."""
    length, stride = shape_of(node)[node.axis], dense_strides(shape_of(node))[node.axis]
    inner, outer = quotient(piece, row, stride), quotient(piece, row, stride * length)
    if inner is None or outer is None:
        return None
    position = combine(inner, outer, -length)
    loops = [loop for loop, extent in enumerate(piece.extents) if extent > 1 and position[loop + 1]]
    if len(loops) > 1 or piece.reach(position)[0] != 0 or any(abs(row[loop + 1]) != stride for loop in loops):
        return None
    return loops


@pull.register
def _scan(node: Scan, piece: Piece, slot: int, context: Context) -> list[Piece]:
    loops = _scanned_loops(node, piece, piece.rows[slot])
    assert loops is not None, "a scan that its readers cannot join is stored"
    if not loops:
        piece.targets[slot] = node.x
        return [piece]
    (loop,), buffers = loops, context.buffers
    if piece.rows[slot][loop + 1] < 0:
        piece.rows = {at: _reversed(row, loop, piece.extents[loop]) for at, row in piece.rows.items()}
    shape = (piece.extents[loop], *piece.extents[:loop], *piece.extents[loop + 1 :])
    totals = buffers.add(dense("totals", shape, node.dtype)._replace(value=node.identity))
    pitch, *lanes = buffers[totals].strides
    before = piece.new_leaf(totals, (0, *lanes[:loop], pitch, *lanes[loop:]))
    piece.define(slot, node.op, node.dtype, (before, piece.new_leaf(node.x, piece.rows[slot])))
    piece.tags = (*piece.tags[:loop], ORDERED, *piece.tags[loop + 1 :])
    return [piece]


def _reversed(row: Row, loop: int, extent: int) -> Row:
    step = row[loop + 1]
    return (row[0] + step * (extent - 1), *row[1 : loop + 1], -step, *row[loop + 2 :])


def scan_stages(pieces: Sequence[Piece], boxes: Sequence[Box], buffers: Buffers) -> list[Stage]:
    """The stages of a draft of which some pieces scan. `boxes` are those of the pieces."""
    scans: defaultdict[int, list[Box]] = defaultdict(list)
    others = []
    for piece, box in zip(pieces, boxes):
        if ORDERED in piece.tags:
            read = [(access.buffer, buffers[access.buffer]) for access in box.reads]
            (totals,) = [at for at, buffer in read if buffer.role == "totals" and buffer.value is not None]
            scans[totals].append(_scanned_first(box, [tag for tag in piece.tags if tag <= FREE].index(ORDERED)))
        else:
            others.append(box)
    stages = [stage for totals, members in scans.items() for stage in _stages(totals, members, buffers)]
    buffer = boxes[0].dest.buffer
    stages.sort(key=lambda stage: stage.buffer == buffer)  # those that write one buffer must follow one another
    return [*stages, WriteStage(buffer, tuple(join_siblings(others)), partial=True)] if others else stages


def _scanned_first(box: Box, loop: int) -> Box:
    lanes = canonical(without_loop(box, loop))
    accesses = [a.moved(a.offset, (b.strides[loop], *a.strides)) for a, b in zip(lanes.accesses, box.accesses)]
    return box.with_accesses((box.extents[loop], *lanes.extents), accesses)


def _stages(totals: int, boxes: list[Box], buffers: Buffers) -> list[Stage]:
    """Totals are kept only at the cuts between boxes, in one row for each. The first row holds the identity."""
    whole = buffers[totals]
    lanes, pitch, dtype, identity = whole.shape[1:], whole.strides[0], whole.dtype, whole.value
    assert identity is not None

    def start_of(box: Box) -> int:
        return next(read.offset for read in box.reads if read.buffer == totals) // pitch

    boxes = sorted(boxes, key=start_of)
    cuts = [start for start, _ in itertools.groupby(map(start_of, boxes))]
    placed, ends = [], []
    for box in boxes:
        row, stop = cuts.index(start_of(box)), start_of(box) + box.extents[0]
        reads = [_in_row(read, row, pitch, len(cuts)) if read.buffer == totals else read for read in box.reads]
        placed.append(box._replace(reads=tuple(reads)))
        ends.append((cuts.index(stop) - row) * pitch if stop in cuts else 0)
    stage = ScanStage(boxes[0].dest.buffer, tuple(placed), totals, tuple(ends))
    if len(cuts) == 1:
        buffers[totals] = Buffer("constant", (), (), dtype, value=identity)
        return [stage]
    buffers[totals] = dense("totals", (len(cuts), *lanes), dtype)
    first_row, start = Access(totals, 0, (dtype.itemsize,)), Access(buffers.constant(identity), 0, (0,))
    fill = Box((math.prod(lanes),), first_row, (start,), (Step("read", dtype, (0,)),))
    return [WriteStage(totals, (canonical(fill),), partial=True), stage]


def _in_row(read: Access, row: int, pitch: int, rows: int) -> Access:
    if rows == 1:
        return read.moved(0, (0,) * len(read.strides))
    return read.moved(row * pitch + read.offset % pitch, (0, *read.strides[1:]))


def total_step(box: Box, totals: int) -> int:
    """The position of the running total in the expression of a scan stage's box."""
    steps = list(enumerate(box.expression))
    start = next(at for at, (op, _, args) in steps if op == "read" and box.reads[args[0]].buffer == totals)
    return next(at for at, (op, _, args) in steps if op not in LEAVES and args[0] == start)
