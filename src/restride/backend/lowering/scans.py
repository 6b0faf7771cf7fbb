"""A box of a scan stage, lowered so that a kernel can carry its totals from one index to the next."""

from typing import NamedTuple

from restride.backend.lowering import lower_term
from restride.plan.model import Box, Step
from restride.plan.scanning import total_step


class LoweredScan(NamedTuple):
    """The expression of `box` ends in the parts of the new total, and then those of the value that it writes.

    `totals` are the positions of the reads that stand for the parts of the total before.
    """

    box: Box
    totals: tuple[int, ...]


def lower_scan(box: Box, totals: int, *, native_half: bool) -> LoweredScan:
    both = Step("interleave", box.dtype, (total_step(box, totals), len(box.expression) - 1))
    box = lower_term(box._replace(expression=(*box.expression, both)), native_half=native_half)
    return LoweredScan(box, tuple([position for position, read in enumerate(box.reads) if read.buffer == totals]))
