"""One traced call: the function runs on stand-ins, under the watcher, and leaves a program with its guards."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple, cast

from restride._support.system import at_fork
from restride.frontend.reading import Options, Reading, Tracer
from restride.frontend.recording import OutOfTime, Recorder
from restride.frontend.structure import Arguments, Build, OpaqueResultError, Outcome
from restride.frontend.tracing import following
from restride.frontend.variation import Variation
from restride.frontend.watching import Watcher
from restride.frontend.watching.bytecode import analysis_of
from restride.frontend.watching.scope import Scope
from restride.frontend.watching.state import Elements
from restride.runtime.program import Break, Program

_FREE_REPEATS = 100
_TURNS_BEFORE_JUDGING, _LEAST_TURN_SECONDS = 3, 5e-5

# A trace puts stand-ins where other threads could see them, so those wait before they trace.
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_new_lock)


@contextmanager
def watched_by(tracer: Tracer) -> Iterator[None]:
    token = following.set(tracer)
    try:
        with _lock, tracer.active():
            yield
    finally:
        tracer.builtins.undo([])
        following.reset(token)


class Trace(NamedTuple):
    """A call that can be replayed while `holds` says so.

    The first `returned` results of the program are those of the function, and `result` puts them in their containers.
    `changes` repeat what the function did to the containers among its arguments.
    """

    program: Program
    holds: Callable[[], bool]
    admits: Callable[[Sequence[Any]], Break | None] | None
    result: Build
    returned: int
    changes: list[Build]


class _Deadline:
    """Called before each line. A short trace always finishes, so that its warnings do not depend on the machine."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, 0.0
        self._lines: Counter[tuple[int, int]] = Counter()
        self._turns: dict[tuple[int, int], int] = {}
        self._repeats_left = _FREE_REPEATS

    def __call__(self) -> None:
        frame = sys._getframe(2)  # past the watcher
        self._end = self._end or perf_counter() + self._seconds
        line = id(frame.f_code), frame.f_lineno
        visits = self._lines[line] = self._lines[line] + 1
        self._repeats_left -= visits > 1
        if visits == 1:
            self._turns[line] = _length_of_range(frame)
        is_long = visits == _TURNS_BEFORE_JUDGING and self._turns[line] * _LEAST_TURN_SECONDS > self._seconds
        if is_long or (self._repeats_left < 0 and perf_counter() > self._end):
            raise OutOfTime


def _length_of_range(frame: FrameType) -> int:
    """Of the `range` that the running line makes, where its bounds are at hand. Otherwise 0."""
    line = analysis_of(frame).lines.get(frame.f_lineno)
    for path, arguments in line.calls if line else ():
        if path.names == ("range",):
            bounds = [Scope(frame).value_of(argument) for argument in arguments[:2]]
            if len(arguments) < 3 and bounds and all(type(bound) is int for bound in bounds):
                return cast(int, bounds[-1]) - cast(int, [0, *bounds][-2])
    return 0


class Attempt:
    """Call `follow` once. It raises `CannotFollow` or whatever the function raises, after which `roll_back` is due."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        reading: Reading,
        options: Options,
        time_limit: float | None = None,
        variation: Variation | None = None,
    ) -> None:
        reading.before_trace(arguments)
        self._function, self._arguments = function, arguments
        self.inputs = reading.inputs(arguments.arrays)
        self.recorder = Recorder(self.inputs)
        self.recorder.variation = variation
        self.returned_numbers: list[Any] = []
        self._tracer = reading.tracer(self.recorder, options)
        self.watcher = self._tracer.watcher = Watcher(self._tracer, must_finish=not reading.can_run_plain)
        if time_limit is not None:
            self.watcher.deadline = _Deadline(time_limit)
        self.unrepeatable: Break | None = None
        """Why the trace is good for this call alone, if it is."""

    def follow(self) -> Trace:
        tracer, watcher = self._tracer, self.watcher
        stand_ins = [tracer.stand_in(*item) for item in enumerate(self._arguments.arrays)]
        given = self._arguments.substituted(stand_ins, self.recorder.variation)
        outcome = Outcome(given, watcher.reach, tracer)
        with watched_by(tracer):
            # Attributes of a dataclass are in the signature, but its methods and its class's attributes are not.
            watcher.add(self._function, *given.objects, *[type(container) for container in given.containers])
            result = watcher.run(self._function, given.args, given.kwargs)
        try:
            build = outcome.build(result)
            returned, changes = len(outcome.leaves), outcome.changes_to_arguments()
            changes += self._changes_to_state(outcome)
        except OpaqueResultError as error:
            reason = "is made by the function, and cannot be made again; return arrays in tuples, dicts or dataclasses"
            raise watcher.give_up(f"a {error}", reason) from None
        program, self.returned_numbers = tracer.program(outcome.leaves), outcome.numbers
        self.unrepeatable = watcher.hidden or self.unrepeatable
        return Trace(program, watcher.state.guard(), tracer.admits, build, returned, changes)

    def roll_back(self) -> None:
        self.watcher.state.roll_back()
        self._tracer.roll_back()

    def cause_of(self, error: Exception) -> Break:
        """For an error that the function raised while it was traced."""
        cause = self.watcher.cause(type(error).__name__, f"was raised while the function was traced: {error}")
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame.f_code.co_filename, line) for frame, line in frames if self.watcher.has_watched(frame)]
        return Break(cause.operation, cause.reason, *own[-1]) if own else cause

    def _changes_to_state(self, outcome: Outcome) -> list[Build]:
        """The function has changed the state itself. What is left is to put arrays where it stored stand-ins."""

        def change(write: Callable[[Any], object], value: Build) -> Build:
            return lambda results, arguments: write(value(results, arguments))

        changed = self.watcher.state.changed()
        if changed:
            reason = "changes what it reads from a global, a closure or an object, so no call repeats an earlier one"
            self.unrepeatable = self.watcher.cause("the function", f"{reason}; change that state outside")
        values = [(place, place.read()) for place in changed if not isinstance(place, Elements)]
        return [change(p.write, outcome.repaired(value)) for p, value in values if outcome.holds_stand_ins(value)]
