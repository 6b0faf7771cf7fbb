"""The containers around a call's arrays: taking arguments apart, and putting results together again."""

import copy
import enum
import gc
import operator
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from restride._support.cache import value_key
from restride._support.symbolic import is_symbolic
from restride.frontend.variation import KINDS, Variation
from restride.frontend.watching import purity

Build: TypeAlias = Callable[[Sequence[Any], "Arguments"], Any]
"""Makes a value from a program's results and the arguments of the call."""

_DICTS = (dict, OrderedDict, defaultdict)
_BY_VALUE = (float, complex, bytes, slice, range, set, frozenset, np.generic, np.dtype)
_CONSTANTS = (*_BY_VALUE[:5], frozenset, np.generic, np.dtype, np.ufunc, enum.Enum, type, types.ModuleType)
_MOST_SEARCHED = 20_000


class OpaqueResultError(Exception):
    """A function made an object that cannot be made again without running it."""


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a list, a dict, a dataclass or a namespace, by position, key or name; None for anything else."""
    kind = type(value)
    if kind is list:
        return dict(enumerate(value))
    if kind in _DICTS:
        return dict(value)
    if kind is types.SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        if kind.__module__.startswith("restride") or isinstance(value, dict):
            return None
        names = (*getattr(kind, "__dataclass_fields__", ()), *getattr(value, "__dict__", ()))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def set_items(container: Any, items: dict[Any, Any]) -> None:
    if type(container) is list:
        container[:] = items.values()
    elif isinstance(container, dict):
        container.clear()
        container.update(items)
    else:
        for name in getattr(container, "__dict__", {}).keys() - items.keys():
            object.__delattr__(container, name)
        for name, item in items.items():
            object.__setattr__(container, name, item)


def _is_tuple(value: Any) -> bool:
    return type(value) is tuple or (issubclass(type(value), tuple) and _is_record(type(value)))


def _is_record(kind: type) -> bool:
    return hasattr(kind, "_make") or hasattr(kind, "n_sequence_fields")


def _as_tuple(kind: Any, items: list[Any]) -> Any:
    return getattr(kind, "_make", kind)(items)


class Arguments:
    """A call's arguments. Those with equal `key` have `arrays` and mutable `containers` in the same places.

    `key_of` describes an array that is to be traced, and gives None for anything else. Such `objects` are in the key
    by value where they have one, and otherwise by identity.
    """

    __slots__ = ("_key_of", "_places", "args", "arrays", "containers", "has_integers", "key", "kwargs", "objects")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], key_of: Callable[[Any], object]) -> None:
        self.args, self.kwargs, self._key_of = args, kwargs, key_of
        self.has_integers = False
        self.arrays: list[Any] = []
        self.containers: list[Any] = []
        self.objects: list[object] = []
        self._places: dict[int, tuple[bool, int]] = {}
        self.key: object = (*map(self._walk, args), *kwargs, *map(self._walk, kwargs.values()), len(args))

    def _walk(self, value: Any) -> object:
        kind = type(value)
        if kind is int:
            self.has_integers = True
            return value
        if kind is str or value is None:
            return value
        if kind is bool or kind is float:
            return kind, repr(value)
        place = self._places.get(id(value))
        if place is not None:
            return place
        key = None if kind is tuple else self._key_of(value)
        if key is not None:
            self._places[id(value)] = True, len(self.arrays)
            self.arrays.append(value)
            return key
        if _is_tuple(value):
            return (kind, *map(self._walk, value))
        items = items_of(value)
        if items is not None:
            self._places[id(value)] = False, len(self.containers)
            self.containers.append(value)
            return (kind, kind is list or value_key(tuple(items)), *map(self._walk, items.values()))
        self.objects.append(value)
        self.has_integers |= kind in KINDS
        package = purity.package_of(kind.__module__)
        if isinstance(value, _BY_VALUE) or (
            isinstance(value, Hashable) and (purity.is_standard(package) or package == "torch")
        ):
            return value_key(value)
        return kind, id(value)

    def is_flat(self, is_array: Callable[[object], bool]) -> bool:
        """Whether they are positional, and are distinct arrays of one kind beside values that cannot change."""
        if self.kwargs or self.containers or not {set, tuple}.isdisjoint(map(type, self.args)):
            return False
        return bool(self.arrays) and [*map(id, filter(is_array, self.args))] == [*map(id, self.arrays)]

    def place_of(self, value: object) -> tuple[bool, int] | None:
        """Whether a value is one of the arrays, or else one of the containers, and its position among those."""
        return self._places.get(id(value))

    def substituted(self, stand_ins: Sequence[Any], variation: Variation | None = None) -> "Arguments":
        """The same arguments, with stand-ins for the arrays, and copies of the containers."""
        other = copy.copy(self)
        other.arrays, other.containers = list(stand_ins), [*map(copy.copy, self.containers)]

        scalars, filled = iter(variation.scalars if variation else ()), set()

        def moved(value: Any) -> Any:
            """Visits the arguments in the order in which the key was made."""
            if variation and type(value) in KINDS:
                return next(scalars)
            place = self._places.get(id(value))
            if place is None:
                return _as_tuple(type(value), [*map(moved, value)]) if _is_tuple(value) else value
            if not place[0] and place not in filled:
                filled.add(place)
                set_items(
                    other.containers[place[1]], {key: moved(item) for key, item in (items_of(value) or {}).items()}
                )
            return (other.arrays if place[0] else other.containers)[place[1]]

        other.args, other.kwargs = moved(self.args), {name: moved(value) for name, value in self.kwargs.items()}
        other._places = {
            id((other.arrays if place[0] else other.containers)[place[1]]): place for place in self._places.values()
        }
        return other


class Classifier(Protocol):
    def is_array(self, value: object) -> bool: ...
    def is_stand_in(self, value: object) -> bool: ...


class Outcome:
    """Turns what a traced call left behind into `Build`s. `leaves` collects the arrays that those need.

    `given` are the arguments as the function saw them, and `existing` the objects that were there before the call.
    """

    def __init__(self, given: Arguments, existing: Container[object], tracer: Classifier) -> None:
        self.leaves: list[Any] = []
        self.numbers: list[Any] = []
        """The symbolic numbers that those need. Their values follow a program's results, from the last backward."""
        self._given, self._existing, self._tracer = given, existing, tracer
        self._before = [items_of(container) or {} for container in given.containers]
        self._made: set[int] = set()
        self._repairs = False

    def changes_to_arguments(self) -> list[Build]:
        """For each container that the function changed, what makes the same change to the caller's."""

        def change(position: int, items: Build) -> Build:
            return lambda results, arguments: set_items(arguments.containers[position], items(results, arguments))

        found = []
        for position, (container, before) in enumerate(zip(self._given.containers, self._before)):
            now = items_of(container) or {}
            if list(now) != list(before) or not all(map(operator.is_, now.values(), before.values())):
                found.append(change(position, self._items(now, stored=True)))
        return found

    def repaired(self, value: Any) -> Build:
        """A value that the function stored, for this call alone: only what holds stand-ins is made again."""
        self._repairs = True
        return self.build(value, stored=True)

    def build(self, value: Any, *, stored: bool = False) -> Build:
        """An argument that is `stored` somewhere stays itself. One that is returned is a result like any other."""
        if self._repairs and not self.holds_stand_ins(value):
            return lambda _, __: value
        if is_symbolic(value):
            self.numbers.append(value)
            from_end = -len(self.numbers)
            return lambda results, _: results[from_end]
        place = self._given.place_of(value)
        if place is not None and (stored or not place[0]):
            is_array, position = place
            return lambda _, arguments: (arguments.arrays if is_array else arguments.containers)[position]
        if self._tracer.is_array(value) and not (stored and value in self._existing):
            self.leaves.append(value)
            index = len(self.leaves) - 1
            return lambda results, _: results[index]
        if _is_tuple(value):
            kind, parts = type(value), [self.build(item, stored=stored) for item in value]
            return lambda results, arguments: _as_tuple(kind, [part(results, arguments) for part in parts])
        if purity.is_inert(value) or isinstance(value, _CONSTANTS) or value in self._existing or _is_named(value):
            return lambda _, __: value
        return self._new_object(value, stored)

    def _items(self, items: dict[Any, Any], stored: bool) -> Build:
        parts = {key: self.build(item, stored=stored) for key, item in items.items()}
        return lambda results, arguments: {key: part(results, arguments) for key, part in parts.items()}

    def _new_object(self, value: Any, stored: bool) -> Build:
        kind, items = type(value), items_of(value)
        is_plain = not any(map(purity.is_compiled, kind.__mro__[:-1])) and kind.__dictoffset__
        if items is None and isinstance(value, dict) and not purity.is_compiled(kind) and id(value) not in self._made:
            return self._new_mapping(value, stored)
        if items is None and is_plain and not any(vars(base).get("__slots__") for base in kind.__mro__):
            items = vars(value)
        if items is None or id(value) in self._made:
            if _is_value(value) and not self.holds_stand_ins(value):
                return lambda _, __: value
            raise OpaqueResultError(kind.__name__)
        self._made.add(id(value))
        made, factory = self._items(items, stored), getattr(value, "default_factory", None)

        def new(results: Sequence[Any], arguments: Arguments) -> Any:
            result = _blank(kind, factory)
            set_items(result, made(results, arguments))
            return result

        return new

    def _new_mapping(self, value: dict[Any, Any], stored: bool) -> Build:
        """A dict of a class of its own, which is filled past that class's methods."""
        kind, base = type(value), OrderedDict if isinstance(value, OrderedDict) else dict
        self._made.add(id(value))
        items = self._items(dict(base.items(value)), stored)
        same = {id(item): key for key, item in base.items(value)}
        mirrored = {name: same[id(item)] for name, item in vars(value).items() if id(item) in same}
        others = self._items({name: item for name, item in vars(value).items() if name not in mirrored}, stored)

        def new(results: Sequence[Any], arguments: Arguments) -> Any:
            result, made = base.__new__(kind), items(results, arguments)
            for key, item in made.items():
                base.__setitem__(result, key, item)
            vars(result).update({name: made[key] for name, key in mirrored.items()}, **others(results, arguments))
            return result

        return new

    def holds_stand_ins(self, value: object) -> bool:
        """Whether a new object leads to something that means nothing once the trace is over."""
        seen: set[int] = set()
        pending = [value]
        while pending and len(seen) < _MOST_SEARCHED:
            item = pending.pop()
            if id(item) in seen or item in self._existing or issubclass(type(item), type | types.ModuleType):
                continue
            seen.add(id(item))
            if self._tracer.is_stand_in(item) or self._given.place_of(item):
                return True
            is_function = type(item) is types.FunctionType
            pending += [item.__closure__, item.__defaults__] if is_function else gc.get_referents(item)  # type: ignore[attr-defined]
        return bool(pending)


def _blank(kind: type, factory: Any) -> Any:
    if kind is defaultdict:
        return defaultdict(factory)
    return kind() if kind in (list, *_DICTS, types.SimpleNamespace) else object.__new__(kind)


def _is_value(value: object) -> bool:
    """Whether an object is hashed by its contents, which then cannot change, as a date's cannot."""
    return isinstance(value, Hashable) and type(value).__hash__ is not object.__hash__


def _is_named(value: Any) -> bool:
    """Whether a value is a function of some module, and not one that the call defined."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return callable(value) and getattr(module, str(getattr(value, "__name__", "")), None) is value
