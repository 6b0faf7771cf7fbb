"""Stand-ins for the built-ins that would fix the value of a symbolic number. Each is there while one line runs."""

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from restride._support.symbolic import greatest, least
from restride._support.trees import leaves_of
from restride.frontend.numbers import converted
from restride.frontend.tracing import following
from restride.frontend.watching import state
from restride.frontend.watching.bytecode import Line
from restride.frontend.watching.scope import Scope


class _StandInForNumbers(type):
    """For `int` and `float`. Only a symbolic number, and `is`, can tell it from the original."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return converted(cls.__mro__[1], args[0]) if len(args) == 1 and not kwargs else cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__mro__[1]

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])


class _Length:
    def __call__(self, value: Any) -> Any:
        tracer = following.get()
        return len(value) if tracer is None else tracer.length_of(value)


class _Extreme:
    """`min` or `max`, which for symbolic integers need not know which is the greater."""

    def __init__(self, builtin: Callable[..., Any], unguarded: Callable[..., Any]) -> None:
        self._builtin, self._unguarded = builtin, unguarded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args or following.get() is None:
            return self._builtin(*args, **kwargs)
        items = list(args[0]) if len(args) == 1 else args
        return self._unguarded(*items) if items and all(n.__class__ is int for n in items) else self._builtin(items)


_STAND_INS = {
    **{id(kind): _StandInForNumbers(kind.__name__, (kind,), {"dtype": np.dtype(kind)}) for kind in (int, float)},
    **{id(len): _Length(), id(min): _Extreme(min, least), id(max): _Extreme(max, greatest)},
}
"""By the identity of the built-ins."""


class BuiltinSwaps:
    """`is_traced` says whether a value may be, or may lead to, a symbolic number."""

    def __init__(self, is_traced: Callable[[object], bool]) -> None:
        self._is_traced = is_traced
        self._swaps: list[tuple[FrameType, state.Variable, object]] = []

    def before_line(self, scope: Scope, line: Line) -> None:
        if self._swaps:
            self.undo([caller for caller, _ in traceback.walk_stack(scope.frame)][1:])
        for path, arguments in line.calls:
            callee = scope.resolved(path)
            is_only_called = line.paths.count(path) <= sum(called == path for called, _ in line.calls)
            if id(callee) not in _STAND_INS or len(path.names) > 1 or not is_only_called:
                continue
            values = leaves_of([scope.value_of(argument) for argument in arguments])
            is_wanted = any(value is state.MISSING or self._is_traced(value) for value in values)
            if is_wanted and not (isinstance(callee, type) and _runs_in_another_thread(scope.frame.f_globals)):
                place = state.entry(scope.holder(path), path.names[0])
                place.write(_STAND_INS[id(callee)])
                self._swaps.append((scope.frame, place, _STAND_INS[id(callee)]))

    def undo(self, callers: list[FrameType]) -> None:
        """But for those of lines that are still running. What such a line calls may ask whether a type is `int`."""
        staying = []
        for frame, place, stand_in in reversed(self._swaps):
            if frame in callers and type(stand_in) is not _StandInForNumbers:
                staying.append((frame, place, stand_in))
            elif place.read() is stand_in:
                place.restore()
        self._swaps = staying[::-1]


def _runs_in_another_thread(module: dict[str, Any]) -> bool:
    stacks = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    return any(frame.f_globals is module for top in stacks for frame, _ in traceback.walk_stack(top))
