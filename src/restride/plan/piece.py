"""Pieces, which are unfinished boxes, and the ways to change their loops without changing what they compute."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from restride._support.dtypes import DType
from restride._support.layout import reach
from restride.graph import Node, Reduce
from restride.plan.merging import Merging
from restride.plan.resampling import Resampling

Row: TypeAlias = tuple[int, ...]
"""An affine function of a piece's loops: a constant, then one coefficient for each loop."""
Target: TypeAlias = Node | int
"""What a slot reads: a node that is still to be pulled, or the position of a buffer."""

DEST, RESULT = 0, 1
"""The slots of the destination's address, and of the value that is written there."""
FREE, PINNED = 0, -1
"""Tags of loops: one that may be split, and one of an accumulate or a resample stage, which may not."""
ORDERED = -2
"""The tag of a loop along which a piece scans. It may be cut, but not factored or joined."""

BOX_BUDGET = 400


class UnfusableError(Exception):
    """A node cannot be pulled into the boxes that read it. The message completes "because ..."."""


class TooLongError(UnfusableError):
    """Pulling the node would make more code than is worth compiling."""


class Definition(NamedTuple):
    """A slot's value, as `op` of other slots. The op `same` repeats its one argument, and has no dtype."""

    slot: int
    op: str
    dtype: DType | None
    args: tuple[int, ...]


class Draft:
    """An unfinished stage: the buffer that it writes, its finished pieces, and what is left of its budget of boxes.

    It becomes an accumulate stage if it has `merging`, reduce stages if it has `reduction`, a resample stage if it has
    `resampling`, and else a write stage.
    """

    __slots__ = (
        "allowance",
        "buffer",
        "finished",
        "live",
        "merging",
        "reduction",
        "resampling",
        "root",
        "shares_lanes",
        "unrolled",
        "visits",
    )

    def __init__(self, buffer: int, root: Node) -> None:
        self.buffer, self.root = buffer, root
        self.merging: Merging | None = None
        self.reduction: Reduce | None = None
        self.resampling: Resampling | None = None
        self.finished: list[Piece] = []
        self.allowance = BOX_BUDGET
        self.live = 1
        self.visits = 0
        self.unrolled: set[Node] = set()
        """The reductions whose terms are spelled out in its expressions."""
        self.shares_lanes = False
        """Whether a pixel's channels have costly work in common."""

    def expect(self, extra: int) -> None:
        """Raise unless there is room for `extra` more pieces."""
        if self.live + extra > self.allowance:
            raise UnfusableError(f"reading it in place would take more than {BOX_BUDGET} boxes")


class Piece:
    """Loops, and an expression whose leaves are pulled through the graph until they reach buffers.

    Values live in numbered slots. `steps` define slots from other slots. Every other slot is a leaf, with a target
    and a row. The row is a flat C-order index if the target is a node, and a byte offset if it is a buffer.

    A loop's tag is FREE, PINNED, or the slot that holds a run-time position. A loop of the last kind is never run.
    It ranges over every value that the position might have, so what the planner proves over the loop is true at run
    time. Only free loops may be split.
    """

    __slots__ = ("draft", "extents", "next_slot", "rows", "steps", "tags", "targets")

    def __init__(
        self,
        draft: Draft,
        extents: tuple[int, ...],
        tags: tuple[int, ...],
        rows: dict[int, Row],
        targets: dict[int, Target],
        steps: tuple[Definition, ...] = (),
        next_slot: int = RESULT + 1,
    ) -> None:
        self.draft, self.extents, self.tags = draft, extents, tags
        self.rows, self.targets, self.steps, self.next_slot = rows, targets, steps, next_slot

    def copy(self) -> Piece:
        return self.with_loops(self.extents, self.tags, self.rows.copy())

    def with_loops(self, extents: tuple[int, ...], tags: tuple[int, ...], rows: dict[int, Row]) -> Piece:
        return Piece(self.draft, extents, tags, rows, self.targets.copy(), self.steps, self.next_slot)

    def reach(self, row: Row) -> tuple[int, int]:
        return reach(self.extents, row[1:], row[0])

    def constant(self, value: int) -> Row:
        return (value,) + (0,) * len(self.extents)

    def point(self, slot: int, target: Target, row: Row) -> None:
        self.targets[slot], self.rows[slot] = target, row

    def new_slot(self) -> int:
        self.next_slot += 1
        return self.next_slot - 1

    def new_leaf(self, target: Target, row: Row) -> int:
        slot = self.new_slot()
        self.point(slot, target, row)
        return slot

    def define(self, slot: int, op: str, dtype: DType | None, args: Sequence[int]) -> int:
        self.targets.pop(slot, None)
        self.rows.pop(slot, None)
        self.steps += (Definition(slot, op, dtype, tuple(args)),)
        return slot

    def new_step(self, op: str, dtype: DType, *args: int) -> int:
        return self.define(self.new_slot(), op, dtype, args)

    def converted(self, slot: int, source: DType, dtype: DType) -> int:
        return slot if source == dtype else self.new_step("cast", dtype, slot)

    def distinct(self, slots: Sequence[int]) -> list[int]:
        """These leaves without repeats. One that reads what another does is defined as that one."""
        first: dict[tuple[Target, Row], int] = {}
        for slot in slots:
            original = first.setdefault((self.targets[slot], self.rows[slot]), slot)
            if original != slot:
                self.define(slot, "same", None, (original,))
        return list(first.values())

    def reads_of(self, node: Node) -> list[int]:
        """The distinct leaves that read `node`."""
        slots = [slot for slot, target in self.targets.items() if target is node]
        return slots if len(slots) == 1 else self.distinct(slots)

    def add_loop(self, extent: int, tag: int) -> None:
        self.extents += (extent,)
        self.tags += (tag,)
        self.rows = {slot: (*row, 0) for slot, row in self.rows.items()}

    def restricted(self, loop: int, start: int, stop: int) -> Piece:
        """Only the indices from `start` to `stop` of one loop."""
        rows = {slot: (row[0] + start * row[loop + 1], *row[1:]) for slot, row in self.rows.items()}
        return self.with_loops((*self.extents[:loop], stop - start, *self.extents[loop + 1 :]), self.tags, rows)

    def factored(self, loop: int, inner: int) -> Piece:
        """One loop as two, of which the second has extent `inner`."""
        extents = (*self.extents[:loop], self.extents[loop] // inner, inner, *self.extents[loop + 1 :])
        rows = {slot: (*row[: loop + 1], row[loop + 1] * inner, *row[loop + 1 :]) for slot, row in self.rows.items()}
        return self.with_loops(extents, (*self.tags[:loop], FREE, *self.tags[loop:]), rows)

    def coalesced(self) -> Piece:
        """Neighbouring free loops joined wherever every row runs straight through them."""
        kept: list[int] = []
        extents: list[int] = []
        for loop, (extent, tag) in enumerate(zip(self.extents, self.tags)):
            if extent == 1 and tag == FREE:
                continue
            joins = bool(kept) and tag == self.tags[kept[-1]] == FREE
            if joins and all(row[kept[-1] + 1] == row[loop + 1] * extent for row in self.rows.values()):
                kept[-1], extents[-1] = loop, extents[-1] * extent
            else:
                kept.append(loop)
                extents.append(extent)
        if len(kept) == sum(extent > 1 or tag != FREE for extent, tag in zip(self.extents, self.tags)):
            return self  # loops of extent 1 stay, since they let neighbours merge again
        rows = {slot: (row[0], *[row[loop + 1] for loop in kept]) for slot, row in self.rows.items()}
        return self.with_loops(tuple(extents), tuple([self.tags[loop] for loop in kept]), rows)


def combine(a: Row, b: Row, weight: int) -> Row:
    """`a + weight * b`."""
    return tuple([x + weight * y for x, y in zip(a, b)])


def shifted(row: Row, offset: int) -> Row:
    return (row[0] + offset, *row[1:])


def merge_neighbours(pieces: list[Piece]) -> list[Piece]:
    """Join pieces that continue one another, which undoes cuts that turned out not to matter."""
    families: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        key = piece.draft, piece.steps, tuple(piece.targets.items()), piece.tags, piece.rows[DEST][1:]
        families.setdefault(key, []).append(piece)
    merged = []
    for family in families.values():
        before, may_merge = len(family), family[0].draft.reduction is None and ORDERED not in family[0].tags
        for loop in reversed(range(len(family[0].extents))):
            # Pieces are told apart by where they write, which those of a reduction may have in common.
            if len(family) > 1 and family[0].tags[loop] == FREE and may_merge:
                family = _merge_along(family, loop)
        family[0].draft.live -= before - len(family)
        merged += family
    return merged


def _merge_along(family: list[Piece], loop: int) -> list[Piece]:
    stride = family[0].rows[DEST][loop + 1]
    open_ends: dict[tuple[tuple[int, ...], int], Piece] = {}
    for piece in sorted(family, key=lambda piece: piece.rows[DEST][0] * stride):
        section = piece.extents[:loop] + piece.extents[loop + 1 :]
        start = piece.rows[DEST][0]
        end = start + stride * piece.extents[loop]
        joined = (section, start) in open_ends and _continued(open_ends[section, start], piece, loop)
        if joined:
            del open_ends[section, start]
        open_ends[section, end] = joined or piece
    return list(open_ends.values())


def _continued(first: Piece, second: Piece, loop: int) -> Piece | None:
    length = first.extents[loop]
    rows = first.rows.copy()
    for slot, a in reversed(first.rows.items()):  # the latest read is the likeliest to differ
        b = second.rows[slot]
        if a == b and not a[loop + 1]:
            continue
        step = a[loop + 1] if length > 1 else b[0] - a[0]
        rows[slot] = row = (*a[: loop + 1], step, *a[loop + 2 :])
        if a[0] + step * length != b[0] or any(n > 1 and x != y for n, x, y in zip(second.extents, row[1:], b[1:])):
            return None
    extents = (*first.extents[:loop], length + second.extents[loop], *first.extents[loop + 1 :])
    return first.with_loops(extents, first.tags, rows)
