"""Named inputs: declaring them, and matching what the caller gives later to the sources of a segment."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import targets
from restride._support.dtypes import as_dtype, native
from restride._support.errors import ShapeError
from restride.arrays import library_of
from restride.graph import Dim, Extent, Node, Source, dims, unknowns
from restride.runtime import Segment, Shaped

_unnamed = itertools.count()


def declared(shape: Sequence[int | str | Dim | None], dtype: Any, name: str | None) -> Source:
    """The source for the arguments of `input`."""
    name = f"input_{next(_unnamed)}" if name is None else name
    if not isinstance(name, str) or name == "out":
        raise ValueError(f"input: name must be a string other than 'out', not {name!r}")
    extents: list[Extent] = []
    for axis, extent in enumerate([shape] if isinstance(shape, int | np.integer | str | Dim) else shape):
        if extent is None or isinstance(extent, str):
            extent = dims.symbol(f"{name}.shape[{axis}]" if extent is None else extent)
        elif isinstance(extent, Dim):
            atom = dims.symbol_atom(extent)
            if atom is None or atom.op != "symbol":
                raise ShapeError(f"input: axis {axis} must be an int, a name or None, not the expression {extent}")
        elif operator.index(extent) < 0:
            raise ShapeError(f"input: axis {axis} has the negative extent {extent}; None stands for an unknown one")
        extents.append(extent if isinstance(extent, Dim) else operator.index(extent))
    source = Source((), tuple(extents), native(as_dtype(dtype)), name)
    for atom in filter(None, [dims.symbol_atom(extent) for extent in extents]):
        atom.origins.pop(name, None)
        atom.origins.add(name, source)
    return source


def segment_of(node: Node, inputs: dict[str, Any]) -> Segment:
    """The segment whose arguments are the named inputs that `node` needs."""
    leaves = unknowns([node], offered=inputs)[0]
    if any(leaf.data is None and leaf.name is None for leaf in leaves):
        raise TypeError("a tensor that stands for an argument of a traced function has no values yet")
    return Segment([node], [leaf for leaf in leaves if leaf.data is None])


def missing(segment: Segment, inputs: dict[str, Any]) -> set[str]:
    return {str(source.name) for source in segment.inputs if source.name not in inputs}


def fed(segment: Segment, inputs: dict[str, Any], shapes_allowed: bool) -> list[Any]:
    """A value for each of the segment's sources, from arrays, lists, nodes and, with `shapes_allowed`, shapes."""
    if names := missing(segment, inputs):
        raise TypeError(f"this tensor needs the inputs {sorted(names)}, by keyword; it got {sorted(inputs)}")
    values = [
        _fed_value(source, inputs[str(source.name)], shapes_allowed, position in segment.deciding)
        for position, source in enumerate(segment.inputs)
    ]
    return [*values, *segment.held]


def _fed_value(source: Source, value: Any, shapes_allowed: bool, values_matter: bool) -> Any:
    if isinstance(value, Node):
        segment = segment_of(value, {})
        arrays = fed(segment, {}, shapes_allowed=False)
        if shapes_allowed and not values_matter:
            return Shaped(segment.infer(arrays)[0], value.dtype)
        return targets.run(segment, arrays)[0]
    if library_of(value) is not None:
        return value
    flat = isinstance(value, tuple | list) and all(isinstance(item, int | np.integer) for item in value)
    if shapes_allowed and flat and (isinstance(value, tuple) or not values_matter):
        if any(extent < 0 for extent in value):
            raise ShapeError(f"input {source.name!r} cannot have the shape {value}: an extent is negative")
        return Shaped(tuple(map(int, value)), source.dtype)
    given = np.asarray(value)
    if given.size and given.dtype.kind in "fc" and source.dtype.kind in "biu":
        raise TypeError(f"input {source.name!r} was declared with dtype {source.dtype}, and got {given.dtype} values")
    return np.asarray(value, source.dtype)
