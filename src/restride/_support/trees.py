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
