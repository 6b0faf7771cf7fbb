"""Checking a graph's run-time positions before it runs, from bounds on its inputs or from their values."""

from collections.abc import Mapping, Sequence

import numpy as np

from restride._support.dtypes import Array
from restride.graph import Node, Source, unknowns, walk
from restride.plan.ranges import value_range
from restride.plan.tables import checked_starts, columns, starts_of, valid_range
from restride.runtime.job import HostValue

Bounds = tuple[int, int]
"""The least and the greatest value that an integer array may hold."""


def bounds_of(node: Node, given: Mapping[Source, Bounds]) -> Bounds:
    """An input that is not given may hold anything."""
    fixed: dict[Node, Array] = {leaf: leaf.data for leaf in unknowns([node])[0] if isinstance(leaf.data, np.ndarray)}
    return value_range(node, fixed | {source: np.array(bounds, source.dtype) for source, bounds in given.items()})


class Positions:
    """`inputs` are those that the positions are computed from."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        found = dict.fromkeys(starts_of(walk(outputs)).values())
        self._starts = [starts for starts in found if starts.table.bounds not in ("clamp", "wrap")]
        self.inputs = [leaf for leaf in unknowns([each.node for each in self._starts])[0] if leaf.data is None]

    def __bool__(self) -> bool:
        return bool(self._starts)

    def are_surely_valid(self, given: Mapping[Source, Bounds]) -> bool:
        if any(set(starts.table.window) != {1} for starts in self._starts):
            return False
        for node, table in [column for starts in self._starts for column in columns(starts)]:
            (low, high), valid = bounds_of(node, given), valid_range(table)
            if valid is not None and (low < valid.low or high > valid.high):
                return False
        return True

    def are_valid(self, values: Mapping[Source, Array]) -> bool:
        try:
            for node, table in self._starts:
                checked_starts(table, HostValue(node)(values))
        except IndexError:
            return False
        return True
