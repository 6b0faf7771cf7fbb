"""The results of a plain run, as a fused call gives them: each array new and C-contiguous."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import native
from restride.frontend.structure import items_of, set_items
from restride.frontend.tensor import Tensor

Renew = Callable[[Any, bool], Any]
"""Makes the array of another library new, given whether it has one reference. It gives anything else back."""


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _base_references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key].base)


_ONE_HOLDER, _ONE_VIEW = _references([np.empty(1)], 0), _base_references([np.empty(1)[:]], 0)


def as_results(holder: list[Any], views: bool, renew: Renew | None = None) -> Any:
    """`holder` has what the function returned. What nothing else refers to is new already, and is not copied."""
    if type(holder[0]) is np.ndarray:
        if views:
            return holder[0]
        if sys.getrefcount(holder[0]) == _ONE_HOLDER and holder[0].base is None:
            array = holder[0]
            if array.flags.carray and array.dtype.isnative:
                return array
            del array
    return _as_result(holder, 0, views, renew)


def _is_new_array(holder: Any, key: Any) -> bool:
    if _references(holder, key) != _ONE_HOLDER:
        return False
    array = holder[key]
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable and array.dtype.isnative):
        return False
    if flags.owndata:
        return True
    return type(array.base) is np.ndarray and array.base.flags.owndata and _base_references(holder, key) == _ONE_VIEW


def _as_result(holder: Any, key: Any, views: bool, renew: Renew | None) -> Any:
    kind = type(holder[key])
    if kind is np.ndarray or kind is np.memmap:
        is_kept = views or (kind is np.ndarray and _is_new_array(holder, key))
        return holder[key] if is_kept else np.array(holder[key], native(holder[key].dtype), order="C")
    is_new, value = _references(holder, key) == _ONE_HOLDER, holder[key]
    if isinstance(value, Tensor):
        return value.compute()
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        source = value if is_new else [*value]  # which adds a reference to each item
        return getattr(kind, "_make", kind)(
            [_as_result(source, position, views, renew) for position in range(len(value))]
        )
    if is_new and (
        kind is list or isinstance(value, dict)
    ):  # another container is an argument, or the function's state
        for name in range(len(value)) if kind is list else list(value):
            value[name] = _as_result(value, name, views, renew)
    elif is_new and (items := items_of(value)):
        set_items(value, dict.fromkeys(items))
        set_items(value, {name: _as_result(items, name, views, renew) for name in items})
    return renew(value, is_new) if renew else value
