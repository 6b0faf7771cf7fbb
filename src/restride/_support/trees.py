"""Nested tuples, lists and dicts."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with `function` of each leaf in its place."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind({key: map_leaves(function, item) for key, item in tree.items()})
    if isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind._make([map_leaves(function, item) for item in tree])
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def in_order_of(result: Any, given: Any, name: str) -> Any:
    """`given`, with the items of each dict listed in the order of the dict at the same place in `result`."""
    if isinstance(result, dict) and isinstance(given, dict):
        if any(key not in result for key in given):
            raise ValueError(f"{name} has the keys {list(given)}, and the result has the keys {list(result)}")
        return [in_order_of(item, given[key], name) for key, item in result.items() if key in given]
    if isinstance(result, tuple | list) and isinstance(given, tuple | list) and len(result) == len(given):
        return [in_order_of(item, other, name) for item, other in zip(result, given)]
    return given
