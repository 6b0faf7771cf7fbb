"""Boxes that fill the same stretches of the destination, such as a row and its two borders, are walked together."""

import itertools
import math
from typing import NamedTuple

from restride._support.layout import reach
from restride._support.symbolic import cells
from restride.plan.boxes import canonical, factored, section
from restride.plan.model import Box

_MAX_BAND_PARTS = 256
_MAX_BAND_SEARCH = 4 * _MAX_BAND_PARTS  # pairs of a band and a box, which bounds the time to find the parts


class Group(NamedTuple):
    """Boxes whose first `shared` loops are the same. At each index of those they fill one contiguous cell."""

    boxes: list[Box]
    shared: int
    cell_offset: int
    cell_bytes: int


def alone(box: Box) -> Group:
    return Group([box], len(box.extents), box.dest.offset, box.lanes * box.dtype.itemsize)


def group_boxes(boxes: list[Box], max_cell: int, wanted_cell: int, shared: int = 0) -> list[Group]:
    """Group boxes that walk the destination forward, and already have `shared` loops in common.

    No cell is above `max_cell`, and one above `wanted_cell` is divided into rows where it has any.
    """
    groups = []
    for cluster, low, high in _overlapping(boxes, max_cell, shared):
        filled = sum(box.bytes_written for box in cluster) == (high - low) * math.prod(cluster[0].extents[:shared])
        fits = len(cluster) > 1 and filled and high - low <= max_cell and shared
        settled = fits and (high - low <= wanted_cell or len(_overlapping(cluster, 0, shared)) == len(cluster))
        bands = None if settled or len(cluster) == 1 else _bands(cluster, shared, low)
        if bands is not None:
            groups += [group for band in bands for group in group_boxes(band, max_cell, wanted_cell, shared + 1)]
        elif fits:
            groups.append(Group(cluster, shared, low, high - low))
        else:
            groups += [alone(canonical(box)) for box in cluster]
    return groups


def _stretch(box: Box, first_loop: int) -> tuple[int, int]:
    low, high = reach(box.extents[first_loop:], box.dest.strides[first_loop:], box.dest.offset)
    return low, high + box.lanes * box.dtype.itemsize


def _overlapping(boxes: list[Box], max_cell: int, shared: int) -> list[tuple[list[Box], int, int]]:
    """Clusters of boxes whose stretches overlap, or all the boxes if together they still make a small cell."""
    clusters: list[tuple[list[Box], int, int]] = []
    for box in sorted(boxes, key=lambda box: box.dest.offset):
        low, high = _stretch(box, shared)
        if clusters and low < clusters[-1][2]:
            members, low, previous = clusters.pop()
            members.append(box)
            clusters.append((members, low, max(high, previous)))
        else:
            clusters.append(([box], low, high))
    if shared and clusters[-1][2] - clusters[0][1] <= max_cell:
        return [(boxes, clusters[0][1], clusters[-1][2])]
    return clusters


def _bands(boxes: list[Box], loop: int, origin: int) -> list[list[Box]] | None:
    """See the boxes as rows of their largest stride, and cut them into bands of rows that the same boxes fill."""
    pitch = max((box.dest.strides[loop] for box in boxes if len(box.extents) > loop), default=0)
    if not pitch:
        return None
    placed = []
    for box in boxes:
        rows = _as_rows(box, loop, pitch)
        first, within = divmod(box.dest.offset - origin, pitch)
        if rows is None or within + _stretch(rows, loop + 1)[1] - box.dest.offset > pitch:
            return None
        placed.append((rows, cells(first, first + rows.extents[loop])))
    edges = [
        edge for edge, _ in itertools.groupby(sorted(edge for _, rows in placed for edge in (rows.start, rows.stop)))
    ]
    if len(edges) > 2 and len(edges) * len(boxes) > _MAX_BAND_SEARCH:
        return None
    bands = [
        [
            section(box, loop, start - rows.start, stop - rows.start)
            for box, rows in placed
            if rows.start <= start < rows.stop
        ]
        for start, stop in itertools.pairwise(edges)
    ]
    return [band for band in bands if band] if len(edges) == 2 or sum(map(len, bands)) <= _MAX_BAND_PARTS else None


def _as_rows(box: Box, loop: int, pitch: int) -> Box | None:
    """The box with a loop of stride `pitch` at `loop`: one that it has, a factor of one, or one of extent 1."""
    low, high = _stretch(box, loop)
    if len(box.extents) > loop and box.dest.strides[loop] == pitch:
        return box
    if high - low <= pitch:
        strides = [(*a.strides[:loop], pitch * (a is box.dest), *a.strides[loop:]) for a in box.accesses]
        accesses = [access._replace(strides=own) for access, own in zip(box.accesses, strides)]
        return box.with_accesses((*box.extents[:loop], 1, *box.extents[loop:]), accesses)
    inner, rest = divmod(pitch, box.dest.strides[loop]) if len(box.extents) > loop else (1, 1)
    return None if rest or box.extents[loop] % inner else factored(box, loop, inner)
