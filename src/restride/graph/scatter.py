"""The gradient of a value that is read many times.

Each slice's own adjoint is mostly zeros. Slices that do not overlap are joined instead, so that the gradient of a
split is a concatenation, and the number of terms is the deepest overlap and not the number of slices.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from restride._support.dtypes import accumulator
from restride.graph import dims
from restride.graph.casts import cast
from restride.graph.dims import Extent
from restride.graph.elementwise import apply
from restride.graph.movement import Slice, concat, full, reshape, sliced, with_extent
from restride.graph.node import Node

Part = tuple[Any, Node]
"""Where some values begin on an axis, and those values."""


def total(terms: list[Node]) -> Node:
    """A balanced sum, which rounds little and plans in near-linear time."""
    dtype = terms[0].dtype
    if len(terms) > 2:
        terms = [cast(term, accumulator(dtype)) for term in terms]
    while len(terms) > 1:
        paired = len(terms) // 2 * 2
        terms = [apply("add", a, b) for a, b in zip(terms[:paired:2], terms[1::2])] + terms[paired:]
    return cast(terms[0], dtype)


def scattered(slices: Sequence[tuple[Slice, Node]]) -> list[Node]:
    """Terms that add up to the gradient of one operand, given each slice of it beside that slice's gradient."""
    families: defaultdict[tuple[int, Extent], list[tuple[Slice, Node]]] = defaultdict(list)
    for node, gradient in slices:
        families[node.axis, dims.maximum(node.step, -node.step)].append((node, gradient))
    terms = []
    for (axis, step), family in families.items():
        extent = family[0][0].x.shape[axis]
        parts = [node.ascending(gradient) for node, gradient in family]
        known = dims.is_known(step, *[value for node, _ in family for value in (node.start, node.count)])
        if len(family) > 1 and known and step != 1:
            terms.append(_interleaved(parts, axis, extent, step))
        elif len(family) > 1 and known:
            terms += [_joined(layer, axis, extent) for layer in _layers(parts, axis)]
        elif len(family) > 1 and step == 1 and len(sequence := _in_sequence(parts, axis)) == len(parts):
            terms.append(_joined(sequence, axis, extent))
        else:
            terms += [node.adjoint(gradient, 0) for node, gradient in family]
    return terms


def _layers(parts: list[Part], axis: int) -> list[list[Part]]:
    """The fewest lists in which no parts overlap, each in rising order."""
    layers: list[list[Part]] = []
    ends: list[tuple[int, int]] = []
    for start, values in sorted(parts, key=lambda part: part[0]):
        if ends and ends[0][0] <= start:
            position = heapq.heappop(ends)[1]
        else:
            position = len(layers)
            layers.append([])
        layers[position].append((start, values))
        heapq.heappush(ends, (start + values.shape[axis], position))
    return layers


def _in_sequence(parts: list[Part], axis: int) -> list[Part]:
    """Unknown positions cannot be sorted: these are the parts that provably follow one another from 0 on."""
    beginning_at, sequence = dict(parts), []
    position: Extent = 0
    while position in beginning_at:
        sequence.append((position, beginning_at.pop(position)))
        position += sequence[-1][1].shape[axis]
    return sequence


def _joined(parts: list[Part], axis: int, extent: Extent) -> Node:
    """Parts in rising order that do not overlap, with zeros between them."""
    sample, pieces = parts[0][1], []
    end: Extent = 0
    for start, values in [*parts, (extent, None)]:
        if start != end:
            pieces.append(full(with_extent(sample.shape, axis, start - end), sample.dtype))
        if values is not None:
            pieces.append(values)
            end = start + values.shape[axis]
    return concat(pieces, axis)


def _interleaved(parts: list[Part], axis: int, extent: Extent, step: Extent) -> Node:
    """Parts whose elements lie `step` apart: with the axis in rows of `step`, each lies in one column."""
    rows, columns = dims.ceil_div(extent, step), defaultdict(list)
    for start, values in parts:
        columns[start % step].append((start // step, values))
    shape = with_extent(parts[0][1].shape, axis, rows)
    upright = (*shape[: axis + 1], 1, *shape[axis + 1 :])
    filled = [
        (phase, reshape(total([_joined(layer, axis, rows) for layer in _layers(column, axis)]), upright))
        for phase, column in sorted(columns.items())
    ]
    return sliced(reshape(_joined(filled, axis + 1, step), with_extent(shape, axis, rows * step)), axis, 0, extent)
