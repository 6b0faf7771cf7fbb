"""Places that a function read, each with the value that it held: the guards of a trace, and the way to undo one."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from types import CellType
from typing import Any

import numpy as np

from restride._support.cache import value_key
from restride._support.dtypes import Array

MISSING: Any = object()
_VALUES = (int, float, complex, str, bytes, np.generic)
_COPIED_UP_TO_BYTES = 1 << 14


class Variable:
    """A global, an attribute or a closure's cell. It reads as MISSING where it has no value."""

    __slots__ = ("read", "value", "write")

    def __init__(self, read: Callable[[], object], write: Callable[[Any], object]) -> None:
        self.read, self.write, self.value = read, write, read()

    def holds(self) -> bool:
        return _same(self.read(), self.value)

    def restore(self) -> None:
        self.write(self.value)


def entry(namespace: dict[str, Any], name: str) -> Variable:
    def write(value: object) -> object:
        return namespace.pop(name, None) if value is MISSING else namespace.update({name: value})

    return Variable(functools.partial(namespace.get, name, MISSING), write)


def attribute(owner: object, name: str, read: Callable[[], object] | None = None) -> Variable:
    """An attribute that is not in an ordinary dict: a slot, or one of a class, a cell or a thread's local data."""
    base = type if isinstance(owner, type) else object if hasattr(type(owner), "__slots__") else type(owner)

    def write(value: object) -> None:
        if value is MISSING:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)

    return Variable(read or functools.partial(getattr, owner, name, MISSING), write)


def cell(holder: CellType) -> Variable:
    return attribute(holder, "cell_contents", functools.partial(_cell_contents, holder))


def context_variable(variable: ContextVar[object]) -> Variable:
    """Once it is set, only the token of that call could unset it."""
    return Variable(functools.partial(variable.get, MISSING), lambda value: value is MISSING or variable.set(value))


def _cell_contents(holder: CellType) -> object:
    try:
        return holder.cell_contents
    except ValueError:
        return MISSING


class Contents:
    """The items of a list, deque, set or dict. A dict's keys and values take turns."""

    __slots__ = ("container", "value")

    def __init__(self, container: list[Any] | deque[Any] | set[Any] | dict[Any, Any] | bytearray) -> None:
        self.container = container
        self.value = self.read()

    def read(self) -> list[Any]:
        if isinstance(self.container, dict):
            return [*itertools.chain.from_iterable(self.container.items())]
        return list(self.container)

    def write(self, items: list[Any]) -> None:
        container = self.container
        container.clear()
        if isinstance(container, dict):
            for key, item in zip(items[::2], items[1::2]):
                container[key] = item
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    def holds(self) -> bool:
        now, then = self.read(), self.value
        return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_same, now, then)))

    def restore(self) -> None:
        self.write(self.value)


class Elements:
    """The elements of a NumPy array."""

    __slots__ = ("_bytes", "_layout", "_objects", "array")

    def __init__(self, array: Array) -> None:
        self.array, self._layout = array, (array.shape, array.dtype)
        self._objects = array.copy() if array.dtype.hasobject else None  # keeps their addresses from being used again
        self._bytes = array.tobytes()

    def holds(self) -> bool:
        array = self.array
        if (array.shape, array.dtype) != self._layout:
            return False
        if len(self._bytes) > _COPIED_UP_TO_BYTES and array.flags.c_contiguous and array.dtype.kind in "biufc":
            return self._bytes.startswith(array.data)
        return array.tobytes() == self._bytes

    def restore(self) -> None:
        shape, dtype = self._layout
        with suppress(ValueError):  # a read-only array was changed through another one, which is restored too
            self.array[...] = np.ndarray(shape, dtype, self._bytes) if self._objects is None else self._objects


class State:
    """Every place that a trace depends on. `probes` give values that must stay, but that nothing can put back."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.stores: list[Variable] = []
        """Places that had no value, and that the function may have given one. They need no guard."""
        self.namespaces: list[tuple[dict[str, Any], set[str]]] = []
        """Dicts to which the function may add names that no line spells, each with the names that it had."""
        self.containers: list[Contents] = []
        self.arrays: list[Elements] = []
        self.probes: dict[Callable[[], object], object] = {}

    def probe(self, read: Callable[[], object]) -> None:
        self.probes[read] = read()

    def changed(self) -> list[Variable | Contents | Elements]:
        places: list[Variable | Contents | Elements] = [*self.variables, *self.stores, *self.containers, *self.arrays]
        for namespace, names in self.namespaces:
            for name in namespace.keys() - names:
                places.append(added := entry(namespace, name))
                added.value = MISSING
        return [place for place in places if not place.holds()]

    def roll_back(self) -> None:
        for place in self.changed():
            place.restore()

    def guard(self) -> Callable[[], bool]:
        """A function that tells whether every place still holds. Variables are compared with no Python call each."""
        found: Mapping[Callable[[], object], object] = {v.read: v.value for v in self.variables} | self.probes
        builtin = [each for each in self.containers if type(each) is Contents and type(each.container) in (dict, list)]
        readers, values = tuple(found), tuple(found.values())
        others = (
            *([_all_hold(builtin)] if builtin else []),
            *[items.holds for items in set(self.containers).difference(builtin)],
            *[elements.holds for elements in self.arrays],
        )
        is_, call = operator.is_, operator.call

        def holds() -> bool:
            same = all(map(is_, map(call, readers), values)) or all(map(_same, map(call, readers), values))
            return same and (not others or all(map(call, others)))

        return holds


def _all_hold(containers: list[Contents]) -> Callable[[], bool]:
    """Dicts and lists, in one pass. A library's registry has dozens."""
    views: list[Any] = []
    items: list[object] = []
    for each in containers:
        views += (each.container, each.container.values()) if type(each.container) is dict else [each.container]
        items += each.value[::2] + each.value[1::2] if type(each.container) is dict else each.value
    lengths = [len(each.value) // (2 if type(each.container) is dict else 1) for each in containers]
    sized, chained = [each.container for each in containers], itertools.chain.from_iterable

    def holds() -> bool:
        if [*map(len, sized)] != lengths:
            return False
        return all(map(operator.is_, chained(views), items)) or all(map(Contents.holds, containers))

    return holds


def _same(a: object, b: object) -> bool:
    if a is b:
        return True
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and isinstance(a, _VALUES) and value_key(a) == value_key(b)
