"""Pieces that each write one channel of the same pixels. They become one box, which computes a shared value once."""

from collections.abc import Hashable, Sequence

from restride.graph import Node
from restride.plan.boxes import MAX_LANES
from restride.plan.piece import DEST, Piece
from restride.plan.regions import Read


def distinct_reads(node: Node, pieces: Sequence[Piece]) -> list[Read]:
    """The reads of a node, without those that repeat a sibling's."""
    first: dict[Hashable, Read] = {}
    for piece in pieces:
        pixels = _pixels(piece) if len(pieces) > 1 else piece
        for slot in piece.reads_of(node):
            first.setdefault((pixels, piece.rows[slot][0], _moving(piece, slot)), (piece, slot))
    return list(first.values())


def _moving(piece: Piece, slot: int) -> tuple[tuple[int, int], ...]:
    return tuple([(extent, stride) for extent, stride in zip(piece.extents, piece.rows[slot][1:]) if extent > 1])


def _pixels(piece: Piece) -> Hashable:
    """Equal for siblings. Any other piece stands for itself."""
    loops, itemsize = _moving(piece, DEST), piece.draft.root.dtype.itemsize
    pitch = min([abs(stride) for _, stride in loops], default=0)
    if any(piece.tags) or piece.draft.reduction is not None or not itemsize < pitch <= MAX_LANES * itemsize:
        return piece
    return piece.draft, loops, piece.rows[DEST][0] // pitch
