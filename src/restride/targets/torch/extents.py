"""A segment's extents as PyTorch's integers, which may be symbolic."""

from collections.abc import Sequence
from typing import Any

from restride._support.dtypes import BOOL
from restride.graph import Binding, Extent, Node, Source, dims
from restride.runtime import Segment

_EXTENT = "an extent"


class DataDependentError(TypeError):
    """An extent depends on the values in a tensor."""

    def __str__(self) -> str:
        return (
            "the result's shape depends on the values in a tensor, which a graph that PyTorch traces does not have: "
            "pass a Python int, or move a window of fixed size with crops or take"
        )


def extent_source(symbol: Extent) -> Source:
    """An empty input that only gives a symbol its value. It is fed an integer."""
    return Source((), (symbol, 0), BOOL, _EXTENT)


def is_extent(source: Source) -> bool:
    return source.name == _EXTENT


def _unreadable(node: Node) -> Sequence[int]:
    raise DataDependentError


def symbolic_binding(symbols: dict[str, Any]) -> Binding:
    """Evaluates extents over PyTorch's symbolic integers, which turn each comparison into a guard."""
    return Binding(symbols, _unreadable)


def binding_for(segment: Segment, arrays: Sequence[Any]) -> Binding:
    """The segment's extents, from the shapes of the arrays that it is fed."""
    symbols = {
        atom.args[0]: extent
        for source, array in zip(segment.sources, arrays)
        for declared, extent in zip(source.shape, [array] if is_extent(source) else array.shape)
        if (atom := dims.symbol_atom(declared)) is not None
    }
    return symbolic_binding(symbols)
