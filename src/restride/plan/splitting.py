"""Splitting a piece until a comparison or a division of one of its rows is affine in every part."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence

from restride._support.layout import ceil_div
from restride._support.symbolic import gcd
from restride.plan.piece import DEST, FREE, ORDERED, Piece, Row, UnfusableError, combine

# Rows that are being worked on have negative slots, and splits carry them along. Callers count down from SCRATCH.
_TOTAL = -1
SCRATCH = -2


def quotient(piece: Piece, row: Row, divisor: int) -> Row | None:
    """`row // divisor` if that is affine over the piece, which means that the remainder never carries."""
    if divisor == 1:
        return row
    whole, low = divmod(row[0], divisor)
    high = remainder = low
    result = [whole]
    for extent, coefficient in zip(piece.extents, row[1:]):
        # The first step of each loop decides what the affine function would have to be.
        step = (remainder + coefficient) // divisor
        result.append(step)
        travel = (coefficient - step * divisor) * (extent - 1)
        if travel < 0:
            low += travel
        else:
            high += travel
    return tuple(result) if low >= 0 and high < divisor else None


def divide(piece: Piece, slot: int, divisor: int) -> list[tuple[Piece, Row]]:
    """Parts of the piece, each with the affine quotient of its row at `slot`."""
    whole = quotient(piece, piece.rows[slot], divisor)
    if whole is not None:
        return [(piece, whole)]
    done, pending = [], [piece.coalesced()]
    while pending:
        part = pending.pop()
        whole = quotient(part, part.rows[slot], divisor)
        if whole is not None:
            done.append((part, whole))
        else:
            residues = _residues(part, part.rows[slot], divisor)
            pending += _factor_period(part, residues, divisor) or _cut_at_carry(part, residues, divisor)
    return done


def cut(piece: Piece, slot: int, thresholds: Sequence[int]) -> list[Piece]:
    """Parts of the piece in which the row at `slot` crosses none of the sorted `thresholds`."""
    done, pending = [], [piece]
    while pending:
        part = pending.pop()
        low, high = part.reach(part.rows[slot])
        crossed = bisect_right(thresholds, low)
        if crossed == len(thresholds) or thresholds[crossed] > high:
            done.append(part)
        else:
            pending += reversed(_cut_once(part, part.rows[slot], thresholds[crossed]))
    return done


def restride(piece: Piece, slot: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> list[Piece]:
    """Turn the row at `slot`, a flat index into `shape`, into `offset + sum(coordinate * stride)`.

    Coordinates are differences of quotients, so only a boundary that the strides do not run straight through
    costs a division. The piece may be changed in place.
    """
    terms, divisor, straight = [], 1, 0
    for extent, stride in zip(reversed(shape), reversed(strides)):
        if extent > 1:
            if stride != straight:
                terms.append((divisor, stride - straight))
            divisor, straight = divisor * extent, stride * extent
    piece.rows[_TOTAL] = piece.constant(offset)
    parts = [piece]
    for divisor, weight in terms:
        divided = [pair for part in parts for pair in divide(part, slot, divisor)]
        for part, whole in divided:
            part.rows[_TOTAL] = combine(part.rows[_TOTAL], whole, weight)
        parts = [part for part, _ in divided]
    for part in parts:
        part.rows[slot] = part.rows.pop(_TOTAL)
    return parts


def coordinate(piece: Piece, slot: int, shape: Sequence[int], axis: int, into: int) -> list[Piece]:
    """Put in the row `into` the coordinate on one axis of the flat index at `slot`."""
    piece.rows[into] = piece.rows[slot]
    return restride(piece, into, shape, [int(other == axis) for other in range(len(shape))], 0)


def _residues(piece: Piece, row: Row, divisor: int) -> Row:
    """The row modulo `divisor`, with each coefficient chosen to carry as seldom as possible."""
    start = row[0] % divisor
    residues = [start]
    for extent, coefficient in zip(piece.extents, row[1:]):
        first_step = (start + coefficient) % divisor - start
        other = first_step - divisor if first_step > 0 else first_step + divisor
        nearest = other if abs(other) < abs(first_step) else first_step
        residues.append(first_step if extent == 2 else nearest)
    return tuple(residues)


def _factor_period(piece: Piece, residues: Row, divisor: int) -> list[Piece]:
    """Factor a loop over which the remainder repeats, and peel off what does not fill a period."""
    for loop, (extent, residue) in enumerate(zip(piece.extents, residues[1:])):
        period = divisor // gcd(residue, divisor)
        if period == 1 or extent < 2 * period or piece.tags[loop] != FREE:
            continue
        head = 0
        if divisor % residue == 0:  # then each period can begin exactly at a carry
            head = (ceil_div(divisor - residues[0], residue) if residue > 0 else residues[0] // -residue + 1) % period
        tail = extent - (extent - head) % period
        ends = [piece.restricted(loop, start, stop) for start, stop in ((0, head), (tail, extent)) if start < stop]
        _grow(piece, len(ends))
        return [*ends, piece.restricted(loop, head, tail).factored(loop, period)]
    return []


def _cut_at_carry(piece: Piece, residues: Row, divisor: int) -> list[Piece]:
    low, high = piece.reach(residues)
    first, last = low // divisor + 1, high // divisor
    piece.draft.expect(last - first + 1)
    return _cut_once(piece, residues, (first + last) // 2 * divisor)


def _cut_once(piece: Piece, row: Row, threshold: int) -> list[Piece]:
    """Cut one loop into the indices before the threshold, those after it, and each that straddles it."""
    low, high = piece.reach(row)
    options = []
    for loop, (extent, coefficient) in enumerate(zip(piece.extents, row[1:])):
        if extent == 1 or not coefficient or piece.tags[loop] not in (FREE, ORDERED):
            continue
        travel = coefficient * (extent - 1)
        if coefficient > 0:
            first, stop = ceil_div(threshold - high + travel, coefficient), ceil_div(threshold - low, coefficient)
        else:
            first, stop = (low - travel - threshold) // -coefficient + 1, (high - threshold) // -coefficient + 1
        first, stop = max(first, 0), min(stop, extent)
        # Fewest parts first. On a tie the outer loop is cut, which keeps the destination's runs long.
        rank = (1, -abs(coefficient)) if stop - first == extent else (0, stop - first)
        options.append((rank, -abs(piece.rows[DEST][loop + 1]), loop, first, stop))
    if not options:
        raise UnfusableError("windows at run-time or overlapping positions need one evenly strided array to read")
    *_, loop, first, stop = min(options)
    piece.draft.expect(stop - first - 1)
    straddling = [first + number for number in range(stop - first + 1)]
    edges = [0, *[edge for edge in straddling if 0 < edge < piece.extents[loop]], piece.extents[loop]]
    _grow(piece, len(edges) - 2)
    return [piece.restricted(loop, start, end) for start, end in itertools.pairwise(edges)]


def _grow(piece: Piece, extra: int) -> None:
    piece.draft.expect(extra)
    piece.draft.live += extra
