"""One call's log, its breaks, and which values other code may have without a flush."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Sequence
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from restride._support.errors import FusionError
from restride._support.importing import imported
from restride._support.kinds import torch_tensor_type
from restride.frontend.breaks import Break, break_at_caller
from restride.frontend.capture import python
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import ATOMS, RUN, Capture, Loop
from restride.frontend.containers import is_container, leaves_in
from restride.frontend.deferring.contents import CHUNKED, LATE, NOT_PLAIN, WORK, Contents, data_in
from restride.frontend.log import pace, partial, programs
from restride.frontend.log.library import is_large
from restride.frontend.log.lines import split
from restride.frontend.log.log import Log
from restride.frontend.log.memories import Memory
from restride.frontend.log.replay import Batch
from restride.frontend.log.turns import Turns
from restride.frontend.numpy.capture import NumpyCapture
from restride.frontend.numpy.functions import name_of
from restride.frontend.options import Options
from restride.runtime import Explanation, current_settings

_HOOK_SECONDS, _LINE_SECONDS, _CALL_SECONDS = 1e-6, 6e-6, 1e-5  # about what capturing costs
NUMPY_TYPES = frozenset({np.ndarray, np.memmap, np.flatiter, *np.ScalarType} - ATOMS - {memoryview})
NUMPY_CALLABLES = frozenset({np.ufunc, type(np.sum)})
COMPILED = frozenset({BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType, type})
IS_UNSEEN = "is code that restride cannot see into"


_repeatable = functools.lru_cache(16)(lambda settings: settings._replace(repeatable=True))


def _fewest_references(values: Sequence[Any]) -> int:
    return min(map(sys.getrefcount, values))


_ONE_HOLDER = _fewest_references([[]])


def _operands_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return leaves_in((getattr(function, "__self__", None), list(args), kwargs))


class Flushing(Capture):
    """With `explanations`, each segment is only planned and its lines are run by their library."""

    has_holders = False
    """Whether the call has met an object of xarray or `numpy.ma`."""
    is_reporting = False
    rehearse: Any = None
    has_large_work = False
    """Whether an explained call has any that would be put off without `strict`."""
    has_filtered = False
    """Whether work may be put off under filters of warnings that are gone at its flush."""

    def __init__(
        self, options: Options, account: pace.Account, *, is_forced: bool, is_explaining: bool = False
    ) -> None:
        self.account, self.is_forced, self.is_explaining = account, is_forced or is_explaining, is_explaining
        self._is_strict = options.strict
        self.log = Log(self._run)
        self.numpy = NumpyCapture(self)
        self._tensor: Any = torch_tensor_type()
        self.breaks: list[Break] = []
        self.explanations: dict[object, Explanation] = {}
        self.failure: FusionError | None = None
        self._hooks = self._charged_lines = 0
        self._loops: dict[Loop, Turns] = {}
        self._resuming: FrameType | None = None
        self._with_finalizers: dict[int, weakref.ref[Any]] = {}
        self._has_unproved_twins = self._is_last = self._is_over = False

    @functools.cached_property
    def torch(self) -> Any:
        return imported("restride.frontend.torch.capture").TorchCapture(self)

    @functools.cached_property
    def ndimage(self) -> Any:
        return imported("restride.frontend.scipy.capture").NdimageCapture(self, self.numpy)

    @functools.cached_property
    def contents(self) -> Contents:
        return Contents(self.log, self.numpy.places)

    def finish_memory(self, memory: Memory) -> None:
        """Other work goes on waiting, where it can."""
        partial.finish(self.log, memory, self._run)

    def expose(self) -> None:
        if self.log.memories:
            self.log.flush()

    def finish(self) -> None:
        """The last flush. An explanation needs no values from it, unless the function's state gets some."""
        self._is_over = True
        self._is_last = self.is_explaining and not self.log.writes_outside
        self.log.flush(only_plans=self._is_last)

    def close(self, args: Sequence[Any]) -> None:
        """The call is over, and its log is flushed."""
        if not self.is_forced:
            self._charge()
            self.account.loss += _CALL_SECONDS
            self.account.close(args, has_lines=self.log.total > 0)
        self.log = self.numpy = self.torch = self.ndimage = self.contents = None  # type: ignore[assignment]
        self._resuming = None

    def _charge(self) -> None:
        if self.has_holders:
            self._hooks, self.contents.visits = self._hooks + self.contents.visits // 2, 0
        self.account.loss += self._hooks * _HOOK_SECONDS + (self.log.total - self._charged_lines) * _LINE_SECONDS
        self._hooks, self._charged_lines = 0, self.log.total

    def _run(self, batch: Batch) -> None:
        settings = current_settings()
        if self._is_strict:
            settings = _repeatable(settings)
        run = programs.Run(batch, settings)
        if self.is_forced and not self._is_over:
            self.follow([owner for memory, owner in zip(batch.memories, batch.alive) if not memory.is_selection])
        if self.is_explaining:
            self._explain(run, batch)
        elif self.is_forced or settings.backend is not None:
            run.forced(self.account.tally)
        else:
            run.paced(self.account)
            return
        if run.program.refusal is not None:
            self.note_break("a chain of operations", f"has no kernel: {run.program.refusal}")
        if batch.begun is None and not self._is_last:
            batch.finish()

    def _explain(self, run: programs.Run, batch: Batch) -> None:
        layouts = [layout for operation, *_ in split(batch.flat) for layout in operation.layouts]
        self.has_large_work |= any(is_large(shape, strides) for shape, strides, _ in layouts)
        if run.program not in self.explanations and (found := run.explained()) is not None:
            self.explanations[run.program] = found

    def note_break(self, function: Any, reason: str) -> None:
        if not self.is_forced:
            return
        found = self._break(function, reason)
        if self.is_explaining:
            if not any(known[1:] == found[1:] and (known == found or "values" in reason) for known in self.breaks):
                self.breaks.append(found)
        elif self._is_strict:
            self.failure = self.failure or FusionError(str(found))
            raise self.failure

    def _break(self, function: Any, reason: str) -> Break:
        is_pytorchs = type(function) in COMPILED and python.package_of(function) == "torch"
        name = function if isinstance(function, str) else function.__name__ if is_pytorchs else name_of(function)
        return break_at_caller(name, reason)

    def _is_break(self, function: Any, operands: Sequence[Any]) -> bool:
        """Whether a call that runs as it is takes part in the array work, or interrupts it."""
        is_noticed = python.package_of(function) not in python.NEVER_BREAKING or function in (print, input, open)
        return bool(self.log.flat and is_noticed) or any(map(self._is_at_work, operands))

    def stop(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str | None, *, may_raise: bool = False
    ) -> Any:
        if not self.is_forced:
            if self.is_reporting and reason and self._is_break(function, _operands_of(function, args, kwargs)):
                self.note_break(function, reason)
            self.expose()
            return RUN
        leaves = _operands_of(function, args, kwargs)
        has_arrays = any(map(self._is_at_work, leaves))
        if reason is not None and not (has_arrays or self._is_break(function, ())):
            reason = None
        if reason is not None and not may_raise:
            self.note_break(function, reason)
        self.expose()
        if not has_arrays and not any(
            python.lookup(type(leaf), "__array_interface__") is not MISSING and type(leaf) not in NUMPY_TYPES
            for leaf in leaves
        ):
            return RUN
        result = function(*args, **kwargs)
        if reason is not None and may_raise:
            self.note_break(function, reason)
        self.follow([result])
        return result

    def follow(self, values: Sequence[Any]) -> None:
        """Work on the arrays among these is put off whatever its size."""
        for value in values:
            if type(value) in NUMPY_TYPES:
                self.numpy.follow(value)
            elif issubclass(type(value), self._tensor):
                self.torch.follow(value)
            elif type(value) not in ATOMS and is_container(type(value)):
                self.follow(leaves_in([value]))
            elif IS_HOLDER[type(value)]:
                self.follow([data for data in data_in(value) if type(data) in NUMPY_TYPES])

    def _note_finalizer(self, value: Any, *, has_callback: bool = False) -> None:
        """For an object with a finalizer. Dropping it is no instruction, so a log holds it, and the next site looks."""
        if (has_callback or python.has_finalizer(type(value))) and type(value).__weakrefoffset__:
            self._with_finalizers[id(value)] = weakref.ref(value)
            self._delay_finalizers()

    def _delay_finalizers(self) -> None:
        self._with_finalizers = {key: found for key, found in self._with_finalizers.items() if found() is not None}
        if self.log.memories:
            self.log.finalized_later = [found() for found in self._with_finalizers.values()]

    def _run_due_finalizers(self) -> None:
        if _fewest_references(self.log.finalized_later) == _ONE_HOLDER:
            self.log.flush()

    def _is_idle(self) -> bool:
        """Whether any code may run."""
        self._hooks += 1
        return not self.log.memories and not self.is_forced

    def _is_finished(self, value: Any) -> bool:
        if issubclass(type(value), self._tensor) or type(value).__module__ == "torch":
            return self.torch.is_finished(value)
        return self.numpy.is_finished(value) or (self.has_holders and not self.contents.of([value]) & NOT_PLAIN)

    def _is_at_work(self, value: Any) -> bool:
        """Whether it is an array on which work would be put off."""
        if type(value) in NUMPY_TYPES:
            return self.numpy.is_at_work(value)
        if IS_HOLDER[type(value)]:
            return bool(self.contents.of([value]) & (WORK | CHUNKED))
        return issubclass(type(value), self._tensor) and self.torch.is_at_work(value)

    def _is_plain(self, value: Any) -> bool:
        return python.is_plain(value, self._is_finished)

    def _holds_nothing_late(self, value: Any) -> bool:
        if issubclass(type(value), self._tensor):
            return not self.torch.is_late(value)
        kind = type(value)
        if kind is FunctionType:  # a later store into one of its cells is judged by itself
            cells = [held for cell in value.__closure__ or () for held in gc.get_referents(cell) if held is not value]
            has_closure = any(type(held) is FunctionType and held.__closure__ for held in cells)
            parts = cells, value.__defaults__, value.__kwdefaults__
            return (
                not has_closure
                and all(type(held) not in python.CONTAINERS for held in cells)
                and python.is_plain(parts, self._holds_nothing_late)
            )
        if kind is BuiltinFunctionType and python.package_of(value) != "builtins":
            return not isinstance(value.__self__, (np.ndarray, np.generic, self._tensor))
        if kind in NUMPY_CALLABLES or kind is MethodDescriptorType or kind is WrapperDescriptorType:
            return True
        if self.has_holders and self.contents.of([value]) & LATE:
            return False
        return python.is_instance_of_python_class(value) or self._is_finished(value)

    def _is_key(self, key: Any) -> bool:
        """Whether hashing and comparing it runs no code, and reads nothing late."""
        return python.is_plain(key, self._is_hashed_freely)

    def _is_hashed_freely(self, value: Any) -> bool:
        kind: Any = type(value)
        if kind.__hash__ is object.__hash__ or kind in (BuiltinFunctionType, MethodWrapperType):
            return True
        return kind.__hash__ is self._tensor.__hash__ or self._is_finished(value)
