"""Segments on Dask arrays: each chunk of each result is one fused task."""

import functools
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array
import numpy as np
from dask.core import flatten
from dask.delayed import Delayed
from dask.utils import parse_bytes

from restride._support.dtypes import Array, accumulator
from restride._support.errors import BackendError
from restride.arrays import DeviceView, Stored, adapter
from restride.arrays.dask import Chunks
from restride.arrays.writing import store
from restride.graph import Node, Reduce, Scan, Source, cast, rebuild, unknowns, walk
from restride.runtime import Segment, Shaped, placement
from restride.targets.dask.chunks import Sizes, chunks_of
from restride.targets.dask.layer import Needs, lazy_array
from restride.targets.dask.needs import localize
from restride.targets.dask.reductions import Level, levels
from restride.targets.dask.scans import chained

# A smaller array travels inside each task that reads it. A larger one becomes a Dask array, and is sent once.
_INLINE_BYTES = 1 << 16


def run(segment: Segment, arrays: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
    """Lazy Dask arrays or, with `outs`, those arrays filled now."""
    bound = segment.bind(arrays)
    if outs is not None:
        targets = placement.writable_views(outs, len(bound.outputs))
        placement.check_targets(targets, bound.results)
    # New leaves, so that no task holds on to a whole source.
    leaves: dict[Node, Source] = {source: Source((), source.shape, source.dtype) for source in bound.sources}
    outputs = rebuild(bound.outputs, lambda node: leaves.get(node, node))
    at_hand: dict[Node, Array] = {}
    chunked: dict[Node, Any] = {}
    for leaf, array in zip(leaves.values(), arrays):
        if not isinstance(array, dask.array.Array):
            array, values = _from_outside(array)
            if values is not None:
                at_hand[leaf] = values
        if array is not None:
            chunked[leaf] = array
    # Bad positions are reported now where they are known.
    shapes = [at_hand.get(leaf, Shaped(leaf.shape, leaf.dtype)) for leaf in leaves.values()]  # type: ignore[arg-type]
    Segment(outputs, list(leaves.values())).infer(shapes)
    outputs = rebuild(outputs, functools.partial(_computed_apart, chunked, at_hand))
    results = [_result(output, chunked, at_hand) for output in outputs]
    return results if outs is None else write(results, outs)


def write(results: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    """Compute Dask arrays into `outs`. This process writes, since a worker would only fill its own copy of an array."""
    views: list[Any] = [placement.writable_view(out) for out in outs]
    if DeviceView in map(type, views):
        raise BackendError("the arrays are on different devices: Dask chunks are on the host, and out= is not")
    # Every chunk is computed before the first is written, so the results may overwrite their sources.
    for result, view, out in zip(dask.persist(*results), views, outs):
        graph, places = result.__dask_graph__(), dask.array.core.slices_from_chunks(result.chunks)
        for place, key in zip(places, flatten(result.__dask_keys__())):
            chunk = Delayed(key, graph, layer=key[0])
            store(view.array if isinstance(view, Stored) else view, place, chunk.compute())
        adapter(out).mark_written(out)
    return list(outs)


class _Decoded:
    """A stored array as we read it. Dask itself would trust its `dtype`, which may be the one on disk."""

    def __init__(self, view: Stored) -> None:
        self.array, self.shape, self.dtype = view
        self.ndim, self.chunks = len(view.shape), getattr(view.array, "chunks", None)
        self._token = uuid.uuid4().hex  # or a query plan would read the array to name it

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        return Stored(self.array, self.shape, self.dtype).read(region)

    def __dask_tokenize__(self) -> str:
        return self._token


def _from_outside(array: Any) -> tuple[Any, Array | None]:
    """Another library's array as a Dask array, unless it is small; and its values, if they are in memory."""
    view = adapter(array).view(array)
    if isinstance(view, DeviceView):
        raise BackendError("the arrays are on different devices: Dask chunks are on the host")
    if isinstance(view, Stored) and not isinstance(view.array, np.ndarray):
        return dask.array.from_array(
            _Decoded(view), name=False, meta=np.empty((0,) * len(view.shape), view.dtype)
        ), None
    values = np.array(view.array if isinstance(view, Stored) else view, view.dtype)
    if values.nbytes <= _INLINE_BYTES:
        return None, values
    return dask.array.from_array(values, "auto" if not values.dtype.hasobject else -1, name=False), values


def _computed_apart(chunked: dict[Node, Any], at_hand: Mapping[Node, Array], node: Node) -> Node:
    """For a reduction or a scan across chunks, a new leaf, whose Dask array is added to `chunked`. Other nodes stay."""

    def leaf_of(array: Any) -> Node:
        chunked[leaf := Source((), array.shape, array.dtype)] = array
        return leaf

    if isinstance(node, Scan) and len(sizes := (*filter(None, _chunks(node.x, chunked, at_hand)[node.axis]),)) > 1:
        return chained(node, sizes, lambda part: _result(part, chunked, at_hand), leaf_of)
    if not isinstance(node, Reduce) or not (tree := levels(node, _chunks(node.x, chunked, at_hand))):
        return node
    partial = cast(node.x, accumulator(node.dtype))
    for level in tree:
        partial = leaf_of(_result(partial, chunked, at_hand, level))
    return cast(partial, node.dtype)


def _chunks(output: Node, chunked: Mapping[Node, Any], at_hand: Mapping[Node, Array]) -> tuple[Sizes, ...]:
    sources: dict[Node, Any] = {leaf: chunked[leaf] for leaf in unknowns([output])[0] if leaf in chunked}
    given: Any = {leaf: array.chunks for leaf, array in sources.items() if leaf not in at_hand}
    largest = max([array.dtype.itemsize * math.prod(map(max, array.chunks)) for array in sources.values()], default=0)
    return chunks_of(output, given, max(parse_bytes(dask.config.get("array.chunk-size")), int(largest)))


def _result(
    output: Node, chunked: Mapping[Node, Any], at_hand: Mapping[Node, Array], level: Level | None = None
) -> Any:
    """The Dask array of `output`, or of one level of a reduction over it."""
    leaves = unknowns([output])[0]
    sources = {leaf: chunked[leaf] for leaf in leaves if leaf in chunked}
    chunks = _chunks(output, chunked, at_hand) if level is None else level.result_chunks
    known: dict[Node, Array] = {leaf: at_hand[leaf] for leaf in leaves if leaf in at_hand}
    # A graph travels as a list with operands first, since pickle would otherwise recurse down a long chain.
    recipe = functools.partial(_recipe, walk([output]), list(sources), known, level)
    return lazy_array("restride", recipe, list(sources.values()), chunks, output.dtype)


def _recipe(
    graph: list[Node], sources: list[Node], at_hand: dict[Node, Array], level: Level | None, cells: Sequence[range]
) -> tuple[Any, Needs]:
    local, needs = localize(graph[-1], cells if level is None else level.operand_cells(cells), at_hand)
    local = local if level is None else level.applied(local)
    inline = {leaf: at_hand[leaf] for leaf in unknowns([local])[0] if leaf in at_hand and leaf not in sources}
    positions = {leaf: position for position, leaf in enumerate(sources)}
    needed = [(positions[leaf], region) for leaf, region in needs if leaf in positions]
    return functools.partial(_compute, walk([local]), sources, inline), needed


def _compute(graph: list[Node], sources: list[Any], inline: dict[Any, Array], chunks: list[Chunks]) -> Array:
    segment = Segment(graph[-1:], [*sources, *inline])
    return segment.run([*chunks, *inline.values(), *segment.held])[0]
