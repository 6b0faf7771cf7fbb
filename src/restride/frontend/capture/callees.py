"""The Python function behind a callable, which is watched as its caller is."""

from __future__ import annotations

import abc
import functools
from types import FunctionType, MethodType
from typing import Any

from restride.frontend.capture import python
from restride.frontend.capture.sites import Capture, Ready

_PLAIN_METACLASSES = (type, abc.ABCMeta)


def through(capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What to call for a method, a partial, a class or an object that leads to other Python code. Otherwise None."""
    kind = type(function)
    if kind is MethodType:
        return _with_first(capture, function, function.__func__, function.__self__, args, kwargs)
    if kind is functools.partial:
        inner = capture.call(function.func, (*function.args, *args), function.keywords | kwargs)
        if inner is function.func or type(inner) is Ready:
            return inner if type(inner) is Ready else function
        return functools.partial(inner, *function.args, **function.keywords)
    if kind in _PLAIN_METACLASSES:
        is_usual = function.__new__ is object.__new__ and type(function.__init__) is FunctionType
        return _with_first(capture, function, python.constructed, function, args, kwargs) if is_usual else None
    method = python.lookup(kind, "__call__")
    return _with_first(capture, function, method, function, args, kwargs) if type(method) is FunctionType else None


def _with_first(
    capture: Capture, original: Any, function: Any, first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    inner = capture.call(function, (first, *args), kwargs)
    return original if inner is function else inner if type(inner) is Ready else MethodType(inner, first)
