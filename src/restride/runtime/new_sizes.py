"""A segment's runs on layouts for which it has no plan, served by the recipes of its pattern."""

from collections.abc import Callable, Sequence
from typing import Any

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array
from restride._support.formulas import Evaluate, as_function
from restride._support.symbolic import Derivation
from restride.graph.patterns import Pattern
from restride.runtime.job import Bound, Shaped
from restride.runtime.recipes import Recipes, recipes_for
from restride.runtime.settings import Settings

Bind = Callable[[Sequence[Any]], Bound]

RUNS_BEFORE_PLAN = 16
"""Sizes that have come so often get a plan of their own, which makes each run a little shorter."""
_LAYOUTS_COUNTED, _BINDINGS = 64, 16


class NewSizes:
    """Methods take the segment's `bind`, and a native NumPy array for each of its sources."""

    def __init__(self, has_unknowns: bool) -> None:
        self._has_unknowns = has_unknowns
        self._runs: BoundedCache[int] = BoundedCache(_LAYOUTS_COUNTED)
        self._bindings: list[tuple[object, Evaluate, Recipes]] = []

    def is_serving(self, layouts: object) -> bool:
        return 0 < self._runs.get(layouts, 0) < RUNS_BEFORE_PLAN

    def run(self, bind: Bind, arrays: Sequence[Array], layouts: object, settings: Settings) -> list[Array] | None:
        """None where the segment is to make a plan."""
        runs = self._runs.add(layouts, self._runs.get(layouts, 0) + 1)
        if runs < RUNS_BEFORE_PLAN and (found := self._numbers(bind, arrays)):
            results = found[1].run_or_add(found[0], arrays, settings)
            if results is not None:
                return results
        self._runs[layouts] = RUNS_BEFORE_PLAN
        return None

    def _numbers(self, bind: Bind, arrays: Sequence[Array]) -> tuple[Sequence[int], Recipes] | None:
        kinds, extents = [(each.ndim, each.dtype) for each in arrays], [n for each in arrays for n in each.shape]
        for known, evaluate, recipes in self._bindings:
            if known == kinds and (numbers := evaluate(extents)) is not None:
                return numbers, recipes
        if len(self._bindings) == _BINDINGS:
            return None
        if not self._has_unknowns or len(self._runs) == 1:
            pattern = Pattern(*bind(arrays))
            return pattern.numbers, recipes_for(pattern)
        derivation = Derivation()
        pattern = Pattern(*bind([Shaped(tuple(map(derivation.input, a.shape)), a.dtype) for a in arrays]))
        self._bindings.append((kinds, as_function(derivation.formulas(pattern.numbers)), recipes_for(pattern)))
        return self._numbers(bind, arrays)
