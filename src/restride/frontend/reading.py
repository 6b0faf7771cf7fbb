"""What a front end provides: a way to read a function, as NumPy code or as PyTorch code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from restride.frontend.builtin_swaps import BuiltinSwaps
from restride.frontend.general import Evidence, General
from restride.frontend.options import Options
from restride.frontend.recording import Recorder
from restride.frontend.structure import Arguments
from restride.frontend.watching import Observer, Watcher
from restride.runtime.program import Break, Program

__all__ = ["FamilyShortcut", "Options", "Reading", "Tracer"]

FamilyShortcut: TypeAlias = Callable[[list[Any], list[Any]], list[Any] | None]
"""From a call's numbers and arrays to its result, in a list, or to None for the long way."""


class Tracer(Observer, ABC):
    """Traces one call. Registers from 0 on hold what `Reading.inputs` gives for its arrays."""

    watcher: Watcher

    def __init__(self, recorder: Recorder, options: Options) -> None:
        self.recorder, self.options = recorder, options
        recorder.repeatable = options.strict
        self.builtins = BuiltinSwaps(lambda value: self.is_stand_in(value) or self.is_array(value))
        self.admits: Callable[[Sequence[Any]], Break | None] | None = None
        """Set where the program suits only some arrays of this signature. It says why it does not suit others."""

    @abstractmethod
    def stand_in(self, register: int, array: Any) -> Any:
        """What the function gets in the place of an array among its arguments."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """The context in which the function runs."""

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether a value that the function returns or stores must come from the program."""

    @abstractmethod
    def is_stand_in(self, value: object) -> bool:
        """Whether a value is one of this trace's own, which must not outlive it."""

    @abstractmethod
    def finish(self, arrays: Sequence[Any]) -> list[int]:
        """Record the last steps, with the writes into arguments. Gives the register of each of `arrays`."""

    def length_of(self, value: Any) -> Any:
        """`len`, which for a traced array may be symbolic."""
        return len(value)

    def fixes_later(self, number: Any, frame: FrameType) -> bool:
        """Whether the tracer sees to the guard of a symbolic number that `frame` takes as an index."""
        return False

    def program(self, arrays: Sequence[Any]) -> Program:
        return self.recorder.program(self.finish(arrays))

    def roll_back(self) -> None:
        """Undo what the trace did beyond the watcher's sight, before the function runs again."""

    def break_at(self, operation: str, reason: str) -> Break:
        """The cause of a break at the running line. Under `strict`, the trace ends here."""
        if self.options.strict:
            raise self.watcher.give_up(operation, reason)
        return self.watcher.cause(operation, reason)


class Reading(ABC):
    can_run_plain = True
    """Whether the function as it stands gives what this reading gives."""
    needs_same_dtypes = False
    """Whether it can run plain only on arrays of the dtypes and ranks that it has met."""

    @abstractmethod
    def key_of(self, value: Any) -> object:
        """All that a trace depends on in an array that is traced, or None for any other value."""

    def may_generalise(self, arguments: Arguments) -> bool:
        """Whether a general trace might serve a call."""
        return False

    def general(self, evidence: Evidence) -> General | None:
        return None

    def before_trace(self, arguments: Arguments) -> None:  # noqa: B027
        """May raise, to send the call another way."""

    def sizeless_key_of(self, value: Any) -> object:
        """`key_of`, without the extents and strides that a general trace takes as numbers."""
        return self.key_of(value)

    def numbers_of(self, array: Any) -> tuple[Sequence[int], Sequence[int]]:
        """The extents and the strides that `sizeless_key_of` leaves out, for one of the `inputs`."""
        return array.shape, array.strides if type(array) is np.ndarray else ()

    def family_shortcut(self, arguments: Arguments, shortcut: FamilyShortcut) -> FamilyShortcut | None:
        """What may serve the calls that have this one's `shortcuts.family_of`."""
        return shortcut if arguments.is_flat(lambda value: type(value) is np.ndarray) else None

    def context(self) -> Hashable:
        """All else that it depends on, and that the watcher does not see, such as a library's modes."""
        return None

    def inputs(self, arrays: list[Any]) -> list[Any]:
        """What the program reads for the arrays among the arguments."""
        return arrays

    @abstractmethod
    def tracer(self, recorder: Recorder, options: Options) -> Tracer: ...

    def on_containers(self, function: Callable[..., Any], options: Options) -> Callable[..., Any]:
        """What runs as the plain function where an argument is a container that it may change."""
        return function

    def finisher(self, options: Options) -> Callable[[list[Any]], Any] | None:
        """What makes the plain function's result as a fused call would give it, if it needs anything.

        That takes a list with the only reference to the result.
        """
        return None
