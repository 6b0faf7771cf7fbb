"""Calls that are fused by a rule from outside the table of NumPy's own."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any


class Ruled:
    """`rule` says what `function` makes of tensors. Until there is a kernel, the function itself runs."""

    def __init__(self, function: Callable[..., Any], rule: Callable[..., Any]) -> None:
        self._function, self.rule = function, functools.partial(rule, function)
        self.__name__, self.__module__ = function.__name__, function.__module__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class _Silenced(Ruled):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return self._function(*args, **kwargs)


ruled = functools.cache(Ruled)


@functools.cache
def silenced(function: Callable[..., Any]) -> Ruled:
    """One of NumPy's that calls `warnings.warn`, for a line that runs after its filters of warnings are gone."""
    return _Silenced(function, operator.call)
