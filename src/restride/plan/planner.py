"""The sweep that plans a graph. It goes from the outputs toward the sources, and pulls each node into its readers.

To pull a node is to replace every read of it by reads of its operands, as `rules` says. A node that cannot be pulled,
or that would be computed too often, is stored instead: a stage of its own writes the part of it that is needed.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from restride._support import background
from restride._support.dtypes import INT64, Array
from restride._support.layout import dense_strides, is_dense
from restride._support.reductions import REDUCTION_BY, total_dtype
from restride._support.symbolic import cells, length_of
from restride.graph import Cast, Concat, Crops, Fold, Iota, Map, Node, Paste, Reduce, Resample, Scan, Source, walk
from restride.graph.hints import Shared
from restride.graph.resampling import without_resampling
from restride.plan import limits, regions, reuse, scanning
from restride.plan.aliasing import Alias
from restride.plan.assembly import stages_of
from restride.plan.bound import reduced_extents, shape_of, term_count
from restride.plan.buffers import Buffers, dense
from restride.plan.halos import grouping
from restride.plan.halos.machines import Machine
from restride.plan.merging import Merging, windows_region
from restride.plan.model import Buffer, Plan, Role, Strides
from restride.plan.piece import DEST, FREE, PINNED, RESULT, Draft, Piece, TooLongError, UnfusableError, merge_neighbours
from restride.plan.ranges import value_range
from restride.plan.regions import Region
from restride.plan.resampling import resampling_of
from restride.plan.rules import count_in_two_digits, pull
from restride.plan.splitting import restride
from restride.plan.tables import Starts, columns, is_elementwise_gather, starts_of, valid_range

_LONG_COUNT = 1 << 16
_WORTH_STRIPS = 0.6  # the share of a plan's temporaries that may remain


class Setting(NamedTuple):
    """All that a plan depends on, beside its graph."""

    sources: Mapping[Node, Strides | None]
    """Each source's strides, or None for one that can only be fetched region by region."""
    outputs: Sequence[Strides | None]
    """Each output's strides, or None for a dense one."""
    aliases: Sequence[Alias] = ()
    fixed: Mapping[Node, Array] = MappingProxyType({})
    """The values of sources that never change."""
    on_device: bool = False
    has_float64: bool = True
    machine: Machine | None = None
    """What is to run the strips of halo groups. With None, no groups are formed."""


class Planned(NamedTuple):
    """A plan, with the starts that fill its tables, and those that its kernels compute but that may be invalid."""

    plan: Plan
    tables: list[Starts]
    unproved: list[Starts]


def make_plan(outputs: Sequence[Node], setting: Setting, starts: Sequence[Array] | None = None) -> Planned:
    """Plan a bound graph.

    With `starts`, one array for each of the plan's tables, the plan is made for those values alone, and reads nothing
    but the windows at them.
    """
    order = walk(outputs)
    if setting.on_device and any(isinstance(node, Resample) for node in order):
        outputs = without_resampling(outputs)
        order = walk(outputs)
    if sum([isinstance(node, Reduce) for node in order]) > 1:
        outputs = reuse.with_shared_reductions(outputs, setting.fixed)
        order = walk(outputs)
    if not setting.on_device:
        return _swept(outputs, order, setting, starts, set(order) if setting.machine else set())
    # On a device, a few steps cost less to compute again than to hold in a strip, unless that saves a pass.
    planned = _swept(outputs, order, setting, starts, set())
    if setting.machine and (stored := _stored_bytes(planned.plan)) >= grouping.LEAST_SAVED_BYTES:
        other = _swept(outputs, order, setting, starts, set(order))
        return other if _stored_bytes(other.plan) <= stored * _WORTH_STRIPS else planned
    return planned


def _stored_bytes(plan: Plan) -> int:
    return sum([buffer.nbytes for buffer in plan.with_role("temporary")])


def _swept(
    outputs: Sequence[Node], order: list[Node], setting: Setting, starts: Sequence[Array] | None, stripped: set[Node]
) -> Planned:
    apart: set[Node] = set()
    looped: set[Node] = set()
    while True:
        planner = _Planner(order, setting, starts, apart, looped, stripped)
        try:
            planned = planner.plan(outputs)
            # What was stored for the sake of a halo group, and is in none, is better computed again.
            roles = {node: planner.buffers[at].role for node, at in planner.meant_for_strips.items()}
            if len(stripped) < len(order) or "temporary" not in roles.values():
                return planned
            stripped = {node for node, role in roles.items() if role != "temporary"}
        except _UnrolledTooMuchError as error:
            # The reductions first get a stage each. One that is too long even there becomes a loop.
            for draft in error.drafts:
                others = draft.unrolled - {draft.root}
                (apart if others else looped).update(others or draft.unrolled)


class _UnrolledTooMuchError(Exception):
    """Storing a node inside a spelled-out reduction would write each of its terms, so planning starts again."""

    def __init__(self, drafts: list[Draft]) -> None:
        self.drafts = drafts


class _Planner:
    """Reductions that are `apart` are stored, and those that are `looped` are not spelled out however short.

    Those that may be `stripped` are stored as soon as that pays in a halo group, where it costs no pass.
    """

    def __init__(
        self,
        order: list[Node],
        setting: Setting,
        starts: Sequence[Array] | None,
        apart: set[Node],
        looped: set[Node],
        stripped: set[Node],
    ) -> None:
        self.buffers = Buffers()
        self.meant_for_strips: dict[Node, int] = {}
        self._strip_costs = reuse.strip_costs(order, stripped) if stripped else {}
        self._order, self._setting, self._starts, self._apart, self._looped = order, setting, starts, apart, looped
        self._rank = {node: position for position, node in enumerate(order)}
        self._costs, self._repeat_costs = reuse.element_costs(order), reuse.repeat_costs(order)
        self._drafts: list[Draft] = []
        self._waiting: defaultdict[Node, list[Piece]] = defaultdict(list)
        self._sources = {source: self._add("source", source, strides) for source, strides in setting.sources.items()}
        self._starts_of = starts_of(order)
        gathers = [node for node in self._starts_of if is_elementwise_gather(node) and not self._reads_storage(node)]
        self._gathers = {node: columns(self._starts_of.pop(node)) for node in gathers}
        self._ranges = {each: value_range(each.node, setting.fixed) for node in gathers for each in self._gathers[node]}
        self._tables = {each: position for position, each in enumerate(dict.fromkeys(self._starts_of.values()))}

    def plan(self, outputs: Sequence[Node]) -> Planned:
        buffers = [self._add("output", out, strides) for out, strides in zip(outputs, self._setting.outputs)]
        for output, buffer in reversed(list(zip(outputs, buffers))):
            if self.buffers[buffer].nbytes:
                self._schedule([self._root(output, tuple([cells(0, n) for n in shape_of(output)]), buffer)])
        for node in reversed(self._order):
            if node in self._waiting:
                background.checkpoint()
                self._schedule(self._visit(node, self._waiting.pop(node)))
        stages = stages_of(self._drafts[::-1], self.buffers, self._setting.aliases, self._setting.machine)
        plan = Plan(tuple(self.buffers), tuple(stages), tuple([each.table for each in self._tables]))
        return Planned(plan, list(self._tables), [*filter(self._may_be_invalid, self._ranges)])

    def table(self, node: Crops) -> int | None:
        if node in self._gathers:
            return None
        starts = self._starts_of[node]
        return self.buffers.once(
            starts, dense("table", shape_of(starts.node), INT64)._replace(origin=self._tables[starts])
        )

    def known_starts(self, node: Crops) -> Array | None:
        if self._starts is None or node in self._gathers:
            return None
        return self._starts[self._tables[self._starts_of[node]]]

    def may_be_negative(self, node: Crops, column: int) -> bool:
        return self._ranges[self._gathers[node][column]].low < 0

    def _may_be_invalid(self, starts: Starts) -> bool:
        valid, found = valid_range(starts.table), self._ranges[starts]
        return valid is not None and (found.low < valid.low or found.high > valid.high)

    def _reads_storage(self, node: Node) -> bool:
        """The host must see the indices into a stored array, to fetch only what they need."""
        sources = self._setting.sources
        return not self._setting.on_device and any(sources.get(each, ()) is None for each in walk([node]))

    def _add(self, role: Role, node: Node, strides: Strides | None) -> int:
        shape = shape_of(node)
        strides = dense_strides(shape, node.dtype.itemsize) if strides is None else strides
        return self.buffers.add(Buffer(role, shape, strides, node.dtype))

    def _root(self, node: Node, region: Region, buffer: int, dest: Strides | None = None, tag: int = FREE) -> Piece:
        """A new stage, as one piece that reads a region of `node`. `dest` has the strides at which it writes."""
        self._drafts.append(Draft(buffer, node))
        strides = dense_strides(shape_of(node))
        rows = {
            DEST: (0, *(self.buffers[buffer].strides if dest is None else dest)),
            RESULT: (sum(axis.start * stride for axis, stride in zip(region, strides)), *strides),
        }
        return Piece(self._drafts[-1], tuple(map(length_of, region)), (tag,) * node.ndim, rows, {RESULT: node})

    def _schedule(self, pieces: list[Piece]) -> None:
        """Each piece waits for the latest of the nodes that it still reads."""
        for piece in pieces:
            pending = [target for target in piece.targets.values() if not isinstance(target, int)]
            if pending:
                self._waiting[max(pending, key=self._rank.__getitem__)].append(piece)
            else:
                piece.draft.finished.append(piece)

    def _visit(self, node: Node, pieces: list[Piece]) -> list[Piece]:
        """The pieces once none of them reads `node`, and those of any stage that this starts."""
        if len(pieces) > 1:
            pieces = merge_neighbours(pieces)
        if isinstance(node, Source) and self._setting.sources.get(node, ()) is None:
            return self._fetch(node, pieces)
        if isinstance(node, Reduce) and (term_count(node) > limits.MAX_TERMS or node in self._looped):
            return self._reduce(node, pieces)
        if isinstance(node, Resample) and node.passes():
            return self._resample(node, pieces)
        if isinstance(node, Scan) and not scanning.can_join(node, pieces, [a.output for a in self._setting.aliases]):
            return self._store(node, pieces, "what reads it does not take each total once, in order")
        if node in self._apart:
            return self._store(node, pieces, "its terms would make the expression that reads it too long")
        if isinstance(node, Shared) and (role := reuse.role_if_shared(node, pieces)):
            return self._store(node, pieces, "each element is used several times", role)
        if node in self._costs and (role := reuse.role_if_stored(node, self._costs[node], pieces)):
            return self._store(node, pieces, "it is costly, and each element is used several times", role)
        if node in self._repeat_costs and reuse.is_repeated_too_often(node, self._repeat_costs[node], pieces):
            return self._store(node, pieces, "each element is used several times")
        if node in self._strip_costs and reuse.is_worth_strips(node, self._strip_costs[node], pieces, self.buffers):
            pieces = self._store(node, pieces, "each element is used several times")
            self.meant_for_strips[node] = self._drafts[-1].buffer
            return pieces
        try:
            return self._pull(node, pieces)
        except UnfusableError as obstacle:
            unrolling = [draft for draft in dict.fromkeys([piece.draft for piece in pieces]) if draft.unrolled]
            if unrolling and isinstance(obstacle, TooLongError):
                raise _UnrolledTooMuchError(unrolling) from None
            return self._store(node, pieces, str(obstacle))

    def _pull(self, node: Node, pieces: list[Piece]) -> list[Piece]:
        """Replace every read of `node` by reads of its operands, or raise and leave the pieces as they were."""
        before = {piece.draft: piece.draft.live for piece in pieces}
        for draft in before:
            if isinstance(node, Concat) and len(node.operands) > 3:
                draft.allowance += len(node.operands)
            elif isinstance(node, Reduce) and term_count(node) > 1:
                draft.unrolled.add(node)
        rule = pull.dispatch(type(node)) if node.operands else self._leaf
        grows = isinstance(node, Map | Cast | Fold | Reduce) or node in self._gathers
        result, most_reads = [], 0
        try:
            for piece in pieces:
                if node.operands:
                    limits.count_visit(piece.draft)
                parts = [piece.copy()]
                slots = parts[0].reads_of(node)
                for slot in slots:
                    parts = [p for part in parts for p in rule(node, part, slot, self)]
                    for part in parts if grows else ():
                        limits.check_length(part, self._setting.on_device)
                result += parts
                most_reads = max(most_reads, len(slots))
            if isinstance(node, Concat) and most_reads > 1:
                limits.check_variety(result, most_reads, on_device=self._setting.on_device)
            if self._setting.on_device and node.operands:
                limits.check_arrays(result)
        except UnfusableError:
            for draft, live in before.items():
                draft.live = live
            raise
        return result

    def _leaf(self, node: Node, piece: Piece, slot: int, context: object) -> list[Piece]:
        shape = shape_of(node)
        if isinstance(node, Iota) and shape[0] > _LONG_COUNT and piece.draft.reduction is not None:
            with contextlib.suppress(UnfusableError):
                return count_in_two_digits(node, piece.copy(), slot, self.buffers)
        if isinstance(node, Source) and node not in self._sources:  # a table that planning itself made
            position = self.buffers.once(node, dense("constant", shape, node.dtype)._replace(value=node.data))
        elif isinstance(node, Iota):
            position = self.buffers.once(node, dense("iota", shape, INT64))
        else:
            position = self._sources[node]
        piece.targets[slot] = position
        return restride(piece, slot, shape, self.buffers[position].strides, 0)

    def _fetch(self, node: Node, pieces: list[Piece]) -> list[Piece]:
        """Let the pieces read copies of the regions that they need of a stored source."""
        pieces = regions.tightened(node, pieces)
        for region, reads in regions.clusters(shape_of(node), _reads_of(node, pieces)):
            slices = tuple(slice(axis.start, axis[-1] + 1, axis.step) for axis in region)
            copy = dense("region", [*map(len, region)], node.dtype)._replace(origin=self._sources[node], region=slices)
            buffer = self.buffers.add(copy)
            for piece, slot in reads:
                regions.point_into(piece, slot, shape_of(node), region, copy.strides)
                piece.targets[slot] = buffer
        return pieces

    def _redirect(self, node: Node, pieces: list[Piece], like: Buffer) -> tuple[list[Piece], Region, int]:
        """Let the pieces read a new buffer with the role and dtype of `like`, which is to hold a region of `node`."""
        reads = _reads_of(node, pieces)
        region = scanning.from_start(node, regions.hull(shape_of(node), reads))
        shape = tuple(map(length_of, region))
        layout = dense(like.role, shape, like.dtype)
        if like.role == "temporary" and isinstance(node, Map | Cast | Concat):
            layout = layout._replace(strides=regions.strides_for(shape_of(node), region, reads, like.dtype.itemsize))
        for piece, slot in reads:
            regions.point_into(piece, slot, shape_of(node), region, layout.strides)
        copies = [
            piece for piece in pieces if like.dtype == node.dtype and self._only_copies(piece, math.prod(shape), node)
        ]
        if copies and (
            len(reads) == 1 or (isinstance(node, Map | Cast | Concat | Shared) and self._is_free_result(copies[0]))
        ):
            # The stage that would copy the new buffer gives up its own instead, and the others read that.
            draft = copies[0].draft
            self._drafts.remove(draft)
            self.buffers[draft.buffer] = self.buffers[draft.buffer]._replace(shape=shape, strides=layout.strides)
            for piece, slot in reads:
                piece.targets[slot] = draft.buffer
            return [piece for piece in pieces if piece is not copies[0]], region, draft.buffer
        buffer = self.buffers.add(layout._replace(reason=like.reason))
        for piece, slot in reads:
            piece.targets[slot] = buffer
            if like.dtype != node.dtype:
                piece.define(slot, "cast", node.dtype, (piece.new_leaf(buffer, piece.rows[slot]),))
        return pieces, region, buffer

    def _is_free_result(self, piece: Piece) -> bool:
        buffer = piece.draft.buffer
        return self.buffers[buffer].role == "output" and all(alias.output != buffer for alias in self._setting.aliases)

    def _only_copies(self, piece: Piece, size: int, node: Node) -> bool:
        buffer = self.buffers[piece.draft.buffer]
        if piece.draft.reduction is not None or not is_dense(buffer.shape, buffer.strides, buffer.dtype.itemsize):
            return False
        # Only a write stage can be made safe for an output that is also a source.
        if isinstance(node, Reduce | Fold | Paste | Resample | Scan) and any(
            a.output == piece.draft.buffer for a in self._setting.aliases
        ):
            return False
        whole = not any(piece.tags) and not piece.steps and math.prod(piece.extents) == size == math.prod(buffer.shape)
        return whole and all(
            n == 1 or a == b for n, a, b in zip((0, *piece.extents), piece.rows[DEST], piece.rows[RESULT])
        )

    def _store(self, node: Node, pieces: list[Piece], reason: str, role: Role = "temporary") -> list[Piece]:
        """Compute the needed part of `node` in a stage of its own, and let the pieces read that."""
        like = Buffer(role, (), (), node.dtype, reason=f"{node.label} is stored because {reason}")
        pieces, region, buffer = self._redirect(node, pieces, like)
        try:
            return pieces + self._pull(node, [self._root(node, region, buffer)])
        except UnfusableError:
            assert isinstance(node, Fold | Paste), "any other primitive is affine over its own axes"
            self._drafts.pop()
            return [*pieces, self._accumulate(node, region, buffer)]

    def _accumulate(self, node: Fold | Paste, region: Region, buffer: int) -> Piece:
        windows = windows_region(node, region)
        if not all(windows):  # nothing lands here, so the stage only fills
            piece = self._root(node, region, buffer)
            piece.point(RESULT, self.buffers.constant(node.fill), piece.constant(0))
            return piece
        table = self._tables[self._starts_of[node]] if isinstance(node, Paste) else None
        piece = self._root(node.x, windows, buffer, (0,) * node.x.ndim, PINNED)
        piece.draft.merging = Merging(node, region, windows, table)
        return piece

    def _resample(self, node: Resample, pieces: list[Piece]) -> list[Piece]:
        """A stage of its own, for now. The stage that reads its result may join it later."""
        reason = "a resized array is stored because what reads it cannot take it strip by strip"
        pieces, region, buffer = self._redirect(node, pieces, Buffer("temporary", (), (), node.dtype, reason=reason))
        resampling = resampling_of(node, region)
        piece = self._root(node.x, resampling.source, buffer, (0,) * node.ndim, PINNED)
        piece.draft.resampling = resampling
        return [*pieces, piece]

    def _reduce(self, node: Reduce, pieces: list[Piece]) -> list[Piece]:
        """Compute the needed totals of a long reduction in a stage whose destination stands still on some loops."""
        dtype = total_dtype(REDUCTION_BY[node.op], node.dtype, wide=self._setting.has_float64)
        pieces, region, buffer = self._redirect(node, pieces, Buffer("totals", (), (), dtype))
        extents = reduced_extents(node)
        terms = tuple([cells(0, extent) if extent > 1 else kept for extent, kept in zip(extents, region)])
        dest = tuple([0 if extent > 1 else stride for extent, stride in zip(extents, self.buffers[buffer].strides)])
        piece = self._root(node.x, terms, buffer, dest)
        piece.draft.reduction = node
        if dtype != node.dtype:
            piece.define(RESULT, "cast", dtype, (piece.new_leaf(node.x, piece.rows[RESULT]),))
        return [*pieces, piece]


def _reads_of(node: Node, pieces: list[Piece]) -> list[regions.Read]:
    return [(piece, slot) for piece in pieces for slot in piece.reads_of(node)]
