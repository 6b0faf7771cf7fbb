"""Which way each call of a fused function goes: an earlier trace is replayed, a new one is made, or it runs plain."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride import targets
from restride._support.cache import BoundedCache
from restride._support.errors import FusionError, FusionWarning
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.frontend.following import Attempt, Trace
from restride.frontend.reading import Options, Reading
from restride.frontend.recording import OuterTensorError, Recorder
from restride.frontend.structure import Arguments
from restride.frontend.traced import Traced
from restride.frontend.watching import CannotFollow
from restride.runtime import Explanation, current_settings
from restride.runtime.program import Break, DivergedError

SIGNATURES_PER_FUNCTION = 128
TRACES_PER_SIGNATURE = 8
# After so many traces in a row of which none was used again, the function runs plain for longer and longer.
_WASTED_TRACES = 4

_identity = Traced(lambda results: results)


class _Obstacle(NamedTuple):
    """Why calls run plain, for as long as the state that led there `holds`."""

    cause: Break
    holds: Callable[[], bool]
    kept: list[object]


class _Signature:
    """What is known of calls whose arguments are alike. The trace that was used last comes first."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.obstacle: _Obstacle | None = None
        self.wasted = 0
        self.plain_calls_left = 0


class Dispatcher:
    """Runs the calls of one function."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.options = function, options
        self._signatures: BoundedCache[_Signature] = BoundedCache(SIGNATURES_PER_FUNCTION)
        self._warned = False
        self.replayed: Trace | None = None
        """The trace that served the latest call, if it can serve others."""

    def call(self, reading: Reading, arguments: Arguments, out: Any = None) -> Any:
        signature = self._signature(reading, arguments)
        self.replayed, inputs = None, reading.inputs(arguments.arrays) if signature.traces else []
        seen: list[object] = []
        for trace in signature.traces:
            if trace.program.outcomes[: len(seen)] != seen or not trace.holds():
                continue
            if trace.admits and (cause := trace.admits(inputs)):
                return self._plain(reading, arguments, out, cause)
            try:
                result = _run(trace, inputs, arguments, out)
            except DivergedError as diverged:
                seen = diverged.outcomes
                continue
            except IndexError:  # a position is out of bounds, and nothing is written yet
                if not reading.can_run_plain:
                    raise
                return reading.plain(self.function, arguments, self.options)
            if trace is not signature.traces[0]:
                signature.traces = [trace, *[other for other in signature.traces if other is not trace]]
            signature.wasted, self.replayed = 0, trace
            return result
        if signature.obstacle and signature.obstacle.holds():
            return self._plain(reading, arguments, out, signature.obstacle.cause)
        if signature.plain_calls_left and self._may_choose(reading):
            signature.plain_calls_left -= 1
            return self._plain(reading, arguments, out, None)
        return self._traced_call(signature, reading, arguments, out)

    def explain(self, reading: Reading, arguments: Arguments, out: Any = None) -> Explanation:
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
        recorder = attempt.recorder
        if trace.admits and (cause := trace.admits(attempt.inputs)):
            return self._explained_plain(reading, cause)
        outs = _targets(trace, arguments, out) if out is not None and _fills_out(trace) else ()
        parts = trace.program.explain(recorder.arrays, targets.run, outs, recorder.steps_run)
        note = attempt.unrepeatable and f"traced again on each call: {attempt.unrepeatable}"
        return Explanation.joined(parts, trace.program.breaks, note or None)

    def warn(self, message: str) -> None:
        """The one warning that a function gets, at the line that called it."""
        if not self._warned:
            self._warned = True
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_globals.get("__name__", "").startswith("restride."):
                frame, level = frame.f_back, level + 1
            warnings.warn(message, FusionWarning, level)

    def warn_plain(self, cause: str) -> None:
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        self.warn(f"{name} runs as plain Python: {cause}")

    def _signature(self, reading: Reading, arguments: Arguments) -> _Signature:
        key = arguments.key, reading, reading.context()
        return self._signatures.get(key) or self._signatures.add(key, _Signature())

    def _may_choose(self, reading: Reading) -> bool:
        """Whether a call that could be fused may run plain instead."""
        return reading.can_run_plain and not self.options.strict and current_settings().backend is None

    def _traced_call(self, signature: _Signature, reading: Reading, arguments: Arguments, out: Any) -> Any:
        attempt = Attempt(self.function, arguments, reading, self.options)
        signature.wasted += 1
        if signature.wasted >= _WASTED_TRACES:
            signature.plain_calls_left = 4 ** min(signature.wasted - _WASTED_TRACES + 1, 6)
        trace, cause = self._followed(attempt, reading)
        if trace is not None:
            cause = trace.admits(attempt.inputs) if trace.admits else None
            if attempt.unrepeatable is None:
                signature.traces = [trace, *signature.traces[: TRACES_PER_SIGNATURE - 1]]
        if trace is not None and cause is None:
            try:
                return _run(trace, attempt.recorder.arrays, arguments, out, attempt.recorder)
            except BaseException as error:
                attempt.roll_back()
                if not (isinstance(error, IndexError) and reading.can_run_plain):
                    raise
            return reading.plain(self.function, arguments, self.options)
        assert cause is not None
        attempt.roll_back()
        obstacle = _Obstacle(cause, attempt.watcher.state.guard(), arguments.objects)
        # An error of the function's own comes first, and says nothing about other data.
        result = self._plain(reading, arguments, out, None)
        self._report(reading, cause)
        signature.obstacle = obstacle if trace is None else None
        return result

    def _followed(self, attempt: Attempt, reading: Reading) -> tuple[Trace | None, Break | None]:
        """The trace, or why there is none."""
        try:
            return attempt.follow(), None
        except CannotFollow as stop:
            cause = stop.cause
            if reading.can_run_plain and (stop.error or not self.options.strict):
                return None, cause
        except BaseException as error:
            if reading.can_run_plain and isinstance(error, Exception) and not isinstance(error, OuterTensorError):
                return None, attempt.cause_of(error)
            attempt.roll_back()
            raise
        attempt.roll_back()
        raise FusionError(str(cause))

    def _plain(self, reading: Reading, arguments: Arguments, out: Any, cause: Break | None) -> Any:
        if cause is not None:
            self._report(reading, cause)
        result = reading.plain(self.function, arguments, self.options)
        return result if out is None else _copied(result, out)

    def _report(self, reading: Reading, cause: Break) -> None:
        if self.options.strict or not reading.can_run_plain:
            raise FusionError(str(cause))
        if not self._warned:
            self.warn_plain(str(cause))

    def _explained_plain(self, reading: Reading, cause: Break) -> Explanation:
        if self.options.strict or not reading.can_run_plain:
            raise FusionError(str(cause)) from None
        return Explanation.joined([], [cause])


def _run(trace: Trace, inputs: Sequence[Any], arguments: Arguments, out: Any, recorder: Recorder | None = None) -> Any:
    """With a `recorder`, `inputs` are its registers, and the steps that it has run are skipped."""
    outs = _targets(trace, arguments, out) if out is not None and _fills_out(trace) else ()
    results = trace.program.run(inputs, targets.run, outs, recorder.steps_run if recorder else 0)
    for change in trace.changes:
        change(results, arguments)
    if outs:
        return out
    result = trace.result(results, arguments)
    return result if out is None else _copied(result, out)


def _fills_out(trace: Trace) -> bool:
    return trace.program.makes_results_last and trace.returned == len(trace.program.results)


def _targets(trace: Trace, arguments: Arguments, out: Any) -> list[Any]:
    slots = [object() for _ in range(trace.returned)]
    return targets_in(out, trace.result(slots, arguments), slots)


def targets_in(out: Any, structure: Any, arrays: Sequence[object]) -> list[Any]:
    """The array in `out=` for each of the `arrays` in `structure`. Dicts match by key, and other nestings by order."""
    found, leaves, wanted = leaves_of(in_order_of(structure, out, "out=")), leaves_of(structure), set(map(id, arrays))
    if len(found) == len(leaves):
        found = [target for target, leaf in zip(found, leaves) if id(leaf) in wanted]
    if len(found) != len(arrays):
        raise ValueError(f"out= has {len(found)} arrays, and there are {len(arrays)} results")
    return found


def _copied(result: Any, out: Any) -> Any:
    return _identity(
        map_leaves(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, result), out=out
    )
