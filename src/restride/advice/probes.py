"""A probe stands for one function of the script, as `fuse` would. It times every call, and rehearses a few."""

from __future__ import annotations

import math
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from restride import targets
from restride._support.system import is_first_process
from restride.advice.rehearsal import Chain, Rehearsal, Sample, stopwatch
from restride.frontend import captured
from restride.frontend.log.pace import Pace
from restride.frontend.options import Options
from restride.frontend.wrappers import Fused, wrapped
from restride.runtime import current_settings

_FIRST_CALLS, _MOST_SAMPLES, _SAMPLED_SECONDS = 5, 200, 0.3
_CALLS_TO_JUDGE, _TINY_SECONDS, _DEEPEST = 10_000, 2e-5, 8

probes: list[Probe] = []
_scopes: dict[str, dict[str, Any]] = {}
"""The globals of each file that has a probe."""


class _Stack(threading.local):
    def __init__(self) -> None:
        self.probes: list[Probe] = []


_stack = _Stack()


class Probe:
    """`callees` counts its calls of other probes.

    In its first call, each of those is rehearsed by itself. Later rehearsals take them in, as `fuse` would, and so
    they are counted but not timed. A probe is removed once it has shown that its function is tiny, or recurses deeply.
    """

    options, label = Options(), "{}"

    def __init__(self, name: str = "", filename: str = "", line: int = 0) -> None:
        self.name, self.filename, self.line = name, filename, line
        self.calls = self._timed_calls = 0
        self._timed_seconds = 0.0
        self.callees: Counter[Probe] = Counter()
        self.samples: list[Sample] = []
        self.chains: dict[object, Chain] = {}
        self._pace, self._sampled_seconds = Pace(), 0.0
        self._is_removed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Probe, ()

    @property
    def seconds(self) -> float:
        return self._timed_seconds * self.calls / max(self._timed_calls, 1)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if ("torch._dynamo" in sys.modules and targets.dynamo_is_tracing()) or self._is_removed:
            return function(*args, **kwargs)
        stack = _stack.probes
        if self in stack:
            stack.append(self)
            try:
                if stack.count(self) > _DEEPEST:  # its frames would use up the limit of recursion
                    self._remove()
                return function(*args, **kwargs)
            finally:
                stack.pop()
        if self._timed_calls >= _CALLS_TO_JUDGE and self._is_tiny:
            self._remove()
        self.calls, self._timed_calls = self.calls + 1, self._timed_calls + 1
        rehearsal = self._rehearsal() if self._timed_calls <= _MOST_SAMPLES or self.calls.bit_count() == 1 else None
        stack.append(self)
        start = stopwatch.now()
        try:
            if rehearsal is None:
                return function(*args, **kwargs)
            return captured.run(rehearsal, function, args, kwargs, None, self.options)
        finally:
            seconds = max(stopwatch.now() - start, 0.0)
            self._timed_seconds += seconds
            stack.pop()
            if stack:
                stack[-1].callees[self] += 1
            if rehearsal is not None:
                rehearsal.sample.seconds, self._sampled_seconds = seconds, self._sampled_seconds + seconds
                self.samples.append(rehearsal.sample)

    @property
    def _is_tiny(self) -> bool:
        return not self.chains and self._timed_seconds < _TINY_SECONDS * self._timed_calls

    def _remove(self) -> None:
        """Put the function back wherever a module of the script, or a class there, has this probe."""
        self._is_removed = True
        scopes = [*_scopes.values()]
        owners = [value for scope in scopes for value in [*scope.values()] if issubclass(type(value), type)]
        for scope in scopes:
            scope.update(self._functions_in(scope))
        for owner in owners:
            for name, function in self._functions_in(vars(owner)).items():
                type.__setattr__(owner, name, function)

    def _functions_in(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        found = [(name, value) for name, value in [*scope.items()] if issubclass(type(value), Fused)]
        return {name: value._restride_target for name, value in found if value._restride_calls is self}

    def _rehearsal(self) -> Rehearsal | None:
        """Short calls with random steps need many samples. Nobody would read those of a worker process."""
        needs_more = bool(self.chains) and self._sampled_seconds < _SAMPLED_SECONDS
        is_due = self._timed_calls <= _FIRST_CALLS or self.calls.bit_count() == 1 or needs_more
        if not (is_due and self.name and is_first_process() and current_settings().backend is None):
            return None
        self._pace.earn(math.inf)
        return Rehearsal(self._pace, self.chains, self._takes_in)

    def _takes_in(self, callee: Any) -> bool:
        if type(callee) is not Probe or not self.samples:
            return False
        callee.calls += 1
        self.callees[callee] += 1
        return True

    def explain(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise AttributeError(f"{self.name} is not fused, and so has no explain")


def probed(function: FunctionType) -> Any:
    code = function.__code__
    _scopes[code.co_filename] = function.__globals__
    probes.append(Probe(function.__qualname__, code.co_filename, code.co_firstlineno))
    return wrapped(function, probes[-1])
