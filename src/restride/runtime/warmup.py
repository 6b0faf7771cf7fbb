"""When work with no named backend moves from NumPy, which needs no compile, to compiled code."""

import functools
import itertools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Literal

from restride import backend as backends
from restride._support.cache import BoundedCache
from restride._support.errors import BackendError, FusionWarning
from restride._support.frames import users_frame
from restride.graph.scalars import SCALARS
from restride.plan.model import Expression, Step

_COMPILE_FROM_BYTES = 4 << 20
_LEAST_BYTES_PER_RUN = _COMPILE_FROM_BYTES // 4  # so even the smallest job is compiled for its fourth run
_SHARED_FROM_BYTES = 1 << 17

_bytes_by_expressions: BoundedCache[int] = BoundedCache(1024)
_refusals = itertools.count()
unreported: list[str] = []
"""Why nothing can be compiled, until the user has been told."""

Occasion = Literal["when warm", "later", "now"]
occasion: ContextVar[Occasion] = ContextVar("restride.occasion", default="when warm")


@contextmanager
def compiling(when: Occasion) -> Iterator[None]:
    """`later` keeps a call from waiting for the compiler, and `now` compiles whatever is planned."""
    token = occasion.set(when)
    try:
        yield
    finally:
        occasion.reset(token)


def is_compiler_ready() -> bool:
    return getattr(sys.modules.get("restride.backend.llvm.pool"), "is_loaded", False)


@functools.cache
def can_compile() -> bool:
    try:
        backends.load("llvm")
    except BackendError as error:
        if not next(_refusals):  # the compiling thread may have been refused at the same moment
            unreported.append(str(error))
        return False
    return True


def report_refusal() -> None:
    """At the user's line. The compiling thread has none, and leaves it to the next call."""
    if (frame := users_frame()) is None:
        return
    with suppress(IndexError):  # another thread has been quicker
        advice = "To be fast, run it under a sandbox or security policy that allows that"
        message = f"restride runs on NumPy, and so more slowly: {unreported.pop()}. {advice}"
        warnings.warn_explicit(
            message, FusionWarning, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
        )


class Warmup:
    """Counts the bytes that a plan has moved on NumPy. Kernels depend on expressions and not on shapes, so unless the
    plan is tiny, the runs of other plans with the same expressions count too."""

    def __init__(self, traffic: int, expressions: frozenset[Expression], repeatable: bool) -> None:
        self._skipped = repeatable and any(_rounds_by_backend(step) for steps in expressions for step in steps)
        self._per_run = max(traffic, _LEAST_BYTES_PER_RUN)
        self._shared = expressions if traffic >= _SHARED_FROM_BYTES else None
        self._moved = 0

    def count_run(self) -> None:
        self._moved += self._per_run
        if self._shared is not None:
            _bytes_by_expressions.add(self._shared, _bytes_by_expressions.get(self._shared, 0) + self._per_run)

    @property
    def is_over(self) -> bool:
        """Whether the next run is worth a compile, and can have one."""
        is_over = self._is_worth_compiling() and can_compile()
        if unreported:
            report_refusal()
        return is_over

    def _is_worth_compiling(self) -> bool:
        when = occasion.get()
        if when != "when warm":
            return when == "now"
        moved = self._moved if self._shared is None else _bytes_by_expressions.get(self._shared, 0)
        return self._skipped or moved + self._per_run >= _COMPILE_FROM_BYTES


def _rounds_by_backend(step: Step) -> bool:
    """Whether NumPy and compiled code may differ in the last bits."""
    return step.op in SCALARS and (
        SCALARS[step.op].costly or (step.dtype.kind == "c" and step.op in ("multiply", "divide"))
    )
