"""Reverse-mode differentiation: a gradient is another graph, made of the primitives' adjoints."""

from collections import defaultdict
from collections.abc import Sequence

from restride._support.dtypes import accumulator, is_number
from restride.graph.elementwise import apply, cast
from restride.graph.movement import full, reshape
from restride.graph.node import Node, walk


def gradients(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The gradient of each of `inputs`, given one cotangent for each output, of its shape and dtype.

    Complex values are transposed, not conjugated.
    """
    order = walk(outputs)
    active = set(inputs)
    for node in order:
        if is_number(node.dtype) and not active.isdisjoint(node.operands):
            active.add(node)
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[output].append(cotangent)
    totals = {}
    for node in reversed(order):
        if node not in terms:
            continue
        totals[node] = _total(terms.pop(node))
        for position, operand in enumerate(node.operands):
            term = node.adjoint(totals[node], position) if operand in active else None
            if term is not None:
                terms[operand].append(reshape(term, operand.shape))
    return [totals[node] if node in totals else full(node.shape, node.dtype) for node in inputs]


def _total(terms: list[Node]) -> Node:
    """A balanced sum, so that the gradient of many slices plans in near-linear time."""
    dtype = terms[0].dtype
    if len(terms) > 2:
        terms = [cast(term, accumulator(dtype)) for term in terms]
    while len(terms) > 1:
        paired = len(terms) // 2 * 2
        terms = [apply("add", a, b) for a, b in zip(terms[:paired:2], terms[1::2])] + terms[paired:]
    return cast(terms[0], dtype)
