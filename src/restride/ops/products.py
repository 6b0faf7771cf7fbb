"""Sums of products whose summed extent is tiny, such as a pixel times a colour matrix.

Their terms are spelled out, so they fuse with their neighbours. A longer sum is work for a library of linear algebra.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from restride._support.dtypes import accumulator, is_float, native
from restride._support.errors import ShapeError
from restride._support.symbolic import fixed
from restride.graph import Extent, Node, cast, dims, full, require, reshape
from restride.graph.elementwise import Term
from restride.graph.movement import sliced, transpose
from restride.ops.shaping import broadcast_together
from restride.ops.ufuncs import UnsupportedError, check_dtype

Labels = Sequence[Hashable]
"""A name for each axis of an array."""

_MOST_TERMS = 9


def matmul(a: Node, b: Node) -> Node:
    """`a @ b`."""
    if not a.ndim or not b.ndim:
        raise ShapeError("matmul: an operand has no axes")
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    first, second = ([*range(2 - x.ndim, 0)] for x in (a, b))
    labels = [*first, *rows, "sum"], [*second, "sum", *columns]
    a = _with_equal_extents(a, a.ndim - 1, b, max(b.ndim - 2, 0), "matmul")
    return contract((a, b), labels, [*max(first, second, key=len), *rows, *columns], "matmul")


def dot(a: Node, b: Node, axis: int, op: str) -> Node:
    """The sum over the last axis of `a` and one axis of `b`. All their other axes follow one another in the result."""
    first, second = [*range(a.ndim - 1), "sum"], [*range(a.ndim, a.ndim + b.ndim)]
    labels = first, [*second[:axis], "sum", *second[axis + 1 :]]
    kept = [label for label in itertools.chain(*labels) if label != "sum"]
    return contract((_with_equal_extents(a, a.ndim - 1, b, axis, op), b), labels, kept, op)


def _with_equal_extents(a: Node, first: int, b: Node, second: int, op: str) -> Node:
    is_equal = dims.equal(a.shape[first], b.shape[second])
    return require(a, is_equal, f"{op}: the summed axes of shapes {{}} and {{}} differ", a.shape, b.shape)


def contract(
    operands: Sequence[Node], labels: Sequence[Labels], result: Labels, op: str, most: int = _MOST_TERMS
) -> Node:
    """The product of the operands, summed over the axes that `result` does not name. An axis of extent 1 broadcasts.

    Floats are summed in order from zero, each with one fused multiply-add, as BLAS does.
    """
    if any(max(Counter(names).values(), default=1) > 1 for names in (*labels, result)):
        raise UnsupportedError(f"{op}: a diagonal is not fused")
    dtype = native(np.result_type(*[x.dtype for x in operands]))
    for each in (dtype, *[native(x.dtype) for x in operands]):
        check_dtype(op, each, "biuf")
    summed = [label for label in dict.fromkeys(itertools.chain(*labels)) if label not in result]
    aligned = [_aligned(x, names, [*result, *summed]) for x, names in zip(operands, labels, strict=True)]
    factors = broadcast_together([cast(cast(x, dtype), accumulator(dtype)) for x in aligned], op)
    shape, extents = factors[0].shape[: len(result)], factors[0].shape[len(result) :]
    if not dims.is_known(*extents) or math.prod(extents) > most:
        raise UnsupportedError(f"{op}: only sums of up to {most} products are fused")
    total = Term(full(shape, accumulator(dtype)))
    for index in itertools.product(*[range(fixed(extent)) for extent in extents]):
        *others, last = [Term(_at(factor, index, shape)) for factor in factors]
        first = functools.reduce(Term.__mul__, others)
        total = first.apply("fused_multiply_add", last, total) if is_float(dtype) else total + first * last
    return total.cast(dtype).node


def _aligned(x: Node, names: Labels, order: Labels) -> Node:
    """With an axis for each of `order`."""
    moved = transpose(x, [names.index(label) for label in order if label in names])
    return reshape(moved, [x.shape[names.index(label)] if label in names else 1 for label in order])


def _at(x: Node, index: Sequence[int], shape: Sequence[Extent]) -> Node:
    for axis, position in enumerate(index, len(shape)):
        x = sliced(x, axis, position, 1)
    return reshape(x, shape)
