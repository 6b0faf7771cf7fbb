"""Catching the calls that NumPy's protocols do not show, in the tracing thread and during a trace only.

`np.zeros` is looked up in a module, whose class gives the stand-in to the watched lines alone. A name that is bound to
the function itself, and a real array that is about to be indexed, are replaced while one line runs. Another thread may
see those stand-ins, and for it they behave as the originals do.
"""

import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from restride._support.symbolic import all_fixed
from restride._support.trees import leaves_of
from restride.frontend.numpy import calls, creation
from restride.frontend.numpy.tables import Indexable, as_table, indexable, is_about_to_index
from restride.frontend.numpy.values import tracer
from restride.frontend.tensor import Tensor
from restride.frontend.watching import state
from restride.frontend.watching.bytecode import Expression, Line, Path, analysis_of
from restride.frontend.watching.reach import CACHED_FUNCTION
from restride.frontend.watching.scope import Scope
from restride.frontend.watching.state import MISSING, Variable

_MODULES = (np, np.lib.stride_tricks)
_INDEXING_METHODS = ("take", "dot")


class _PatchedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value, caller = ModuleType.__getattribute__(self, name), sys._getframe(1)
        if caller.f_trace is None or (running := tracer()) is None or not running.watcher.has_watched(caller):
            return value
        if isinstance(value, calls.CONCATENATORS) and is_about_to_index(caller):
            return calls.Concatenator(value)
        is_called = caller.f_lasti in analysis_of(caller).callees
        if calls.is_numpy_function(value) if is_called else any(value is f for f in creation.CONVERTERS):
            return calls.intercepted(value)
        return value


class _StandInForType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        running = tracer()
        if len(args) == 1 and running is not None and running.is_stand_in(value := args[0]):
            if isinstance(value, Tensor):
                return value.dtype.type if value._is_scalar else np.ndarray
            return np.ndarray if type(value) is Indexable else value.__class__
        return type(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)


class _Type(type, metaclass=_StandInForType):
    """`type`, for a line that asks it about a tensor."""


class _HasAttribute:
    """`hasattr`, for a line that asks it about a tensor."""

    def __call__(self, value: object, name: str) -> bool:
        if isinstance(value, Tensor) and tracer() is not None:
            return name in dir(value.dtype.type if value._is_scalar else np.ndarray)
        return hasattr(value, name)


class _Swap(NamedTuple):
    frame: FrameType
    place: Variable
    stand_in: object


def _may_hold_tensors(value: object) -> bool:
    """For what a path or an expression was resolved to."""
    running = tracer()
    return value is MISSING or (running is not None and any(map(running.is_stand_in, leaves_of(value))))


class Patches:
    """The stand-ins of one trace."""

    def __init__(self, has_symbolic_numbers: bool) -> None:
        self._has_symbolic_numbers = has_symbolic_numbers
        self._swaps: list[_Swap] = []
        self._cached_calls: set[object] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        classes = [type(module) for module in _MODULES]
        for module in _MODULES:
            module.__class__ = _PatchedModule
        try:
            yield
        finally:
            self._undo_all_but(())
            for module, kind in zip(_MODULES, classes):
                module.__class__ = kind

    def before_line(self, scope: Scope, line: Line) -> None:
        if self._swaps:
            self._undo_all_but([caller for caller, _ in traceback.walk_stack(scope.frame)][1:])
        for path in line.written:
            _adopt_local(scope, line, path)
        for path, arguments in line.calls:
            self._intercept(scope, line, path, [scope.value_of(argument) for argument in arguments])
        for subscript in line.indexed:
            if subscript.root and _may_hold_tensors(scope.value_of(subscript.parts[-1])):
                self._make_indexable(scope, subscript.root, subscript.keys[:-1])
        if line.returned and scope.frame.f_back and is_about_to_index(scope.frame.f_back):
            self._make_indexable(scope, line.returned)

    def _intercept(self, scope: Scope, line: Line, path: Path, arguments: list[object]) -> None:
        if path.names[-1] in _INDEXING_METHODS and len(path.names) > 1:
            self._make_indexable(scope, path)
        callee = scope.resolved(path)
        if callee is type and len(arguments) == 1 and _may_hold_tensors(arguments[0]):
            self._swap(scope, _place_of(path, scope), _Type)
        elif callee is hasattr and arguments and _may_hold_tensors(arguments[0]):
            self._swap(scope, _place_of(path, scope), _HasAttribute())
        elif line.paths.count(path) > sum(called == path for called, _ in line.calls):
            return  # the line may compare it or pass it on
        elif type(callee) is CACHED_FUNCTION and callee.cache_info().maxsize != 0:
            self._swap(scope, _place_of(path, scope), self._guarded(callee))
        elif calls.is_numpy_function(callee) and not isinstance(callee, type | np.ufunc):
            self._swap(scope, _place_of(path, scope), calls.intercepted(callee))

    def _guarded(self, cached: Callable[..., object]) -> Callable[..., object]:
        """A function of `functools.cache`, whose result is state: it is asked for again before each replay."""

        def replacement(*args: Any, **kwargs: Any) -> object:
            running = tracer()
            if running is None:
                return cached(*args, **kwargs)
            args, kwargs = all_fixed((args, kwargs)) if self._has_symbolic_numbers else (args, kwargs)
            if any(map(running.is_stand_in, leaves_of((args, kwargs)))):
                raise running.watcher.give_up(cached.__name__, "would keep an array in its cache; call it outside")
            result, key = cached(*args, **kwargs), (cached, args, *kwargs.items())
            if key not in self._cached_calls:
                self._cached_calls.add(key)
                running.watcher.state.probe(functools.partial(cached, *args, **kwargs))
                running.watcher.add(result)
            return as_table(result, sys._getframe(1))

        return functools.update_wrapper(replacement, cached, ("__name__",), ())

    def _make_indexable(self, scope: Scope, path: Path, keys: Sequence[Expression] = ()) -> None:
        """Replace the first real array on the way along a path, and then along its keys."""
        for length in range(1, len(path.names) + 1):
            start = path.start(length)
            value = scope.resolved(start)
            if type(value) is np.ndarray:
                self._swap(scope, _place_of(start, scope), indexable(value))
                return
        for key in [scope.value_of(key) for key in keys]:
            if type(value) not in (dict, list) or type(key) not in (int, str):
                return
            with suppress(LookupError, TypeError):
                read, write = (functools.partial(f, value, key) for f in (operator.getitem, operator.setitem))
                place = Variable(read, write)
                value = place.value
                if type(value) is np.ndarray:
                    self._swap(scope, place, indexable(value))

    def _swap(self, scope: Scope, place: Variable | None, stand_in: object) -> None:
        if place is not None:
            place.write(stand_in)
            self._swaps.append(_Swap(scope.frame, place, stand_in))

    def _undo_all_but(self, callers: Sequence[FrameType]) -> None:
        for swap in self._swaps[::-1]:
            with suppress(LookupError):  # the item is gone
                if swap.frame not in callers and swap.place.read() is swap.stand_in:
                    swap.place.restore()
        self._swaps = [swap for swap in self._swaps if swap.frame in callers]


def _place_of(path: Path, scope: Scope) -> Variable | None:
    """Where the value of a path is kept, if it can be replaced there."""
    *owners, name = path.names
    if not owners:
        return state.entry(scope.holder(path), name)
    owner, value = scope.resolved(path.start(-1)), scope.resolved(path)
    if type(owner) is _PatchedModule:
        return None
    for holder in [owner, *(owner if inspect.isclass(owner) else type(owner)).__mro__]:
        namespace = getattr(holder, "__dict__", {})
        found = namespace.get(name)
        if type(found) is MemberDescriptorType and not inspect.isclass(owner):
            return state.attribute(owner, name)
        if found is value and not inspect.isclass(holder):
            return state.entry(namespace, name)
        # A function in a class would be bound to the instance, as a cached one is.
        if found is value and (not callable(value) or type(value) is CACHED_FUNCTION):
            return state.attribute(holder, name, functools.partial(namespace.get, name))
    return None


def _adopt_local(scope: Scope, line: Line, path: Path) -> None:
    """Before a tensor is assigned into a real array that only one variable holds, that becomes a tensor."""
    name, variables = path.names[0], scope.locals
    if path.is_global or name not in scope.frame.f_code.co_varnames or type(variables.get(name)) is not np.ndarray:
        return
    values = [scope.resolved(other.start(1)) for other in line.paths if other.names[0] != name]
    if not any(value is not MISSING and _may_hold_tensors(value) for value in values):
        return
    alone = object()
    # The variable holds it, and before Python 3.13 so does `f_locals`.
    if sys.getrefcount(variables[name]) == sys.getrefcount(alone) + isinstance(variables, dict):
        variables[name] = creation.adopted(variables[name])
