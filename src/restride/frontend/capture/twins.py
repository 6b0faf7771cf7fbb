"""Each Python function's twin, whose code is rewritten when it is first wanted."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from restride._support.importing import imported
from restride.frontend.capture import libraries

_IDLE_CALLS = 4


class Twin:
    """`code` is None until it is made, and for good where it cannot be.

    A twin `is_useful` once array work was put off while it ran. `calls` counts its calls until then. One that
    `is_library` belongs to a library with holders. One that `is_occasional` is judged anew at each call.
    """

    __slots__ = (
        "__weakref__",
        "_original",
        "calls",
        "code",
        "is_library",
        "is_made",
        "is_occasional",
        "is_useful",
        "package",
    )

    def __init__(self, function: FunctionType) -> None:
        original = function.__code__
        self._original = weakref.ref(original, functools.partial(_by_original.pop, id(original)))
        module = function.__globals__.get("__name__")
        self.package, self.is_library = str(module).partition(".")[0], libraries.has_holders(module)
        self.code: CodeType | None = None
        self.is_made = self.is_useful = False
        self.calls, self.is_occasional = 0, self.is_library

    def make(self) -> None:
        self.code = imported("restride.frontend.capture.rewriting").rewritten(
            self._original(), is_library=self.is_library
        )
        if self.code is not None:
            _by_rewritten[id(self.code)] = weakref.ref(self)
            weakref.finalize(self.code, _by_rewritten.pop, id(self.code), None)
        self.is_made = True

    def is_worth_a_look(self) -> bool:
        """Code that has never put anything off is watched ever more rarely."""
        self.calls += self.is_made
        return self.calls <= _IDLE_CALLS or self.calls.bit_count() == 1

    def of(self, function: Any) -> Any:
        """A new function each time, so that none outlives its call or misses a change of defaults."""
        assert self.code is not None
        twin = FunctionType(
            self.code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        return twin


_by_original: dict[int, Twin] = {}
_by_rewritten: dict[int, weakref.ref[Twin]] = {}


def twin_of(function: FunctionType) -> Twin:
    key = id(function.__code__)
    return _by_original.get(key) or _by_original.setdefault(key, Twin(function))


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _by_rewritten


def _callers() -> Iterator[Twin]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        found = _by_rewritten.get(id(frame.f_code))
        if found is not None and (twin := found()) is not None:
            yield twin
        frame = frame.f_back


def mark_callers_useful() -> None:
    for twin in _callers():
        twin.is_useful = not twin.is_occasional


def keep_watching_callers() -> None:
    """They have called code that could not be looked into yet."""
    for twin in _callers():
        twin.calls = 0
