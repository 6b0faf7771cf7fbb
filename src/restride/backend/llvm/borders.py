"""One kernel for all the borders of a wide stencil.

Near an edge, some reads of a padded array coincide or are constants, so each border has an expression of its own.
Written out with a read for every use, those expressions are the same again. Borders hold few cells, so it does not
matter that their one kernel takes a cell at a time.
"""

import math
from collections.abc import Sequence

from restride.backend.llvm.tiles import Tile, thin_tile
from restride.plan.boxes import WIDE_STENCIL, among_borders
from restride.plan.model import Access, Box, Step

_LONGEST = 400  # steps


def with_borders_apart(boxes: list[Box]) -> tuple[list[Box], list[Box]]:
    """The boxes that are worth kernels of their own, and the others, written out."""
    if len(boxes) <= 3 or max(len(box.reads) for box in boxes) < WIDE_STENCIL:
        return boxes, []
    thin = among_borders([math.prod(box.extents) for box in boxes])
    written_out = [_written_out(box) if is_thin else None for box, is_thin in zip(boxes, thin)]
    return [box for box, other in zip(boxes, written_out) if other is None], [*filter(None, written_out)]


def border_tile(box: Box, vector_bytes: int) -> Tile:
    tile = thin_tile(box, vector_bytes)
    return tile._replace(kernel=tile.kernel._replace(bases=tuple(range(len(box.accesses)))))


def _written_out(box: Box) -> Box | None:
    """The expression as a tree. None if that is too long, or if it does more than read and compute."""
    lengths: list[int] = []
    for op, _, args in box.expression:
        if op in ("address", "same"):
            return None
        lengths.append(1 if op == "read" else 1 + sum([lengths[arg] for arg in args]))
    if lengths[-1] > _LONGEST:
        return None
    steps: list[Step] = []
    reads: list[Access] = []

    def written(position: int) -> int:
        op, dtype, args = box.expression[position]
        if op == "read":
            reads.append(box.reads[args[0]])
        operands: Sequence[int] = [len(reads) - 1] if op == "read" else [*map(written, args)]
        steps.append(Step(op, dtype, tuple(operands)))
        return len(steps) - 1

    written(len(box.expression) - 1)
    return box._replace(reads=tuple(reads), expression=tuple(steps))
