"""Boxes that fill the same stretches of the destination, such as a row and its two borders, are walked together."""

from typing import NamedTuple

from restride._support.layout import reach
from restride.plan.boxes import factored
from restride.plan.model import Box


class Group(NamedTuple):
    """Boxes whose first `shared` loops are the same. At each index of those they fill one contiguous cell."""

    boxes: list[Box]
    shared: int
    cell_offset: int
    cell_bytes: int


def alone(box: Box) -> Group:
    return Group([box], len(box.extents), box.dest.offset, box.lanes * box.dtype.itemsize)


def group_boxes(boxes: list[Box], max_cell: int, shared: int = 0) -> list[Group]:
    """Group canonical boxes that already have `shared` loops in common."""
    groups = []
    for cluster, low, high in _overlapping(boxes, max_cell, shared):
        repeats = cluster[0].bytes_written // _bytes_within(cluster[0], shared)
        filled = sum(box.bytes_written for box in cluster) == (high - low) * repeats
        if len(cluster) == 1:
            groups.append(alone(cluster[0]))
        elif filled and high - low <= max_cell and shared:
            groups.append(Group(cluster, shared, low, high - low))
        else:
            deeper = _sharing_next_loop(cluster, shared)
            groups += map(alone, cluster) if deeper is None else group_boxes(deeper, max_cell, shared + 1)
    return groups


def _overlapping(boxes: list[Box], max_cell: int, shared: int) -> list[tuple[list[Box], int, int]]:
    """Clusters of boxes whose stretches overlap, or adjoin while together they still make a small cell."""
    clusters: list[tuple[list[Box], int, int]] = []
    for box in sorted(boxes, key=lambda box: box.dest.offset):
        low, high = reach(box.extents[shared:], box.dest.strides[shared:], box.dest.offset)
        high += box.lanes * box.dtype.itemsize
        if clusters and low < clusters[-1][2]:
            members, low, previous = clusters.pop()
            members.append(box)
            clusters.append((members, low, max(high, previous)))
        else:
            clusters.append(([box], low, high))
    if shared and clusters[-1][2] - clusters[0][1] <= max_cell:
        return [(boxes, clusters[0][1], clusters[-1][2])]
    return clusters


def _bytes_within(box: Box, shared: int) -> int:
    size = box.bytes_written
    for extent in box.extents[:shared]:
        size //= extent
    return size


def _sharing_next_loop(boxes: list[Box], loop: int) -> list[Box] | None:
    """The boxes with one more loop in common, factored out of a longer one where needed."""
    if any(len(box.extents) == loop for box in boxes):
        return None
    stride, extent = max((box.dest.strides[loop], box.extents[loop]) for box in boxes)
    result = []
    for box in boxes:
        inner, rest = divmod(stride, box.dest.strides[loop])
        if rest or box.extents[loop] != extent * inner:
            return None
        result.append(box if inner == 1 else factored(box, loop, inner))
    return result
