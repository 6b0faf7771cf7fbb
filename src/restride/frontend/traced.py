"""restride's own functions of tensors, traced once for each signature and run as one segment.

They have no state and do nothing that cannot be fused, so they need none of the care that a user's function gets.
"""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import targets
from restride._support.cache import BoundedCache, value_key
from restride._support.trees import map_leaves
from restride.arrays import adapter, library_of
from restride.frontend.own_trace import HasTensorError, Slot, Trace, is_data, traced, unwrapped
from restride.frontend.tensor import Tensor, borrowed, lazy
from restride.graph import Source
from restride.runtime import Explanation, current_settings

TRACES_PER_FUNCTION = 128
traces_made = 0


class Traced:
    """Takes arrays or tensors, and `out=`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: BoundedCache[Trace] = BoundedCache(TRACES_PER_FUNCTION)
        self._shortcuts: BoundedCache[Callable[..., Any]] = BoundedCache(TRACES_PER_FUNCTION)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and targets.dynamo_is_tracing():
            from restride.targets.torch import dynamo

            return dynamo.call(self, traced, self._function, args, kwargs, out)
        # Plain NumPy arguments that have been seen before skip all that follows.
        if out is None and not kwargs and (shortcut := self.shortcut_for(args)):
            return shortcut(*args)
        arrays: list[Any] = []
        try:
            trace = self._trace(args, kwargs, arrays)
        except HasTensorError:
            trace = None
        if trace is None:
            return self._inlined(args, kwargs, out)
        program = trace.program
        if out is not None or type(trace.structure) is not Slot or any(type(a) is not np.ndarray for a in arrays):
            results = targets.run(program, [*arrays, *program.held], trace.targets(out))
            return trace.rebuilt(results) if out is None else out
        # Calls with static arguments need the trace first, and find their shortcut there.
        strides = (current_settings(), *[(array.strides, array.dtype) for array in arrays])
        shortcut = trace.shortcuts.get(strides)
        if shortcut is not None:
            return shortcut(*arrays)
        (result,) = targets.run(program, [*arrays, *program.held])
        shortcut = program.shortcut(arrays)
        if shortcut is not None:
            trace.shortcuts.add(strides, shortcut)
            if not kwargs and all(layout := _layout(args)):
                self._shortcuts.add(layout, shortcut if len(arrays) == len(args) else _on_arrays(shortcut))
        return result

    def shortcut_for(self, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """A direct call, if arguments like these have had one."""
        return self._shortcuts.get(_layout(args)) if self._shortcuts else None

    @targets.hidden_from_dynamo
    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Explanation:
        """How a call with these arguments would run. Moves no data."""
        arrays: list[Any] = []
        try:
            trace = self._trace(args, kwargs, arrays)
        except HasTensorError:
            raise TypeError("explain takes arrays; for tensors, call the function and explain its result") from None
        return trace.program.explain([*arrays, *trace.program.held], trace.targets(out))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], arrays: list[Any]) -> Trace:
        """The trace for these arguments. Their arrays are appended to `arrays`."""
        global traces_made
        key = _signature(args, arrays), _signature(kwargs, arrays) if kwargs else None
        trace = self._traces.get(key)
        if trace is None:
            traces_made += 1
            with targets.gradients_recorded():
                trace = traced(self._function, args, kwargs)
            if not any(adapter(data).is_transient(data) for data in trace.program.held):
                self._traces.add(key, trace)
        return trace

    def _inlined(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """A call on tensors. As with arrays, it cannot change its arguments, and its results are not their views."""
        if out is not None:
            raise TypeError("out= needs arrays: with a Tensor among the arguments, give it to .compute()")

        def argument(leaf: Any) -> Any:
            return borrowed(_detached(leaf)) if is_data(leaf) else unwrapped(leaf)

        args, kwargs = map_leaves(argument, (args, kwargs))
        return map_leaves(lambda leaf: _detached(leaf) if is_data(leaf) else leaf, self._function(*args, **kwargs))


def _layout(args: tuple[Any, ...]) -> tuple[object, ...]:
    """Has a false entry for each argument that is not a NumPy array, an int or a string."""
    return current_settings(), *[
        (a.shape, a.strides, a.dtype) if type(a) is np.ndarray else type(a) in (int, str) and (a,) for a in args
    ]


def _on_arrays(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: run(*[a for a in args if type(a) is np.ndarray])


def _signature(value: Any, arrays: list[Any]) -> object:
    """A key that is equal for arguments which can share a trace. Their arrays are appended to `arrays`."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return (kind, *[_signature(item, arrays) for item in value])
    if kind is dict or kind is OrderedDict:
        return (kind, *[(value_key(key), _signature(item, arrays)) for key, item in value.items()])
    if issubclass(kind, Tensor):
        raise HasTensorError
    library = library_of(value)
    if library is None:
        return value_key(unwrapped(value))
    arrays.append(value)
    return Source, library.describe(value), library.promotion(value)


def _detached(value: Any) -> Tensor:
    tensor = lazy(value)
    return Tensor(tensor._node, tensor._promotion)
