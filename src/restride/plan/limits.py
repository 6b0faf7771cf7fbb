"""The budgets that keep planning and compiling short. A node that would pass one is stored."""

import math
from collections.abc import Sequence

from restride._support.dtypes import DType
from restride.plan.boxes import MAX_BUFFERS, WIDE_STENCIL, among_borders
from restride.plan.piece import Draft, Piece, Target, TooLongError, UnfusableError

MAX_TERMS = 49
"""A reduction of more terms is a loop."""
_MAX_READS, _MAX_STEPS = 104, 208
_MAX_UNROLLED = 128, 384
_MAX_HOST_STEPS = 512
_MAX_COMPILED_READS = 1024
_VISITS_PER_BOX = 40
_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def is_computable(dtype: DType) -> bool:
    """Whether every backend has arithmetic for a dtype. A plan must add none to elements that some can only move."""
    return dtype.isnative and (dtype.kind in "biu" or dtype.name in _FLOATS)


def count_visit(draft: Draft) -> None:
    draft.visits += draft.live > _VISITS_PER_BOX
    if draft.visits > _VISITS_PER_BOX * draft.allowance:
        raise UnfusableError("a long chain over many boxes would take too long to plan")


def check_length(piece: Piece, on_device: bool) -> None:
    """An expression that spells out a reduction may be longer, since that saves a whole pass."""
    reads, steps = _MAX_UNROLLED if piece.draft.unrolled else (_MAX_READS, _MAX_STEPS)
    steps = steps if on_device else _MAX_HOST_STEPS
    if len(piece.targets) <= reads and len(piece.steps) <= steps:
        return
    # Repeated reads and steps are merged later. On the host, a scalar costs no register and no pointer.
    distinct = {
        (target, piece.rows[slot]) for slot, target in piece.targets.items() if on_device or any(piece.rows[slot][1:])
    }
    if len(distinct) > reads or sum([step.op != "same" for step in piece.steps]) > steps:
        raise TooLongError(f"one expression would pass {reads} reads or {steps} steps")


def check_variety(pieces: Sequence[Piece], reads: int, *, on_device: bool) -> None:
    """Where each of many reads may fall on either side of a join, every combination is an expression to compile.

    On the CPU, thin borders share one kernel.
    """
    combinations = set()
    thin = among_borders([math.prod(piece.extents) for piece in pieces])
    for piece, is_thin in zip(pieces, thin):
        if is_thin and reads >= WIDE_STENCIL and not on_device and piece.draft.reduction is None:
            continue
        first_reader: dict[Target, int] = {}
        combinations.add(tuple([first_reader.setdefault(target, slot) for slot, target in piece.targets.items()]))
    if len(combinations) * reads > _MAX_COMPILED_READS:
        raise TooLongError(f"reading it in place would take {len(combinations)} different expressions")


def check_arrays(pieces: Sequence[Piece]) -> None:
    """A kernel on a device takes a limited number of arguments."""
    if any(len(piece.targets) > MAX_BUFFERS and len(set(piece.targets.values())) > MAX_BUFFERS for piece in pieces):
        raise TooLongError(f"one expression would read more than {MAX_BUFFERS} arrays")
