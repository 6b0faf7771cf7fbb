"""The lists, dicts and dataclasses in which arrays come and go."""

from __future__ import annotations

import collections
import copy
import types
from collections.abc import Callable, Iterable
from typing import Any

from restride.frontend.capture.sites import ATOMS

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def is_tuple(value: Any) -> bool:
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(type(value), "_make"))


def is_container(kind: type) -> bool:
    if kind in (list, tuple, *_DICTS, types.SimpleNamespace) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return True
    return (
        hasattr(kind, "__dataclass_fields__")
        and not kind.__module__.startswith("restride")
        and not issubclass(kind, dict)
    )


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a container, by position, key or name; None for anything else."""
    kind = type(value)
    if not is_container(kind):
        return None
    if isinstance(value, list | tuple | dict):
        return dict(value if isinstance(value, dict) else enumerate(value))
    names = (*getattr(kind, "__dataclass_fields__", ()), *getattr(value, "__dict__", ()))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def set_items(container: Any, items: dict[Any, Any]) -> None:
    if type(container) is list:
        container[:] = items.values()
    elif isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
        container.update(items)
    else:
        for name in getattr(container, "__dict__", {}).keys() - items.keys():
            object.__delattr__(container, name)
        for name, item in items.items():
            object.__setattr__(container, name, item)


def rebuilt(sequence: Any, items: Iterable[Any]) -> Any:
    return getattr(type(sequence), "_make", type(sequence))(items)


def leaves_in(values: Iterable[Any], seen: set[int] | None = None) -> list[Any]:
    """What is neither a container nor an atom, at any depth."""
    found, seen = [], set() if seen is None else seen
    for value in values:
        if type(value) in ATOMS or id(value) in seen:
            continue
        if not is_container(type(value)):
            found.append(value)
            continue
        seen.add(id(value))
        items = value if isinstance(value, list | tuple) else (items_of(value) or {}).values()
        if not ATOMS.issuperset(map(type, items)):
            found += leaves_in(items, seen)
    return found


class Substitution:
    """Arguments with other leaves. `copies` has each container that had to be copied for that, beside its original."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change = change
        self._made: dict[int, tuple[Any, Any]] = {}
        self.copies: list[tuple[Any, Any]] = []

    def __call__(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) in self._made:
            return self._made[id(value)][1]
        self._made[id(value)] = value, value
        items = items_of(value)
        if items is None:
            made = self._change(value)
        else:
            new = {key: self(item) for key, item in items.items()}
            if all(new[key] is item for key, item in items.items()):
                return value
            made = rebuilt(value, new.values()) if isinstance(value, tuple) else copy.copy(value)
            if not isinstance(value, tuple):
                set_items(made, new)
                self.copies.append((made, value))
        self._made[id(value)] = value, made
        return made
