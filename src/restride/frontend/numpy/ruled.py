"""Calls that are fused by a rule from outside the table of NumPy's own."""

import functools
from collections.abc import Callable
from typing import Any


class Ruled:
    """`rule` says what `function` makes of tensors. Until there is a kernel, the function itself runs."""

    def __init__(self, function: Callable[..., Any], rule: Callable[..., Any]) -> None:
        self._function, self.rule = function, functools.partial(rule, function)
        self.__name__, self.__module__ = function.__name__, function.__module__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


ruled = functools.cache(Ruled)
