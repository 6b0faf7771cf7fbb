"""The compiled forms of a key: for its own sizes, or for all sizes that pass some guards."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.cache import value_key
from restride._support.layout import address_of, array_at
from restride._support.symbolic import Derivation
from restride.frontend.log.graphs import Graph, graph_of
from restride.frontend.log.keys import Key, Role
from restride.frontend.log.replay import Batch
from restride.frontend.numbers import Number
from restride.graph.patterns import Pattern
from restride.runtime import Explanation, Segment
from restride.runtime.prepared import Prepared, Target
from restride.runtime.recipes import placed
from restride.runtime.settings import Settings
from restride.runtime.symbolic_segment import Instance, SymbolicSegment

_ON_HOST = (None, "numpy", "llvm")
_PAGE = 4096
_SMALL_SCRATCH, _MOST_SCRATCH, _SCRATCH_PER_USED = 64 << 20, 2 << 30, 4


def _segment_of(graph: Graph) -> Segment:
    return Segment([output.node for output in graph.outputs], list(graph.inputs), frozen=True)


def _buffers(places: Sequence[Any], batch: Batch, origins: Sequence[int]) -> list[Any]:
    """The frames after those of the memories are the constants."""
    memories, count = batch.memories, len(batch.memories)
    return [
        memories[at].buffer(origins[at] + offset, layout) if at < count else batch.constants[at - count]
        for at, offset, layout in places
    ]


class Kernel:
    """Making one plans it. That raises TypeError or ValueError for lines that cannot be fused."""

    def __init__(self, key: Key, settings: Settings) -> None:
        graph = graph_of(key)
        self._inputs = [(frame, 0, key.frames[frame][1]) for frame in graph.inputs.values()]
        self._outputs = [output[1:] for output in graph.outputs]
        self._segment = self._prepared = None
        if settings.backend not in _ON_HOST:
            self._segment = _segment_of(graph)
        elif graph.outputs:
            positions = {frame: position for position, frame in enumerate(graph.inputs.values())}
            targets = [Target(node, layout[1], positions.get(at), offset) for node, at, offset, layout in graph.outputs]
            strides = {source: key.frames[frame][1][1] for source, frame in graph.inputs.items()}
            self._prepared = Prepared(strides, targets, settings)

    def compile(self) -> bool:
        return self._prepared is None or self._prepared.compile()

    def explain(self, batch: Batch, origins: Sequence[int]) -> Explanation | None:
        if self._segment is None or not self._outputs:
            return None if self._prepared is None else self._prepared.explain()
        inputs, outs = _buffers(self._inputs, batch, origins), _buffers(self._outputs, batch, origins)
        given = [None if batch.memories[frame].is_late else out for (frame, *_), out in zip(self._outputs, outs)]
        return self._segment.explain(
            [*inputs, *self._segment.held], given if any(each is not None for each in given) else None
        )

    def bound(self, batch: Batch, origins: Sequence[int]) -> Callable[[], object]:
        """The run. If a signal's handler raises in the middle, another call does what is left."""
        inputs, outs = _buffers(self._inputs, batch, origins), _buffers(self._outputs, batch, origins)
        if self._prepared is not None:
            return self._prepared.resumable(inputs, outs)
        if self._segment and outs and not isinstance(outs[0], np.ndarray):  # they are on the device already
            self._segment.run([*inputs, *self._segment.held], outs)
            return list
        results = self._segment.run([*inputs, *self._segment.held]) if self._segment and outs else []
        return functools.partial(_store, results, outs)

    def time_on_scratch(self, batch: Batch, origins: Sequence[int]) -> float:
        """Of one run on the host, with a copy in the place of each memory that it writes.

        Raises MemoryError if a copy would be huge, or mostly of gaps between elements, as for a column of a memory map.
        """
        if self._prepared is None:  # no result is alive
            return 0.0
        places = [*self._inputs, *self._outputs]
        buffers, copies = _buffers(places, batch, origins), []
        for frame in {frame for frame, *_ in self._outputs}:
            views = {at: buffers[at] for at, place in enumerate(places) if place[0] == frame}
            lows, highs = zip(*map(np.lib.array_utils.byte_bounds, views.values()))
            low, size = min(lows), max(highs) - min(lows)
            used = sum(buffer.nbytes for buffer in buffers)
            if size > min(_SMALL_SCRATCH + _SCRATCH_PER_USED * used, _MOST_SCRATCH):
                raise MemoryError
            copies.append(np.empty(size + _PAGE, np.uint8))
            shift = (low - address_of(copies[-1])) % _PAGE
            if not batch.memories[frame].is_late:
                copies[-1][shift : shift + size] = array_at(low, (size,), (1,), copies[-1].dtype)
            for at, view in views.items():
                buffers[at] = np.ndarray(
                    view.shape, view.dtype, copies[-1], address_of(view) - low + shift, view.strides
                )
        run = self._prepared.resumable(buffers[: len(self._inputs)], buffers[len(self._inputs) :])
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


def _store(results: Sequence[Any], outs: Sequence[Any]) -> None:
    for out, result in zip(outs, results):
        out[...] = result


def can_be_symbolic(key: Key) -> bool:
    """A recipe fills dense results that overlap no input."""
    return all(frame[0] not in (Role.UPDATED, Role.SPARSE) for frame in key.frames)


class SymbolicKernel:
    """The graph is built once, on symbolic sizes. The recipes of its pattern then serve new sizes with no planning."""

    def __init__(self, key: Key) -> None:
        sizes, derivation = key.sizes(), Derivation(Number)
        graph = graph_of(key.with_sizes([*map(derivation.input, sizes)]))
        self._inputs, self._outputs = list(graph.inputs.values()), [output.frame for output in graph.outputs]
        self._segment = SymbolicSegment(_segment_of(graph), derivation)
        instance, expected = self.instance(sizes), _segment_of(graph_of(key))
        pattern = Pattern(expected.outputs, expected.sources)
        found = instance and (self._segment.pattern.key, [*instance.numbers], value_key(instance.held))
        if found != (pattern.key, pattern.numbers, value_key(expected.held)) or not self._outputs:
            raise TypeError("a rule tells symbolic numbers from plain ones")

    def instance(self, sizes: Sequence[Any]) -> Instance | None:
        return self._segment.instance(sizes)

    def arrays(self, key: Key, batch: Batch, origins: Sequence[int]) -> tuple[list[Any], list[Any]]:
        inputs, outs = (
            _buffers([(at, 0, key.frames[at][1]) for at in frames], batch, origins)
            for frames in (self._inputs, self._outputs)
        )
        return inputs, outs

    def run(self, instance: Instance, inputs: list[Any], outs: list[Any], settings: Settings) -> bool:
        """Whether a recipe has served."""
        return self._segment.recipes.run(instance.numbers, [*inputs, *instance.held], settings, outs) is not None

    def preparation(
        self, instance: Instance, inputs: list[Any], outs: list[Any], settings: Settings
    ) -> Callable[[], object] | None:
        """What makes a recipe for these sizes, if another is worth a try."""
        recipes, places = self._segment.recipes, placed([*inputs, *instance.held], outs)
        return functools.partial(recipes.add, instance.numbers, places, settings) if recipes.may_add() else None
