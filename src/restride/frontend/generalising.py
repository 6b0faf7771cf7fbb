"""One trace for calls that differ in the sizes of their arrays or in their scalar arguments."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from restride._support.cache import value_key
from restride._support.symbolic import Derivation, fixed
from restride.frontend.following import Attempt, OutOfTime, Trace
from restride.frontend.numbers import Number
from restride.frontend.reading import Options, Reading
from restride.frontend.structure import Arguments, Build
from restride.frontend.variation import KINDS, Variation
from restride.frontend.watching import CannotFollow
from restride.graph.patterns import Pattern
from restride.runtime.general import GeneralSegment, Instance, is_host_array
from restride.runtime.program import Fusion, Program

_TIME_LIMIT = 0.05


class SizelessArguments(Arguments):
    """Its `key` leaves out extents, strides and `scalars`, and is so the same for a whole family of calls."""

    __slots__ = ("scalars",)

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        self.scalars: list[Any] = []
        super().__init__(arguments.args, arguments.kwargs, reading.sizeless_key_of)

    def _walk(self, value: Any) -> object:
        if type(value) in KINDS:
            self.scalars.append(value)
            return type(value)
        return super()._walk(value)

    def numbers(self, inputs: Sequence[Any]) -> list[Any]:
        """All that the key leaves out."""
        found = self.scalars.copy()
        for array in inputs:
            found += (*array.shape, *array.strides) if type(array) is np.ndarray else array.shape
        return found


class GeneralTrace(NamedTuple):
    """A call that is one segment, whose inputs are the arrays at `reads`."""

    segment: GeneralSegment
    reads: tuple[int, ...]
    holds: Callable[[], bool]
    result: Build
    is_on_host: bool

    def exact(self, instance: Instance, arrays: int) -> Trace:
        """The trace that the call of this instance would have left."""
        segment = self.segment.segment(instance)
        writes = tuple(range(arrays, arrays + len(segment.outputs)))
        program = Program([Fusion(segment, self.reads, writes)], arrays + len(writes), writes)
        build, extras = self.result, instance.extras[::-1]
        return Trace(program, self.holds, None, lambda made, given: build([*made, *extras], given), len(writes), [])


def generalised(
    function: Callable[..., Any], given: SizelessArguments, reading: Reading, options: Options, varied: Container[int]
) -> GeneralTrace | None:
    """A trace in which the numbers at the positions `varied` are symbolic, if the call is one segment with no effects.

    A function could tell a symbolic number from a plain one, as by its type. So it is traced on both, which must agree.
    """
    inputs = reading.inputs(given.arrays)
    plain, derivation = given.numbers(inputs), Derivation(Number)
    symbols = [derivation.input(value) for value in plain]
    symbols = [symbol if position in varied else fixed(symbol) for position, symbol in enumerate(symbols)]
    answers: deque[bool] = deque()
    found = _followed(function, given, reading, options, Variation(*_dealt(given, inputs, symbols), False, answers))
    check = Variation(*_dealt(given, inputs, plain), True, answers)
    expected = found and _followed(function, given, reading, options, check)
    if not expected or not found:
        return None
    (trace, extras), step, model = found, _only_step(found[0]), _only_step(expected[0])
    general = GeneralSegment(step.segment, derivation, extras)
    instance, pattern = general.instance(plain), Pattern(model.segment.outputs, model.segment.sources)
    if instance is None or step.reads != model.reads:
        return None
    if (general.pattern.key, [*instance.numbers]) != (pattern.key, pattern.numbers):
        return None
    if [*map(_contents, instance.held)] != [*map(_contents, model.segment.held)]:
        return None
    blanks = [np.empty(0) for _ in step.writes]
    results = trace.result([*blanks, *instance.extras[::-1]], given), expected[0].result(blanks, given)
    if len({Arguments((result,), {}, reading.sizeless_key_of).key for result in results}) > 1:
        return None
    is_on_host = general.holds_host_arrays and all(map(is_host_array, inputs))
    return GeneralTrace(general, step.reads, trace.holds, trace.result, is_on_host)


def _dealt(given: SizelessArguments, inputs: Sequence[Any], values: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
    rest = iter(values)

    def taken(count: int) -> tuple[Any, ...]:
        return tuple([next(rest) for _ in range(count)])

    scalars = taken(len(given.scalars))
    layouts = [(taken(len(a.shape)), taken(a.ndim if type(a) is np.ndarray else 0)) for a in inputs]
    return scalars, layouts


def _followed(
    function: Callable[..., Any], given: Arguments, reading: Reading, options: Options, variation: Variation
) -> tuple[Trace, list[Any]] | None:
    attempt = Attempt(function, given, reading, options._replace(strict=True), _TIME_LIMIT, variation)
    attempt.recorder.repeatable = options.strict  # the trace is strict only so that it ends at a break
    try:
        trace = attempt.follow()
    except (CannotFollow, OutOfTime, Exception):
        return None
    finally:
        attempt.roll_back()
    program = trace.program
    if attempt.unrepeatable or trace.admits or trace.changes or trace.returned != len(program.results):
        return None
    is_simple = len(program.steps) == 1 and program.makes_results_last and _only_step(trace).segment.frozen
    return (trace, attempt.returned_numbers) if is_simple and not _only_step(trace).segment.has_unknowns else None


def _only_step(trace: Trace) -> Fusion:
    return cast("Fusion", trace.program.steps[0])


def _contents(data: object) -> object:
    return value_key(data) if isinstance(data, np.ndarray) else id(data)
