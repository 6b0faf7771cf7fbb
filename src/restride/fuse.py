"""`fuse`: trace a function once for each signature, and run it as one program."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from restride import interop
from restride._support.cache import BoundedCache, value_key
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import is_array, library_of
from restride.graph import Node, Source
from restride.runtime import Explanation, Program, current_settings
from restride.tensor import Tensor, lazy, source_of

TRACES_PER_FUNCTION = 128


class Static:
    """Wraps an array that is to be part of the signature, instead of being traced."""

    def __init__(self, array: Any) -> None:
        self.array = array


class Trace(NamedTuple):
    """A function's program for one signature, and how the program's outputs nest in what the function returns."""

    program: Program
    structure: Any

    def rebuilt(self, results: list[Any]) -> Any:
        if type(self.structure) is _Slot:
            return results[0]
        return map_leaves(lambda leaf: results[leaf.position] if type(leaf) is _Slot else leaf, self.structure)


class _Slot:
    def __init__(self, position: int) -> None:
        self.position = position


class Fused:
    """A function that runs as one pass over memory. See `fuse`."""

    __module__ = "restride"

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: BoundedCache[Trace] = BoundedCache(TRACES_PER_FUNCTION)
        self._shortcuts: BoundedCache[Callable[..., Any]] = BoundedCache(TRACES_PER_FUNCTION)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        # Plain NumPy arguments that have been seen before skip all that follows.
        layout = None
        if out is None and not kwargs:
            layout = (current_settings(), *[type(a) is np.ndarray and (a.shape, a.strides, a.dtype) for a in args])
            shortcut = self._shortcuts.get(layout)
            if shortcut is not None:
                return shortcut(*args)
        arrays: list[Any] = []
        try:
            trace = self._trace(args, kwargs, arrays)
        except _HasTensorError:
            return self._inlined(args, kwargs, out)
        outs = None if out is None else leaves_of(out)
        results = interop.run(trace.program, [*arrays, *trace.program.held], outs)
        if layout is not None and all(layout[1:]) and type(trace.structure) is _Slot:
            shortcut = trace.program.shortcut(args)
            if shortcut is not None:
                self._shortcuts.add(layout, shortcut)
        return trace.rebuilt(results) if out is None else out

    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Explanation:
        """How a call with these arguments would run. Moves no data."""
        arrays: list[Any] = []
        try:
            program = self._trace(args, kwargs, arrays).program
        except _HasTensorError:
            raise TypeError("explain takes arrays; for tensors, call the function and explain its result") from None
        return program.explain([*arrays, *program.held], None if out is None else leaves_of(out))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], arrays: list[Any]) -> Trace:
        """The trace for these arguments. Their arrays are appended to `arrays`."""
        key = _signature(args, arrays), _signature(kwargs, arrays) if kwargs else None
        return self._traces.get(key) or self._traces.add(key, _traced(self._function, args, kwargs))

    def _inlined(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        if out is not None:
            raise TypeError("out= needs arrays: with a Tensor among the arguments, give it to .compute()")
        args, kwargs = map_leaves(lambda leaf: lazy(leaf) if is_array(leaf) else _unwrapped(leaf), (args, kwargs))
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundFused(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, this object has taken the function's name, so the function itself cannot be found by it.
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        named: Any = functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), module)
        return name if named is self else (Fused, (self._function,))

    def __repr__(self) -> str:
        return f"fuse({self._function!r})"


class _BoundFused(functools.partial[Any]):
    """A fused method. The instance is a static argument."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def fuse(function: Callable[..., Any]) -> Fused:
    """Make NumPy code run as one pass over memory.

    Array arguments, also inside tuples, lists and dicts, are traced. Others are static, and each new type or value
    of them traces again. What the function closes over is fixed when it is traced. The result takes `out=`, and
    has an `explain` method.
    """
    return function if isinstance(function, Fused) else Fused(function)


class _HasTensorError(Exception):
    pass


def _signature(value: Any, arrays: list[Any]) -> object:
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return (kind, *[_signature(item, arrays) for item in value])
    if kind is dict:
        return (kind, *[(value_key(key), _signature(item, arrays)) for key, item in value.items()])
    if kind is Tensor:
        raise _HasTensorError
    library = library_of(value)
    if library is None:
        return value_key(_unwrapped(value))
    arrays.append(value)
    return Source, library.describe(value)


def _unwrapped(value: Any) -> Any:
    return value.array if type(value) is Static else value


def _traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    inputs: list[Source] = []
    outputs: list[Node] = []

    def traced_argument(leaf: Any) -> Any:
        if not is_array(leaf):
            return _unwrapped(leaf)
        inputs.append(source_of(leaf, held=False))
        return Tensor(inputs[-1])

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) and not is_array(leaf):
            return leaf
        outputs.append(lazy(leaf)._node)
        return _Slot(len(outputs) - 1)

    args, kwargs = map_leaves(traced_argument, (args, kwargs))
    structure = map_leaves(slot, function(*args, **kwargs))
    if not outputs:
        raise TypeError(f"a fused function must return at least one array, not {structure!r}")
    program = Program(outputs, inputs, frozen=True)
    if any(data is None for data in program.held):
        raise _HasTensorError  # it closes over an input or an outer trace, so its result is a tensor too
    program.held = [library_of(data).snapshot(data) for data in program.held]  # type: ignore[union-attr]
    return Trace(program, structure)
