"""The capture of a call on real arrays: their work goes into a log, which is flushed before anything else could tell.

Late arrays are only ever held by the frames of this call, and by containers that only those frames hold. Whatever could
show one to other code, or let that code see or cause a change to an array that the log uses, flushes first.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Iterator, Sequence
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from restride._support.errors import FusionError
from restride._support.importing import imported
from restride.frontend.breaks import Break, break_at_caller
from restride.frontend.capture import callees, python, twins
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import ATOMS, RUN, Capture, Loop, Ready
from restride.frontend.containers import is_container, leaves_in
from restride.frontend.log import pace, programs
from restride.frontend.log.lines import stencils_in
from restride.frontend.log.log import Log
from restride.frontend.log.replay import Batch
from restride.frontend.numpy.capture import NumpyCapture, is_view_key
from restride.frontend.numpy.functions import Method, method_named, name_of
from restride.frontend.options import Options
from restride.frontend.wrappers import Fused
from restride.runtime import Explanation, current_settings

_HOOK_SECONDS, _LINE_SECONDS, _CALL_SECONDS = 1e-6, 6e-6, 1e-5  # about what capturing costs
_IDLE_TURNS, _IDLE_TURNS_WITH_WORK = 8, 64
# The log is cut at the turn of a loop once it has so many lines or stencils, so that the loop repeats one short program.
_CUT, _CUT_IN_INNER_LOOP = (128, 3), (256, 12)

_ndarray = np.ndarray
_NUMPY_TYPES = frozenset({np.ndarray, np.memmap, np.flatiter, *np.ScalarType} - ATOMS - {memoryview})
_NUMPY_CALLABLES = frozenset({np.ufunc, type(np.sum)})
_NUMPY_WRITTEN_ON_ARRAYS = (
    "numpy.ma",
    "numpy.polynomial",
    "numpy.testing",
    "numpy.matrixlib",
    "numpy.lib._index_tricks",
)
_QUIET_MANAGERS = frozenset({np.errstate, contextlib.nullcontext})
_QUIET_METHODS = frozenset({getattr(kind, name) for kind in _QUIET_MANAGERS for name in ("__enter__", "__exit__")})
_OWN_HELPERS = (python.summed, python.reduced, python.constructed)
_COMPILED = frozenset({BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType, type})
_CACHED = type(functools.cache(len))
_IS_UNSEEN = "is code that restride cannot see into"


_repeatable = functools.lru_cache(16)(lambda settings: settings._replace(repeatable=True))


class Deferring(Capture):
    """With `explanations`, each segment is only planned and its lines are run by their library."""

    def __init__(
        self, options: Options, account: pace.Account, *, is_forced: bool, is_explaining: bool = False
    ) -> None:
        self.account, self.is_forced, self.is_explaining = account, is_forced or is_explaining, is_explaining
        self._is_strict = options.strict
        self.log = Log(self._run)
        self.numpy = NumpyCapture(self)
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        self.breaks: list[Break] = []
        self.explanations: dict[object, Explanation] = {}
        self.failure: FusionError | None = None
        self._hooks = self._charged_lines = 0
        self._loops: dict[Loop, tuple[int, int]] = {}
        self._resuming: FrameType | None = None
        self._has_unproved_twins = self._is_last = self._is_over = False

    @functools.cached_property
    def torch(self) -> Any:
        return imported("restride.frontend.torch.capture").TorchCapture(self)

    # The log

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
        self.log = self.numpy = self.torch = self._resuming = None  # type: ignore[assignment]

    def _charge(self) -> None:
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
            self._explain(run)
        elif self.is_forced or settings.backend is not None:
            run.forced()
        else:
            run.paced(self.account)
            return batch.tape and batch.tape.settle(None)
        if run.program.refusal is not None:
            self.note_break("a chain of operations", f"has no kernel: {run.program.refusal}")
        if (batch.begun is None or batch.begun is list) and not self._is_last:
            batch.finish()
        return None

    def _explain(self, run: programs.Run) -> None:
        if run.program not in self.explanations and (found := run.explained()) is not None:
            self.explanations[run.program] = found

    def note_break(self, function: Any, reason: str) -> None:
        if not self.is_forced:
            return
        is_pytorchs = type(function) in _COMPILED and python.package_of(function) == "torch"
        name = function if isinstance(function, str) else function.__name__ if is_pytorchs else name_of(function)
        found = break_at_caller(name, reason)
        if self.is_explaining:
            if not any(known[1:] == found[1:] and (known == found or "values" in reason) for known in self.breaks):
                self.breaks.append(found)
        elif self._is_strict:
            self.failure = self.failure or FusionError(str(found))
            raise self.failure

    def stop(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str | None, *, may_raise: bool = False
    ) -> Any:
        if not self.is_forced:
            self.expose()
            return RUN
        leaves = leaves_in((getattr(function, "__self__", None), list(args), kwargs))
        has_arrays = any(map(self._is_at_work, leaves))
        is_noticed = python.package_of(function) not in python.NEVER_BREAKING or function in (print, input, open)
        if reason is not None and not (has_arrays or (self.log.flat and is_noticed)):
            reason = None
        if reason is not None and not may_raise:
            self.note_break(function, reason)
        self.expose()
        if not has_arrays and not any(
            python.lookup(type(leaf), "__array_interface__") is not MISSING and type(leaf) not in _NUMPY_TYPES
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
            if type(value) in _NUMPY_TYPES:
                self.numpy.follow(value)
            elif issubclass(type(value), self._tensor):
                self.torch.follow(value)
            elif type(value) not in ATOMS and is_container(type(value)):
                self.follow(leaves_in([value]))

    def _is_idle(self) -> bool:
        """Whether any code may run."""
        self._hooks += 1
        return not self.log.memories and not self.is_forced

    def _is_finished(self, value: Any) -> bool:
        if issubclass(type(value), self._tensor) or type(value).__module__ == "torch":
            return self.torch.is_finished(value)
        return self.numpy.is_finished(value)

    def _is_at_work(self, value: Any) -> bool:
        """Whether it is an array on which work would be put off."""
        if type(value) in _NUMPY_TYPES:
            return self.numpy.is_at_work(value)
        return issubclass(type(value), self._tensor) and self.torch.is_at_work(value)

    def _is_plain(self, value: Any) -> bool:
        return python.is_plain(value, self._is_finished)

    def _holds_nothing_late(self, value: Any) -> bool:
        if issubclass(type(value), self._tensor):
            return not self.torch.is_late(value)
        if type(value) is FunctionType:
            return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
        return (
            (
                type(value) is BuiltinFunctionType
                and python.package_of(value) != "builtins"
                and not isinstance(value.__self__, np.ndarray | np.generic)
            )
            or type(value) in _NUMPY_CALLABLES
            or python.is_instance_of_python_class(value)
            or self._is_finished(value)
        )

    def _is_key(self, key: Any) -> bool:
        """Whether hashing and comparing it runs no code, and reads nothing late."""
        return python.is_plain(key, self._is_hashed_freely)

    def _is_hashed_freely(self, value: Any) -> bool:
        kind = type(value)
        if kind.__hash__ is object.__hash__ or kind in (BuiltinFunctionType, MethodWrapperType):
            return True
        return kind.__hash__ is self._tensor.__hash__ or self._is_finished(value)

    # Instructions

    def operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        first, last = type(operands[0]), type(operands[-1])
        if issubclass(first, self._tensor) or (issubclass(last, self._tensor) and function is not operator.contains):
            return self._noted(self.torch.operator(function, operands, is_tested))
        if first in _NUMPY_TYPES or (last in _NUMPY_TYPES and function is not operator.contains):
            result = self.numpy.operator(function, operands, is_tested)
            return self._noted(result) if self._has_unproved_twins else result
        if self._is_idle():
            return RUN
        if function is operator.contains and first in (dict, set, frozenset, collections.OrderedDict):
            is_harmless = self._is_key(operands[1])
        elif function in (operator.add, operator.mul):
            is_harmless = all(kind in (list, int) or python.is_tuple(kind) for kind in (first, last)) or self._is_plain(
                operands
            )
        elif function in (operator.eq, operator.ne, operator.contains):
            is_harmless = python.is_plain(
                operands, lambda leaf: type(leaf).__eq__ is object.__eq__ or self._is_finished(leaf)
            )
        else:
            is_harmless = self._is_plain(operands)
        if is_harmless and first in python.CONTAINERS and first is not tuple and function.__name__[0] == "i":
            self.publish(operands[1])
        return (
            RUN
            if is_harmless
            else self.stop(function, operands, {}, _IS_UNSEEN if function is not operator.iadd else None)
        )

    def _noted(self, result: Any) -> Any:
        if self._has_unproved_twins and self.log.memories:
            self._has_unproved_twins = False
            twins.mark_callers_useful()
        return result

    def get_item(self, owner: Any, key: Any) -> Any:
        kind, log = type(owner), self.log
        if kind is _ndarray and not log.has_scalars and not log.has_selections:
            if is_view_key(key) or (type(key) is int and owner.ndim > 1):
                return RUN
        if kind in _NUMPY_TYPES:
            self._hooks += 1
            return self._noted(self.numpy.get_item(owner, key))
        if issubclass(kind, self._tensor):
            return self._noted(self.torch.get_item(owner, key))
        is_idle = self._is_idle()
        if kind in python.CONTAINERS or kind in ATOMS:
            if not (is_idle or (kind in python.MAPPINGS and self._is_key(key))):
                self.read(key)
            return RUN
        method = python.lookup(kind, "__getitem__")
        if type(method) is FunctionType:
            twin = self.call(method, (owner, key), {})
            return RUN if twin is method else twin(owner, key)
        if is_idle or (
            self._is_key(key) and (issubclass(kind, tuple | list | type) or (issubclass(kind, dict) and key in owner))
        ):
            return RUN
        return self.stop(operator.getitem, (owner, key), {}, _IS_UNSEEN)

    def set_item(self, owner: Any, key: Any, value: Any, is_private: bool) -> Any:
        kind = type(owner)
        if kind in _NUMPY_TYPES:
            self._hooks += 1
            return self._noted(self.numpy.set_item(owner, key, value))
        if issubclass(kind, self._tensor):
            return self._noted(self.torch.set_item(owner, key, value))
        if self._is_idle():
            return RUN
        if kind not in python.CONTAINERS:
            return self.stop(
                operator.setitem,
                (owner, key, value),
                {},
                None if isinstance(owner, dict | collections.UserDict) else _IS_UNSEEN,
            )
        is_harmless = self._is_key(key) if kind in python.MAPPINGS else self._is_plain(key)
        if not is_harmless or (type(key) is slice and type(value) not in python.SEQUENCES):
            self.expose()
        elif not is_private:
            self.publish(value)
        return RUN

    def get_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind in _NUMPY_TYPES:
            return self.numpy.get_attribute(owner, name)
        if kind is ModuleType and name in owner.__dict__:
            return RUN
        if issubclass(kind, self._tensor) and self.torch.has_attribute(kind, name):
            return self.torch.get_attribute(owner, name)
        if self._is_idle() or (getter := python.attribute_getter(owner, name)) is None:
            return RUN
        if getter is MISSING:
            self.expose()
            return RUN
        try:
            return self.invoke(getter.fget, owner) if type(getter) is property else self.invoke(getter, owner, name)
        except AttributeError:
            fallback = python.lookup(type(owner), "__getattr__")
            if fallback is MISSING or fallback is getter:
                raise
        return self.invoke(fallback, owner, name)

    def set_attribute(self, owner: Any, name: str, value: Any) -> Any:
        if not self._is_idle():
            if python.stores_plainly(owner, name):
                self.publish(value)
            else:
                self.expose()
        return RUN

    def publish(self, value: Any, owner: Any = None) -> None:
        """Even a flag may tell another thread that an array is done with. Where there is none, only the value matters."""
        log = self.log
        if log.memories and (
            log.writes_outside or not python.is_plain(value, self._holds_nothing_late) or python.has_other_threads()
        ):
            log.flush()

    def test(self, value: Any) -> None:
        kind = type(value)
        if kind in _NUMPY_TYPES:
            self.numpy.test(value)
        elif issubclass(kind, self._tensor):
            self.torch.test(value)
        elif not (self._is_idle() or kind in python.CONTAINERS):
            method = python.lookup(kind, "__bool__")
            method = python.lookup(kind, "__len__") if method is MISSING else method
            if method is not MISSING and (
                type(method) is FunctionType
                or python.package_of(method) not in ("builtins", "numpy")
                or isinstance(value, np.ndarray)
            ):
                self.expose()

    def read(self, value: Any) -> None:
        if not (self._is_idle() or self._is_plain(value) or type(value) in (FunctionType, BuiltinFunctionType)):
            if any(map(self._is_at_work, leaves_in([value]))):
                self.note_break("Python", "needs the values, which are not known yet")
            self.expose()

    def enter(self, manager: Any) -> None:
        is_quiet = type(manager) in _QUIET_MANAGERS or (type(manager) is FunctionType and manager in _QUIET_METHODS)
        if self.log.memories and not is_quiet and not (self._tensor and self.torch.is_quiet(manager)):
            self.expose()

    # Iteration

    def iterate(self, value: Any) -> Any:
        kind = type(value)
        if (
            kind in python.ITERATED_FREELY
            or kind in (_Watched, np.ndindex)
            or self._is_idle()
            or (python.lookup(kind, "__next__") is not MISSING and python.package_of(kind) in ("builtins", "itertools"))
        ):
            return RUN
        method = python.lookup(kind, "__iter__")
        if type(method) is FunctionType:
            return self.invoke(method, value)
        if not self._gives_items_freely(value):
            self.expose()
        return RUN

    def _gives_items_freely(self, iterable: Any) -> bool:
        kind = type(iterable)
        if kind in python.ITERATED_FREELY or kind in (_Watched, np.ndindex) or python.is_tuple(kind):
            return True
        if kind in _NUMPY_TYPES:
            return kind is not np.flatiter and self.numpy.iterates_freely(iterable)
        inner = python.inner_iterables(iterable)
        return inner is not None and all(map(self._gives_items_freely, inner))

    def _before_next(self, iterator: Any) -> None:
        if type(iterator) is enumerate:
            iterator = next(python.inner_iterables(iterator) or iter(()), iterator)
        if type(iterator) is GeneratorType and twins.is_rewritten(iterator.gi_code):
            self._resuming = None if iterator.gi_running else iterator.gi_frame
        elif self.log.memories and not self._gives_items_freely(iterator):
            self.log.flush()

    def resumes(self, frame: FrameType) -> bool:
        is_trusted, self._resuming = frame is self._resuming, None
        return is_trusted

    def _is_fruitless(self, idle_turns: int) -> bool:
        return idle_turns >= (_IDLE_TURNS_WITH_WORK if self.log.flat else _IDLE_TURNS) and not self.is_forced

    def turn(self, loop: Loop, iterator: Any) -> bool:
        log = self.log
        total, idle_turns = self._loops.get(loop, (-1, 0))
        idle_turns = idle_turns + 1 if total == log.total else 0
        self._loops[loop] = log.total, idle_turns
        if not idle_turns:
            self._charge()
        if self._is_fruitless(idle_turns) or (not idle_turns and not self.is_forced and self.account.is_losing):
            self.expose()
            return True
        lines, stencils = _CUT_IN_INNER_LOOP if loop.is_nested else _CUT
        if not idle_turns and (
            log.count >= lines or (log.count > 2 * stencils and stencils_in(tuple(log.flat)) >= stencils)
        ):
            log.flush()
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
        self.expose()
        return value

    def _watched_items(self, iterator: Any) -> Iterator[Any]:
        function, idle_turns = None, 0
        if type(iterator) is map and len(parts := iterator.__reduce__()[1]) == 2:
            function, iterator = parts
        while not self._is_fruitless(idle_turns):
            total = self.log.total
            self._before_next(iterator)
            if (item := next(iterator, MISSING)) is MISSING:
                return
            yield item if function is None else self.invoke(function, item)
            idle_turns = idle_turns + 1 if total == self.log.total else 0
        self.expose()
        yield from iterator if function is None else map(function, iterator)

    # Calls

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool = False) -> Any:
        self._hooks += 1
        kind = type(function)
        if kind is FunctionType:
            return self._python_function(function, args, kwargs)
        if kind in _NUMPY_CALLABLES or function is np.ndindex:
            result = self._noted(self.numpy.call(function, args, kwargs))
        elif kind is BuiltinFunctionType and type(function.__self__) in _NUMPY_TYPES:
            result = self._noted(self.numpy.call(method_named(function.__name__), (function.__self__, *args), kwargs))
        elif kind is BuiltinFunctionType and issubclass(type(function.__self__), self._tensor):
            result = self._noted(self.torch.call(function, args, kwargs))
        elif issubclass(kind, Fused):
            return self._nested(function, args, kwargs)
        elif (found := callees.through(self, function, args, kwargs)) is not None:
            return found
        elif (package := python.package_of(function)) == "numpy" and not isinstance(function, np.vectorize):
            is_method = kind is MethodDescriptorType and function.__objclass__ is np.ndarray
            result = self._noted(self.numpy.call(Method(function.__name__) if is_method else function, args, kwargs))
        elif self._tensor and kind in _COMPILED and _is_pytorchs(function, package):
            result = self._noted(self.torch.call(function, args, kwargs))
        else:
            return self._compiled(function, package, args, kwargs, is_private)
        return function if result is RUN else Ready([result])

    def _stopped(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str | None = _IS_UNSEEN
    ) -> Any:
        result = self.stop(function, args, kwargs, reason)
        return function if result is RUN else Ready([result])

    def _nested(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another fused callable is part of this call, unless it has options that this call lacks."""
        inner, options = function._restride_target, function._restride_calls.options
        if (
            "out" in kwargs
            or not options.views
            or options.semantics == "numpy"
            or (options.strict and not self._is_strict)
        ):
            return self._stopped(function, args, kwargs, None)
        return self.call(inner, args, kwargs)

    def _python_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = twins.twin_of(function)
        if twin.is_useful and twin.code is not None:
            return twin.of(function)
        package = twin.package
        if package == "numpy" and not function.__module__.startswith(_NUMPY_WRITTEN_ON_ARRAYS):
            result = RUN if function in _QUIET_METHODS else self._noted(self.numpy.call(function, args, kwargs))
            return function if result is RUN else Ready([result])
        if package == "restride" and function not in _OWN_HELPERS:
            if not hasattr(function, "tables_among"):
                return self._stopped(function, args, kwargs, None)
            if any(issubclass(type(leaf), self._tensor) for leaf in leaves_in(args[:1])):
                result = self._noted(self.torch.call_ours(function, args, kwargs))
            else:
                result = self._noted(self.numpy.call_ours(function, args, kwargs, function.tables_among(args, kwargs)))
            return function if result is RUN else Ready([result])
        if package == "torch" and self._tensor and self.torch.is_unwatched(function):
            return self._stopped(function, args, kwargs)
        is_standard, is_busy = package in sys.stdlib_module_names, self.is_forced or bool(self.log.memories)
        if is_standard and package not in python.WATCHED_IN_STANDARD_LIBRARY:
            is_harmless = package == "random" and (not is_busy or self._is_plain((args[1:], kwargs)))
            return function if is_harmless else self._stopped(function, args, kwargs)
        if not is_busy and not self._has_large(args) and (is_standard or not twin.is_worth_a_look()):
            return function
        if not twin.is_made and (self.is_forced or self.account.has_funds):
            start = pace.clock()
            twin.make()
            self.account.invest(pace.clock() - start)
        if twin.code is None:
            return self._stopped(
                function, args, kwargs, "awaits or yields from another generator, which is not watched"
            )
        self._has_unproved_twins = True
        return twin.of(function)

    def _has_large(self, args: tuple[Any, ...]) -> bool:
        if self._tensor and any(issubclass(type(x), self._tensor) and self.torch.is_at_work(x) for x in args):
            return True
        return self.numpy.has_large(args)

    def _compiled(
        self, function: Any, package: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool
    ) -> Any:
        """A callable that is neither Python code nor an array library's."""
        kind, is_idle = type(function), not self.log.memories and not self.is_forced
        if kind is BuiltinFunctionType or kind is type:
            if function is isinstance and not is_idle and len(args) == 2 and type(args[1]) is not type:
                return self._is_instance
            if function in python.LOOKING_AT_NO_ITEM or (function is type and len(args) == 1):
                return function
            if function in python.OPERATORS and 0 < len(args) < 3 and not kwargs:
                result = self.operator(function, args, False)
                return function if result is RUN else Ready([result])
            if (handler := _BUILTINS.get(function)) and (found := handler(self, function, args, kwargs)) is not None:
                return found
        if function is dict and args and type(args[0]) is GeneratorType:
            return lambda items, /, **more: dict(self._read_keys(items), **more)
        if (
            args
            and type(args[0]) in (GeneratorType, map)
            and kind in (BuiltinFunctionType, type)
            and function in python.READING_EVERY_ITEM
        ):
            return lambda items, /, *rest, **options: function(self._read_items(items, rest, options), *rest, **options)
        if is_idle:
            return function
        owner = getattr(function, "__self__", None) if kind in (BuiltinFunctionType, MethodWrapperType) else None
        if type(owner) in python.CONTAINERS and type(owner) is not tuple:
            is_harmless = self._is_harmless_method(owner, function.__name__, args, kwargs, is_private)
        elif kind is _CACHED:
            is_harmless = not self.log.writes_outside and python.is_plain((args, kwargs), self._holds_nothing_late)
            if is_harmless and not self.is_explaining and not python.is_cache_hit(function, args, kwargs):
                return self._stopped(function, args, kwargs, None)
        elif issubclass(kind, type) and (
            (issubclass(function, BaseException) and package == "builtins") or _is_named_tuple(function)
        ):
            is_harmless = True
        elif kind in (MethodWrapperType, WrapperDescriptorType) and function.__name__ in (
            "__init__",
            "__getattribute__",
            "__setattr__",
        ):
            is_harmless = self._is_harmless_slot(function, args if owner is None else (owner, *args))
        else:
            is_pure = package in python.PURE_PACKAGES and not (
                kind in (BuiltinFunctionType, type) and function in python.ACTING_OUTSIDE
            )
            is_generator = type(owner).__module__ in ("random", "_random")
            is_harmless = function is object.__new__ or (
                is_pure
                and kind is not MethodDescriptorType
                and self._is_plain((None if is_generator else owner, args, kwargs))
            )
        if is_harmless:
            return function
        needs_values = (
            function in (int, float, complex, bool, round, min, max, range, operator.index) or package == "math"
        )
        is_container = (
            type(owner) in python.CONTAINERS
            or package in python.WATCHED_IN_STANDARD_LIBRARY
            or function is setattr
            or kind is WrapperDescriptorType
            or kind is MethodWrapperType
            or (issubclass(kind, type) and issubclass(function, dict | list | tuple))
        )
        return self._stopped(
            function,
            args,
            kwargs,
            None if is_container else "needs the values, which are not known yet" if needs_values else _IS_UNSEEN,
        )

    def _is_instance(self, value: Any, kinds: Any, /) -> bool:
        """`isinstance`, with a metaclass's own check watched like any other code."""
        if type(kinds) in (tuple, UnionType):
            return any(self._is_instance(value, kind) for kind in getattr(kinds, "__args__", kinds))
        check = None if type(value) is kinds else python.own_instance_check(kinds)
        if check is None:
            return isinstance(value, kinds)
        self.test(answer := self.invoke(check, kinds, value))
        return bool(answer)

    def _is_harmless_slot(self, function: Any, args: tuple[Any, ...]) -> bool:
        if function.__objclass__ is not object:
            return False
        if function.__name__ == "__getattribute__":
            return len(args) == 2 and python._default_getter(*args) is None
        if function.__name__ == "__setattr__" and len(args) == 3 and python.lookup(type(args[0]), args[1]) is MISSING:
            self.publish(args[2])
            return True
        return function.__name__ == "__init__"

    def _is_harmless_method(
        self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool
    ) -> bool:
        has_keys = type(owner) not in python.SEQUENCES or name in ("insert", "pop", "__getitem__")
        if (name in python.READING_METHODS and type(owner) not in python.SEQUENCES) or name == "copy":
            return self._is_key(args[:1])
        if name in python.STORING_METHODS:
            is_harmless = not has_keys or self._is_key(args[:1])
        elif name in python.MERGING_METHODS:
            is_harmless = all(type(x) in (python.SEQUENCES if name == "extend" else (dict,)) for x in args)
        else:
            is_harmless = self._is_plain((owner, args, kwargs))
        if is_harmless and not is_private and name not in ("index", "count"):
            self.publish((args, kwargs))
        return is_harmless

    def _read_items(self, items: Any, *others: Any) -> Iterator[Any]:
        """For a function of Python's that looks at each item."""
        is_plain = self._is_plain(others)
        for item in self._watched_items(items):
            self.read(item) if is_plain else self.expose()
            yield item

    def _read_keys(self, pairs: Any) -> Iterator[Any]:
        for pair in self._watched_items(pairs):
            self.read(pair[:1] if type(pair) is tuple else pair)
            yield pair

    def _measured(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(args[0]) if args else tuple
        if kind in _NUMPY_TYPES:
            result = self.numpy.call(Method("__len__"), args, kwargs) if self.log.has_selections else RUN
            return function if result is RUN else Ready([result])
        if kind in python.CONTAINERS or (issubclass(kind, tuple) and python.is_tuple(kind)):
            return function
        method = python.lookup(kind, "__len__")
        if type(method) is FunctionType and self.log.memories:
            return lambda value: len(range(self.invoke(method, value)))
        return None

    def _collected(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or (items := self.unpack(args[0])) is args[0]:
            return function
        return lambda _, /, *rest, **options: function(items, *rest, **options)

    def _mapping(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function if all(type(x) in python.MAPPINGS for x in args) else None

    def _lazily(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It only asks its arguments for their iterators."""
        others = [x for x in args[function is map :] if type(x) not in ATOMS and type(x) not in (GeneratorType, map)]
        return function if all(map(self._gives_items_freely, others)) else None

    def _advanced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if 0 < len(args) < 3 and not kwargs:
            self._before_next(args[0])
        return function

    def _summed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or not (
            type(args[0]) in (list, tuple, GeneratorType, map) or (type(args[0]) is np.ndarray and args[0].ndim > 1)
        ):
            return None

        def total(items: Any, /, *rest: Any, **options: Any) -> Any:
            items = iter(self.unpack(items))
            first = next(items, MISSING)
            if first is MISSING:
                return sum((), *rest, **options)
            if self._is_at_work(first):
                return self.invoke(python.summed, _Watched(first, items), *rest, **options)
            return sum(self._read_items(_Watched(first, items), rest, options), *rest, **options)

        return None if type(args[0]) in (list, tuple) and ATOMS.issuperset(map(type, args[0])) else total

    def _reduced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) not in (2, 3) or kwargs or type(args[1]) not in (list, tuple) or not args[1]:
            return None
        combine, items, *start = args
        return Ready([self.invoke(python.reduced, combine, items[not start :], (start or items)[0])])

    def _attribute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) not in (2, 2 + (function is getattr)) or type(args[1]) is not str or kwargs:
            return None
        if function is hasattr and type(args[0]) in _NUMPY_TYPES:
            return function
        try:
            result = self.get_attribute(*args[:2])
        except AttributeError:
            if function is getattr and len(args) == 2:
                raise
            return Ready([function is getattr and args[2]])
        return function if result is RUN else Ready([function is hasattr or result])

    def _item(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 2 + (function is operator.setitem):
            return None
        result = self.get_item(*args) if function is operator.getitem else self.set_item(*args, is_private=False)  # type: ignore[misc]
        return function if result is RUN else Ready([result])


class _Watched:
    """Items that are taken in a way that looks after the log already."""

    def __init__(self, first: Any, rest: Iterator[Any]) -> None:
        self._first, self._rest = [first], rest

    def __iter__(self) -> _Watched:
        return self

    def __next__(self) -> Any:
        return self._first.pop() if self._first else next(self._rest)


def _is_pytorchs(function: Any, package: str) -> bool:
    """The getter of a tensor's attribute counts too."""
    if type(function) is MethodWrapperType and function.__name__ == "__get__":
        package = python.package_of(function.__self__)
    return package == "torch"


def _is_named_tuple(kind: type) -> bool:
    return (
        issubclass(kind, tuple)
        and "_fields" in vars(next(base for base in kind.__mro__ if "__new__" in vars(base)))
        and kind.__init__ is object.__init__
    )  # type: ignore[misc]


_BUILTINS: dict[Any, Any] = {
    len: Deferring._measured,
    list: Deferring._collected,
    tuple: Deferring._collected,
    dict: Deferring._mapping,
    **dict.fromkeys(python.MAKING_ITERATORS, Deferring._lazily),
    next: Deferring._advanced,
    sum: Deferring._summed,
    functools.reduce: Deferring._reduced,
    getattr: Deferring._attribute,
    hasattr: Deferring._attribute,
    operator.getitem: Deferring._item,
    operator.setitem: Deferring._item,
}
