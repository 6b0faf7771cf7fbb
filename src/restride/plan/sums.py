"""Sums over whole axes, rewritten as trees of additions.

A tree rounds far less than a running sum, keeps every thread busy, and fixes the order of terms.
"""

from collections.abc import Sequence
from typing import Any

from restride._support.dtypes import accumulator
from restride.graph import Iota, Node, Reduce, apply, broadcast, cast, rebuild
from restride.graph.movement import concat, sliced

RADIX = 16


def expand_sums(outputs: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The graph without `Reduce` nodes, and the partial sums in it that are to be stored."""
    stored: set[Node] = set()

    def expand(node: Any) -> Node:
        if not isinstance(node, Reduce):
            return node
        if 0 in node.x.shape:
            return broadcast(cast(Iota((), 1), node.dtype), node.shape)  # a zero that needs no new source
        total: Any = cast(node.x, accumulator(node.dtype))
        reads = 1
        for axis, target in enumerate(node.shape):
            while total.shape[axis] != target:
                terms = min(total.shape[axis], RADIX)
                if reads * terms > 2 * RADIX:
                    stored.add(total)
                    reads = 1
                total, reads = _fold_axis(total, axis, terms), reads * terms
        return cast(total, node.dtype)

    return rebuild(outputs, expand), stored


def _fold_axis(x: Any, axis: int, terms: int) -> Node:
    """Add `terms` equal sections of an axis, and keep what is left over for the next level."""
    length, leftover = divmod(x.shape[axis], terms)
    total = sliced(x, axis, 0, length)
    for term in range(1, terms):
        total = apply("add", total, sliced(x, axis, term * length, length))
    return concat([total, sliced(x, axis, terms * length, leftover)], axis) if leftover else total
