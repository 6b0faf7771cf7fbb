"""Arithmetic on each element alone."""

from __future__ import annotations

from dataclasses import dataclass

from restride._support.dtypes import BOOL, DType
from restride.graph.dims import Shape
from restride.graph.movement import full
from restride.graph.node import Node

_COMPARISONS = ("equal", "less")


@dataclass(eq=False, repr=False)
class Map(Node):
    """The NumPy function called `op`, on operands that have one shape and need no promotion.

    `op` is add, subtract, multiply, divide, negative, maximum, minimum, rint, equal, less or where.
    `element` is the result's dtype.
    """

    op: str
    element: DType

    @property
    def label(self) -> str:
        return self.op

    def result(self) -> tuple[Shape, DType]:
        return self.x.shape, self.element

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        match self.op, position:
            case ("add", _) | ("subtract", 0):
                return gradient
            case ("subtract", 1) | ("negative", 0):
                return apply("negative", gradient)
            case "multiply", _:
                return apply("multiply", gradient, self.operands[1 - position])
            case "divide", 0:
                return apply("divide", gradient, self.operands[1])
            case "divide", 1:
                return apply("negative", apply("multiply", gradient, apply("divide", self, self.operands[1])))
            case "maximum" | "minimum", _:
                # A tie goes to the first operand, so a value exactly on a clip's bound keeps its gradient.
                second_wins = apply("less", *self.operands[:: 1 if self.op == "maximum" else -1])
                return masked(gradient, second_wins, keep=position == 1)
            case "where", 1 | 2:
                return masked(gradient, self.x, keep=position == 1)
        return None


def apply(op: str, *operands: Node) -> Node:
    return Map(operands, op, BOOL if op in _COMPARISONS else operands[-1].dtype)


def masked(x: Node, condition: Node, keep: bool = True) -> Node:
    """`x` where `condition` equals `keep`, and zero elsewhere."""
    zero = full(x.shape, x.dtype)
    return apply("where", condition, x, zero) if keep else apply("where", condition, zero, x)
