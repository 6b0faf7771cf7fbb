"""From tensors that stand in for arrays to those arrays. Each call builds a graph, which is planned once."""

from collections.abc import Sequence
from types import CellType
from typing import Any

import numpy as np

from restride import targets
from restride._support.cache import BoundedCache, value_key
from restride.frontend import containers
from restride.frontend.tensor import Tensor
from restride.graph import Node, Source, unknowns
from restride.graph.patterns import Pattern
from restride.runtime import Explanation, Segment

_LARGEST_CONSTANT = 1 << 12

_segments: BoundedCache[Segment] = BoundedCache(256)


def _sources(tensors: Sequence[Tensor]) -> list[Source]:
    return unknowns([tensor._node for tensor in tensors])[0]


def can_compute(tensors: Sequence[Tensor]) -> bool:
    return all(source.data is not None for source in _sources(tensors))


def is_of_other_library(tensor: Tensor) -> bool:
    sources = _sources([tensor])
    return all(source.data is not None for source in sources) and any(source.name == ARGUMENT for source in sources)


ARGUMENT = "argument"
"""The name of a source that holds an array of the caller's, whose values are no part of the graph."""


def segment_of(
    nodes: Sequence[Node], arguments: Sequence[Source] = (), *, repeatable: bool = False
) -> tuple[Segment, list[Any]]:
    """A segment that holds no array of the caller's, and the arrays to run it on.

    Its results belong to the library of the `arguments`, even if they read none of those.
    """
    leaves, _, has_unknowns = unknowns(nodes)
    leaves = [*dict.fromkeys([*arguments, *leaves])]
    if has_unknowns:
        unshared = Segment(nodes, arguments, repeatable=repeatable)
        return unshared, [source.data for source in unshared.sources]
    constants = [leaf for leaf in leaves if _is_constant(leaf)]
    inputs = [leaf for leaf in leaves if not _is_constant(leaf)]
    pattern = Pattern(nodes, [*inputs, *constants])
    key = pattern.key, *pattern.numbers, repeatable, *[value_key(leaf.data) for leaf in constants]
    segment = _segments.get(key)
    if segment is None:
        held = {at: leaf.data.copy() for at, leaf in enumerate(constants, len(inputs))}
        outputs, sources = pattern.graph(pattern.numbers, held)
        segment = _segments.add(key, Segment(outputs, sources[: len(inputs)], frozen=True, repeatable=repeatable))
    return segment, [*[leaf.data for leaf in inputs], *segment.held]


def _is_constant(source: Source) -> bool:
    data = source.data
    return (
        source.name != ARGUMENT
        and type(data) is np.ndarray
        and data.nbytes <= _LARGEST_CONSTANT
        and not data.dtype.hasobject
    )


def arrays_of(tensors: Sequence[Tensor], explanations: list[Explanation] | None = None) -> list[Any]:
    """For a break. An argument that is unchanged is the caller's own array."""
    nodes = [tensor._node for tensor in tensors]
    new = [node for node in nodes if not isinstance(node, Source)]
    made: dict[Node, Any] = {}
    if new:
        segment, arrays = segment_of(new)
        if explanations is not None:
            explanations.append(segment.explain(arrays))
        made = dict(zip(new, targets.run(segment, arrays)))
    found = [node.data if isinstance(node, Source) else made[node] for node in nodes]
    return [
        array[()] if tensor._is_scalar and type(array) is np.ndarray else array for tensor, array in zip(tensors, found)
    ]


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    """A tensor that is returned twice gives one array."""
    return [*{id(leaf): leaf for leaf in containers.leaves_in(values) if issubclass(type(leaf), Tensor)}.values()]


def replaced(value: Any, arrays: dict[int, Any]) -> Any:
    if id(value) in arrays:
        return arrays[id(value)]
    if containers.is_tuple(value):
        return containers.rebuilt(value, [replaced(item, arrays) for item in value])
    if containers.is_container(type(value)):
        replace_within(value, arrays)
    return value


def replace_within(owner: Any, arrays: dict[int, Any]) -> None:
    if type(owner) is CellType:
        owner.cell_contents = replaced(owner.cell_contents, arrays)
        return
    container = owner if containers.is_container(type(owner)) else getattr(owner, "__dict__", {})
    items = containers.items_of(container) or {}
    if tensors_among([items]):
        containers.set_items(container, {key: replaced(item, arrays) for key, item in items.items()})


def with_tensors_computed(result: Any) -> Any:
    """A function that is given arrays returns arrays, though it may use `restride.lazy` for its own work."""
    tensors = tensors_among([result])
    if not tensors or not can_compute(tensors):
        return result
    return replaced(result, dict(zip(map(id, tensors), targets.run(*segment_of([each._node for each in tensors])))))
