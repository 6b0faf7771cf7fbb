"""The sweep that plans a graph: from the outputs toward the sources, each node pulled into the boxes that read it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from restride._support.dtypes import INT64, Array, DType
from restride._support.layout import dense_strides, is_dense
from restride.graph import Concat, Crops, Iota, Node, Paste, Source, walk
from restride.graph.windows import Merge
from restride.plan import regions
from restride.plan.accumulate import accumulate_stage, windows_region
from restride.plan.boxes import box_of, join_siblings
from restride.plan.model import Buffer, Plan, Role, Stage, Table, WriteStage
from restride.plan.piece import DEST, FREE, PINNED, RESULT, Draft, Piece, UnfusableError, merge_neighbours
from restride.plan.regions import Region
from restride.plan.rules import RULES, Concrete
from restride.plan.splitting import restride
from restride.plan.sums import expand_sums

Strides = tuple[int, ...]

_VISITS_PER_BOX = 40
_MAX_COMPILED_READS = 1024


def make_plan(
    outputs: Sequence[Node],
    sources: Mapping[Node, Strides | None],
    output_strides: Sequence[Strides | None],
    starts: Sequence[Array] | None = None,
) -> Plan:
    """Plan a bound graph.

    `sources` gives each source's strides, or None for one that can only be fetched region by region. An output
    whose strides are None is dense. With `starts`, one array for each of the plan's tables, the plan is made for
    those values alone, and reads nothing but the windows at them.
    """
    return _Planner(sources, starts).plan(outputs, output_strides)


def tables_of(order: Sequence[Node]) -> dict[Node, Table]:
    """The table of each node that takes run-time starts."""
    found: dict[Any, Table] = {}
    node: Concrete
    for node in order:
        if isinstance(node, Crops | Paste):
            canvas: Any = node.x.shape if isinstance(node, Crops) else node.shape
            extents = tuple(canvas[axis] for axis in node.axes)
            found[node] = Table(node.operands[1], node.axes, extents, node.window, node.bounds)  # type: ignore[arg-type]
    return found


class _Planner:
    def __init__(self, sources: Mapping[Node, Strides | None], starts: Sequence[Array] | None) -> None:
        self._sources = sources
        self._starts = starts
        self._buffers: list[Buffer] = []
        self._shared: dict[Any, int] = {}
        self._drafts: list[Draft] = []
        self._waiting: defaultdict[Node, list[Piece]] = defaultdict(list)

    def plan(self, outputs: Sequence[Node], output_strides: Sequence[Strides | None]) -> Plan:
        for source, strides in self._sources.items():
            self._shared[source] = self._add("source", source.shape, source.dtype, strides)
        outputs, self._stored = expand_sums(outputs)
        order = walk(outputs)
        self._rank = {node: position for position, node in enumerate(order)}
        self._table_of = tables_of(order)
        self._tables = {table: position for position, table in enumerate(dict.fromkeys(self._table_of.values()))}
        buffers = [self._add("output", out.shape, out.dtype, strides) for out, strides in zip(outputs, output_strides)]
        output: Concrete
        for output, buffer in reversed(list(zip(outputs, buffers))):
            if self._buffers[buffer].nbytes:
                self._schedule([self._root(output, tuple(map(range, output.shape)), buffer)])
        for node in reversed(order):
            if node in self._waiting:
                self._schedule(self._visit(node, self._waiting.pop(node)))
        stages = [self._stage(draft) for draft in reversed(self._drafts)]
        return Plan(tuple(self._buffers), tuple(stages), tuple(self._tables))

    def constant(self, value: Array) -> int:
        key = value.dtype, value.tobytes() if not value.dtype.hasobject else id(value)
        return self._once(key, "constant", (), value.dtype, detail=value)

    def table(self, node: Concrete) -> int:
        table = self._table_of[node]
        return self._once(table, "table", table.starts.shape, INT64, origin=self._tables[table])

    def known_starts(self, node: Concrete) -> Array | None:
        return None if self._starts is None else self._starts[self._tables[self._table_of[node]]]

    def _add(self, role: Role, shape: Any, dtype: DType, strides: Strides | None = None, **details: Any) -> int:
        strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
        self._buffers.append(Buffer(role, tuple(shape), strides, dtype, **details))
        return len(self._buffers) - 1

    def _once(self, key: Any, role: Role, shape: Any, dtype: DType, **details: Any) -> int:
        if key not in self._shared:
            self._shared[key] = self._add(role, shape, dtype, **details)
        return self._shared[key]

    def _root(self, node: Concrete, region: Region, buffer: int, merge: Any = None) -> Piece:
        """A new stage, as one piece that reads a region of `node`."""
        self._drafts.append(Draft(buffer, merge))
        dense = dense_strides(node.shape)
        index = (sum(axis.start * stride for axis, stride in zip(region, dense)), *dense)
        dest = (0,) * (node.ndim + 1) if merge else (0, *self._buffers[buffer].strides)
        tags = (PINNED if merge else FREE,) * node.ndim
        return Piece(self._drafts[-1], tuple(map(len, region)), tags, {DEST: dest, RESULT: index}, {RESULT: node})

    def _schedule(self, pieces: list[Piece]) -> None:
        """Each piece waits for the latest of the nodes that it still reads."""
        for piece in pieces:
            pending = [target for target in piece.targets.values() if type(target) is not int]
            if pending:
                self._waiting[max(pending, key=self._rank.__getitem__)].append(piece)
            else:
                piece.draft.finished.append(piece)

    def _visit(self, node: Concrete, pieces: list[Piece]) -> list[Piece]:
        if len(pieces) > 1:
            pieces = merge_neighbours(pieces)
        if isinstance(node, Source) and self._sources[node] is None:
            return self._fetch(node, pieces)
        if node in self._stored:
            return self._store(node, pieces, "a long sum is added up in levels")
        try:
            return self._pull(node, pieces)
        except UnfusableError as obstacle:
            return self._store(node, pieces, str(obstacle))

    def _pull(self, node: Concrete, pieces: list[Piece]) -> list[Piece]:
        """Replace every read of `node` by reads of its operands, or raise and leave all as it was."""
        before = {piece.draft: piece.draft.live for piece in pieces}
        if isinstance(node, Concat) and len(node.operands) > 3:
            for draft in before:
                draft.allowance += len(node.operands)
        rule = RULES.get(type(node), self._leaf)
        result, most_reads = [], 0
        try:
            for piece in pieces:
                draft = piece.draft
                draft.visits += draft.live > _VISITS_PER_BOX
                if draft.visits > _VISITS_PER_BOX * draft.allowance and node.operands:
                    raise UnfusableError("a long chain over many boxes would take too long to plan")
                parts = [piece.copy()]
                slots = _distinct_reads(parts[0], node)
                for slot in slots:
                    parts = [p for part in parts for p in rule(node, part, slot, self)]
                result += parts
                most_reads = max(most_reads, len(slots))
            if isinstance(node, Concat) and most_reads > 1:
                _check_variety(result, most_reads)
        except UnfusableError:
            for draft, live in before.items():
                draft.live = live
            raise
        return result

    def _leaf(self, node: Concrete, piece: Piece, slot: int, context: Any) -> list[Piece]:
        if isinstance(node, Iota):
            self._once(node, "iota", node.shape, node.dtype)
        piece.targets[slot] = position = self._shared[node]
        return restride(piece, slot, node.shape, self._buffers[position].strides, 0)

    def _fetch(self, node: Concrete, pieces: list[Piece]) -> list[Piece]:
        pieces = regions.tightened(node, pieces)
        for region, reads in regions.clusters(node.shape, _reads_of(node, pieces)):
            detail = tuple(slice(axis.start, axis[-1] + 1, axis.step) for axis in region)
            buffer = self._add("region", [*map(len, region)], node.dtype, origin=self._shared[node], detail=detail)
            for piece, slot in reads:
                regions.point_into(piece, slot, node.shape, region, node.dtype.itemsize)
                piece.targets[slot] = buffer
        return pieces

    def _store(self, node: Concrete, pieces: list[Piece], reason: str) -> list[Piece]:
        """Compute the needed part of `node` in a stage of its own, and let the pieces read that."""
        reads = _reads_of(node, pieces)
        region = regions.hull(node.shape, reads)
        shape = tuple(map(len, region))
        for piece, slot in reads:
            regions.point_into(piece, slot, node.shape, region, node.dtype.itemsize)
        why = f"{node.label} is stored because {reason}"
        if len(reads) == 1 and self._only_copies(pieces[0], math.prod(shape)):
            # The stage that would copy the temporary gives its buffer to the new stage instead.
            draft, pieces = pieces[0].draft, []
            self._drafts.remove(draft)
            buffer = draft.buffer
            self._buffers[buffer] = self._buffers[buffer]._replace(
                shape=shape, strides=dense_strides(shape, node.dtype.itemsize)
            )
        else:
            buffer = self._add("temporary", shape, node.dtype, detail=why)
            for piece, slot in reads:
                piece.targets[slot] = buffer
        try:
            return pieces + self._pull(node, [self._root(node, region, buffer)])
        except UnfusableError:
            assert isinstance(node, Merge), "any other primitive is affine over its own axes"
            self._drafts.pop()
            return pieces + self._accumulate(node, region, buffer)

    def _only_copies(self, piece: Piece, size: int) -> bool:
        buffer = self._buffers[piece.draft.buffer]
        whole = math.prod(piece.extents) == size == math.prod(buffer.shape) and not any(piece.tags)
        if piece.steps or not whole or not is_dense(buffer.shape, buffer.strides, buffer.dtype.itemsize):
            return False
        return all(n == 1 or a == b for n, a, b in zip((0, *piece.extents), piece.rows[DEST], piece.rows[RESULT]))

    def _accumulate(self, node: Concrete, region: Region, buffer: int) -> list[Piece]:
        windows = windows_region(node, region)
        if not all(windows):  # nothing lands here, so the stage only fills
            piece = self._root(node, region, buffer)
            piece.point(RESULT, self.constant(node.fill), piece.constant(0))
            return [piece]
        table = self._tables[self._table_of[node]] if isinstance(node, Paste) else None
        return [self._root(node.x, windows, buffer, (node, region, windows, table))]

    def _stage(self, draft: Draft) -> Stage:
        if draft.merge:
            (piece,) = draft.finished
            return accumulate_stage(box_of(piece, self._buffers), self._buffers[draft.buffer].strides, *draft.merge)
        pieces = merge_neighbours(draft.finished) if len(draft.finished) > 1 else draft.finished
        boxes = [box_of(piece, self._buffers) for piece in pieces]
        return WriteStage(draft.buffer, tuple(join_siblings(boxes)))


def _check_variety(pieces: list[Piece], reads: int) -> None:
    """Where each of many reads may fall on either side of a join, every combination is an expression to compile."""
    combinations = set()
    for piece in pieces:
        first_reader: dict[Any, int] = {}
        combinations.add(tuple([first_reader.setdefault(target, slot) for slot, target in piece.targets.items()]))
    if len(combinations) * reads > _MAX_COMPILED_READS:
        raise UnfusableError(f"reading it in place would take {len(combinations)} different expressions")


def _reads_of(node: Node, pieces: list[Piece]) -> list[regions.Read]:
    return [(piece, slot) for piece in pieces for slot in _distinct_reads(piece, node)]


def _distinct_reads(piece: Piece, node: Node) -> list[int]:
    """The slots that read `node`. A slot that repeats another's read is defined as that one."""
    slots = [slot for slot, target in piece.targets.items() if target is node]
    if len(slots) == 1:
        return slots
    first: dict[Any, int] = {}
    for slot in slots:
        original = first.setdefault(piece.rows[slot], slot)
        if original != slot:
            piece.define(slot, "same", None, (original,))
    return list(first.values())
