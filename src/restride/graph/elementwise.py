"""Arithmetic on each element alone."""

from __future__ import annotations

from dataclasses import dataclass

from restride._support.dtypes import DType
from restride._support.scalars import rule_for
from restride.graph.casts import cast
from restride.graph.dims import Shape
from restride.graph.movement import full
from restride.graph.node import Node
from restride.graph.scalars import SCALARS


@dataclass(eq=False, repr=False)
class Map(Node):
    """The operation `op` of `SCALARS`, on operands that have one shape. `element` is the result's dtype."""

    op: str
    element: DType

    @property
    def label(self) -> str:
        return self.op

    def result(self) -> tuple[Shape, DType]:
        arity = rule_for(SCALARS, self.op, "the graph").arity
        if len(self.operands) != arity:
            raise TypeError(f"{self.op} takes {arity} operands, not {len(self.operands)}")
        return self.x.shape, self.element

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        derivative = SCALARS[self.op].derivatives[position]
        return derivative and derivative(*map(Term, (gradient, self, *self.operands))).node


def apply(op: str, *operands: Node) -> Node:
    return Map(operands, op, rule_for(SCALARS, op, "the graph").typing(operands[-1].dtype))


def masked(x: Node, condition: Node, keep: bool = True) -> Node:
    """`x` where `condition` equals `keep`, and zero elsewhere."""
    zero = full(x.shape, x.dtype)
    return apply("where", condition, x, zero) if keep else apply("where", condition, zero, x)


class Term:
    """A node with operators, for writing formulas. Nothing is promoted: a Python number takes its partner's dtype."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def like(self, value: Term | complex) -> Term:
        """A number as a term of this one's shape and dtype."""
        return value if isinstance(value, Term) else Term(full(self.node.shape, self.dtype, value))

    def apply(self, op: str, *others: Term | complex) -> Term:
        return Term(apply(op, self.node, *[self.like(other).node for other in others]))

    def cast(self, dtype: DType) -> Term:
        return Term(cast(self.node, dtype))

    def only(self, condition: Term) -> Term:
        return Term(masked(self.node, condition.node))

    def unless(self, condition: Term) -> Term:
        return Term(masked(self.node, condition.node, keep=False))

    def replaced(self, condition: Term, other: Term | complex) -> Term:
        """`other` where `condition` holds, and this term elsewhere."""
        return condition.apply("where", self.like(other), self)

    def equals(self, other: Term | complex) -> Term:
        return self.apply("equal", other)

    def is_nan(self) -> Term:
        return ~self.equals(self)

    def __neg__(self) -> Term:
        return self.apply("negative")

    def __invert__(self) -> Term:
        return self.apply("invert")

    def __and__(self, other: Term | int) -> Term:
        return self.apply("bitwise_and", other)

    def __or__(self, other: Term | int) -> Term:
        return self.apply("bitwise_or", other)

    def __add__(self, other: Term | complex) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | complex) -> Term:
        return self.apply("subtract", other)

    def __mul__(self, other: Term | complex) -> Term:
        return self.apply("multiply", other)

    def __truediv__(self, other: Term | complex) -> Term:
        return self.apply("divide", other)

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("less", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self
