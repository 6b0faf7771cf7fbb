"""A bound graph apart from its sizes. Graphs of one pattern differ only in extents and in where slices begin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from restride._support.cache import value_key
from restride._support.symbolic import all_fixed
from restride.graph.filters import Filter
from restride.graph.hints import Shared
from restride.graph.movement import Broadcast, Reduce, Reshape, Slice
from restride.graph.node import Iota, Node, Source, walk
from restride.graph.resampling import Resample, Resized
from restride.graph.windows import Fold, Paste, Unfold

_SIZES: dict[type[Node], tuple[str, ...]] = {
    Source: ("extents",),
    Iota: ("count",),
    Reshape: ("extents",),
    Shared: ("extents",),
    Broadcast: ("extents",),
    Reduce: ("extents",),
    Slice: ("start", "count"),
    Unfold: ("grids",),
    Fold: ("grids",),
    Resample: ("axes",),
}
_NOT_STRUCTURE = ("operands", "name", "data", "serial")
_parameters: dict[type[Node], list[str]] = {}


class _Place(int):
    """A position among a pattern's numbers."""


class _Template(NamedTuple):
    kind: type[Node]
    operands: tuple[int, ...]
    parameters: dict[str, Any]


class ResizedAxis(NamedTuple):
    """`size` and `count` are the positions, among a pattern's numbers, of the extents before and after."""

    filter: Filter
    size: int
    count: int  # type: ignore[assignment]


class Pattern:
    """`numbers` are the sizes of the graph that it was taken from. Equal patterns have equal `key`s.

    Any other parameter that is symbolic gets fixed.
    """

    def __init__(self, outputs: Sequence[Node], sources: Sequence[Source]) -> None:
        self.numbers: list[Any] = []
        self.resized: list[ResizedAxis] = []
        self._templates: list[_Template] = []
        self._sources, self.results = len(sources), len(outputs)
        places: dict[Node, int] = {}
        key: list[object] = []
        for node in dict.fromkeys([*sources, *walk(outputs)]):
            kind, places[node] = type(node), len(places)
            sizes, parameters = _SIZES.get(kind, ()), {}
            for name in _parameter_names(kind):
                value = getattr(node, name)
                parameters[name] = self._taken_out(node, name, value) if name in sizes else all_fixed(value)
            operands = tuple([places[operand] for operand in node.operands])
            self._templates.append(_Template(kind, operands, parameters))
            key += (
                kind,
                operands,
                *[value_key(v) if kind in (Fold, Paste, Resample) else v for v in parameters.values()],
            )
        self._outputs = tuple([places[output] for output in outputs])
        self.key = (*key, self._outputs, self._sources)

    def _taken_out(self, node: Node, name: str, value: Any) -> Any:
        if name == "grids":
            return tuple([all_fixed(self._with_places(grid, "size", "count")) for grid in value])
        if name == "axes":
            axes = tuple([all_fixed(self._with_places(each, "extent")) for each in value])
            self.resized += [
                ResizedAxis(each.filter, self._place(node.x.shape[each.axis]), each.extent) for each in axes
            ]
            return axes
        return tuple(map(self._place, value)) if name == "extents" else self._place(value)

    def _with_places(self, record: Any, *names: str) -> Any:
        return record._replace(**{name: self._place(getattr(record, name)) for name in names})

    def _place(self, number: Any) -> _Place:
        self.numbers.append(number)
        return _Place(len(self.numbers) - 1)

    def graph(
        self, numbers: Sequence[Any], data: Mapping[int, Any], refilter: Callable[[Node, Resized], Filter] | None = None
    ) -> tuple[list[Node], list[Source]]:
        """The outputs and the sources, with other sizes. `data` is what the sources at some positions hold.

        `refilter` gives each resized axis of an operand another filter, in the order of `resized`.
        """

        def filled(value: Any) -> Any:
            if isinstance(value, tuple):
                return getattr(type(value), "_make", tuple)(map(filled, value))
            return numbers[value] if type(value) is _Place else value

        nodes: list[Any] = []
        for kind, places, parameters in self._templates:
            operands = tuple([nodes[place] for place in places])
            values = {name: filled(value) for name, value in parameters.items()}
            if kind is Source:
                values["data"] = data.get(len(nodes))
            elif kind is Resample and refilter is not None:
                values["axes"] = tuple([each._replace(filter=refilter(operands[0], each)) for each in values["axes"]])
            nodes.append(kind(operands, **values))
        return [nodes[place] for place in self._outputs], nodes[: self._sources]


def _parameter_names(kind: type[Node]) -> list[str]:
    if kind not in _parameters:
        _parameters[kind] = [item.name for item in fields(kind) if item.init and item.name not in _NOT_STRUCTURE]
    return _parameters[kind]
