"""A segment whose sizes and scalar constants are formulas of the numbers of a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.formulas import as_function
from restride._support.symbolic import Derivation, is_symbolic
from restride.graph.patterns import Pattern
from restride.runtime.recipes import recipes_for
from restride.runtime.segment import Segment


class Instance(NamedTuple):
    """For one call: the pattern's numbers, and the data of the sources that hold their own."""

    numbers: Sequence[int]
    held: list[Any]


class SymbolicSegment:
    """`segment` was built under `derivation`."""

    def __init__(self, segment: Segment, derivation: Derivation) -> None:
        self.pattern, self._inputs = Pattern(segment.outputs, segment.sources), len(segment.inputs)
        self.recipes = recipes_for(self.pattern)
        self._held = segment.held.copy()
        sources = segment.sources[self._inputs :]
        self._computed = [(at, sources[at].dtype) for at, data in enumerate(self._held) if is_symbolic(data)]
        scalars = [self._held[at] for at, _ in self._computed]
        for at, _ in self._computed:
            self._held[at] = None
        self._evaluate = as_function(derivation.formulas([*self.pattern.numbers, *scalars]))
        self._sizes = len(self.pattern.numbers)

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
        return Instance(values[: self._sizes], held)
