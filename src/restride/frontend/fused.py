"""`fuse`, and the way of one call: plain, captured into a log, or on stand-ins for the arrays of other libraries."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, overload

import numpy as np

from restride import targets
from restride._support.importing import imported
from restride._support.kinds import torch_tensor_type
from restride._support.system import at_fork
from restride.arrays import is_foreign
from restride.frontend import computing, containers, reports, results
from restride.frontend.capture.libraries import IS_HOLDER, may_be_chunked
from restride.frontend.capture.sites import ATOMS
from restride.frontend.log import pace
from restride.frontend.log.pace import Way
from restride.frontend.options import Options
from restride.frontend.own_trace import traced
from restride.frontend.reports import open_reports
from restride.frontend.tally import DetailedTally
from restride.frontend.tensor import Tensor
from restride.frontend.wrappers import Fused, wrapped
from restride.runtime import Explanation, current_settings

_NO_STAND_IN = {*ATOMS, np.ndarray}
_NO_STAND_IN_OR_TENSOR = {*_NO_STAND_IN}
_MOST_TYPES = 1024


class _Calls:
    """Those of one fused callable, and of the methods that are bound from it."""

    label = "fuse({})"

    def __init__(self, options: Options) -> None:
        self.options, self._pace = options, pace.Pace()
        self._has_parameter_out: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, (self.options,)

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tally: DetailedTally | None = None
    ) -> Any:
        if "torch._dynamo" in sys.modules and targets.dynamo_is_tracing():
            return self._in_pytorch_graph(function, args, kwargs)
        if open_reports and tally is None:
            return self._reported(function, args, kwargs)
        options, settings = self.options, current_settings()
        out = self._own_out(function, kwargs) if "out" in kwargs else None
        if not settings.fuse:
            if out is None:
                return function(*args, **kwargs) if options.views else _with_new_results(function, args, kwargs)
            results.copied_to(out, function(*args, **kwargs))
            return out
        usual = _NO_STAND_IN if options.semantics == "numpy" else _NO_STAND_IN_OR_TENSOR
        is_usual = not kwargs and usual.issuperset(map(type, args))
        if not is_usual and self._needs_stand_ins((*args, *kwargs.values())):
            return imported("restride.frontend.foreign").call(function, args, kwargs, out, options, tally)
        is_forced = options.strict or settings.backend is not None
        if is_forced or self._pace.plain_calls_due <= 0 or out is not None or (tally and tally.must_capture):
            result = imported("restride.frontend.captured").call(
                function, args, kwargs, out, options, self._pace, is_forced, tally
            )
            if self._pace.is_way_due and not is_forced:
                self._pace.note_way(_given(function, args, kwargs))
        else:
            start = pace.clock()
            try:
                result = function(*args, **kwargs) if options.views else _with_new_results(function, args, kwargs)
            finally:
                self._pace.note_plain_call(pace.clock() - start, args)
        if type(result) in usual:
            return result
        if (not is_usual or IS_HOLDER[type(result)]) and may_be_chunked():
            imported("restride.frontend.chunked").fuse_chains(result, (*args, *kwargs.values()), is_forced)
            if tally and _is_chunked(result):
                tally.is_chunked = True
                tally.breaks.clear()  # they only built the graph
        return computing.with_tensors_computed(result)

    def _reported(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A report's first call is captured, whatever the pace, so that its breaks are seen."""
        tally, start = DetailedTally(must_capture=reports.is_new(self)), pace.clock()
        if tally.must_capture:
            self._reported_compiling = self._pace.compile_seconds
        try:
            return self.call(function, args, kwargs, tally)
        finally:
            seconds, compiling = pace.clock() - start, self._pace.compile_seconds
            tally.compile_seconds += compiling - self._reported_compiling
            self._reported_compiling = compiling
            way = Way.FUSED if tally.kernels else self._way_for(function, args, kwargs)
            way = Way.CHUNKED if tally.is_chunked else way
            reports.record(self, function, tally, seconds, "" if way is Way.UNTRIED else way.value)

    _reported_compiling = 0.0

    def _way_for(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Way:
        settings = current_settings()
        if not settings.fuse:
            return Way.TURNED_OFF
        is_forced = self.options.strict or settings.backend is not None
        return Way.FUSED if is_forced else self._pace.way_for(_given(function, args, kwargs))

    @targets.hidden_from_dynamo
    def explain(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        out = self._own_out(function, kwargs) if "out" in kwargs else None
        route = "foreign" if self._needs_stand_ins((*args, *kwargs.values())) else "captured"
        explain = imported(f"restride.frontend.{route}").explain
        return explain(function, args, kwargs, out, self.options, self._way_for(function, args, kwargs))

    def _needs_stand_ins(self, values: Iterable[Any]) -> bool:
        """Whether there is an array among them that has no NumPy code of its own to run."""
        for leaf in containers.leaves_in([value for value in values if type(value) not in _NO_STAND_IN]):
            if isinstance(leaf, torch_tensor_type()):
                if self.options.semantics == "numpy":
                    return True
                if type(leaf).__module__.startswith("torch"):
                    _NO_STAND_IN_OR_TENSOR.add(type(leaf))
            elif issubclass(type(leaf), Tensor) or is_foreign(type(leaf)):
                return True
            elif IS_HOLDER[type(leaf)]:  # its data may be Dask's
                continue
            elif len(_NO_STAND_IN) < _MOST_TYPES and "<locals>" not in type(leaf).__qualname__:
                _NO_STAND_IN.add(type(leaf))
                _NO_STAND_IN_OR_TENSOR.add(type(leaf))
        return False

    def _own_out(self, function: Any, kwargs: dict[str, Any]) -> Any:
        """Takes `out=` from the keywords, unless it is the function's own."""
        if self._has_parameter_out is None:
            try:
                self._has_parameter_out = "out" in inspect.signature(getattr(function, "forward", function)).parameters
            except ValueError:  # a compiled function may have no signature
                self._has_parameter_out = False
        return None if self._has_parameter_out else kwargs.pop("out")

    def _in_pytorch_graph(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under `torch.compile` or `torch.export`, which trace PyTorch code as the plain function."""
        from restride.targets.torch import dynamo

        out = self._own_out(function, kwargs) if "out" in kwargs else None
        if self.options.semantics != "numpy":
            result = function(*args, **kwargs)
            return result if out is None else dynamo.copied_to(out, result)
        guarded = None if dynamo.is_closure(function) and self._is_made_in_graph else function
        return dynamo.call(_Entry(self, function), traced, guarded, args, kwargs, out)

    _is_made_in_graph = False


def _given(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return function.__self__ if type(function) is MethodType else function, *args, *kwargs.values()


def _is_chunked(result: Any) -> bool:
    holders = [leaf for leaf in containers.leaves_in([result]) if IS_HOLDER[type(leaf)]]
    return any(hasattr(each, "__dask_graph__") and each.__dask_graph__() is not None for each in holders)


def _with_new_results(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    renewal = results.Renewal((*args, *kwargs.values()))
    return renewal.renewed([function(*args, **kwargs)], 0, operator.call)


class _Entry:
    def __init__(self, calls: _Calls, function: Any) -> None:
        self._calls, self._function = calls, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls.call(self._function, args, kwargs)


@functools.cache
def _import_capture_before_fork() -> None:
    """Otherwise each worker of a data loader would import it again, in every epoch."""
    at_fork(before=lambda: [imported(f"restride.frontend.{name}") for name in ("captured", "capture.rewriting")])


@functools.cache
def _prepare_transforms_before_fork() -> None:
    """A transform is meant for workers, each of which would load the compiler again."""
    at_fork(before=lambda: imported("restride.frontend.torch.vision.capture").prepare())


@overload
def fuse(
    function: Callable[..., Any], *, strict: bool = ..., views: bool = ..., semantics: str | None = ...
) -> Fused: ...
@overload
def fuse(
    *, strict: bool = ..., views: bool = ..., semantics: str | None = ...
) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(function: Any = ..., *, strict: bool = False, views: bool = True, semantics: str | None = None) -> Any:
    """Make NumPy or PyTorch code run as few passes over memory. A call does what the plain one does.

    The function's Python runs once in every call, and only its array work is put off. What cannot be fused, such as
    a matrix product, is a break: it runs in its own library, and fusing goes on after it. With `strict`, a break raises
    `FusionError`.

    With `views=False`, each array among the results is new and C-contiguous. With `semantics="numpy"`, PyTorch tensors
    are read as NumPy arrays. The result passes for what it wraps, takes `out=`, and has an `explain` method.
    """
    if semantics not in (None, "numpy", "torch"):
        raise ValueError(f"fuse: semantics must be 'numpy', 'torch' or None, not {semantics!r}")
    if function is ...:
        return functools.partial(fuse, strict=strict, views=views, semantics=semantics)
    if not callable(function):
        raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
    options = Options(bool(strict), bool(views), semantics)
    if isinstance(function, Fused):
        known = function._restride_calls
        if type(known) is _Calls and options in (Options(), known.options):
            return function
        function = function._restride_target
    calls = _Calls(options)
    if "torch._dynamo" in sys.modules and targets.dynamo_is_tracing():
        if semantics != "numpy":
            return function
        calls._is_made_in_graph = True
        return _Entry(calls, function)
    _import_capture_before_fork()
    if str(type(function).__module__).startswith("torchvision.transforms.v2."):
        _prepare_transforms_before_fork()
    return wrapped(function, calls)
