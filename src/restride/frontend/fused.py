"""`fuse`, and the callable that it gives."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from restride import targets
from restride._support.cache import BoundedCache
from restride._support.importing import imported
from restride._support.system import at_fork
from restride.frontend.bypass import Bypass, may_be_refusal
from restride.frontend.capture import traced
from restride.frontend.options import Options
from restride.frontend.pacing import Pace
from restride.frontend.shortcuts import family_of, key_of
from restride.frontend.tracing import following
from restride.runtime import Explanation, current_settings

if TYPE_CHECKING:
    from restride.frontend.routing import Router

SHORTCUTS_PER_FUNCTION = 128


class Fused:
    """A function whose work on arrays runs as few passes over memory. See `fuse`."""

    __module__ = "restride"

    def __init__(self, function: Callable[..., Any], options: Options | None = None) -> None:
        if not callable(function):
            raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options or Options()
        self._capturable = True
        if "torch._dynamo" in sys.modules and targets.dynamo_is_tracing():
            from restride.targets.torch import dynamo

            self._capturable = not dynamo.is_closure(function)
        else:
            _import_tracer_before_fork()
        self._shortcuts: BoundedCache[tuple[Callable[[], bool], Callable[..., Any], list[object]]]
        self._shortcuts = BoundedCache(SHORTCUTS_PER_FUNCTION)
        self._family_shortcuts: BoundedCache[tuple[Callable[..., list[Any] | None], list[object]]]
        self._family_shortcuts = BoundedCache(SHORTCUTS_PER_FUNCTION)
        self._pace = Pace()
        self._made_router: Router | None = None
        self._has_parameter_out: bool | None = None
        self._bypass: Bypass | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and targets.dynamo_is_tracing():
            from restride.targets.torch import dynamo

            if self._options.semantics == "torch" and "out" not in kwargs:
                return self._function(*args, **kwargs)
            out, judge = kwargs.pop("out", None), None if self._options.semantics == "numpy" else _is_pytorch_code
            function = self._function if self._capturable and self._options.semantics != "torch" else None
            return dynamo.call(self, traced, function, args, kwargs, out, judge)
        if following.get() is not None:
            return self._router.call(args, kwargs, self._own_out(kwargs))
        if not kwargs:
            shortcut = self._shortcuts and self._shortcuts.get(key_of(args))
            if shortcut and shortcut[0]():
                return shortcut[1](*args)
            if self._family_shortcuts:
                key, numbers, arrays = family_of(args)
                if (family := self._family_shortcuts.get(key)) and (found := family[0](numbers, arrays)):
                    return found[0]
        elif len(kwargs) == 1 and type(out := kwargs.get("out")) is np.ndarray:
            shortcut = self._shortcuts.get(("out", key_of(args)))
            if shortcut and shortcut[0]():
                return shortcut[1](*args, out=out)
        pace = self._pace
        if pace.debt > 0 and (bypass := self._bypass) is not None and bypass.admits(args, kwargs):
            start, function, finish = perf_counter(), bypass.function, bypass.finish
            try:
                result = function(*args, **kwargs) if finish is None else finish([function(*args, **kwargs)])
            except Exception as error:
                if not bypass.checks_dtypes or not may_be_refusal(error):  # otherwise a line may be for NumPy alone
                    raise
            else:
                pace.debt -= (seconds := perf_counter() - start)
                if pace.debt <= 0:
                    self._router.dispatcher.note_bypassed(bypass.reading, args, kwargs, seconds)
                return result
        return self._dispatched(args, kwargs)

    def _dispatched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The long way, which leaves a shorter one for the next call where it can."""
        router = self._router
        dispatcher, out = router.dispatcher, self._own_out(kwargs)
        dispatcher.plain_call = dispatcher.shortcut = dispatcher.family_shortcut = None
        start, is_new = perf_counter(), self._pace.is_new
        may_choose = out is None and not self._options.strict and current_settings().backend is None
        result = router.call(args, kwargs, out)
        plain_call, shortcut, dispatcher.shortcut = dispatcher.plain_call, dispatcher.shortcut, None
        family, dispatcher.family_shortcut = dispatcher.family_shortcut, None
        if plain_call is not None and plain_call.keywords == id(kwargs) and may_choose:
            _, reading, function, seconds = plain_call
            self._bypass = Bypass(function, args, kwargs, reading, self._options)
            self._pace.spend_in_vain(0.0 if is_new else perf_counter() - start - seconds, seconds)
        found = shortcut or family
        named: list[object] = [value for value in args if found[0].place_of(value) is None] if found else []
        if family is not None and family[0].args is args:
            self._family_shortcuts.add(family_of(args)[0], (family[1], named))  # the key has some by identity
        if shortcut is not None and shortcut[0].args is args:
            self._shortcuts.add(key_of(args) if out is None else ("out", key_of(args)), (*shortcut[1:], named))
        return result

    @targets.hidden_from_dynamo
    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """How a call with these arguments would run. It changes nothing, and moves data only up to the last break."""
        return self._router.explain(args, kwargs, self._own_out(kwargs))

    @property
    def _router(self) -> Router:
        if self._made_router is None:
            self._made_router = imported("restride.frontend.routing").Router(self._function, self._options, self._pace)
        return self._made_router

    def _own_out(self, kwargs: dict[str, Any]) -> Any:
        """Takes `out=` from the keywords, unless it is the function's own."""
        if "out" not in kwargs:
            return None
        if self._has_parameter_out is None:
            try:
                self._has_parameter_out = "out" in inspect.signature(self._function).parameters
            except ValueError:  # a compiled function may have no signature
                self._has_parameter_out = False
        return None if self._has_parameter_out else kwargs.pop("out")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundFused(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, this object has taken the function's name, so the function itself cannot be found by it.
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        named: Any = functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), module)
        return name if named is self else (Fused, (self._function, self._options))

    def __repr__(self) -> str:
        return f"fuse({self._function!r})"


@functools.cache
def _import_tracer_before_fork() -> None:
    """Otherwise each worker of a data loader would import it again, in every epoch."""

    def load() -> None:
        imported("restride.frontend.routing")
        if "torch" in sys.modules:
            imported("restride.frontend.torch")

    at_fork(before=load)


def _is_pytorch_code(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return imported("restride.frontend.torch").is_pytorch_code(function, args, kwargs)


class _BoundFused:
    """A fused method."""

    def __init__(self, fused: Fused, instance: Any) -> None:
        self.__func__, self.__self__ = fused, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.__func__.explain(self.__self__, *args, **kwargs)


@overload
def fuse(
    function: Callable[..., Any], *, strict: bool = ..., views: bool = ..., semantics: str | None = ...
) -> Fused: ...
@overload
def fuse(
    *, strict: bool = ..., views: bool = ..., semantics: str | None = ...
) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(function: Any = ..., *, strict: bool = False, views: bool = False, semantics: str | None = None) -> Any:
    """Make NumPy or PyTorch code run as few passes over memory. A call gives what the plain function gives.

    What cannot be fused, such as a matrix product, runs in its own library between the fused parts. What cannot be
    followed, such as drawing random numbers, makes the function run plain, with one `FusionWarning`. With `strict`,
    either raises `FusionError` instead.

    The results of NumPy code are new and C-contiguous, unless `views` asks for the function's own strides and aliases.
    `semantics` says whether PyTorch tensors follow the rules of "numpy" or of "torch"; by default the code tells.
    The result takes `out=`, and has an `explain` method.
    """
    if semantics not in (None, "numpy", "torch"):
        raise ValueError(f"fuse: semantics must be 'numpy', 'torch' or None, not {semantics!r}")
    if function is ...:
        return functools.partial(fuse, strict=strict, views=views, semantics=semantics)
    options = Options(bool(strict), bool(views), semantics)
    if isinstance(function, Fused):
        return function if options in (Options(), function._options) else Fused(function._function, options)
    return Fused(function, options)
