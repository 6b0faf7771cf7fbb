"""Catching the calls that NumPy's protocols do not show, in the tracing thread and during a trace only.

`np.zeros` is looked up in a module, whose class gives the stand-in to the watched lines alone. A name that is bound to
the function itself, and a real array that is about to be indexed, are replaced while one line runs. Another thread may
see those stand-ins, and for it they behave as the originals do.
"""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.trees import map_leaves
from restride.frontend.numpy import calls, creation
from restride.frontend.numpy.breaks import Method
from restride.frontend.numpy.values import tensors_in, tracer
from restride.frontend.tensor import Tensor
from restride.frontend.watching.bytecode import Line, Path, analysed
from restride.frontend.watching.state import MISSING, entry
from restride.frontend.watching.watcher import resolved

_MODULES = (np, np.lib.stride_tricks)
_INDEXING_METHODS = ("take", "dot")


class _PatchedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value, caller = ModuleType.__getattribute__(self, name), sys._getframe(1)
        if caller.f_trace is None or (running := tracer()) is None or not running.watcher.has_watched(caller):
            return value
        is_called = caller.f_lasti in analysed(caller.f_code, caller.f_code.co_filename).callees
        if calls.is_numpy_function(value) if is_called else any(value is f for f in creation.CONVERTERS):
            return calls.intercepted(value)
        return value


class Indexable(np.ndarray):
    """A view of a real array that lets a tensor index it."""

    def __array_finalize__(self, _: object) -> None:
        self.original: Array | None = None

    def __getitem__(self, key: Any) -> Any:
        array = unwrapped(self)
        return calls.apply(operator.getitem, (array, key)) if tensors_in(key) else array[key]

    def take(self, *args: Any, **kwargs: Any) -> Any:
        return _forwarded(Method("take"), self, args, kwargs)

    def dot(self, *args: Any, **kwargs: Any) -> Any:
        return _forwarded(Method("dot"), self, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map_leaves(unwrapped, args), **map_leaves(unwrapped, kwargs))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return function(*map_leaves(unwrapped, args), **map_leaves(unwrapped, kwargs))


def _forwarded(method: Method, x: Indexable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args = unwrapped(x), *args
    return calls.apply(method, args, kwargs) if tensors_in((args, kwargs)) else method(*args, **kwargs)


def unwrapped(value: Any) -> Any:
    if type(value) is not Indexable:
        return value
    return value.view(np.ndarray) if value.original is None else value.original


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


class _Swap(NamedTuple):
    frame: FrameType
    read: Callable[[], object]
    write: Callable[[object], object]
    original: object
    stand_in: object


def _may_be_stand_in(path: Path | None, frame: FrameType) -> bool:
    value, running = MISSING if path is None else resolved(path, frame), tracer()
    return value is MISSING or (running is not None and running.is_stand_in(value))


class Patches:
    """The stand-ins of one trace."""

    def __init__(self) -> None:
        self._swaps: list[_Swap] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        classes = [type(module) for module in _MODULES]
        for module in _MODULES:
            module.__class__ = _PatchedModule
        try:
            yield
        finally:
            self._undo(self._swaps)
            for module, kind in zip(_MODULES, classes):
                module.__class__ = kind

    def before_line(self, frame: FrameType, line: Line) -> None:
        if self._swaps:
            self._undo([swap for swap in self._swaps if swap.frame is frame])
        for path, arguments in line.calls:
            if path.names[-1] in _INDEXING_METHODS and len(path.names) > 1:
                self._make_indexable(frame, path)
            callee = resolved(path, frame)
            if callee is type and len(arguments) == 1 and _may_be_stand_in(arguments[0].path, frame):
                self._swap(frame, path, frame.f_globals.get("type", MISSING) if path.is_global else type, _Type)
            elif calls.is_hidden_from_protocols(callee) and not inspect.isclass(callee):
                self._swap(frame, path, callee, calls.stand_in(callee))
        for path in line.indexed:
            self._make_indexable(frame, path)

    def _make_indexable(self, frame: FrameType, path: Path) -> None:
        for length in range(1, len(path.names) + 1):
            start = path._replace(names=path.names[:length])
            array = resolved(start, frame)
            if type(array) is np.ndarray:
                view = array.view(Indexable)
                view.original = array
                return self._swap(frame, start, array, view)

    def _swap(self, frame: FrameType, path: Path, original: object, stand_in: object) -> None:
        *owners, name = path.names
        scope: Any = frame.f_globals if path.is_global else frame.f_locals
        write: Callable[[object], object] = entry(scope, name).write
        if owners:
            owner = resolved(path._replace(names=tuple(owners)), frame)
            if type(owner) is _PatchedModule:
                return
            holders = [owner, *(owner if inspect.isclass(owner) else type(owner)).__mro__]
            holder = next((item for item in holders if getattr(item, "__dict__", {}).get(name) is original), None)
            if holder is None or (inspect.isclass(holder) and callable(original)):
                return
            scope = vars(holder)
            if inspect.isclass(holder):
                write = lambda value: type.__setattr__(holder, name, value)  # noqa: E731
        write(stand_in)
        self._swaps.append(_Swap(frame, lambda: scope.get(name), write, original, stand_in))

    def _undo(self, swaps: list[_Swap]) -> None:
        for swap in swaps[::-1]:
            if swap.read() is swap.stand_in:
                swap.write(swap.original)
        undone = set(map(id, swaps))
        self._swaps = [swap for swap in self._swaps if id(swap) not in undone]
