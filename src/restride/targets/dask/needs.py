"""The graph of one chunk of a result, and the regions of the sources that it needs.

A plan knows that for everything but windows at run-time positions, which might lie anywhere. Those are narrowed
here: to the windows that the chunk uses and, where their starts are at hand, to where these lie.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from restride._support.dtypes import Array
from restride.arrays.dask import Chunks
from restride.graph import Crops, Node, Paste, Source, constant, full, movement, walk
from restride.runtime import Segment, config

Region: TypeAlias = tuple[slice, ...]

# Up to this many windows, or runs of windows, are cut out one by one.
_MOST_PARTS = 256


def localize(
    output: Node, cells: Sequence[range], at_hand: Mapping[Node, Array]
) -> tuple[Node, list[tuple[Node, Region]]]:
    """The part `cells` of a bound graph's output, and what it needs. `at_hand` has the values known now."""
    output = _boxed(output, dict(enumerate(cells)))
    order = walk([output])
    placed: list[Node] = [node for node in reversed(order) if isinstance(node, Crops | Paste)]
    needs = _fetches([output], placed)
    narrowed: dict[Node, Callable[..., Node]] = {}
    for node in placed:
        regions = [region for source, region in needs if source is node]
        narrowed[node], reads = _narrowed(node, regions, at_hand)
        needs += _fetches(reads, placed)
    built: dict[Node, Node] = {}
    for node in order:
        operands = tuple(built[operand] for operand in node.operands)
        if node in narrowed:
            built[node] = narrowed[node](*operands)
        else:
            built[node] = node if operands == node.operands else replace(node, operands=operands)
    return built[output], needs


def _fetches(outputs: Sequence[Node], placed: Sequence[Node]) -> list[tuple[Node, Region]]:
    """What is read of each source, and of each node in `placed`, which is not looked into."""
    if not outputs:
        return []
    stand_ins: dict[Node, Node] = {node: Source((), node.shape, node.dtype) for node in placed}
    cut = dict(stand_ins)
    for node in walk(outputs):
        if node not in cut:
            cut[node] = replace(node, operands=tuple(map(cut.__getitem__, node.operands))) if node.operands else node
    segment = Segment([cut[node] for node in outputs])
    sources: Any = segment.sources
    originals = {stand_in: node for node, stand_in in stand_ins.items()}
    regions = segment.regions([Chunks([(0, n) for n in source.shape], source.dtype, {}) for source in sources])
    return [(originals.get(sources[at], sources[at]), region) for at, region in regions]


def _narrowed(
    node: Any, regions: list[Region], at_hand: Mapping[Node, Array]
) -> tuple[Callable[..., Node], list[Node]]:
    """A way to build, from the node's operands, one that is right in `regions`; and the nodes that this reads."""
    if not regions:
        return lambda x, table: full(node.shape, node.dtype), []
    box = [range(min(part.start for part in axis), max(part.stop for part in axis)) for axis in zip(*regions)]
    if isinstance(node, Paste):
        return _narrowed_paste(node, box, _starts(node, range(node.operands[1].shape[0]), at_hand))
    rows, inner = box[0], dict(enumerate(box[1:]))
    starts = _starts(node, rows, at_hand)
    if starts is not None and len(rows) <= _MOST_PARTS:
        used = {row for region in regions for row in range(rows.stop)[region[0]]}

        def windows(x: Node) -> Node:
            shape = (1, *map(len, box[1:]))
            moved = [
                {axis: range(at + inner[axis].start, at + inner[axis].stop) for axis, at in zip(node.axes, start)}
                for start in starts.tolist()
            ]
            parts = [
                movement.reshape(_boxed(x, inner | cells), shape) if row in used else full(shape, node.dtype)
                for row, cells in zip(rows, moved)
            ]
            return movement.concat(parts, 0)

        return lambda x, table: _embedded(windows(x), dict(enumerate(box)), node.shape), [windows(node.x)]

    spans = {axis: cells for axis, cells in inner.items() if axis not in node.axes}
    kept = {0: rows} | {axis + 1: cells for axis, cells in spans.items()}
    if starts is not None:
        low, high = starts.min(0), starts.max(0) + node.window
        spans |= dict(zip(node.axes, map(range, low, high)))

    def operands(x: Node, table: Node) -> tuple[Node, Node]:
        return _boxed(x, spans), _boxed(table, {0: rows}) if starts is None else constant(starts - low)

    def build(x: Node, table: Node) -> Node:
        return _embedded(replace(node, operands=operands(x, table)), kept, node.shape)

    return build, list(operands(*node.operands))


def _narrowed_paste(node: Any, box: list[range], starts: Array | None) -> tuple[Callable[..., Node], list[Node]]:
    free = {axis + 1: cells for axis, cells in enumerate(box) if axis not in node.axes}
    if starts is None:
        return lambda *operands: replace(node, operands=operands), [_boxed(node.x, free), node.operands[1]]
    low, high = np.array([(box[axis].start, box[axis].stop) for axis in node.axes]).T
    rows = np.flatnonzero(((starts < high) & (starts + node.window > low)).all(1))
    if not len(rows):
        return lambda x, table: full(node.shape, node.dtype, node.fill), []
    runs = [range(run[0], run[-1] + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)]
    runs = runs if len(runs) <= _MOST_PARTS else [range(rows[0], rows[-1] + 1)]

    def windows(x: Node) -> Node:
        return movement.concat([_boxed(x, {0: run}) for run in runs], 0)

    table = constant(starts[list(itertools.chain(*runs))])
    return lambda x, _: replace(node, operands=(windows(x), table)), [_boxed(windows(node.x), free)]


def _starts(node: Any, rows: range, at_hand: Mapping[Node, Array]) -> Array | None:
    """Where some of a node's windows lie, if that is known now. Starts that would raise have already done so."""
    segment = Segment([_boxed(node.operands[1], {0: rows})])
    if not all(source in at_hand for source in segment.sources):
        return None
    with config(backend="numpy"):
        (starts,) = segment.run([at_hand[source] for source in segment.sources])
    extents = np.array([(node.x if isinstance(node, Crops) else node).shape[axis] for axis in node.axes])
    if starts.dtype != np.uint64:
        starts = starts.astype(np.int64)
    limits = (extents - node.window if node.bounds == "clamp" else extents).astype(starts.dtype)
    return (starts.clip(0, limits) if node.bounds == "clamp" else starts % limits).astype(np.int64)


def _boxed(x: Node, cells: Mapping[int, range]) -> Node:
    for axis, part in cells.items():
        x = movement.sliced(x, axis, part.start, len(part))
    return x


def _embedded(x: Node, cells: Mapping[int, range], shape: Any) -> Node:
    """The opposite of `_boxed`, with zeros around."""
    for axis, part in cells.items():
        x = movement.zero_pad(x, axis, part.start, shape[axis] - part.stop)
    return x
