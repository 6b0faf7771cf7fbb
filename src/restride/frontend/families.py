"""Calls that differ only in sizes and scalars, and seldom repeat exactly. General traces and recipes serve them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from restride._support.background import Task
from restride._support.cache import BoundedCache
from restride.frontend.following import Trace
from restride.frontend.general import General
from restride.frontend.generalising import SizelessArguments, generalised
from restride.frontend.pacing import Pace, Timing
from restride.frontend.reading import Options, Reading
from restride.frontend.structure import Arguments

CALLS_BEFORE_OWN_TRACE = 8
"""A signature that has come so often gets a program of its own, which is quicker to start."""
_SIGNATURES_COUNTED, _NO_ARGUMENTS = 64, Arguments((), {}, id)
_FAMILIES, _TRACES_PER_FAMILY = 32, 32
_LEAST_SIGNATURES = 3  # two sizes, as for training and for validation, are best served by a plan each
_FREE_TRIES, _RUNS_PER_TRY, _ARRAYS_PER_TRY = 6, 4, 4


class Match(NamedTuple):
    """A call, with the general trace that holds for it, and the `seconds` that its guards took."""

    family: "Family"
    general: General
    instance: Any
    given: Arguments
    inputs: Sequence[Any]
    seconds: float

    def run(self) -> list[Any]:
        return self.run_if_ready() or self.general.run(self.instance, self.inputs)

    def run_if_ready(self) -> list[Any] | None:
        return self.general.run_if_ready(self.instance, self.inputs)

    def result(self, made: list[Any]) -> Any:
        return self.general.result([*made, *self.instance.extras[::-1]], self.given)

    def exact(self) -> list[Trace]:
        """A trace for this call's signature, made without running the function, if that is as good as any."""
        program, build, extras = (
            self.general.program(self.instance, len(self.inputs)),
            self.general.result,
            self.instance.extras[::-1],
        )

        def result(made: Sequence[Any], given: Arguments) -> Any:
            return build([*made, *extras], given)

        return [Trace(program, self.general.holds, None, result, len(program.results), [])] if program else []

    def prepare(self, pace: Pace) -> None:
        """In the background, if there is time to pay for it."""
        family = self.family
        is_busy = family.compiling is not None and not family.compiling.wait()
        if not is_busy and pace.funds > 0 and (work := self.general.preparation(self.instance, self.inputs)):
            family.compiling = pace.in_background(work)


class Family:
    """`timings` are by the bit length of the arguments' size."""

    def __init__(self, given: Arguments) -> None:
        self.signatures = 0
        self.timings: defaultdict[int, Timing] = defaultdict(Timing)
        self.compiling: Task | None = None
        self.traces: list[General] = []
        self._first: list[Any] | None = None
        self._varied: set[int] = set()
        self._repeats: BoundedCache[int] = BoundedCache(_SIGNATURES_COUNTED)
        self._tries = self._runs = self._misses = 0
        self._objects = given.objects  # the key names these by identity

    def match(self, given: SizelessArguments, inputs: Sequence[Any], numbers: list[Any]) -> Match | None:
        start = perf_counter()
        for trace in self.traces:
            instance = trace.instance(numbers)
            if instance is not None and trace.holds():
                self._runs += 1
                return Match(self, trace, instance, given, inputs, perf_counter() - start)
        self._first, self._misses = self._first or numbers, self._misses + 1
        self._varied.update([at for at, (now, then) in enumerate(zip(numbers, self._first)) if now != then])
        return None

    def timing_at(self, size: int) -> tuple[Timing, float]:
        """Calls within a factor of two in size share a timing. The number scales a call's seconds to it."""
        bits = size.bit_length()
        return self.timings[bits], (1 << bits) / max(size, 1)

    def is_faster_at(self, size: int) -> bool:
        timing = self.timings.get(size.bit_length())
        return timing is not None and timing.is_measured and not timing.is_slower

    def shortcut(self, is_paced: bool, numbers: list[Any], arrays: list[Any]) -> list[Any] | None:
        """For a call on arrays and scalars: its result in a list, unless it needs the dispatcher's thought."""
        if is_paced and not self.is_faster_at(sum([array.nbytes for array in arrays])):
            return None
        key = hash((*numbers,))
        if self._repeats.add(key, self._repeats.get(key, 0) + 1) >= CALLS_BEFORE_OWN_TRACE:
            return None
        for trace in self.traces:
            instance = trace.instance(numbers)
            if instance is not None and trace.holds():
                made = trace.run_if_ready(instance, arrays)
                self._runs += 1
                return made and [trace.result([*made, *instance.extras[::-1]], _NO_ARGUMENTS)]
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
        # The sizes of many arrays seldom pass the same guards again.
        self._tries += 1 + len(given.arrays) // _ARRAYS_PER_TRY if trace else _FREE_TRIES
        self._misses = 0
        if trace is not None:
            self.traces = [trace, *self.traces[: _TRACES_PER_FAMILY - 1]]
            self._runs -= 1  # the call that it was made for


class Families:
    """Those of one function."""

    def __init__(self, function: Callable[..., Any], options: Options, pace: Pace) -> None:
        self._function, self._options, self._pace = function, options, pace
        self._families: BoundedCache[Family] = BoundedCache(_FAMILIES)

    def find(self, reading: Reading, arguments: Arguments) -> tuple[SizelessArguments, Family]:
        given = SizelessArguments(arguments.args, arguments.kwargs, reading.sizeless_key_of)
        key = given.key, reading, reading.context()
        return given, self._families.get(key) or self._families.add(key, Family(given))

    def match(self, reading: Reading, arguments: Arguments, *, is_new: bool, may_trace: bool) -> Match | None:
        """`is_new` says that no earlier call had exactly this signature."""
        given, family = self.find(reading, arguments)
        family.signatures += is_new
        inputs = reading.inputs(arguments.arrays)
        numbers = given.numbers(reading, inputs)
        found = family.match(given, inputs, numbers)
        if found is None and may_trace and family.wants_trace:
            start = perf_counter()
            family.add_trace(self._function, given, reading, self._options)
            self._pace.invest(perf_counter() - start)
            return family.match(given, inputs, numbers)
        return found
