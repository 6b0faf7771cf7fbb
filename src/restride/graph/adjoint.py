"""Reverse-mode differentiation: a gradient is another graph, made of the primitives' adjoints."""

from collections import defaultdict
from collections.abc import Sequence

from restride._support.dtypes import is_number
from restride.graph.movement import Slice, full, reshape
from restride.graph.node import Node, walk
from restride.graph.scatter import scattered, total


def gradients(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The gradient of each of `inputs`, given one cotangent for each output, of its shape and dtype.

    Complex values are transposed, not conjugated.
    """
    order = walk(outputs)
    active = set(inputs)
    for node in order:
        if is_number(node.dtype) and not active.isdisjoint(node.operands):
            active.add(node)
    original = _originals([node for node in order if node not in inputs])
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    slices: defaultdict[Node, list[tuple[Slice, Node]]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[original.get(output, output)].append(cotangent)
    totals = {}
    for node in reversed(order):
        if node not in active or (node not in terms and node not in slices):
            continue
        totals[node] = total(terms.pop(node, []) + scattered(slices.pop(node, [])))
        for position, operand in enumerate(node.operands):
            if operand not in active:
                continue
            operand = original.get(operand, operand)
            if isinstance(node, Slice):
                slices[operand].append((node, totals[node]))
            elif (term := node.adjoint(totals[node], position)) is not None:
                terms[operand].append(reshape(term, operand.shape))
    return [totals[node] if node in totals else full(node.shape, node.dtype) for node in inputs]


def _originals(order: Sequence[Node]) -> dict[Node, Node]:
    """For each slice, the earliest one that selects the same, so that a grid of tiles is put together row by row."""
    original: dict[Node, Node] = {}
    earliest: dict[object, Node] = {}
    for node in order:
        if isinstance(node, Slice):
            key = original.get(node.x, node.x), node.axis, node.start, node.step, node.count
            original[node] = earliest.setdefault(key, node)
    return original
