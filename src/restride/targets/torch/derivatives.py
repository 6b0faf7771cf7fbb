"""The derivatives of a segment, which are segments too."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from restride._support.cache import BoundedCache
from restride._support.dtypes import is_inexact
from restride.graph import Map, Node, Reshape, Source, dims, gradients, unknowns, walk
from restride.runtime import Segment
from restride.targets.torch.extents import is_extent

Value = TypeVar("Value")
DERIVED_PER_SEGMENT = 32

_derived: WeakKeyDictionary[Segment, BoundedCache[Any]] = WeakKeyDictionary()
_serials = itertools.count()


def cache_of(segment: Segment) -> BoundedCache[Any]:
    """For what is derived from a segment, which lives as long as that does."""
    cache = _derived.get(segment)
    if cache is None:
        cache = _derived[segment] = BoundedCache(DERIVED_PER_SEGMENT)
    return cache


def cached(segment: Segment, key: object, make: Callable[[], Value]) -> Value:
    cache = cache_of(segment)
    found = cache.get(key)
    return cache.add(key, make()) if found is None else found


class Derivative:
    """A segment that reads some of another's arrays, at `positions`, and one seed for each of `seeds`."""

    def __init__(self, original: Segment, results: list[Node], seeds: Sequence[Source], conjugates: bool) -> None:
        read = set(unknowns(results)[0])
        places = {source: at for at, source in enumerate(original.sources) if source in read or is_extent(source)}
        fed = len(original.inputs)
        inputs = [source for source, at in places.items() if at < fed or isinstance(source.data, torch.Tensor)]
        self.positions = list(places.values())
        self._segment = Segment(results, [*inputs, *seeds], frozen=original.frozen, repeatable=original.repeatable)
        self._conjugates = conjugates
        self._constants = [source.data for source in self._segment.sources]
        self._seeds = range(len(inputs), len(inputs) + len(seeds))
        self._reads = [(slot, places[source]) for slot, source in enumerate(self._segment.sources) if source in places]

    def __call__(self, apply: Callable[..., list[Any]], arrays: Mapping[int, Any], seeds: Sequence[Any]) -> list[Any]:
        fed = self._constants.copy()
        for slot, position in self._reads:
            fed[slot] = arrays[position]
        for slot, seed in zip(self._seeds, seeds):
            fed[slot] = seed.conj() if self._conjugates else seed
        results = apply(self._segment, fed)
        return [result.conj_physical() for result in results] if self._conjugates else results


def _seed(node: Node) -> tuple[Source, Node]:
    """An input of a node's shape and dtype. An input's extent must be an int or a symbol, and not an expression."""
    shape = tuple(extent if isinstance(extent, int) else dims.symbol(f"seed {next(_serials)}") for extent in node.shape)
    source = Source((), shape, node.dtype)
    return source, Reshape((source,), node.shape)


def pullback(segment: Segment, wanted: tuple[int, ...], given: tuple[int, ...]) -> Derivative:
    """The gradients of the sources at `wanted`, from those of the outputs at `given`."""

    def make() -> Derivative:
        outputs = [segment.outputs[position] for position in given]
        seeds, cotangents = zip(*map(_seed, outputs))
        results = gradients(outputs, cotangents, [segment.sources[position] for position in wanted])
        # PyTorch wants the conjugate transpose, which differs from the transpose only in arithmetic on complex values.
        conjugates = any(
            isinstance(node, Map) and any(value.dtype.kind == "c" for value in (node, *node.operands))
            for node in walk(results)
        )
        return Derivative(segment, results, seeds, conjugates)

    return cached(segment, ("pullback", wanted, given), make)


def pushforward(segment: Segment, given: tuple[int, ...]) -> Derivative:
    """The outputs' tangents, from those of the sources at `given`: the transpose of the pullback."""

    def make() -> Derivative:
        inputs = [segment.sources[position] for position in given]
        cotangents = [_seed(output)[1] for output in segment.outputs]
        seeds, tangents = zip(*map(_seed, inputs))
        results = gradients(gradients(segment.outputs, cotangents, inputs), tangents, cotangents)
        return Derivative(segment, results, seeds, conjugates=False)

    return cached(segment, ("pushforward", given), make)


def differentiable_outputs(segment: Segment, wanted: tuple[int, ...]) -> tuple[int, ...]:
    def make() -> tuple[int, ...]:
        active: set[Node] = {segment.sources[position] for position in wanted}
        active.update(node for node in walk(segment.outputs) if not active.isdisjoint(node.operands))
        return tuple(at for at, node in enumerate(segment.outputs) if node in active and is_inexact(node.dtype))

    return cached(segment, ("outputs", wanted), make)
