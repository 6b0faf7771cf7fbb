"""The results of a plain run, as a fused call gives them: each array new and C-contiguous."""

import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import Array, native
from restride.frontend.structure import items_of, set_items
from restride.frontend.tensor import Tensor

Renew = Callable[[Any, bool], Any]
"""Makes the array of another library new, given whether it has one reference. It gives anything else back."""

_ndarray = np.ndarray
_SCALARS = frozenset({int, float, bool, str, type(None), np.float64, np.float32, np.int64, np.bool_})
_VIEWS = _SCALARS | {np.ndarray}


def _base_references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key].base)


_ONE_HOLDER, _ONE_VIEW = sys.getrefcount((_sample := [np.empty(1)])[0]), _base_references([np.empty(1)[:]], 0)


def as_new(holder: list[Any]) -> Any:
    """`holder` has what the function returned. What nothing else refers to is new already, and is not copied."""
    if type(holder[0]) is _ndarray and sys.getrefcount(holder[0]) == _ONE_HOLDER:
        array = holder[0]
        if array.base is None and array.flags.carray and array.dtype.isnative:
            return array
        del array
    return as_result(holder, 0, False, None)


def with_views(holder: list[Any]) -> Any:
    return holder[0] if type(holder[0]) is _ndarray else as_result(holder, 0, True, None)


def renewing_stores(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that may return one of its containers. The arrays that it made and stored there are results too."""
    # These references keep the items that were there before from counting as made by the call.
    before = [(value, items_of(value)) for value in (*args, *kwargs.values()) if type(value) is not _ndarray]
    result = function(*args, **kwargs)
    for container, items in before:
        if items is not None and (container is result or (type(result) is tuple and id(container) in map(id, result))):
            _renew_stores(container)
    return result


def _renew_stores(container: Any) -> None:
    items = items_of(container) or {}
    made = [key for key in items if type(items[key]) is _ndarray and sys.getrefcount(items[key]) == _ONE_HOLDER + 1]
    copies = {key: _copied(items[key]) for key in made if not _is_new_array(items, key, _ONE_HOLDER + 1)}
    if copies:
        set_items(container, items | copies)


def _copied(array: Array) -> Array:
    return np.array(array, native(array.dtype), order="C")


def _is_new_array(holder: Any, key: Any, references: int = _ONE_HOLDER) -> bool:
    if sys.getrefcount(holder[key]) != references:
        return False
    array = holder[key]
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable and array.dtype.isnative):
        return False
    if flags.owndata:
        return True
    return type(array.base) is _ndarray and array.base.flags.owndata and _base_references(holder, key) == _ONE_VIEW


def as_result(holder: Any, key: Any, views: bool, renew: Renew | None) -> Any:
    kind = type(holder[key])
    if kind in _SCALARS:
        return holder[key]
    if kind is _ndarray or kind is np.memmap:
        is_kept = views or (kind is _ndarray and _is_new_array(holder, key))
        return holder[key] if is_kept else _copied(holder[key])
    is_new, value = sys.getrefcount(holder[key]) == _ONE_HOLDER, holder[key]
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return _sequence(value, is_new, views, renew)
    if isinstance(value, Tensor):
        return value.compute()
    if is_new and isinstance(value, dict):  # another container is an argument, or the function's state
        for name in list(value):
            value[name] = as_result(value, name, views, renew)
    elif is_new and isinstance(value, UserDict):
        value.data = as_result(vars(value), "data", views, renew)
    elif is_new and (items := items_of(value)):
        set_items(value, dict.fromkeys(items))
        set_items(value, {name: as_result(items, name, views, renew) for name in items})
    return renew(value, is_new) if renew else value


def _sequence(items: Any, is_new: bool, views: bool, renew: Renew | None) -> Any:
    kind, kept = type(items), _VIEWS if views else _SCALARS
    if (kind is list and not is_new) or kept.issuperset(map(type, items)):
        return items
    source = items if is_new else [*items]  # which adds a reference to each item
    parts = [as_result(source, at, views, renew) for at in range(len(items))]
    return kind(parts) if kind is list or kind is tuple else kind._make(parts)
