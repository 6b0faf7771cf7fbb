"""Values that are used more than once: finding equal reductions, and choosing between storing and recomputing."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields

import numpy as np

from restride._support.cache import value_key
from restride._support.dtypes import Array
from restride._support.symbolic import example, length_of, unguarded
from restride.graph import (
    Broadcast,
    Cast,
    Concat,
    Map,
    Node,
    Reduce,
    Reshape,
    Slice,
    Source,
    Transpose,
    Unfold,
    rebuild,
)
from restride.graph.hints import Shared
from restride.graph.scalars import SCALARS
from restride.plan import regions
from restride.plan.bound import shape_of, term_count
from restride.plan.boxes import MAX_LANES
from restride.plan.limits import MAX_TERMS
from restride.plan.model import Buffer, Role
from restride.plan.piece import DEST, Piece
from restride.plan.siblings import distinct_reads

# The work of one element, counted in additions.
_COSTLY, _WORTH_A_STAGE, _DIVISION = 1000, 4, 4
_WORTH_A_PASS, _WORTH_A_STRIP, _LONG_CHAIN = 24, 8, 8  # loads and additions
LEAST_STRIPPED_BYTES = 64 << 10
_LEAST_SAVING = 1 << 14  # evaluations; saving fewer does not pay for a further stage
_MANY_USES = 16  # a stored value that is used so often adds little traffic, and counts as no pass


def with_shared_reductions(outputs: Sequence[Node], fixed: Mapping[Node, Array]) -> list[Node]:
    """The graph in which equal nodes are one, so that a mean and a deviation compute their common sum once."""
    first: dict[Hashable, Node] = {}

    def shared(node: Node) -> Node:
        if isinstance(node, Source):
            value = fixed.get(node)
            return node if value is None or value.size != 1 else first.setdefault(value_key(value), node)
        parameters = [getattr(node, item.name) for item in fields(node) if item.init]
        key = type(node), *[value_key(value) if isinstance(value, np.ndarray) else value for value in parameters]
        return first.setdefault(key, node)

    return rebuild(outputs, shared)


def element_costs(order: Sequence[Node]) -> dict[Node, int]:
    """The work of one element of each node, back to where values are read or repeated. Zero is left out."""
    costs: dict[Node, int] = {}
    for node in order:
        if isinstance(node, Reduce) and term_count(node) > 1:
            costs[node] = _COSTLY
        elif isinstance(node, (Map, Cast, Reshape, Slice, Transpose, Reduce)) and type(node) is not Shared:
            own = 0 if not isinstance(node, Map) else _COSTLY if SCALARS[node.op].costly else 1
            own = _DIVISION if isinstance(node, Map) and node.op in ("divide", "sqrt") else own
            if cost := min(own + sum([costs.get(operand, 0) for operand in node.operands]), _COSTLY):
                costs[node] = cost
    return costs


def repeat_costs(order: Sequence[Node]) -> dict[Node, int]:
    """What it costs to compute one element of a node again, beyond the one load that a stored copy would take.

    A value that is costly and has several readers is expected to be stored, and counts as one load for them.
    """
    readers = Counter([operand for node in order for operand in set(node.operands)])
    steps: dict[Node, frozenset[object]] = {}
    for node in order:
        below = [
            frozenset([operand]) if readers[operand] > 2 and len(steps[operand]) > _LONG_CHAIN else steps[operand]
            for operand in node.operands
        ]
        if isinstance(node, Map | Cast):
            own = [(node, part) for part in range(_DIVISION if getattr(node, "op", "") in ("divide", "sqrt") else 1)]
            found = frozenset(own).union(*below)
        elif isinstance(node, Slice) or (isinstance(node, Reduce) and term_count(node) <= MAX_TERMS):
            copies = range(example(term_count(node)) if isinstance(node, Reduce) else 1)
            found = frozenset([(node, copy, step) for copy in copies for step in below[0]])
        elif isinstance(node, Concat | Reshape | Transpose | Unfold) and type(node) is not Shared:
            found = max(below, key=len)
        else:
            found = frozenset() if isinstance(node, Broadcast) else frozenset([node])
        steps[node] = found if len(found) <= _WORTH_A_PASS else frozenset([(node, n) for n in range(_WORTH_A_PASS + 1)])
    return {
        node: len(found) - 1
        for node, found in steps.items()
        if len(found) > 1 and isinstance(node, Map | Cast | Concat)
    }


def is_repeated_too_often(node: Node, cost: int, pieces: Sequence[Piece]) -> bool:
    """As the result of one stencil is by the next."""
    with unguarded():
        sizes = [
            _moving_size(piece, piece.rows[slot])
            for piece, slot in distinct_reads(node, pieces)
            if not any(tag > 0 for tag in piece.tags)
        ]
        moving = sum(sizes)
        if moving <= 2 * max(sizes, default=0):
            return False
        needed = math.prod(
            [
                example(length_of(each))
                for each in regions.hull(shape_of(node), [(p, s) for p in pieces for s in p.reads_of(node)])
            ]
        )
    return moving > 2 * needed and (moving - needed) * cost >= _WORTH_A_PASS * needed


def strip_costs(order: Sequence[Node], nodes: set[Node]) -> dict[Node, int]:
    """What it costs to compute one element of a node again, where storing it in a strip of a halo group is cheap.

    A value that has several readers is expected to be stored if it is worth that. A join is stored in its place, so
    that the borders which it adds are not carried into every shifted read.
    """
    readers = Counter([operand for node in order for operand in set(node.operands)])
    costs: dict[Node, int] = {}
    whole: dict[Node, int] = {}
    for node in order:
        below = [
            1 if readers[each] > 1 and costs[each] >= _WORTH_A_STRIP else costs[each] for each in set(node.operands)
        ]
        if isinstance(node, Map | Cast):
            op = node.op if isinstance(node, Map) else None
            own = _WORTH_A_PASS if op and SCALARS[op].costly else _DIVISION if op in ("divide", "sqrt") else 1
            costs[node], whole[node] = own + sum(below), own + sum([whole[each] for each in set(node.operands)])
        elif isinstance(node, Slice | Concat | Reshape | Transpose | Unfold):
            costs[node], whole[node] = max(below), max([whole[each] for each in node.operands])
        else:
            costs[node] = whole[node] = int(not isinstance(node, Broadcast))
        costs[node], whole[node] = min(costs[node], _COSTLY), min(whole[node], _COSTLY)
    stored = [node for node in order if isinstance(node, Map | Cast | Concat) and node in nodes]
    found = {node: (whole if isinstance(node, Concat) else costs)[node] - 1 for node in stored}
    return {node: cost for node, cost in found.items() if cost > 1}


def is_worth_strips(node: Node, cost: int, pieces: Sequence[Piece], buffers: Sequence[Buffer]) -> bool:
    """Results that lie alike count as one reader, since they become one stage that computes the node once."""
    if math.prod(shape_of(node)) * node.dtype.itemsize < LEAST_STRIPPED_BYTES:
        return False
    sizes = {}
    for piece, slot in distinct_reads(node, pieces):
        if any(tag > 0 for tag in piece.tags):
            return False
        buffer = buffers[piece.draft.buffer]
        is_result = (
            buffer.role == "output"
            and buffer.shape == shape_of(node)
            and math.prod(piece.extents) == math.prod(buffer.shape)
        )
        sizes[is_result or id(piece), piece.rows[slot]] = _moving_size(piece, piece.rows[slot])
    moving = sum(sizes.values())
    if 2 * moving < 3 * max(sizes.values()):
        return False
    hull = regions.hull(shape_of(node), [(piece, slot) for piece in pieces for slot in piece.reads_of(node)])
    if isinstance(node, Concat) and _is_in_one_operand(node, hull[node.axis]):
        return False
    needed = math.prod(map(length_of, hull))
    return (moving - needed) * cost >= _WORTH_A_STRIP * needed * 0.9


def _is_in_one_operand(node: Concat, part: range) -> bool:
    """To store that part of a join would only copy the operand."""
    edges = itertools.accumulate([shape_of(operand)[node.axis] for operand in node.operands])
    return not any(part.start < edge < part.stop for edge in edges)


def _moving_size(piece: Piece, row: Sequence[int]) -> int:
    """The evaluations of one read, but for those of a broadcast."""
    return math.prod([example(extent) for extent, stride in zip(piece.extents, row[1:]) if example(stride)])


def role_if_stored(node: Node, cost: int, pieces: Sequence[Piece]) -> Role | None:
    """The kind of buffer in which to store a node that the pieces would compute too often, if they would."""
    if cost < _WORTH_A_STAGE or not isinstance(node, Map | Cast | Reduce):
        return None
    reads = distinct_reads(node, pieces)
    evaluations = sum([_evaluations(piece, slot, cost) for piece, slot in reads])
    if evaluations < _LEAST_SAVING and (cost < _COSTLY or len(reads) <= 2):
        return None
    needed = math.prod(map(length_of, regions.hull(shape_of(node), reads)))
    if evaluations >= _MANY_USES * needed and (cost == _COSTLY or evaluations >= _MANY_USES**2 * needed):
        return "small"
    return "temporary" if cost == _COSTLY and evaluations > 2 * needed else None


def role_if_shared(node: Shared, pieces: Sequence[Piece]) -> Role | None:
    """The same for a node that asks to be computed once. It is small if a single read repeats it many times."""
    reads = [(piece, slot) for piece in pieces for slot in piece.reads_of(node)]
    with unguarded():
        counts = [example(_evaluations(piece, slot, 0)) for piece, slot in reads]
        needed = math.prod([example(length_of(each)) for each in regions.hull(shape_of(node), reads)])
    return None if 2 * sum(counts) <= 3 * needed else "small" if max(counts) >= _MANY_USES * needed else "temporary"


def _evaluations(piece: Piece, slot: int, cost: int) -> int:
    """A few channels that lie side by side in the result can share one evaluation, and their stage is told to."""
    draft, row, dest = piece.draft, piece.rows[slot], piece.rows[DEST]
    count = 1
    for loop, (extent, tag) in enumerate(zip(piece.extents, piece.tags), 1):
        is_channel = 1 < extent <= MAX_LANES and not row[loop] and dest[loop] == draft.root.dtype.itemsize
        if is_channel and cost == _COSTLY and draft.reduction is None:
            draft.shares_lanes = True
        elif tag <= 0:
            count *= extent
    return count
