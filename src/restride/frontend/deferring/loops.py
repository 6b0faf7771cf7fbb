"""Iteration. A loop cuts a long log at one of its turns, and goes on as plain code once it puts nothing off."""

from __future__ import annotations

from collections.abc import Iterator
from types import (
    FrameType,
    FunctionType,
    GeneratorType,
)
from typing import Any

import numpy as np

from restride.frontend.capture import python, twins
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import RUN, Loop
from restride.frontend.deferring.flushing import NUMPY_TYPES
from restride.frontend.deferring.instructions import Instructions
from restride.frontend.log.turns import Turns

_IDLE_TURNS, _IDLE_TURNS_WITH_WORK = 8, 64
_LINES_PER_CHECK, _HOOKS_PER_LINE = 16, 4
_LINES_IN_LIBRARY = 256  # before which a loop of xarray's, mostly over variables, is part of one chain


class Watched:
    """Items that are taken in a way that looks after the log already."""

    def __init__(self, first: Any, rest: Iterator[Any]) -> None:
        self._first, self._rest = [first], rest

    def __iter__(self) -> Watched:
        return self

    def __next__(self) -> Any:
        return self._first.pop() if self._first else next(self._rest)


class Loops(Instructions):
    _entered = 0
    """The identity of what a loop is about to iterate. An iterator is then known at its first turn."""

    def iterate(self, value: Any) -> Any:
        kind, self._entered = type(value), id(value)
        if (
            kind in python.ITERATED_FREELY
            or kind in (Watched, np.ndindex)
            or self._is_idle()
            or (python.lookup(kind, "__next__") is not MISSING and python.package_of(kind) in ("builtins", "itertools"))
        ):
            return RUN
        method = python.lookup(kind, "__iter__")
        if type(method) is FunctionType:
            return self.invoke(method, value)
        if not self._gives_items_freely(value):
            self._expose_to(value)
        return RUN

    def _gives_items_freely(self, iterable: Any) -> bool:
        kind = type(iterable)
        if kind in python.ITERATED_FREELY or kind in (Watched, np.ndindex) or python.is_tuple_type(kind):
            return True
        if kind in NUMPY_TYPES:
            return kind is not np.flatiter and self.numpy.iterates_freely(iterable)
        inner = python.inner_iterables(iterable)
        return inner is not None and all(map(self._gives_items_freely, inner))

    def _before_next(self, iterator: Any) -> None:
        if type(iterator) is enumerate:
            iterator = next(python.inner_iterables(iterator) or iter(()), iterator)
        if type(iterator) is GeneratorType and twins.is_rewritten(iterator.gi_code) and not iterator.gi_yieldfrom:
            self._resuming = None if iterator.gi_running else iterator.gi_frame
        elif self.log.memories and not self._gives_items_freely(iterator) and not self._may_advance(iterator):
            self.log.flush()

    def resumes(self, frame: FrameType) -> bool:
        is_trusted, self._resuming = frame is self._resuming, None
        return is_trusted

    def _has_idled_long(self, idle_turns: int) -> bool:
        return idle_turns >= (_IDLE_TURNS_WITH_WORK if self.log.flat else _IDLE_TURNS) and not self.is_forced

    def _is_losing(self) -> bool:
        """The accounts are made up only every few lines."""
        if self.is_forced or self.log.total + self._hooks // _HOOKS_PER_LINE < self._charged_lines + _LINES_PER_CHECK:
            return False
        self._charge()
        return self.account.is_losing(self.log.work)

    def turn(self, loop: Loop, iterator: Any) -> bool:
        log, is_first, self._entered = self.log, id(iterator) == self._entered, 0
        turns = self._loops.get(loop) or self._loops.setdefault(loop, Turns(log))
        idle_turns = turns.count_idle(log)
        if self._has_idled_long(idle_turns) if idle_turns else self._is_losing():
            self.expose()
            return True
        may_cut = not loop.is_in_library or log.count >= _LINES_IN_LIBRARY
        if may_cut and turns.is_time_to_cut(log, python.items_left(iterator), is_first):
            self.account.flushes_ahead = turns.cuts_ahead()
            log.flush()
            self.account.flushes_ahead = 0.0
        if iterator is not None and type(iterator) not in python.ITERATED_FREELY:
            self._before_next(iterator)
        return False

    def unpack(self, value: Any) -> Any:
        if type(value) in (GeneratorType, map, enumerate):
            return self._watched_items(value)
        if self._is_idle() or self._gives_items_freely(value):
            return value
        if type(python.lookup(type(value), "__iter__")) is FunctionType:
            return self._watched_items(self.iterate(value))
        self._expose_to(value)
        return value

    def _watched_items(self, iterator: Any) -> Iterator[Any]:
        function: Any = None
        idle_turns = 0
        if type(iterator) is map and len(parts := [*iterator.__reduce__()[1]]) == 2:
            function, iterator = parts
        while not self._has_idled_long(idle_turns):
            total = self.log.total
            self._before_next(iterator)
            if (item := next(iterator, MISSING)) is MISSING:
                return
            yield item if function is None else self.invoke(function, item)
            idle_turns = idle_turns + 1 if total == self.log.total else 0
        self.expose()
        yield from iterator if function is None else map(function, iterator)
