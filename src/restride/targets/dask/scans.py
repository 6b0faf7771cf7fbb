"""Scans across chunks. Each chunk begins with the last totals of the one before, so the terms keep their order."""

import itertools
from collections.abc import Callable
from typing import Any

import dask.array

from restride.graph import Node, Scan
from restride.graph.movement import concat, sliced
from restride.targets.dask.chunks import Sizes


def chained(node: Scan, sizes: Sizes, array_of: Callable[[Node], Any], leaf_of: Callable[[Any], Node]) -> Node:
    """A leaf for a scan whose terms come in chunks of `sizes`. The functions make a Dask array and a leaf."""
    axis, parts = node.axis, list[Any]()
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes):
        carried = [sliced(leaf_of(part), axis, part.shape[axis] - 1, 1) for part in parts[-1:]]
        totals = Scan((concat([*carried, sliced(node.x, axis, start, size)], axis),), axis, node.op)
        parts.append(array_of(sliced(totals, axis, len(carried), size)))
    return leaf_of(dask.array.concatenate(parts, axis))
