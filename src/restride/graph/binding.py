"""Giving unknown extents their values, which turns a graph into one that holds only ints."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import fields, replace
from typing import Any

from restride._support.errors import ShapeError
from restride._support.symbolic import greatest, least
from restride.graph.dims import Atom, Dim, symbol_atom
from restride.graph.node import Guard, Node, Source, require, walk

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": least,
    "max": greatest,
    "nonnegative": lambda value: int(value >= 0),
    "zero": lambda value: int(value == 0),
}


class Binding:
    """The values of a graph's unknowns.

    `symbols` maps names to extents. `read` gives the flat values of a bound integer node, and is asked only
    for nodes that a shape depends on.
    """

    def __init__(self, symbols: dict[str, int], read: Callable[[Node], Sequence[int]]) -> None:
        self._symbols = symbols
        self._read = read
        self._atoms: dict[Atom, int] = {}
        self._values: dict[Node, Sequence[int]] = {}
        self.nodes: dict[Node, Node] = {}

    def value(self, parameter: Any) -> Any:
        """`parameter` with each `Dim` in it replaced by its int."""
        if isinstance(parameter, Dim):
            return sum([factor * math.prod(map(self._atom, atoms)) for atoms, factor in parameter.terms.items()])
        if isinstance(parameter, tuple | list):
            return getattr(type(parameter), "_make", type(parameter))(map(self.value, parameter))
        return parameter

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            self._atoms[atom] = self._evaluate(atom)
        return self._atoms[atom]

    def _evaluate(self, atom: Atom) -> int:
        if atom.op == "symbol":
            if atom.args[0] not in self._symbols:
                raise ShapeError(f"the extent {atom} belongs to an input that was not given")
            return self._symbols[atom.args[0]]
        if atom.op == "element":
            node, position = atom.args
            if node not in self._values:
                self._values[node] = self._read(bind([node], self)[0])
            return self._values[node][position]
        if atom.op == "where":
            return self.value(atom.args[1 if self.value(atom.args[0]) else 2])
        return _FUNCTIONS[atom.op](*map(self.value, atom.args))


def bind(outputs: Sequence[Node], binding: Binding) -> list[Node]:
    """The graph with every extent known and every guard checked, in the order in which they were built."""
    bound = binding.nodes
    for node in walk(outputs):
        if node in bound:
            continue
        operands = tuple([bound[operand] for operand in node.operands])
        if isinstance(node, Guard):
            holds = binding.value(node.condition)
            values = () if holds else binding.value(node.values)
            bound[node] = require(operands[0], holds, node.message, *values, error=node.error)
            continue
        changes = {name: binding.value(value) for name, value in _parameters(node) if _dims(value)}
        bound[node] = replace(node, operands=operands, **changes) if changes or operands != node.operands else node
    return [bound[node] for node in outputs]


def unknowns(
    outputs: Sequence[Node], inputs: Sequence[Source] = (), offered: Container[object] = ()
) -> tuple[list[Source], list[Source], bool]:
    """A graph's sources, those among them whose values decide a shape, and whether it needs binding at all.

    An extent that neither a source nor one of `inputs` declares adds an input that does: the latest of those whose
    names are `offered`, or else the latest of all.
    """
    sources: dict[Source, None] = {}
    deciding: dict[Source, None] = {}
    atoms: set[Atom] = set()
    seen: set[tuple[Node, bool]] = set()
    roots = [(outputs, False)]
    for nodes, decides in roots:
        for node in walk(nodes):
            if (node, decides) in seen:
                continue
            seen.add((node, decides))
            if isinstance(node, Source):
                sources[node] = None
                if decides:
                    deciding[node] = None
            stack = [dim for _, value in _parameters(node) for dim in _dims(value)]
            while stack:
                for atom in [atom for term in stack.pop().terms for atom in term if atom not in atoms]:
                    atoms.add(atom)
                    if atom.op == "element":
                        roots.append(([atom.args[0]], True))
                    stack.extend(_dims(atom.args))
    declared = {symbol_atom(extent) for source in (*sources, *inputs) for extent in source.shape}
    for atom in sorted(atoms - declared, key=operator.attrgetter("serial")):
        if atom.origins:
            sources[atom.origins[sorted(atom.origins, key=offered.__contains__)[-1]]] = None
    return list(sources), list(deciding), bool(atoms)


_PARAMETER_NAMES: dict[type[Node], list[str]] = {}


def _parameters(node: Node) -> list[tuple[str, object]]:
    kind = type(node)
    if kind not in _PARAMETER_NAMES:
        _PARAMETER_NAMES[kind] = [item.name for item in fields(kind) if item.init and item.name != "operands"]
    return [(name, getattr(node, name)) for name in _PARAMETER_NAMES[kind]]


def _dims(parameter: object) -> list[Dim]:
    if isinstance(parameter, tuple | list):
        return [dim for item in parameter if type(item) is not int for dim in _dims(item)]
    return [parameter] if isinstance(parameter, Dim) else []
