"""Which way each call of a fused function goes: an earlier trace is replayed, a new one is made, or it runs plain."""

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from restride import targets
from restride._support.cache import BoundedCache
from restride._support.errors import FusionError, FusionWarning
from restride.frontend import traced
from restride.frontend.families import CALLS_BEFORE_OWN_TRACE, Families, Match
from restride.frontend.following import Attempt, Trace
from restride.frontend.pacing import OVERHEAD_SHARE, Pace, Timing
from restride.frontend.reading import Options, Reading
from restride.frontend.recording import OuterTensorError, OutOfTime
from restride.frontend.replaying import copied_to, direct_call, is_simple, outs_of, replay
from restride.frontend.signatures import HUGE_BYTES, LARGE_BYTES, Obstacle, Signature, way, way_in_family
from restride.frontend.structure import Arguments
from restride.frontend.watching import CannotFollow
from restride.runtime import Explanation, current_settings, warmup
from restride.runtime.program import Break, DivergedError

SIGNATURES_PER_FUNCTION = 128
TRACES_PER_SIGNATURE = 8

_LOOKUP_SECONDS, _SHORTCUT_SECONDS = 1e-5, 3e-6  # what comes before a replay, by the long way and by the short
_FAMILY_SECONDS = 3e-5
_MANY_SIGNATURES, _CHANCE_REPEATS = 12, 4
_SHORT_SECONDS, _PLAIN_SHORTCUT_CALLS = 2e-4, 5000
_UNSERVED: Any = object()


class PlainCall(NamedTuple):
    """`keywords` is the identity of the call's dict of them, which tells it from the calls of other threads.

    `function` is what like calls can run.
    """

    keywords: int
    reading: Reading
    function: Callable[..., Any]
    seconds: float


class Dispatcher:
    """Runs the calls of one function.

    Under `strict`, a named backend or `out=`, each call that can be fused is. Others run plain until fusing will pay.
    """

    def __init__(self, function: Callable[..., Any], options: Options, pace: Pace | None = None) -> None:
        self.function, self.options, self.pace = function, options, pace or Pace()
        self.replayed: Trace | None = None
        """The trace that served the latest call, if it can serve others."""
        self.shortcut: tuple[Arguments, Callable[[], bool], Callable[..., Any]] | None = None
        """The latest call's arguments, a guard and a direct call, if like calls need no more thought."""
        self.family_shortcut: tuple[Arguments, Callable[..., list[Any] | None]] | None = None
        """The latest call's arguments and `Family.shortcut`, if calls of other sizes can take that."""
        self.plain_call: PlainCall | None = None
        """The latest call, if that ran plain."""
        self._signatures: BoundedCache[Signature] = BoundedCache(SIGNATURES_PER_FUNCTION)
        self._families = Families(function, options, self.pace)
        self._warned = self._needs_tensors = False
        self._is_pure = False

    def call(self, reading: Reading, arguments: Arguments, out: Any = None) -> Any:
        signature, self.replayed = self._signature(reading, arguments), None
        may_choose = out is None and self._may_choose(reading, signature)
        signature.calls += 1
        if not signature.traces and not signature.obstacle and reading.may_generalise(arguments):
            result = self._call_in_family(signature, reading, arguments, out, may_choose)
            if result is not _UNSERVED:
                return result
        if signature.awaits_compile:
            if may_choose and not self.pace.may_compile(signature.timing.plain):
                return self._plain_by_choice(signature, reading, arguments)
            signature.awaits_compile = False
            if may_choose:
                signature.compiling = self.pace.in_background(
                    functools.partial(_prepare, signature.traces[0], reading.inputs(arguments.arrays), 0)
                )
        if not may_choose or self._should_replay(signature):
            result = self._replay(signature, reading, arguments, out, may_choose)
            if result is not _UNSERVED:
                return result
        elif signature.traces:
            if signature.timing.is_slower and signature.timing.plain < _SHORT_SECONDS and is_simple(arguments):
                self.shortcut = arguments, *self._plain_for_a_while(reading, signature.timing)
            return self._plain_by_choice(signature, reading, arguments)
        if signature.obstacle and signature.obstacle.holds():
            self._report(reading, signature.obstacle.cause)
            return self.run_plain(reading, arguments, out)
        if may_choose and not self._wants_trace(signature):
            return self._plain_by_choice(signature, reading, arguments)
        return self._trace(signature, reading, arguments, out, may_choose)

    def explain(
        self, reading: Reading, arguments: Arguments, out: Any = None, of_calls: Reading | None = None
    ) -> Explanation:
        """`of_calls` is the reading that calls get, where that is another."""
        signature = self._signature(reading, arguments)
        may_choose = out is None and self._may_choose(reading, signature)
        note = self._way(of_calls or reading, arguments, may_choose)
        known = next((t for t in signature.traces if not t.program.breaks and not t.admits and t.holds()), None)
        if known is not None and all(outcome is None for outcome in known.program.outcomes):
            parts = known.program.explain(reading.inputs(arguments.arrays), targets.run, outs_of(known, arguments, out))
            return Explanation.joined(parts, [], note or None)
        attempt = Attempt(self.function, arguments, reading, self.options)
        try:
            trace = attempt.follow()
        except CannotFollow as stop:
            if stop.error:
                raise stop.error from None
            return self._explained_plain(reading, stop.cause)
        except (TypeError, AttributeError) as error:
            if not reading.can_run_plain:
                raise
            return self._explained_plain(reading, attempt.cause_of(error))
        finally:
            attempt.roll_back()
        if trace.admits and (cause := trace.admits(attempt.inputs)):
            return self._explained_plain(reading, cause)
        recorder = attempt.recorder
        parts = trace.program.explain(recorder.arrays, targets.run, outs_of(trace, arguments, out), recorder.steps_run)
        if attempt.unrepeatable:
            note = f"{'runs plain' if may_choose else 'is traced on each call'}: {attempt.unrepeatable}"
        return Explanation.joined(parts, trace.program.breaks, note or None)

    def run_plain(self, reading: Reading, arguments: Arguments, out: Any = None) -> Any:
        start, finish = perf_counter(), reading.finisher(self.options) or list.pop
        function = reading.on_containers(self.function, self.options) if arguments.containers else self.function
        result = finish([function(*arguments.args, **arguments.kwargs)])
        seconds, parts = perf_counter() - start, result if type(result) is tuple else (result,)
        returns_container = not set(map(id, arguments.containers)).isdisjoint(map(id, parts))
        self.plain_call = PlainCall(
            id(arguments.kwargs), reading, function if returns_container else self.function, seconds
        )
        return result if out is None else copied_to(out, result)

    def note_bypassed(self, reading: Reading, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: float) -> None:
        """The last of a run of plain calls. It had the caches to itself, and so shows what fused calls must beat."""
        with contextlib.suppress(Exception):  # the call may have put anything in its arguments
            arguments = Arguments(args, kwargs, reading.key_of)
            signature = self._signature(reading, arguments)
            signature.timing.note_plain(seconds)
            if reading.may_generalise(arguments):
                timing, scale = self._families.find(reading, arguments)[1].timing_at(signature.size)
                timing.note_plain(seconds * scale)

    def warn(self, message: str) -> None:
        """The one warning that a function gets, at the line that called it."""
        if not self._warned:
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_globals.get("__name__", "").startswith("restride."):
                frame, level = frame.f_back, level + 1
            warnings.warn(message, FusionWarning, level)
            self._warned = True

    def warn_plain(self, cause: object) -> None:
        if not self._warned:
            name = getattr(self.function, "__qualname__", type(self.function).__name__)
            self.warn(f"{name} runs as plain Python: {cause}")

    def _signature(self, reading: Reading, arguments: Arguments) -> Signature:
        key = arguments.key, reading, reading.context()
        return self._signatures.get(key) or self._signatures.add(key, Signature(arguments))

    def _way(self, reading: Reading, arguments: Arguments, may_choose: bool) -> str:
        signature = self._signature(reading, arguments)
        if not signature.traces and reading.may_generalise(arguments):
            match = self._families.match(reading, arguments, is_new=False, may_trace=False)
            if match is not None:
                return way_in_family(match, signature, may_choose)
        return way(signature) if may_choose else ""

    def _may_choose(self, reading: Reading, signature: Signature) -> bool:
        """Whether a call that could be fused may run plain instead."""
        is_bound = self.options.strict or signature.must_fuse or self._needs_tensors
        return reading.can_run_plain and not is_bound and current_settings().backend is None

    def _call_in_family(
        self, signature: Signature, reading: Reading, arguments: Arguments, out: Any, may_choose: bool
    ) -> Any:
        """Where a general trace holds, the function is not traced again."""
        may_trace = not may_choose or self.pace.may_generalise(signature.size)
        match = self._families.match(reading, arguments, is_new=signature.calls == 1, may_trace=may_trace)
        if match is None:
            return _UNSERVED
        if out is not None or signature.calls >= CALLS_BEFORE_OWN_TRACE:
            signature.traces = match.exact()
            return _UNSERVED
        shortcut = reading.family_shortcut(arguments, functools.partial(match.family.shortcut, may_choose))
        if shortcut and (not may_choose or match.family.is_faster_at(signature.size)):
            self.family_shortcut = arguments, shortcut
        try:
            if not may_choose:
                return match.result(match.run())
            overhead = match.seconds + (_LOOKUP_SECONDS if shortcut else _FAMILY_SECONDS)
            return self._paced_in_family(match, signature, reading, arguments, overhead)
        except DivergedError:
            return _UNSERVED

    def _paced_in_family(
        self, match: Match, signature: Signature, reading: Reading, arguments: Arguments, overhead: float
    ) -> Any:
        timing, scale = match.family.timing_at(signature.size)
        if timing.wants_fused:
            start = perf_counter()
            made = match.run_if_ready()
            if made is not None:
                seconds = perf_counter() - start + overhead
                timing.note_fused(seconds * scale)
                self.pace.note_fused(timing, seconds - timing.plain / scale if timing.plain != float("inf") else 0.0)
                return match.result(made)
            match.prepare(self.pace)
            if self._pays_at_once(signature):
                return match.result(match.run())
        result = self._plain_by_choice(signature, reading, arguments)
        timing.note_plain(scale * self.plain_call.seconds if self.plain_call else 0.0, _FAMILY_SECONDS / OVERHEAD_SHARE)
        return result

    def _should_replay(self, signature: Signature) -> bool:
        timing, task = signature.timing, signature.compiling
        if task is not None:
            if not self.pace.is_ready(task, timing.plain):
                return False
            signature.compiling = None
        return timing.wants_fused

    def _wants_trace(self, signature: Signature) -> bool:
        # Among many signatures, some come twice by chance.
        has_repeated = signature.calls > (1 if len(self._signatures) < _MANY_SIGNATURES else _CHANCE_REPEATS)
        is_due = has_repeated and self.pace.may_trace(signature.timing)
        return is_due or self.pace.wants_first_trace or self._pays_at_once(signature)

    def _pays_at_once(self, signature: Signature) -> bool:
        """Whether a call is so long that a trace and a plan for it alone are worth their time."""
        is_first = signature.timing.plain == float("inf") and not signature.traces
        return is_first and warmup.is_compiler_ready() and self.pace.pays_at_once(signature.size)

    def _replay(self, signature: Signature, reading: Reading, arguments: Arguments, out: Any, timed: bool) -> Any:
        start, inputs = perf_counter(), reading.inputs(arguments.arrays) if signature.traces else []
        outcomes: list[object] = []
        for trace in signature.traces:
            if trace.program.outcomes[: len(outcomes)] != outcomes or not trace.holds():
                continue
            if trace.admits and (cause := trace.admits(inputs)):
                self._report(reading, cause)
                return self.run_plain(reading, arguments, out)
            direct = signature.direct
            run = (
                direct[2] if direct and out is None and direct[0] is trace and direct[1] == current_settings() else None
            )
            try:
                result = run(*arguments.args) if run else replay(trace, inputs, arguments, out)
            except DivergedError as diverged:
                outcomes = diverged.outcomes
                continue
            except IndexError:  # a position is out of bounds, and nothing is written yet
                if not reading.can_run_plain:
                    raise
                return self.run_plain(reading, arguments, out)
            if timed:
                self._note_replay(signature, perf_counter() - start + (_SHORTCUT_SECONDS if run else _LOOKUP_SECONDS))
            if trace is not signature.traces[0]:
                signature.traces = [trace, *[other for other in signature.traces if other is not trace]]
            if out is not None:
                made = direct_call(trace, arguments, out)
                self.shortcut = made and (arguments, trace.holds, made)
            elif run is None and (made := direct_call(trace, arguments, None)):
                signature.direct = trace, current_settings(), made
            elif run and (not timed or (signature.timing.is_measured and not signature.timing.is_slower)):
                self.shortcut = arguments, trace.holds, run
            self.replayed = trace
            return result
        return _UNSERVED

    def _note_replay(self, signature: Signature, seconds: float) -> None:
        timing = signature.timing
        timing.note_fused(seconds)
        if timing.plain != float("inf"):
            self.pace.note_fused(timing, seconds - timing.plain)

    def _plain_by_choice(self, signature: Signature, reading: Reading, arguments: Arguments) -> Any:
        traces_before = traced.traces_made
        try:
            result = self.run_plain(reading, arguments)
        except (TypeError, ValueError, AttributeError):
            # Tensors take a little more than arrays do, such as a negative width in `numpy.pad`.
            if not self._is_pure or not self._traces_without_error(reading, arguments):
                raise
            self._needs_tensors = True
            return self.call(reading, arguments)
        seconds = self.plain_call.seconds if self.plain_call else 0.0
        signature.timing.note_plain(seconds, _LOOKUP_SECONDS / OVERHEAD_SHARE)
        self.pace.note_plain(seconds, signature.size)
        if traced.traces_made != traces_before:  # restride's own operations in it are traced for each size anyway
            self.pace.earn(seconds / OVERHEAD_SHARE)
        return result

    def _plain_for_a_while(self, reading: Reading, timing: Timing) -> tuple[Callable[[], bool], Callable[..., Any]]:
        """A shortcut to the plain function, with a guard that holds for so many calls."""
        function, finish = self.function, reading.finisher(self.options)
        timing.note_plain(timing.plain, _PLAIN_SHORTCUT_CALLS * timing.plain)
        holds = functools.partial(next, itertools.repeat(True, _PLAIN_SHORTCUT_CALLS), False)
        return holds, (lambda *args: finish([function(*args)])) if finish else function

    def _traces_without_error(self, reading: Reading, arguments: Arguments) -> bool:
        attempt = Attempt(self.function, arguments, reading, self.options)
        try:
            attempt.follow()
        except (CannotFollow, Exception):
            return False
        finally:
            attempt.roll_back()
        return True

    def _trace(self, signature: Signature, reading: Reading, arguments: Arguments, out: Any, may_choose: bool) -> Any:
        timing, start = signature.timing, perf_counter()
        at_once = not may_choose or self._pays_at_once(signature)
        attempt = Attempt(self.function, arguments, reading, self.options, timing.trace_limit if may_choose else None)
        is_new, self.pace.is_new = self.pace.is_new, False
        # The first trace is for its warnings. On large arrays, going on past a break would cost several plain calls.
        attempt.recorder.may_run = at_once or not is_new or signature.size < LARGE_BYTES
        attempt.recorder.is_kept = (
            at_once or signature.calls > 1 or signature.size >= LARGE_BYTES or bool(signature.traces)
        )
        try:
            with warmup.compiling("when warm" if at_once else "later"):
                trace = attempt.follow()
        except OutOfTime:
            attempt.roll_back()
            self.pace.note_cut_trace(perf_counter() - start, is_new, at_break=not attempt.recorder.may_run)
            timing.trace_limit *= 4
            if attempt.recorder.may_run:
                timing.postpone()
            return self._plain_by_choice(signature, reading, arguments)
        except BaseException as error:
            attempt.roll_back()
            cause = self._cause_of(error, attempt, reading)
        else:
            found = trace.admits and trace.admits(attempt.inputs)
            if not found:
                self.pace.note_trace(perf_counter() - start, is_new)
                self.pace.note_program(len(trace.program.steps), trace.program.compiles)
                self._keep(signature, attempt, trace, is_new)
                return self._finish(signature, reading, arguments, out, attempt, trace, at_once)
            attempt.roll_back()
            self._keep(signature, attempt, trace, is_new)
            self._report(reading, found)
            return self.run_plain(reading, arguments, out)
        obstacle = Obstacle(cause, attempt.watcher.state.guard())
        self.pace.note_trace(perf_counter() - start, is_new)
        # An error of the function's own comes first, and says nothing about other data.
        timing.postpone()
        result = self.run_plain(reading, arguments, out)
        signature.obstacle = obstacle
        self._report(reading, cause)
        return result

    def _cause_of(self, error: BaseException, attempt: Attempt, reading: Reading) -> Break:
        """Why a trace failed, where the plain function is to run instead. Raises where it is not."""
        if isinstance(error, CannotFollow):
            if reading.can_run_plain and (error.error or not self.options.strict):
                return error.cause
            raise error.error or FusionError(str(error.cause)) from None
        if reading.can_run_plain and isinstance(error, Exception) and not isinstance(error, OuterTensorError):
            return attempt.cause_of(error)
        raise error

    def _keep(self, signature: Signature, attempt: Attempt, trace: Trace, is_first: bool) -> None:
        if signature.traces or attempt.unrepeatable:  # one that did not hold is a sign that this one will not either
            signature.timing.postpone()
        if attempt.unrepeatable is None:
            signature.traces = [trace, *signature.traces[: TRACES_PER_SIGNATURE - 1]]
            signature.must_fuse |= trace.program.largest_value_bytes >= HUGE_BYTES
            self._needs_tensors |= trace.program.holds_other_arrays
        is_pure = attempt.unrepeatable is None and not trace.admits and not trace.changes
        self._is_pure = is_pure and (self._is_pure or is_first)

    def _finish(
        self,
        signature: Signature,
        reading: Reading,
        arguments: Arguments,
        out: Any,
        attempt: Attempt,
        trace: Trace,
        at_once: bool,
    ) -> Any:
        """The result of the call that was traced. Unless it is fused `at_once`, the compile goes on behind it."""
        recorder, at_once = attempt.recorder, at_once or signature.must_fuse
        if not at_once and attempt.unrepeatable is None:
            if not recorder.is_kept:  # the function may never be called again
                signature.traces = []
            elif not trace.program.pays:
                signature.timing.give_up()
            elif (signature.timing.is_due or len(signature.traces) > 1) and self.pace.may_compile(
                signature.timing.plain
            ):
                prepare = functools.partial(_prepare, trace, list(recorder.arrays), recorder.steps_run)
                signature.compiling = self.pace.in_background(prepare)
            else:
                signature.awaits_compile = True
        if not at_once and not recorder.steps_run:
            attempt.roll_back()
            return self._plain_by_choice(signature, reading, arguments)
        try:
            with warmup.compiling("when warm" if at_once else "later"):
                return replay(trace, recorder.arrays, arguments, out, recorder.steps_run)
        except BaseException as error:
            attempt.roll_back()
            if not (isinstance(error, IndexError) and reading.can_run_plain):
                raise
        return self.run_plain(reading, arguments, out)

    def _report(self, reading: Reading, cause: Break) -> None:
        if self.options.strict or not reading.can_run_plain:
            raise FusionError(str(cause))
        self.warn_plain(cause)

    def _explained_plain(self, reading: Reading, cause: Break) -> Explanation:
        if self.options.strict or not reading.can_run_plain:
            raise FusionError(str(cause)) from None
        return Explanation.joined([], [cause])


def _prepare(trace: Trace, registers: list[Any], steps_run: int) -> None:
    """Explaining a program plans it, and moves no data beyond the steps that have run."""
    with warmup.compiling("now"):
        trace.program.explain(registers, targets.run, (), steps_run)
