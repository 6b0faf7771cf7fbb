"""One trace for calls that differ in the sizes of their arrays or in their scalar arguments."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from restride._support.symbolic import Derivation, example, fixed
from restride.arrays import is_array
from restride.frontend.following import Attempt, Trace
from restride.frontend.general import Evidence, General
from restride.frontend.numbers import Number
from restride.frontend.reading import Options, Reading
from restride.frontend.recording import OutOfTime
from restride.frontend.structure import Arguments
from restride.frontend.variation import KINDS, Variation
from restride.frontend.watching import CannotFollow

_TIME_LIMIT = 0.05


class SizelessArguments(Arguments):
    """Its `key` leaves out extents, strides and `scalars`, and is so the same for a whole family of calls."""

    __slots__ = ("scalars",)

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], key_of: Callable[[Any], object]) -> None:
        self.scalars: list[Any] = []
        super().__init__(args, kwargs, key_of)

    def _walk(self, value: Any) -> object:
        if type(value) in KINDS:
            self.scalars.append(value)
            return type(value)
        return super()._walk(value)

    def numbers(self, reading: Reading, inputs: Sequence[Any]) -> list[Any]:
        """All that the key leaves out."""
        found = self.scalars.copy()
        for shape, strides in map(reading.numbers_of, inputs):
            found += (*shape, *strides)
        return found


def generalised(
    function: Callable[..., Any], given: SizelessArguments, reading: Reading, options: Options, varied: Container[int]
) -> General | None:
    """A trace in which the numbers at the positions `varied` are symbolic, if the reading can make one.

    A function could tell a symbolic number from a plain one, as by its type. So it is traced on both, which must agree.
    """
    inputs = reading.inputs(given.arrays)
    plain, derivation = given.numbers(reading, inputs), Derivation(Number)
    symbols = [derivation.input(value) for value in plain]
    symbols = [symbol if position in varied else fixed(symbol) for position, symbol in enumerate(symbols)]
    layouts = [*map(reading.numbers_of, inputs)]
    answers: deque[bool] = deque()
    found = _followed(function, given, reading, options, Variation(*_dealt(given, layouts, symbols), False, answers))
    check = Variation(*_dealt(given, layouts, plain), True, answers)
    expected = found and _followed(function, given, reading, options, check)
    if not expected or not found:
        return None
    (trace, returned), model = found, expected[0]
    blanks = [np.empty(0) for _ in range(trace.returned)]
    results = trace.result([*blanks, *map(example, returned[::-1])], given), model.result(blanks, given)
    if trace.returned != model.returned or len({Arguments((r,), {}, _blank_key).key for r in results}) > 1:
        return None
    general = reading.general(Evidence(trace.program, model.program, derivation, plain, returned, inputs))
    if general is not None:
        general.holds, general.result = trace.holds, trace.result
    return general


def _blank_key(value: object) -> object:
    return id(value) if is_array(value) else None


def _dealt(given: SizelessArguments, layouts: Sequence[Any], values: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
    rest = iter(values)

    def taken(count: int) -> tuple[Any, ...]:
        return tuple([next(rest) for _ in range(count)])

    scalars = taken(len(given.scalars))
    return scalars, [(taken(len(shape)), taken(len(strides))) for shape, strides in layouts]


def _followed(
    function: Callable[..., Any], given: Arguments, reading: Reading, options: Options, variation: Variation
) -> tuple[Trace, list[Any]] | None:
    attempt = Attempt(function, given, reading, options, _TIME_LIMIT, variation)
    try:
        trace = attempt.follow()
    except (CannotFollow, OutOfTime, Exception):
        return None
    finally:
        attempt.roll_back()
    if attempt.unrepeatable or trace.admits or trace.changes or trace.returned != len(trace.program.results):
        return None
    return trace, attempt.returned_numbers
