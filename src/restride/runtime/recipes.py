"""Running a graph on sizes that it has not met, with no planning.

A *recipe* is what the planner and the CPU backend make of a pattern whose sizes are symbolic. It serves all sizes that
pass its guards, and gives the bits that a plan for those sizes would. Sizes that fail them need another recipe.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from restride._support import symbolic
from restride._support.bands import SymbolicBand
from restride._support.cache import BoundedCache
from restride._support.dtypes import Array
from restride._support.errors import RefusalError
from restride._support.importing import imported
from restride._support.layout import address_of
from restride._support.symbolic import Derivation
from restride.arrays.numpy import CACHE_LINE
from restride.graph import Node, Resized
from restride.graph.filters import Filter, band_of
from restride.graph.patterns import Pattern
from restride.plan.planner import Setting, make_plan
from restride.plan.verify import verify
from restride.runtime import warmup
from restride.runtime.executable import is_worth_threads, traffic_of
from restride.runtime.settings import Settings, thread_count

if TYPE_CHECKING:
    from restride.backend.llvm.recipe import Filled, Recipe

_PATTERNS, _RECIPES_PER_PATTERN = 256, 48
_MISSES_BEFORE_RECIPE, _MISSES_BEFORE_LOADING = 3, 32
_FREE_RECIPES, _RUNS_PER_RECIPE = 8, 2  # beyond the first few, each must be paid for by the runs of the others
_SIZE_RANGE = 8  # choices that only affect speed suit so many times more or less work than they were made for
_BANDS, _LARGEST_BAND_KEPT = 2048, 4096  # taps

_bands: BoundedCache[Filled] = BoundedCache(_BANDS)


class Placed(NamedTuple):
    """What a recipe needs of its arrays: each source's strides, and where in a cache line each given result begins."""

    strides: list[tuple[int, ...]]
    misalignments: list[int]


class _GivenBand(NamedTuple):
    """A filter that has its band already."""

    given: Any
    picks: bool

    def band(self, size: int, count: int) -> Any:
        return self.given


class Recipes:
    """Those of one pattern. Methods take the pattern's numbers, and a native NumPy array for each of its sources."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._recipes: list[Recipe] = []
        self._runs = self._misses = self._tries = 0

    def run(
        self, numbers: Sequence[int], arrays: Sequence[Array], settings: Settings, outs: Sequence[Array] = ()
    ) -> list[Array] | None:
        """None if no recipe serves these sizes. `outs`, if given, are dense and overlap no source."""
        if self._recipes:
            filled = self._filled(numbers)
            inputs = array.array("q", self._inputs(numbers, *placed(arrays, outs), filled)).tobytes()
            envelopes = tuple([band.envelope for band in filled])
            for place, recipe in enumerate(recipes := self._recipes):
                words = recipe.evaluate(inputs, envelopes)
                if words is not None:
                    threads = 1 if recipe.threads is None else thread_count(settings)
                    if threads <= (recipe.threads or 1):
                        self._runs += 1
                        if place:  # so those that serve most come to be tried first
                            self._recipes = [*recipes[: place - 1], recipe, recipes[place - 1], *recipes[place + 1 :]]
                        return recipe.run(words, arrays, outs, filled, threads)
        self._misses += 1
        return None

    def run_or_add(self, numbers: Sequence[int], arrays: Sequence[Array], settings: Settings) -> list[Array] | None:
        """As `run`, but once several sizes have missed, a miss makes a recipe."""
        results = self.run(numbers, arrays, settings)
        if results is None and self._misses >= (1 if self._tries else _MISSES_BEFORE_RECIPE) and self.may_add():
            is_loaded = settings.backend == "llvm" or warmup.is_compiler_ready()
            if (is_loaded or self._misses >= _MISSES_BEFORE_LOADING) and warmup.occasion.get() != "later":
                self.add(numbers, placed(arrays, ()), settings)
                return self.run(numbers, arrays, settings)
        return results

    def may_add(self) -> bool:
        """Where guards are so narrow that recipes seldom serve again, tries become ever rarer."""
        unpaid = self._tries - _FREE_RECIPES - self._runs // _RUNS_PER_RECIPE
        return unpaid < 0 or self._misses >= 4 << unpaid

    def add(self, numbers: Sequence[int], places: Placed, settings: Settings) -> None:
        """Make a recipe that serves these sizes, if their plan can be one."""
        self._tries, self._misses = self._tries + 1, 0
        if not warmup.can_compile():
            return
        derivation = Derivation()
        token = symbolic.recording.set(derivation)
        try:
            recipe = self._recorded(derivation, numbers, places, settings)
        except RefusalError:
            self._tries += _FREE_RECIPES
            return
        finally:
            symbolic.recording.reset(token)
        self._recipes = [*self._recipes[: _RECIPES_PER_PATTERN - 1], recipe]

    def _recorded(self, derivation: Derivation, numbers: Sequence[int], places: Placed, settings: Settings) -> Recipe:
        filled = self._filled(numbers)
        inputs = iter([derivation.input(number) for number in self._inputs(numbers, *places, filled)])
        sizes = [next(inputs) for _ in numbers]
        strides = [tuple([next(inputs) for _ in each]) for each in places.strides]
        misalignments = [next(inputs) for _ in range(self._pattern.results)]
        axes = enumerate(zip(self._pattern.resized, filled))

        def refilter(operand: Node, resized: Resized) -> Filter:
            number, (axis, band) = next(axes)
            _demand(operand.shape[resized.axis] == sizes[axis.size])
            least, count = functools.partial(derivation.lookup, number, band.envelope[1:]), sizes[axis.count]
            taps, bits, changes_nothing = (next(inputs) for _ in band.facts)
            given = SymbolicBand(number, count, taps, bits, changes_nothing, least, lambda row: least(row + count))
            return _GivenBand(given, axis.filter.picks)

        outputs, sources = self._pattern.graph(sizes, {}, refilter)
        plan, _, unproved = make_plan(outputs, Setting(dict(zip(sources, strides)), [None] * len(outputs)))
        _demand(not unproved)
        verify(plan)
        with symbolic.unguarded():
            traffic = traffic_of(plan)
        _demand(symbolic.example(traffic) // _SIZE_RANGE <= traffic <= symbolic.example(traffic) * _SIZE_RANGE)
        threads = thread_count(settings) if is_worth_threads(plan, traffic) else None
        return _backend().Recipe(plan, [output.shape for output in outputs], misalignments, derivation, threads)

    def _inputs(
        self,
        numbers: Sequence[int],
        strides: Sequence[Sequence[int]],
        misalignments: list[int],
        filled: Sequence[Filled],
    ) -> list[int]:
        inputs = [*numbers]
        for each in strides:
            inputs += each
        inputs += misalignments or [-1] * self._pattern.results
        for band in filled:
            inputs += band.facts
        return inputs

    def _filled(self, numbers: Sequence[int]) -> list[Filled]:
        found = []
        for filter, size, count in self._pattern.resized:
            key = type(filter), filter, numbers[size], numbers[count]
            band = _bands.get(key)
            if band is None:
                band = _backend().Filled(band_of(*key[1:]), numbers[size])
                if band.band.cells.size <= _LARGEST_BAND_KEPT:
                    _bands.add(key, band)
            found.append(band)
        return found


_by_pattern: BoundedCache[Recipes] = BoundedCache(_PATTERNS)


def recipes_for(pattern: Pattern) -> Recipes:
    return _by_pattern.get(pattern.key) or _by_pattern.add(pattern.key, Recipes(pattern))


def placed(arrays: Sequence[Array], outs: Sequence[Array]) -> Placed:
    return Placed([each.strides for each in arrays], [address_of(out) % CACHE_LINE for out in outs])


def _demand(condition: object) -> None:
    """Testing a symbolic condition leaves a guard."""
    if not condition:
        raise RefusalError("the plan cannot be a recipe")


def _backend() -> Any:
    return imported("restride.backend.llvm.recipe")
