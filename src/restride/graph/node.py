"""What all primitives share, the leaves, and ways to walk a graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from restride._support.dtypes import INT64, DType
from restride._support.errors import ShapeError
from restride.graph.dims import Dim, Extent, Shape

MAX_RANK = 64
MAX_DEPTH = 100_000
MAX_BYTES = 2**63 - 1

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    """One value in a graph. Operations check arguments; a primitive trusts them."""

    operands: tuple[Node, ...]
    shape: Shape = field(init=False)
    dtype: DType = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        shape, dtype = self.result()
        if len(shape) > MAX_RANK:
            raise ShapeError(f"{self.label}: the result has {len(shape)} axes, and the limit is {MAX_RANK}")
        if math.prod([extent for extent in shape if isinstance(extent, int) and extent]) * dtype.itemsize > MAX_BYTES:
            raise ShapeError(f"{self.label}: the size of a {dtype} array of shape {shape} overflows 64 bits")
        depth = max([operand.depth for operand in self.operands], default=0) + 1
        if depth > MAX_DEPTH:
            raise ShapeError(f"{self.label}: the chain is longer than the limit of {MAX_DEPTH:,} primitive steps")
        object.__setattr__(self, "depth", depth)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)

    def __setattr__(self, name: str, value: object) -> None:
        # One guard for every primitive: frozen dataclasses would generate their own, and slow the import.
        if "shape" in self.__dict__:
            raise AttributeError(f"a node is immutable, so its {name} cannot be set")
        self.__dict__[name] = value

    def result(self) -> tuple[Shape, DType]:
        """The shape rule."""
        raise NotImplementedError

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        """The gradient of the operand at `position`, given this node's; None where it is zero."""
        raise NotImplementedError

    @property
    def x(self) -> Node:
        """The operand that holds the data."""
        return self.operands[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        return f"{self.label}({self.dtype}{list(self.shape)})"


@dataclass(eq=False, repr=False)
class Source(Node):
    """An array from outside: held in `data`, or fed by `name` when the graph runs."""

    extents: Shape
    element: DType
    name: str | None = None
    data: Any = None
    serial: int = field(default_factory=_serials.__next__)

    def result(self) -> tuple[Shape, DType]:
        return self.extents, self.element


@dataclass(eq=False, repr=False)
class Iota(Node):
    """The integers from 0 up to `count`."""

    count: Extent

    def result(self) -> tuple[Shape, DType]:
        return (self.count,), INT64


@dataclass(eq=False, repr=False)
class Guard(Node):
    """Its operand, unchanged, under a rule that can only be checked at run time."""

    condition: Extent
    error: type[Exception]
    message: str
    values: tuple[object, ...]

    def result(self) -> tuple[Shape, DType]:
        return self.x.shape, self.x.dtype

    def adjoint(self, gradient: Node, position: int) -> Node:
        return replace(self, operands=(gradient,))


def require(x: Node, condition: Extent, message: str, *values: object, error: type[Exception] = ShapeError) -> Node:
    """`x`, provided that `condition` holds: checked now if it is known, and otherwise before the graph runs.

    `values` fill the message's `{}` fields, with their unknown extents bound.
    """
    if isinstance(condition, Dim):
        return Guard((x,), condition, error, message, values)
    if not condition:
        raise error(message.format(*values))
    return x


def walk(outputs: Iterable[Node]) -> list[Node]:
    """Every node that `outputs` are made from, each after its operands."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend([(operand, False) for operand in reversed(node.operands)])
    return order


def rebuild(outputs: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """A graph in which each node, once it has its new operands, is replaced by `change(node)`."""
    changed: dict[Node, Node] = {}
    for node in walk(outputs):
        operands = tuple([changed[operand] for operand in node.operands])
        changed[node] = change(node if operands == node.operands else replace(node, operands=operands))
    return [changed[node] for node in outputs]
