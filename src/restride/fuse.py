"""`fuse`: trace a function once for each signature, and run it as one program."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from restride import interop
from restride._support.cache import BoundedCache, value_key
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import adapter, describe, is_array, library_of
from restride.graph import Node, Source
from restride.runtime import Explanation, Program, current_settings
from restride.tensor import Tensor, borrowed, lazy, promotion_of
from restride.tracing import Tracing, source_of, tracing

LAYOUTS_PER_TRACE = 8
TRACES_PER_FUNCTION = 128


class Static:
    """Wraps an array that is to be part of the signature, instead of being traced."""

    def __init__(self, array: Any) -> None:
        self.array = array


class Trace(NamedTuple):
    """A function's program for one signature, and how the program's outputs nest in what the function returns."""

    program: Program
    structure: Any
    shortcuts: BoundedCache[Callable[..., Any]]

    def rebuilt(self, results: list[Any]) -> Any:
        if type(self.structure) is _Slot:
            return results[0]
        return map_leaves(lambda leaf: results[leaf.position] if type(leaf) is _Slot else leaf, self.structure)

    def targets(self, out: Any) -> list[Any] | None:
        """The array in `out=` for each output. Dicts match by key, and other nestings by order."""
        if out is None:
            return None
        found = leaves_of(_in_order_of(self.structure, out))
        slots = leaves_of(self.structure)
        if len(found) == len(slots):
            return [target for target, slot in zip(found, slots) if type(slot) is _Slot]
        return found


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
        self._capturable = True
        if "torch._dynamo" in sys.modules and interop.dynamo_is_tracing():
            from restride.interop import torch_compile

            self._capturable = not torch_compile.is_closure(function)
        self._traces: BoundedCache[Trace] = BoundedCache(TRACES_PER_FUNCTION)
        self._shortcuts: BoundedCache[Callable[..., Any]] = BoundedCache(TRACES_PER_FUNCTION)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and interop.dynamo_is_tracing():
            from restride.interop import torch_compile

            return torch_compile.call(self, traced, self._function if self._capturable else None, args, kwargs, out)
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
            trace = None
        if trace is None:
            return self._inlined(args, kwargs, out)
        program = trace.program
        if out is not None or type(trace.structure) is not _Slot or any(type(a) is not np.ndarray for a in arrays):
            results = interop.run(program, [*arrays, *program.held], trace.targets(out))
            return trace.rebuilt(results) if out is None else out
        strides = (current_settings(), *[(array.strides, array.dtype) for array in arrays])
        shortcut = trace.shortcuts.get(strides)
        if shortcut is not None:
            return shortcut(*arrays)
        (result,) = interop.run(program, [*arrays, *program.held])
        shortcut = program.shortcut(arrays)
        if shortcut is not None:
            trace.shortcuts.add(strides, shortcut)
            if layout is not None and all(layout[1:]):
                self._shortcuts.add(layout, shortcut)
        return result

    @interop.hidden_from_dynamo
    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Explanation:
        """How a call with these arguments would run. Moves no data."""
        arrays: list[Any] = []
        try:
            trace = self._trace(args, kwargs, arrays)
        except _HasTensorError:
            raise TypeError("explain takes arrays; for tensors, call the function and explain its result") from None
        return trace.program.explain([*arrays, *trace.program.held], trace.targets(out))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], arrays: list[Any]) -> Trace:
        """The trace for these arguments. Their arrays are appended to `arrays`."""
        key = _signature(args, arrays), _signature(kwargs, arrays) if kwargs else None
        trace = self._traces.get(key)
        if trace is None:
            with interop.gradients_recorded():
                trace = traced(self._function, args, kwargs)
            if not any(adapter(data).is_transient(data) for data in trace.program.held):
                self._traces.add(key, trace)
        return trace

    def _inlined(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """A call on tensors. As with arrays, it cannot change its arguments, and its results are not their views."""
        if out is not None:
            raise TypeError("out= needs arrays: with a Tensor among the arguments, give it to .compute()")

        def argument(leaf: Any) -> Any:
            return borrowed(_detached(leaf)) if _is_data(leaf) else _unwrapped(leaf)

        args, kwargs = map_leaves(argument, (args, kwargs))
        return map_leaves(lambda leaf: _detached(leaf) if _is_data(leaf) else leaf, self._function(*args, **kwargs))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundFused(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, this object has taken the function's name, so the function itself cannot be found by it.
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        named: Any = functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), module)
        return name if named is self else (Fused, (self._function,))

    def __repr__(self) -> str:
        return f"fuse({self._function!r})"


class _BoundFused:
    """A fused method. The instance is a static argument."""

    def __init__(self, fused: Fused, instance: Any) -> None:
        self.__func__, self.__self__ = fused, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.__func__.explain(self.__self__, *args, **kwargs)


def fuse(function: Callable[..., Any]) -> Fused:
    """Make NumPy code run as one pass over memory.

    Array arguments, also inside tuples, lists and dicts, are traced. Others are static, and each new type or value
    of them traces again. What the function closes over is fixed when it is traced, and so are the attributes of
    an object that is compared by identity, such as a method's `self`. The result takes `out=`, and has an `explain`
    method.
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
    if kind is dict or kind is OrderedDict:
        return (kind, *[(value_key(key), _signature(item, arrays)) for key, item in value.items()])
    if kind is Tensor:
        raise _HasTensorError
    library = library_of(value)
    if library is None:
        return value_key(_unwrapped(value))
    arrays.append(value)
    return Source, library.describe(value), library.promotion(value)


def _unwrapped(value: Any) -> Any:
    return value.array if type(value) is Static else value


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) or is_array(value)


def _detached(value: Any) -> Tensor:
    tensor = lazy(value)
    return Tensor(tensor._node, tensor._promotion)


def _in_order_of(structure: Any, out: Any) -> Any:
    if isinstance(structure, dict) and isinstance(out, dict):
        if not out.keys() <= structure.keys():
            raise ValueError(f"out= has the keys {list(out)}, and the result has the keys {list(structure)}")
        return [_in_order_of(item, out[key]) for key, item in structure.items() if key in out]
    if isinstance(structure, tuple | list) and isinstance(out, tuple | list) and len(structure) == len(out):
        return list(map(_in_order_of, structure, out))
    return out


def _hides_tensors(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _hides_tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    if isinstance(value, Mapping | tuple | list | set):
        return any(map(_hides_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor) or any(
        isinstance(item, Tensor) for item in getattr(value, "__dict__", {}).values()
    )


def traced(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extents: interop.ForeignExtents | None = None,
) -> Trace:
    """Call `function` with a tensor in the place of each array. With `extents`, shapes hold a framework's symbols."""
    inputs: list[Source] = []
    outputs: list[Node] = []

    def traced_argument(leaf: Any) -> Any:
        if not is_array(leaf):
            return _unwrapped(leaf)
        if extents is None:
            inputs.append(source_of(leaf, held=False))
        else:
            shape, dtype = describe(leaf)
            inputs.append(Source((), tuple(map(extents.inward, shape)), dtype))
        return borrowed(Tensor(inputs[-1], promotion_of(leaf)))

    def slot(leaf: Any) -> Any:
        if _is_data(leaf):
            outputs.append(lazy(leaf)._node)
            return _Slot(len(outputs) - 1)
        if _hides_tensors(leaf):
            raise TypeError(
                f"a fused function returns arrays in tuples, lists and dicts, not in a {type(leaf).__name__}"
            )
        return leaf

    args, kwargs = map_leaves(traced_argument, (args, kwargs))
    state = Tracing(extents)
    token = tracing.set(state)
    try:
        structure = map_leaves(slot, function(*args, **kwargs))
    finally:
        tracing.reset(token)
    if isinstance(structure, np.generic):  # every argument was a NumPy scalar, and so was static
        structure = slot(np.asarray(structure))
    if not outputs and structure not in ((), []):
        raise TypeError(f"a fused function must return at least one array, not {structure!r}")
    program = Program(outputs, inputs, frozen=True)
    if any(data is None for data in program.held):
        raise _HasTensorError  # it closes over an input or an outer trace, so its result is a tensor too
    program.held = [
        source.data if source in state.snapshots else adapter(source.data).snapshot(source.data)
        for source in program.sources[len(inputs) :]
    ]
    return Trace(program, structure, BoundedCache(LAYOUTS_PER_TRACE))
