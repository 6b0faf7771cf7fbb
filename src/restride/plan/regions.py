"""The part of an array that some reads need: the extent of a temporary, or what to fetch from storage."""

import math
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from restride._support.layout import ceil_div, dense_strides
from restride._support.symbolic import cells, example, greatest, least, length_of, unguarded
from restride.graph import Node
from restride.plan.bound import shape_of
from restride.plan.piece import DEST, FREE, PINNED, Piece, Row, UnfusableError, combine, shifted
from restride.plan.splitting import divide, quotient, restride

Region: TypeAlias = tuple[range, ...]
Read: TypeAlias = tuple[Piece, int]

_CLUSTERS_TRIED = 16

# Each further fetch must save more cells than the one before, so that a sparse read takes few of them.
_FREE_FETCHES = 4
_CELLS_PER_FETCH = 16
_MOST_FETCHES = 20_000


def hull(shape: Sequence[int], reads: Sequence[Read]) -> Region:
    """One dense region that holds every read."""
    axes = zip(*[_bounds(shape, piece, piece.rows[slot]) for piece, slot in reads])
    return tuple(cells(least(*[low for low, _ in axis]), greatest(*[high for _, high in axis]) + 1) for axis in axes)


def tightened(source: Node, pieces: list[Piece]) -> list[Piece]:
    """The pieces, cut where the box around a read of `source` holds mostly cells that it skips."""
    done: list[Piece] = []
    pending, extra = deque(pieces), 0
    while pending:
        piece = pending.popleft()
        slots = [] if PINNED in piece.tags else [slot for slot, target in piece.targets.items() if target is source]
        parts = next(filter(None, (_tighter_parts(shape_of(source), piece, slot, extra) for slot in slots)), None)
        if parts is None:
            done.append(piece)
        else:
            extra += len(parts) - 1
            pending += parts
    return done


def _tighter_parts(shape: Sequence[int], piece: Piece, slot: int, extra: int) -> list[Piece] | None:
    """Parts that fetch much less between them, given that `extra` fetches have been added already."""

    def fetched(part: Piece) -> int:
        return _size(_footprint(shape, part, part.rows[slot]))

    def price(parts: int) -> int:
        before, after = (max(count - _FREE_FETCHES, 0) for count in (extra, extra + parts - 1))
        return _CELLS_PER_FETCH * (after**2 - before**2)

    row = piece.rows[slot]
    worthwhile = fetched(piece) * 3 // 4
    moving = [loop for loop, extent in enumerate(piece.extents) if extent > 1 and row[loop + 1]]
    if worthwhile < math.prod(piece.extents[loop] for loop in moving):
        return None
    carrying = next((stride for stride in dense_strides(shape) if quotient(piece, row, stride) is None), None)
    if carrying is not None:  # the read runs over the end of an axis, and so takes all of that axis
        live = piece.draft.live
        try:
            parts = [part for part, _ in divide(piece.copy(), slot, carrying)]
        except UnfusableError:
            parts = []
        piece.draft.live = live
        if parts and sum(map(fetched, parts)) + price(len(parts)) <= worthwhile:
            return parts
    options = []
    for loop in moving:
        extent = piece.extents[loop]
        for length in (1, ceil_div(extent, 2)) if piece.tags[loop] == FREE else ():
            count = ceil_div(extent, length)
            if extra + count <= _MOST_FETCHES:
                options.append((count * fetched(piece.restricted(loop, 0, length)) + price(count), loop, length))
    if not options or min(options)[0] > worthwhile:
        return None
    _, loop, length = min(options)
    extent = piece.extents[loop]
    return [piece.restricted(loop, start, min(start + length, extent)) for start in range(0, extent, length)]


def clusters(shape: Sequence[int], reads: Sequence[Read]) -> list[tuple[Region, list[Read]]]:
    """Regions that hold every read between them. Reads share one where that fetches little more."""
    found: list[tuple[Region, int, list[Read]]] = []
    footprints = [(_footprint(shape, piece, piece.rows[slot]), (piece, slot)) for piece, slot in reads]
    footprints.sort(key=lambda item: (-_size(item[0]), [axis.start for axis in item[0]]))
    for region, read in footprints:
        recent = range(len(found))
        for position in {*recent[:_CLUSTERS_TRIED], *recent[-_CLUSTERS_TRIED:]}:
            other, needed, members = found[position]
            joint = tuple(map(_joined, region, other))
            needed = min(needed + _size(region), _size(joint))
            if _size(joint) <= needed * 1.25:
                members.append(read)
                found[position] = joint, needed, members
                break
        else:
            found.append((region, _size(region), [read]))
    return [(region if _all_exact(shape, members) else hull(shape, members), members) for region, _, members in found]


def strides_for(shape: Sequence[int], region: Region, reads: Sequence[Read], itemsize: int) -> tuple[int, ...]:
    """Those of a copy of a region, whose axes lie in the order in which its largest reader writes."""
    extents = [*map(length_of, region)]
    piece, slot = max(reads, key=lambda read: math.prod(map(example, read[0].extents)))
    with unguarded():
        rows, dest = _coordinates(shape, piece, piece.rows[slot]), piece.rows[DEST]
        pitches = [
            max([abs(example(d)) for step, d in zip(row[1:], dest[1:]) if step], default=0) for row in rows or ()
        ]
        long = [axis for axis, extent in enumerate(extents) if extent > 1]
    order = sorted(long, key=lambda axis: -pitches[axis]) if rows and all(pitches[axis] for axis in long) else long
    if order == long or not _all_exact(shape, reads):
        return dense_strides(extents, itemsize)
    order = [axis for axis in range(len(extents)) if axis not in long] + order  # in a recipe they may be longer
    strides = dict(zip(order, dense_strides([extents[axis] for axis in order], itemsize)))
    return tuple([strides[axis] for axis in range(len(extents))])


def point_into(piece: Piece, slot: int, shape: Sequence[int], region: Region, strides: Sequence[int]) -> None:
    """Turn a flat index into `shape` into a byte offset into a copy of a region that holds it."""
    if all(axis.step == 1 for axis in region) and strides == dense_strides(
        [*map(length_of, region)], strides[-1] if strides else 0
    ):
        # An axis is narrowed only where its boundary never carries, so this does not split.
        (part,) = restride(piece, slot, shape, strides, -sum(a.start * s for a, s in zip(region, strides)))
        assert part is piece
        return
    total = piece.constant(0)
    for row, axis, stride in zip(_coordinates(shape, piece, piece.rows[slot]) or (), region, strides, strict=True):
        total = combine(total, tuple([value // axis.step for value in shifted(row, -axis.start)]), stride)
    piece.rows[slot] = total


def _footprint(shape: Sequence[int], piece: Piece, row: Row) -> Region:
    exact = _coordinates(shape, piece, row)
    if exact is None:
        return tuple(range(low, high + 1) for low, high in _bounds(shape, piece, row))
    steps = [math.gcd(*[c for c, n in zip(axis[1:], piece.extents) if n > 1]) or 1 for axis in exact]
    return tuple(range(low, high + 1, step) for (low, high), step in zip(map(piece.reach, exact), steps))


def _bounds(shape: Sequence[int], piece: Piece, row: Row) -> list[tuple[int, int]]:
    """The first and the last cell that a read may touch on each axis."""
    exact = _coordinates(shape, piece, row)
    if exact is not None:
        return list(map(piece.reach, exact))
    bounds = []
    for extent, stride in zip(shape, dense_strides(shape)):
        outer = quotient(piece, row, extent * stride)
        low, high = (0, extent * stride - 1) if outer is None else piece.reach(combine(row, outer, -extent * stride))
        bounds.append((low // stride, high // stride))
    return bounds


def _coordinates(shape: Sequence[int], piece: Piece, row: Row) -> list[Row] | None:
    rows = []
    for stride in dense_strides(shape):
        whole = quotient(piece, row, stride)
        if whole is None:
            return None
        rows.append(whole)
        row = combine(row, whole, -stride)
    return rows


def _all_exact(shape: Sequence[int], reads: Sequence[Read]) -> bool:
    """Only reads with affine coordinates can follow a region that skips elements."""
    return all(_coordinates(shape, piece, piece.rows[slot]) is not None for piece, slot in reads)


def _joined(a: range, b: range) -> range:
    step = math.gcd(a.start - b.start, *[axis.step for axis in (a, b) if len(axis) > 1]) or 1
    return range(min(a.start, b.start), max(a[-1], b[-1]) + 1, step)


def _size(region: Region) -> int:
    return math.prod(map(len, region))
