"""Running totals along one axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from restride._support.dtypes import INT64, Array, DType, accumulator
from restride._support.reductions import REDUCTION_BY, identity_of
from restride.graph import dims
from restride.graph.casts import cast
from restride.graph.dims import Shape
from restride.graph.elementwise import Term
from restride.graph.movement import broadcast, reshape, sliced
from restride.graph.node import Iota, Node
from restride.graph.windows import Paste

SCANNING = ("add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
"""The scalar operations that a scan can combine by."""


@dataclass(eq=False, repr=False)
class Scan(Node):
    """Each result is `op` of the result before it on `axis`, and of its own term. The first is its term.

    Terms are taken in that order, and every step rounds to the operand's dtype.
    """

    axis: int
    op: str = "add"

    def result(self) -> tuple[Shape, DType]:
        return self.x.shape, self.x.dtype

    @property
    def identity(self) -> Array:
        """A total that leaves the first term as it is, even if that is -0.0."""
        zero = np.zeros((), self.dtype)
        if self.op in ("maximum", "minimum"):
            return identity_of(REDUCTION_BY[self.op], self.dtype)
        if self.op == "multiply":
            return np.ones((), self.dtype)
        if self.op == "bitwise_and":
            return np.asarray(~zero)
        return zero if self.dtype.kind in "biu" else np.asarray(-zero)

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        if self.op == "add":
            return self._sums_to_the_end(Term(gradient)).node
        if self.dtype.kind in "biu":
            return None
        return self._of_products(Term(gradient)) if self.op == "multiply" else self._of_extremes(gradient)

    def _sums_to_the_end(self, terms: Term) -> Term:
        def flipped(x: Node) -> Node:
            count = x.shape[self.axis]
            return reshape(sliced(x, self.axis, count - 1, count, -1), x.shape)

        wide = cast(terms.node, accumulator(terms.dtype))
        return Term(flipped(Scan((flipped(wide),), self.axis))).cast(terms.dtype)

    def _of_products(self, gradient: Term) -> Node:
        """A factor is divided out of the later products. For the first zero they are computed again without it."""
        x = Term(self.x)
        zeros = Term(Scan((x.equals(0).cast(INT64).node,), self.axis))
        is_first_zero = x.equals(0) & zeros.equals(1)
        without_it = Term(Scan((x.replaced(is_first_zero, 1).node,), self.axis, self.op))
        before = self._sums_to_the_end(gradient * Term(self)) / x.replaced(x.equals(0), 1)
        return before.only(zeros.equals(0)).replaced(is_first_zero, self._sums_to_the_end(gradient * without_it)).node

    def _of_extremes(self, gradient: Node) -> Node:
        """Each result's gradient goes to the latest term that equals it, as in PyTorch."""
        x, size = Term(self.x), dims.product(self.shape)
        places = Term(broadcast(reshape(Iota((), size), self.shape), self.shape))
        winners = Scan((places.only(x.equals(Term(self)) | x.is_nan()).node,), self.axis, "maximum")
        wide = reshape(cast(gradient, accumulator(self.dtype)), (size, 1))
        total = Paste((wide, reshape(winners, (size, 1))), "sum", np.zeros((), wide.dtype), (0,), (size,), "raise")
        return reshape(cast(total, self.dtype), self.shape)
