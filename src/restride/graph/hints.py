"""Primitives that mean what another does, and also tell the planner how they are best computed."""

from dataclasses import dataclass

from restride.graph.movement import Broadcast, Reshape, Slice, Transpose
from restride.graph.node import Node, Source
from restride.graph.windows import Crops


@dataclass(eq=False, repr=False)
class Shared(Reshape):
    """Its operand, which is stored if its elements are read more than once, as one filter's are by the next."""

    @property
    def label(self) -> str:
        return self.x.label

    def adjoint(self, gradient: Node, position: int) -> Node:
        return shared(gradient)


@dataclass(eq=False, repr=False)
class Samples(Crops):
    """Single cells at positions that cost less to compute in the kernel than to read from a table."""


def shared(x: Node) -> Node:
    """A view of what is in memory already stays as it is."""
    viewed = x
    while type(viewed) in (Reshape, Slice, Transpose, Broadcast):
        viewed = viewed.x
    return x if isinstance(viewed, Source) or isinstance(x, Shared) else Shared((x,), x.shape)
