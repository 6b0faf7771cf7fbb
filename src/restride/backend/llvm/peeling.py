"""Streaming a transposed box into an `out=` that does not begin on a cache line, as NumPy's own arrays never do.

Where each row is a whole number of lines long, all but its two ends is made of whole lines, which the kernel can stream
itself. The end of one row and the start of the next make up one more line, the *seam*.
"""

from typing import NamedTuple

from restride.backend.groups import Group
from restride.backend.llvm.target import LINE
from restride.plan.boxes import canonical, main_read, section
from restride.plan.model import Box

_LEAST_LINES = 3  # in a row; with fewer, the seams are most of the work


class Peeled(NamedTuple):
    body: Box
    seams: Group
    corners: list[Box]


def peeled(box: Box, misalignment: int) -> Peeled | None:
    """None for a box that is aligned already, that has other rows, or that reads in the order in which it writes."""
    element, head = box.dtype.itemsize * box.lanes, -(misalignment + box.dest.offset) % LINE
    if not head or head % element or LINE % element or len(box.extents) < 2 or box.tables:
        return None
    rows, length, inner = *box.extents[-2:], len(box.extents) - 1
    if box.dest.strides[-2:] != (length * element, element) or any(stride % LINE for stride in box.dest.strides[:-1]):
        return None
    steps = [abs(stride) for stride in box.reads[main_read(box)].strides if stride]
    if length * element < _LEAST_LINES * LINE or steps == sorted(steps, reverse=True):
        return None
    start, stop = head // element, length - (LINE - head) // element
    heads, tails = section(box, inner, 0, start), section(box, inner, stop, length)
    joined = [section(tails, inner - 1, 0, rows - 1), section(heads, inner - 1, 1, rows)]
    corners = [section(heads, inner - 1, 0, 1), section(tails, inner - 1, rows - 1, rows)]
    seams = Group(joined, inner, joined[0].dest.offset, LINE)
    return Peeled(section(box, inner, start, stop), seams, [*map(canonical, corners)])
