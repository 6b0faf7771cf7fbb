"""A segment whose sizes and scalar constants are formulas of the numbers of a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.cache import BoundedCache, value_key
from restride._support.dtypes import Array
from restride._support.formulas import as_function
from restride._support.symbolic import Derivation, is_symbolic
from restride.graph.patterns import Pattern
from restride.runtime.recipes import recipes_for
from restride.runtime.segment import Segment
from restride.runtime.settings import current_settings

_SEGMENTS_KEPT = 16


class Instance(NamedTuple):
    """For one call: the pattern's numbers, the data of the sources that hold their own, and the `extras`."""

    numbers: Sequence[int]
    held: list[Any]
    extras: Sequence[Any]


class GeneralSegment:
    """`segment` was built under `derivation`. `extras` are further numbers that each call needs."""

    def __init__(self, segment: Segment, derivation: Derivation, extras: Sequence[Any]) -> None:
        self.pattern, self._inputs = Pattern(segment.outputs, segment.sources), len(segment.inputs)
        self.recipes = recipes_for(self.pattern)
        self._held, self._repeatable = segment.held.copy(), segment.repeatable
        sources = segment.sources[self._inputs :]
        self._computed = [(at, sources[at].dtype) for at, data in enumerate(self._held) if is_symbolic(data)]
        scalars = [self._held[at] for at, _ in self._computed]
        for at, _ in self._computed:
            self._held[at] = None
        self._evaluate = as_function(derivation.formulas([*self.pattern.numbers, *scalars, *extras]))
        self._sizes, self._extras = len(self.pattern.numbers), len(self.pattern.numbers) + len(scalars)
        self._segments: BoundedCache[Segment] = BoundedCache(_SEGMENTS_KEPT)

    def instance(self, inputs: Sequence[Any]) -> Instance | None:
        """None where the derivation's guards fail."""
        values, held = self._evaluate(inputs), self._held
        if values is None:
            return None
        if self._computed:
            held = held.copy()
            try:
                with np.errstate(over="ignore"):
                    for (at, dtype), value in zip(self._computed, values[self._sizes :]):
                        held[at] = np.asarray(value, dtype)
            except (OverflowError, ValueError):
                return None
        return Instance(values[: self._sizes], held, values[self._extras :])

    def by_recipe(self, instance: Instance, views: Sequence[Array]) -> list[Array] | None:
        settings = current_settings()
        return self.recipes.run(instance.numbers, views, settings) if settings.backend in (None, "llvm") else None

    def segment(self, instance: Instance) -> Segment:
        key = instance.numbers, *[value_key(instance.held[at]) for at, _ in self._computed]
        segment = self._segments.get(key)
        if segment is None:
            outputs, sources = self.pattern.graph(instance.numbers, dict(enumerate(instance.held, self._inputs)))
            segment = Segment(outputs, sources[: self._inputs], frozen=True, repeatable=self._repeatable)
            self._segments.add(key, segment)
        return segment
