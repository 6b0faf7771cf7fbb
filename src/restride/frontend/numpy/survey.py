"""What the log has to do with a call's arguments, and whether its work is worth putting off."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy import generic

from restride.frontend.capture.python import DEEPEST
from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.log.library import LARGE, LARGE_IF_SPARSE, Host, is_large
from restride.frontend.log.memories import Memory
from restride.frontend.numpy import repeats
from restride.frontend.numpy.forms import Refusal
from restride.frontend.numpy.lines import Lines
from restride.frontend.numpy.placing import Places

ARRAYS = frozenset({np.ndarray, np.memmap})
WEAK = frozenset({int, float, complex, bool})
NOT_FUSED = Refusal("is not an operation that restride can fuse")
NO_BREAK = Refusal(None)

# What a survey may find: many elements, an array that a forced call follows, one that the log reads, one that it
# writes, what a mask selects, and an object with rules of its own.
BIG, FOLLOWED, READ, PENDING, SELECTION, FOREIGN = (1 << bit for bit in range(6))
WANTED = BIG | FOLLOWED | PENDING
_INERT = (np.dtype, enum.Enum, type(np._NoValue), np.finfo, np.iinfo, np.errstate, np.ndindex)
_LINES_OF_A_HOLDER = 4  # about, for one operator
_GENERATORS = ("numpy.random._generator", "numpy.random.mtrand")


def _is_inert_class(kind: type) -> bool:
    """Whether it names a dtype. NumPy may call any other class, or its `__array_finalize__`."""
    return kind in ATOMS or kind in ARRAYS or kind is object or issubclass(kind, generic | np.dtype)


class NumpyHost(Host, Protocol):
    has_holders: bool
    has_filtered: bool

    def finish_memory(self, memory: Memory) -> None: ...


class Surveyor:
    """The base of each part of NumPy's capture. Methods give the result, or `RUN` where NumPy is to do the work."""

    def __init__(self, host: NumpyHost) -> None:
        self._host, self._log, self._is_forced = host, host.log, host.is_forced
        self.places = Places(host.log, host.is_forced, host.is_explaining)
        self._lines = Lines(host.log, self.places, host.account)

    def survey(self, values: Iterable[Any], depth: int = 0) -> int:
        found, places = 0, self.places
        for value in values:
            kind = type(value)
            if kind in ATOMS:
                continue
            if kind in ARRAYS or issubclass(kind, generic):
                if value.dtype.hasobject or kind is np.void:
                    found |= FOREIGN
                elif value.size >= LARGE_IF_SPARSE and is_large(value.shape, value.strides):
                    found |= BIG
                if (memory := places.find(value)) is not None:
                    found |= PENDING | SELECTION * memory.is_selection if memory.is_written else READ
                    if memory.is_written and not value.dtype.isnative:  # its operand would be a copy, made at once
                        found |= FOREIGN
                if self._is_forced and places.is_followed(value):
                    found |= FOLLOWED
            elif depth > DEEPEST or (depth and found & FOREIGN):
                return found | FOREIGN | PENDING * bool(self._log.memories)
            elif kind is list or (isinstance(value, tuple) and kind.__iter__ is tuple.__iter__):
                found |= 0 if ATOMS.issuperset(map(type, value)) else self.survey(value, depth + 1)
            elif kind is slice:
                found |= self.survey((value.start, value.stop, value.step), depth + 1)
            elif kind is dict:
                found |= self.survey(value.values(), depth + 1)
            elif isinstance(value, type):
                found |= 0 if _is_inert_class(value) else FOREIGN
            elif not isinstance(value, _INERT) and kind.__module__ not in _GENERATORS:
                found |= FOREIGN
        return found

    def is_finished(self, value: Any) -> bool:
        """Whether any code may have an array or a scalar."""
        return not self.survey((value,)) & ~BIG

    def is_at_work(self, value: Any) -> bool:
        """Whether work on an array would be put off."""
        return bool(self.survey((value,)) & WANTED)

    def has_large(self, values: Iterable[Any]) -> bool:
        return any(type(value) in ARRAYS and value.size >= LARGE for value in values)

    def follow(self, value: Any) -> None:
        if type(value) in ARRAYS:
            self.places.follow(value)

    def _unless_refused(self, result: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(result) is not Refusal:
            return result
        return self._host.stop(function, args, kwargs, result.reason, may_raise=result.may_raise)

    def _is_small_work(self, found: int) -> bool:
        """Whether to run it at once. Many small lines in a row are a scalar loop, which ends the log."""
        if found & (BIG | FOLLOWED):
            self.places.small_lines = 0
            return False
        if not found & PENDING:
            return True
        self.places.small_lines += 1
        most = repeats.MOST_SMALL_LINES * (_LINES_OF_A_HOLDER if self._host.has_holders else 1)
        if self.places.small_lines > most and not self._is_forced and not found & SELECTION:
            self.places.small_lines = 0
            self._host.expose()
            return True
        return False

    def _remembered(self, key: Any, args: Sequence[Any], takes_numbers: bool, total: int, result: Any) -> Any:
        """The result of a call that went the long way, when the log had this many lines in all."""
        log, latest, self._lines.latest = self._log, self._lines.latest, None
        if key and latest and log.total == total + 1 and log.flat and not log.has_selections and result is not RUN:
            repeats.remember(key, args, result, latest[0], latest[1], takes_numbers)
        return result
