"""Calls that differ only in sizes and scalars, and seldom repeat exactly. General traces and recipes serve them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
from typing import Any

from restride import targets
from restride._support.background import Task
from restride._support.cache import BoundedCache
from restride.frontend.following import Trace
from restride.frontend.generalising import GeneralTrace, SizelessArguments, generalised
from restride.frontend.pacing import Pace, Timing
from restride.frontend.reading import Options, Reading
from restride.frontend.structure import Arguments
from restride.runtime import current_settings
from restride.runtime.general import Instance

_FAMILIES, _TRACES_PER_FAMILY = 32, 32
_LEAST_SIGNATURES = 3  # two sizes, as for training and for validation, are best served by a plan each
_FREE_TRIES, _RUNS_PER_TRY = 6, 4
_MOST_ARRAYS = 64


class Match:
    """A call, with the general trace that holds for it."""

    __slots__ = ("_given", "_instance", "_sources", "family", "trace")

    def __init__(
        self, family: "Family", trace: GeneralTrace, instance: Instance, given: Arguments, inputs: Sequence[Any]
    ) -> None:
        self.family, self.trace, self._instance, self._given = family, trace, instance, given
        self._sources = [*[inputs[at] for at in trace.reads], *instance.held]

    def run_by_recipe(self) -> list[Any] | None:
        settings = current_settings()
        if not self.trace.is_on_host or settings.backend not in (None, "llvm"):
            return None
        return self.trace.segment.recipes.run(self._instance.numbers, self._sources, settings)

    def run_by_segment(self) -> list[Any]:
        segment = self.trace.segment.segment(self._instance)
        return targets.run(segment, [*self._sources[: len(self.trace.reads)], *segment.held])

    def result(self, made: list[Any]) -> Any:
        return self.trace.result([*made, *self._instance.extras[::-1]], self._given)

    def exact(self) -> Trace:
        return self.trace.exact(self._instance, len(self._given.arrays))

    def add_recipe(self, pace: Pace) -> None:
        """In the background, if one is wanted and there is time to pay for it."""
        recipes, family = self.trace.segment.recipes, self.family
        is_busy = family.compiling is not None and not family.compiling.wait()
        if self.trace.is_on_host and not is_busy and pace.funds > 0 and recipes.may_add():
            add = functools.partial(recipes.add, self._instance.numbers, self._sources, current_settings())
            family.compiling = Task(functools.partial(_paid_for, add, pace))


def _paid_for(work: Callable[[], None], pace: Pace) -> None:
    start = thread_time()
    work()
    pace.funds -= thread_time() - start


class Family:
    """`timings` are by the bit length of the arguments' size."""

    def __init__(self, given: Arguments) -> None:
        self.signatures = 0
        self.timings: defaultdict[int, Timing] = defaultdict(Timing)
        self.compiling: Task | None = None
        self.traces: list[GeneralTrace] = []
        self._first: list[Any] | None = None
        self._varied: set[int] = set()
        self._tries = self._runs = self._misses = 0
        self._objects = given.objects  # the key names these by identity

    def match(self, given: SizelessArguments, inputs: Sequence[Any]) -> Match | None:
        numbers = given.numbers(inputs)
        for trace in self.traces:
            instance = trace.segment.instance(numbers)
            if instance is not None and trace.holds():
                self._runs += 1
                return Match(self, trace, instance, given, inputs)
        self._first, self._misses = self._first or numbers, self._misses + 1
        self._varied.update([at for at, (now, then) in enumerate(zip(numbers, self._first)) if now != then])
        return None

    @property
    def wants_trace(self) -> bool:
        """Where a function needs its sizes' values, each trace serves one call, and tries become ever rarer."""
        unpaid = self._tries - _FREE_TRIES - self._runs // _RUNS_PER_TRY
        return self.signatures >= _LEAST_SIGNATURES and (unpaid < 0 or self._misses >= 8 << unpaid)

    def add_trace(
        self, function: Callable[..., Any], given: SizelessArguments, reading: Reading, options: Options
    ) -> None:
        trace = generalised(function, given, reading, options, self._varied)
        self._tries, self._misses = self._tries + (1 if trace else _FREE_TRIES), 0
        if trace is not None:
            self.traces = [trace, *self.traces[: _TRACES_PER_FAMILY - 1]]
            self._runs -= 1  # the call that it was made for


class Families:
    """Those of one function."""

    def __init__(self, function: Callable[..., Any], options: Options, pace: Pace) -> None:
        self._function, self._options, self._pace = function, options, pace
        self._families: BoundedCache[Family] = BoundedCache(_FAMILIES)

    def match(self, reading: Reading, arguments: Arguments, *, is_new: bool, may_trace: bool) -> Match | None:
        """`is_new` says that no earlier call had exactly this signature."""
        if len(arguments.arrays) > _MOST_ARRAYS:
            return None
        given = SizelessArguments(arguments, reading)
        key = given.key, reading, reading.context()
        family = self._families.get(key) or self._families.add(key, Family(given))
        family.signatures += is_new
        inputs = reading.inputs(arguments.arrays)
        found = family.match(given, inputs)
        if found is None and may_trace and family.wants_trace:
            start = perf_counter()
            family.add_trace(self._function, given, reading, self._options)
            self._pace.invest(perf_counter() - start)
            return family.match(given, inputs)
        return found
