"""The general trace of NumPy code that is one segment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride import targets
from restride._support.cache import value_key
from restride.frontend.general import Evidence, General
from restride.graph.patterns import Pattern
from restride.runtime import current_settings
from restride.runtime.general import GeneralSegment, Instance
from restride.runtime.program import DivergedError, Fusion, Program


class _OneSegment(General):
    def __init__(self, step: Fusion, evidence: Evidence) -> None:
        self.segment, self._reads = (
            GeneralSegment(step.segment, evidence.derivation, evidence.returned_numbers),
            step.reads,
        )

    def instance(self, numbers: Sequence[Any]) -> Instance | None:
        return self.segment.instance(numbers)

    def run_if_ready(self, instance: Instance, inputs: Sequence[Any]) -> list[Any] | None:
        sources = [*[inputs[at] for at in self._reads], *instance.held]
        return targets.run_on_host(self.segment.by_recipe, instance, sources)

    def run(self, instance: Instance, inputs: Sequence[Any]) -> list[Any]:
        segment = self.segment.segment(instance)
        try:
            return targets.run(segment, [*[inputs[at] for at in self._reads], *segment.held])
        except IndexError:  # a position is out of bounds, and the function may catch that
            raise DivergedError([]) from None

    def preparation(self, instance: Instance, inputs: Sequence[Any]) -> Callable[[], object] | None:
        sources, recipes = [*[inputs[at] for at in self._reads], *instance.held], self.segment.recipes
        views = targets.host_views(sources) if recipes.may_add() else None
        return functools.partial(recipes.add, instance.numbers, views, current_settings()) if views else None

    def program(self, instance: Instance, arrays: int) -> Program:
        segment = self.segment.segment(instance)
        writes = tuple(range(arrays, arrays + len(segment.outputs)))
        return Program([Fusion(segment, self._reads, writes)], arrays + len(writes), writes)


def general_of(evidence: Evidence) -> General | None:
    """None unless, for this call's numbers, the symbolic graph is the plain one."""
    step, expected = _only_step(evidence.program), _only_step(evidence.expected)
    if step is None or expected is None or step.reads != expected.reads:
        return None
    general, pattern = _OneSegment(step, evidence), Pattern(expected.segment.outputs, expected.segment.sources)
    instance = general.instance(evidence.numbers)
    if instance is None or (general.segment.pattern.key, [*instance.numbers]) != (pattern.key, pattern.numbers):
        return None
    return general if [*map(_contents, instance.held)] == [*map(_contents, expected.segment.held)] else None


def _only_step(program: Program) -> Fusion | None:
    step = program.steps[0] if len(program.steps) == 1 and program.makes_results_last else None
    return step if isinstance(step, Fusion) and step.segment.frozen and not step.segment.has_unknowns else None


def _contents(data: object) -> object:
    return value_key(data) if isinstance(data, np.ndarray) else id(data)
