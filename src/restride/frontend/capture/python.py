"""What Python's own objects and functions can do. Whatever is not known here to be harmless may run anybody's code."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import itertools
import math
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from restride._support.cache import BoundedCache
from restride.frontend.capture.sites import ATOMS

MISSING: Any = object()
DEEPEST = 32
"""How far containers are looked into. One may hold itself."""

SEQUENCES = frozenset({list, tuple, collections.deque})
MAPPINGS = frozenset({dict, collections.OrderedDict, types.MappingProxyType})
CONTAINERS = SEQUENCES | MAPPINGS | {set, frozenset}

_SAMPLES: tuple[Any, ...] = [], (), "", "é", b"", range(0), range(2**64), set(), collections.deque()
_DICTS: tuple[Any, ...] = {}, collections.OrderedDict()
_VIEWS = [view for each in _DICTS for view in (each.keys(), each.values(), each.items())]
ITERATED_FREELY = frozenset(
    {*CONTAINERS, str, bytes, range, *map(type, _VIEWS), *map(type, map(iter, (*_SAMPLES, *_VIEWS))), itertools.count}
    | {*map(type, map(reversed, ([], *_VIEWS))), itertools.repeat, itertools.product, itertools.combinations}
)
"""Taking their items runs no code and reads no array."""

_COUNTED = frozenset(
    map(type, [*map(iter, (range(0), (), {0: 0}.values(), {0: 0}.items())), iter([0]), iter({0: 0}), reversed([0])])
)
_WRAPPING_ITERATORS = frozenset({zip, enumerate, itertools.islice, itertools.zip_longest, itertools.pairwise})
_BY_POSITION = frozenset({reversed, type(iter(type("Sequence", (), {"__getitem__": print})()))})

LOOKING_AT_NO_ITEM = frozenset(
    {
        isinstance,
        issubclass,
        id,
        callable,
        slice,
        super,
        functools.partial,
        object,
        locals,
        globals,
        vars,
        sys._getframe,
    }
)
READING_EVERY_ITEM = frozenset({any, all, min, max, sorted, set, frozenset, math.prod, math.fsum})
MAKING_ITERATORS = frozenset({iter, map, reversed, *_WRAPPING_ITERATORS, itertools.chain})

PURE_PACKAGES = frozenset(
    {"builtins", "math", "cmath", "_operator", "itertools", "_functools", "_random", "random", "_bisect", "re", "_sre"}
    | {"collections", "_collections", "_struct", "_abc"}
)
"""Given only plain data, their functions and methods change nothing that an array's reader could wait for."""
ACTING_OUTSIDE = frozenset({print, input, open, exec, eval, breakpoint, __import__, memoryview, setattr, delattr})

WATCHED_IN_STANDARD_LIBRARY = frozenset(
    {"functools", "copy", "dataclasses", "collections", "contextlib", "typing", "enum", "abc", "_collections_abc"}
)
"""Its other packages have nothing to do with array work."""

NEVER_BREAKING = (
    PURE_PACKAGES
    | WATCHED_IN_STANDARD_LIBRARY
    | {
        "numpy",
        "restride",
        "warnings",
        "_warnings",
        "_thread",
        "threading",
        "inspect",
        "_contextvars",
        "types",
        "weakref",
        "_weakref",
        "sys",
        "importlib",
        "numbers",
        "datetime",
        "decimal",
    }
)
"""A call into these that is given no array may end a segment, but is not worth the user's notice."""

READING_METHODS = frozenset({"get", "keys", "values", "items", "copy", "__getitem__", "__contains__", "__len__"})
STORING_METHODS = frozenset(
    {"append", "appendleft", "insert", "pop", "popleft", "popitem", "reverse", "clear", "setdefault"}
)
MERGING_METHODS = frozenset({"extend", "update"})

_HARMLESS_DESCRIPTORS = frozenset(
    {types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType}
    | {types.ClassMethodDescriptorType, classmethod, staticmethod, type(vars(collections.namedtuple("Pair", "a"))["a"])}
    | {type(functools.cache(len))}
)
_TRANSPARENT_PACKAGES = frozenset(
    {"builtins", "numpy", "types", "collections", "functools", "_thread", "_random", "re", "torch"}
)
_HOLDING_NOTHING = (type, types.ModuleType, enum.Enum, re.Pattern)
_ENUM_NAME, _ENUM_VALUE = vars(enum.Enum)["name"], vars(enum.Enum)["value"]
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_namespaces: BoundedCache[tuple[Any, ...]] = BoundedCache(2048)
_caches: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""For a function of `lru_cache`: its table, and what stands before the keywords in a key."""


def lookup(kind: type, name: str) -> Any:
    """An attribute as it stands in a class, or `MISSING`."""
    for namespace in _namespaces.get(kind) or _namespaces.add(kind, tuple([vars(base) for base in kind.__mro__])):
        if name in namespace:
            return namespace[name]
    return MISSING


def package_of(value: Any) -> str:
    """That of a function, a method or a class."""
    module = getattr(value, "__module__", None)
    if module is None and type(value) in (types.BuiltinMethodType, types.MethodWrapperType):
        owner = value.__self__
        module = (owner if isinstance(owner, type) else type(owner)).__module__ if owner is not None else None
    elif module is None:
        module = getattr(value, "__objclass__", type(value)).__module__
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_tuple_type(kind: type) -> bool:
    """A named tuple too, or any other whose items are reached in the usual way."""
    return kind is tuple or (
        issubclass(kind, tuple)
        and type(lookup(kind, "__getitem__")) is not types.FunctionType
        and kind.__iter__ is tuple.__iter__
    )


def is_instance_of_python_class(value: Any) -> bool:
    """Such an object holds only what was stored in it, and a store leaves nothing unfinished."""
    return all(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in type(value).__mro__[:-1])


def has_finalizer(kind: type) -> bool:
    return type(lookup(kind, "__del__")) is types.FunctionType


def is_plain(value: Any, is_finished: Callable[[Any], bool], depth: int = 0) -> bool:
    """Whether it is data on which Python's own functions run no other code. `is_finished` judges any other leaf."""
    kind = type(value)
    if kind in ATOMS:
        return True
    if depth > DEEPEST:
        return False
    if kind in MAPPINGS:
        return is_plain([*value, *value.values()], is_finished, depth)
    if kind in CONTAINERS or is_tuple_type(kind):
        return ATOMS.issuperset(map(type, value)) or all(is_plain(item, is_finished, depth + 1) for item in value)
    if kind is slice:
        return is_plain((value.start, value.stop, value.step), is_finished, depth)
    return isinstance(value, _HOLDING_NOTHING) or is_finished(value)


def inner_iterables(iterator: Any) -> Iterator[Any] | None:
    """What one of Python's own iterators takes its items from, or None if that cannot be told."""
    if type(iterator) in (zip, enumerate):
        return iter(iterator.__reduce__()[1][: None if type(iterator) is zip else 1])
    if type(iterator) in _BY_POSITION:
        return iter(gc.get_referents(iterator))
    if type(iterator) is itertools.chain:  # it holds an iterator over its parts, and then the one at work
        source, *active = [part for part in gc.get_referents(iterator) if type(part) is not type] or [iter(())]
        return iter([*active, *sum(gc.get_referents(source), ())]) if type(source) is type(iter(())) else None
    if type(iterator) not in _WRAPPING_ITERATORS:
        return None
    parts = [item for part in gc.get_referents(iterator) for item in (part if type(part) is tuple else [part])]
    return (part for part in parts if lookup(type(part), "__next__") is not MISSING)


def items_left(iterator: Any) -> int | None:
    """None where asking could run code, or nobody knows."""
    if type(iterator) in (zip, enumerate):
        iterator = next(inner_iterables(iterator) or iter(()), None)
    return iterator.__length_hint__() if type(iterator) in _COUNTED else None


def attribute_getter(owner: Any, name: str) -> Any:
    """None where getting an attribute runs no code, and `MISSING` where it runs some that cannot be watched.

    Otherwise a property, a Python function of `owner` and `name`, or the bound `__get__` of a descriptor.
    """
    kind = type(owner)
    getter = lookup(kind, "__getattribute__")
    if type(getter) is types.FunctionType:
        return getter
    return _default_getter(owner, name) if package_of(getter) in _TRANSPARENT_PACKAGES else MISSING


def _default_getter(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is super:
        bases = owner.__self_class__.__mro__
        found = next(
            (vars(base)[name] for base in bases[bases.index(owner.__thisclass__) + 1 :] if name in vars(base)), None
        )
        return None if type(found) is not property and _is_harmless(found) else MISSING
    if issubclass(kind, type) and (found := lookup(owner, name)) is not MISSING:
        return None if type(found) in (property, types.GetSetDescriptorType) or _is_harmless(found) else MISSING
    found = lookup(kind, name)
    if type(found) is property:
        return found if type(found.fget) is types.FunctionType else MISSING
    if found is not MISSING and (_is_harmless(found) or found is _ENUM_NAME or found is _ENUM_VALUE):
        return None
    if type(lookup(type(found), "__get__")) is types.FunctionType and lookup(type(found), "__set__") is not MISSING:
        return found.__get__
    is_own = lookup(kind, "__dict__") is not MISSING and name in object.__getattribute__(owner, "__dict__")
    if found is not MISSING:
        return None if is_own and lookup(type(found), "__set__") is MISSING else MISSING
    if is_own or (kind is not types.ModuleType and (fallback := lookup(kind, "__getattr__")) is MISSING):
        return None
    return MISSING if kind is types.ModuleType or type(fallback) is not types.FunctionType else fallback


def _is_harmless(found: Any) -> bool:
    kind = type(found)
    if kind is types.GetSetDescriptorType:
        return found.__name__ in ("__dict__", "__class__") or package_of(found) in _TRANSPARENT_PACKAGES
    return kind in _HARMLESS_DESCRIPTORS or lookup(kind, "__get__") is MISSING


def stores_plainly(owner: Any, name: str) -> bool:
    """Whether setting an attribute does no more than that."""
    found = lookup(type(owner), name)
    is_slot = found is MISSING or type(found) is types.MemberDescriptorType or lookup(type(found), "__set__") is MISSING
    return is_slot and type(lookup(type(owner), "__setattr__")) is types.WrapperDescriptorType


def own_instance_check(kind: Any) -> Any:
    """The Python function with which a metaclass from outside the standard library answers `isinstance`, or None."""
    check = lookup(type(kind), "__instancecheck__")
    return check if type(check) is types.FunctionType and package_of(check) not in sys.stdlib_module_names else None


def is_cache_hit(cached: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a function of `lru_cache` surely has the result, and so runs no code. The arguments must be plain."""
    if cached not in _caches:
        parts = [part for part in reversed(gc.get_referents(cached)) if part is not vars(cached)]
        _caches[cached] = [next((part for part in parts if type(part) is kind), {}) for kind in (dict, object)]
    table, mark = _caches[cached]
    key = (*args, mark, *itertools.chain(*kwargs.items())) if kwargs else args
    try:
        return (key[0] if len(key) == 1 and type(key[0]) in (int, str) else key) in table
    except TypeError:
        return False


def property_setter(owner: Any, name: str) -> Any:
    """The function that setting an attribute calls, or None if it does anything else."""
    found, is_usual = lookup(type(owner), name), lookup(type(owner), "__setattr__") is object.__setattr__
    return found.fset if is_usual and type(found) is property and type(found.fset) is types.FunctionType else None


def has_other_threads() -> bool:
    """Beside this one and restride's own."""
    this = threading.current_thread()
    return any(thread is not this and not thread.name.startswith("restride") for thread in threading.enumerate())


OPERATORS = frozenset(
    {
        abs,
        divmod,
        *[function for name, function in vars(operator).items() if name.startswith("__") and callable(function)],
    }
    - {operator.getitem, operator.setitem, operator.delitem, operator.call, operator.index, operator.not_}
    - {operator.concat, operator.iconcat, operator.inv}
)


# These stand for functions of Python's that call other code, so that a capture can see those calls.


def summed(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def reduced(function: Any, items: Any, start: Any) -> Any:
    for item in items:
        start = function(start, item)
    return start


def starmapped(function: Any, items: Any) -> Iterator[Any]:
    for item in items:
        yield function(*item)


def constructed(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = object.__new__(kind)
    if kind.__init__(instance, *args, **kwargs) is not None:
        raise TypeError("__init__() should return None")
    return instance
