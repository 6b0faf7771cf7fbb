"""Bounds on the values of integer nodes, which can prove that an index needs no check."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array, DType
from restride.graph import (
    Broadcast,
    Cast,
    Concat,
    Crops,
    Iota,
    Map,
    Node,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    Unfold,
    walk,
)
from restride.plan.bound import known, term_count

# On any box of arguments, each of these has its least and its greatest value at a corner.
_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}


class Range(NamedTuple):
    """From `low` to `high`, both included."""

    low: int
    high: int


def value_range(root: Node, fixed: Mapping[Node, Array]) -> Range:
    """Bounds on an integer node. `fixed` has the values of those sources that never change."""
    found: dict[Node, Range] = {}
    for node in walk([root]):
        if node.dtype.kind in "biu":
            whole, value = _whole_range(node.dtype), fixed.get(node)
            if value is not None and value.size:
                derived: Range | None = Range(int(value.min()), int(value.max()))
            else:
                derived = _derived(node, [found.get(operand) for operand in node.operands])
            fits = derived is not None and whole.low <= derived.low and derived.high <= whole.high
            found[node] = derived if derived is not None and fits else whole  # what does not fit may have wrapped
    return found[root]


def _whole_range(dtype: DType) -> Range:
    return Range(0, 1) if dtype.kind == "b" else Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _derived(node: Node, operands: list[Range | None]) -> Range | None:
    if isinstance(node, Iota):
        return Range(0, max(known(node.count) - 1, 0))
    ranges = [each for each in operands if each is not None]
    if not ranges or len(ranges) < len(operands):
        return None
    if isinstance(node, Reshape | Transpose | Slice | Broadcast | Unfold | Crops | Cast):
        return ranges[0]
    if isinstance(node, Concat):
        return _hull(ranges)
    if isinstance(node, Reduce) and (terms := term_count(node)):
        return Range(ranges[0].low * terms, ranges[0].high * terms) if node.op == "add" else ranges[0]
    return _of_operation(node.op, ranges) if isinstance(node, Map) else None


def _of_operation(op: str, ranges: list[Range]) -> Range | None:
    first, last = ranges[0], ranges[-1]
    if op == "where":
        return _hull(ranges[1:])
    if op in _AT_CORNERS or (op == "floor_divide" and last.low > 0):
        corners = list(itertools.starmap(_AT_CORNERS.get(op, operator.floordiv), itertools.product(first, last)))
        return Range(min(corners), max(corners))
    if op == "remainder" and last.low > 0:
        return Range(0, last.high - 1)
    if op == "bitwise_and" and (masks := [each.high for each in ranges if each.low >= 0]):
        return Range(0, min(masks))
    if op == "right_shift" and first.low >= 0 and last.low >= 0:
        return Range(0, first.high >> last.low)
    return None


def _hull(ranges: list[Range]) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))
