"""Calls on a subclass that has a `__torch_function__`. That is Python code like any other, and is watched as such."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from restride.frontend.capture.python import lookup

_OPERATOR_METHODS = [
    f"__{side}{name.strip('_')}__"
    for name in vars(operator)
    if name.startswith("__") and name not in ("__doc__", "__name__")
    for side in ("", "r")
]
_ignored = functools.cache(torch.overrides.get_ignored_functions)


class _Interceptor(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _InterceptedError(function, args, kwargs or {})


class _InterceptedError(Exception):
    pass


def has_own_rules(kind: type) -> bool:
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl and kind is not torch.Tensor  # type: ignore[attr-defined]


def keeps_operators(kind: type) -> bool:
    """Whether Python's operators on it are those of `Tensor`."""
    return kind is torch.Tensor or all(lookup(kind, name) is lookup(torch.Tensor, name) for name in _OPERATOR_METHODS)


def handler_call(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Any]
) -> tuple[Any, ...] | None:
    """The handler that PyTorch would call, and its arguments, unless that is in doubt. Nothing runs."""
    kinds = (*{type(tensor) for tensor in tensors if has_own_rules(type(tensor))},)
    if len(kinds) != 1 or function in _ignored() or torch._C._is_torch_function_mode_enabled():
        return None
    try:
        with _Interceptor():
            function(*args, **kwargs)
    except _InterceptedError as call:
        public, given, options = call.args
        owner = next(tensor for tensor in tensors if type(tensor) is kinds[0])
        return owner.__torch_function__, public, kinds, given, *[options] * bool(options)
    raise AssertionError(f"{function} has passed over __torch_function__")
