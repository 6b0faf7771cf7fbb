"""Which reading a call gets, by what its arguments are."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.errors import FusionError
from restride._support.importing import imported
from restride._support.trees import map_leaves
from restride.arrays import adapter, is_array
from restride.frontend.dispatch import Dispatcher
from restride.frontend.following import watched_by
from restride.frontend.numpy.reading import NumpyTracer
from restride.frontend.numpy.readings import FOREIGN, OWN, OtherArrayError
from restride.frontend.options import Options
from restride.frontend.pacing import Pace
from restride.frontend.recording import OuterTensorError, Recorder
from restride.frontend.structure import Arguments
from restride.frontend.tensor import Tensor, lazy
from restride.frontend.tracing import following
from restride.frontend.watching import CannotFollow, Watcher
from restride.runtime import Explanation


class Router:
    def __init__(self, function: Callable[..., Any], options: Options, pace: Pace) -> None:
        self._function, self._options = function, options
        self.dispatcher = Dispatcher(function, options, pace)
        module = getattr(sys.modules.get("torch.nn"), "Module", ())
        self._is_module = isinstance(getattr(function, "__self__", function), module)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        if following.get() is not None:
            return self._inside_trace(args, kwargs, out)
        try:
            arguments, has_torch = self._arguments(args, kwargs)
            if has_torch:
                return _torch().call(self.dispatcher, args, kwargs, out)
            if arguments is not None:
                return self.dispatcher.call(OWN, arguments, out)
            return self._call_on_other_arrays(Arguments(args, kwargs, FOREIGN.key_of), out)
        except OuterTensorError:
            pass
        return self._on_tensors(args, kwargs, out)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Explanation:
        try:
            arguments, has_torch = self._arguments(args, kwargs)
            if has_torch:
                return _torch().explain(self.dispatcher, args, kwargs, out)
            if arguments is not None:
                return self.dispatcher.explain(OWN, arguments, out)
            return self.dispatcher.explain(FOREIGN, Arguments(args, kwargs, FOREIGN.key_of), out)
        except OuterTensorError:
            raise TypeError("explain takes arrays; for tensors, call the function and explain its result") from None

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments | None, bool]:
        """The arguments, if all their arrays are NumPy's, and whether PyTorch has a part in the call."""
        if self._options.needs_graph:
            return None, False
        if args and type(args[0]) is getattr(sys.modules.get("torch"), "Tensor", None):
            return None, True
        try:
            return Arguments(args, kwargs, OWN.key_of), self._is_module
        except OtherArrayError as error:
            if adapter(error.args[0]).name == "torch":
                return None, True
        arrays = Arguments(args, kwargs, FOREIGN.key_of).arrays
        return None, self._is_module or any(is_array(array) and adapter(array).name == "torch" for array in arrays)

    def _call_on_other_arrays(self, arguments: Arguments, out: Any) -> Any:
        """Where the function cannot be followed as NumPy code, it may still run on these arrays as it stands."""
        try:
            return self.dispatcher.call(FOREIGN, arguments, out)
        except (FusionError, AttributeError) as error:
            if self._options.strict or self._options.needs_graph or out is not None:
                raise
            try:
                result = self._function(*arguments.args, **arguments.kwargs)
            except (TypeError, AttributeError):
                raise error from None
            self.dispatcher.warn_plain(str(error))
            return result

    def _inside_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """Part of the function that is being traced."""
        tracer = following.get()
        if not isinstance(tracer, NumpyTracer):
            result = tracer.watcher.run(self._function, args, kwargs)
            return result if out is None else out.copy_(result)
        args, kwargs = map_leaves(lambda leaf: leaf if isinstance(leaf, np.ndarray) else _lazy(leaf), (args, kwargs))
        result = tracer.watcher.run(self._function, args, kwargs)
        if out is not None:
            raise tracer.watcher.give_up(
                "out=", "of a fused function is not followed inside another; assign its result"
            )
        return result if self._options.views else map_leaves(_detached, result)

    def _on_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """The results are tensors too, in the same graph."""
        if out is not None:
            raise TypeError("out= needs arrays: with a Tensor among the arguments, give it to .compute()")
        tracer = NumpyTracer(Recorder([]), self._options, can_run_plain=False, has_data=False)
        tracer.watcher = Watcher(tracer, must_finish=True)
        args, kwargs = map_leaves(_lazy, (args, kwargs))
        try:
            with watched_by(tracer):
                return map_leaves(_detached, map_leaves(_lazy, tracer.watcher.run(self._function, args, kwargs)))
        except CannotFollow as stop:
            raise stop.error or FusionError(str(stop.cause)) from None


def _torch() -> Any:
    return imported("restride.frontend.torch")


def _lazy(value: Any) -> Any:
    return lazy(value) if is_array(value) else value


def _detached(value: Any) -> Any:
    """A result is a new array."""
    if isinstance(value, Tensor):
        return type(value)(value._node, value._promotion)
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value
