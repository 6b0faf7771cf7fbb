"""One kernel's work on an image, with its random parameters apart from what is compiled."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from restride.graph import Node, Shape, broadcast, reshape
from restride.graph.elementwise import Term
from restride.graph.movement import sliced


class Role(enum.Enum):
    """Which steps share a pass. Passes are kept short, so that random orders and choices make few programs."""

    VIEW = enum.auto()
    """torchvision gives a view. It is part of a pass only where the next step is pointwise."""
    LIGHT = enum.auto()
    """It shares a pass with its like."""
    COLOUR = enum.auto()
    """It is pointwise, and has a pass of its own."""
    FILTER = enum.auto()
    SAMPLING = enum.auto()
    """It shares a pass with the crops that follow, and so computes only what they keep."""
    PATCH = enum.auto()
    """It writes a few cells, in torchvision's own code."""

    __hash__ = object.__hash__


class Step(NamedTuple):
    """`form` is a formula and its constant arguments. `plain` does the same in torchvision."""

    role: Role
    form: tuple[Any, ...]
    plain: Callable[..., torch.Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    floats: Sequence[float] = ()
    sizes: Sequence[int] = ()


class Operands:
    """The floats and the sizes of a pass, which its formulas take in the order of its steps."""

    def __init__(self, floats: Node, sizes: Iterator[Any]) -> None:
        self._floats, self._taken, self._sizes = floats, 0, sizes

    def vector(self, count: int) -> Node:
        self._taken += count
        return sliced(self._floats, 0, self._taken - count, count)

    def scalar(self, shape: Shape) -> Term:
        return Term(broadcast(reshape(self.vector(1), ()), shape))

    def sizes(self, count: int) -> list[Any]:
        return [next(self._sizes) for _ in range(count)]
