"""Calls of compiled code that is no array library's. Python's own functions flush only where they could tell."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodWrapperType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from restride.frontend.capture import python
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import ATOMS, RUN, Ready
from restride.frontend.deferring.flushing import IS_UNSEEN, NUMPY_TYPES
from restride.frontend.deferring.loops import Loops, Watched
from restride.frontend.numpy.functions import Method

_CACHED = type(functools.cache(len))


class Builtins(Loops):
    def _stopped(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str | None = IS_UNSEEN
    ) -> Any:
        result = self.stop(function, args, kwargs, reason)
        return function if result is RUN else Ready([result])

    def _compiled(
        self, function: Any, package: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool
    ) -> Any:
        """A callable that is neither Python code nor an array library's."""
        kind, is_idle = type(function), not self.log.memories and not self.is_forced
        if kind is BuiltinFunctionType or kind is type:
            if function is isinstance and not is_idle and len(args) == 2 and type(args[1]) is not type:
                return self._is_instance
            if function in python.LOOKING_AT_NO_ITEM or (function is type and len(args) == 1):
                return function
            if function in python.OPERATORS and 0 < len(args) < 3 and not kwargs:
                result = self.operator(function, args, False)
                return function if result is RUN else Ready([result])
            if (handler := _BUILTINS.get(function)) and (found := handler(self, function, args, kwargs)) is not None:
                return found
        if function is dict and args and type(args[0]) is GeneratorType:
            return lambda items, /, **more: dict(self._read_keys(items), **more)
        if (
            args
            and type(args[0]) in (GeneratorType, map)
            and kind in (BuiltinFunctionType, type)
            and function in python.READING_EVERY_ITEM
        ):
            return lambda items, /, *rest, **options: function(self._read_items(items, rest, options), *rest, **options)
        if is_idle:
            return function
        owner = getattr(function, "__self__", None) if kind in (BuiltinFunctionType, MethodWrapperType) else None
        if type(owner) in python.CONTAINERS and type(owner) is not tuple:
            is_harmless = self._is_harmless_method(owner, function.__name__, args, kwargs, is_private)
        elif kind is _CACHED:
            is_harmless = not self.log.writes_outside and python.is_plain((args, kwargs), self._holds_nothing_late)
            if is_harmless and not self.is_explaining and not python.is_cache_hit(function, args, kwargs):
                return self._stopped(function, args, kwargs, None)
        elif issubclass(kind, type) and (
            (issubclass(function, BaseException) and package == "builtins") or _is_named_tuple(function)
        ):
            is_harmless = True
        elif kind in (MethodWrapperType, WrapperDescriptorType) and function.__name__ in (
            "__init__",
            "__getattribute__",
            "__setattr__",
        ):
            is_harmless = self._is_harmless_slot(function, args if owner is None else (owner, *args))
        else:
            is_pure = package in python.PURE_PACKAGES and not (
                kind in (BuiltinFunctionType, type) and function in python.ACTING_OUTSIDE
            )
            is_generator = type(owner).__module__ in ("random", "_random")
            is_harmless = function is object.__new__ or (
                is_pure
                and kind is not MethodDescriptorType
                and self._is_plain((None if is_generator else owner, args, kwargs))
            )
        if is_harmless:
            return function
        needs_values = (
            function in (int, float, complex, bool, round, min, max, range, operator.index) or package == "math"
        )
        is_container = (
            type(owner) in python.CONTAINERS
            or package in python.WATCHED_IN_STANDARD_LIBRARY
            or function is setattr
            or kind is WrapperDescriptorType
            or kind is MethodWrapperType
            or (issubclass(kind, type) and issubclass(function, dict | list | tuple))
        )
        return self._stopped(
            function,
            args,
            kwargs,
            None if is_container else "needs the values, which are not known yet" if needs_values else IS_UNSEEN,
        )

    def _is_instance(self, value: Any, kinds: Any, /) -> bool:
        """`isinstance`, with a metaclass's own check watched like any other code."""
        if type(kinds) in (tuple, UnionType):
            return any(self._is_instance(value, kind) for kind in getattr(kinds, "__args__", kinds))
        check = None if type(value) is kinds else python.own_instance_check(kinds)
        if check is None:
            return isinstance(value, kinds)
        self.test(answer := self.invoke(check, kinds, value))
        return bool(answer)

    def _is_harmless_slot(self, function: Any, args: tuple[Any, ...]) -> bool:
        if function.__objclass__ is not object:
            return False
        if function.__name__ == "__getattribute__":
            return len(args) == 2 and python._default_getter(*args) is None
        if function.__name__ == "__setattr__" and len(args) == 3 and python.lookup(type(args[0]), args[1]) is MISSING:
            self.publish(args[2])
            return True
        return function.__name__ == "__init__"

    def _is_harmless_method(
        self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool
    ) -> bool:
        has_keys = type(owner) not in python.SEQUENCES or name in ("insert", "pop", "__getitem__")
        if (name in python.READING_METHODS and type(owner) not in python.SEQUENCES) or name == "copy":
            return self._is_key(args[:1])
        if name in python.STORING_METHODS:
            is_harmless = not has_keys or self._is_key(args[:1])
        elif name in python.MERGING_METHODS:
            is_harmless = all(type(x) in (python.SEQUENCES if name == "extend" else (dict,)) for x in args)
        else:
            is_harmless = self._is_plain((owner, args, kwargs))
        if is_harmless and not is_private and name not in ("index", "count"):
            self.publish((args, kwargs))
        return is_harmless

    def _read_items(self, items: Any, *others: Any) -> Iterator[Any]:
        """For a function of Python's that looks at each item."""
        is_plain = self._is_plain(others)
        for item in self._watched_items(items):
            self.read(item) if is_plain else self.expose()
            yield item

    def _read_keys(self, pairs: Any) -> Iterator[Any]:
        for pair in self._watched_items(pairs):
            self.read(pair[:1] if type(pair) is tuple else pair)
            yield pair

    def _measured(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(args[0]) if args else tuple
        if kind in NUMPY_TYPES:
            result = self.numpy.call(Method("__len__"), args, kwargs) if self.log.has_selections else RUN
            return function if result is RUN else Ready([result])
        if kind in python.CONTAINERS or (issubclass(kind, tuple) and python.is_tuple_type(kind)):
            return function
        method = python.lookup(kind, "__len__")
        if type(method) is FunctionType and (self.log.memories or self.is_forced):
            return lambda value: len(range(self.invoke(method, value)))
        return None

    def _collected(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or (items := self.unpack(args[0])) is args[0]:
            return function
        return lambda _, /, *rest, **options: function(items, *rest, **options)

    def _mapping(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.has_holders and [*map(type, args)] == [zip] and self._gives_items_freely(args[0]):
            return lambda pairs, /, **more: dict(self._read_keys(pairs), **more)
        return function if all(type(x) in python.MAPPINGS for x in args) else None

    def _lazily(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It only asks its arguments for their iterators."""
        others = [x for x in args[function is map :] if type(x) not in ATOMS and type(x) not in (GeneratorType, map)]
        return function if all(map(self._gives_items_freely, others)) else None

    def _advanced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if 0 < len(args) < 3 and not kwargs:
            self._before_next(args[0])
        return function

    def _summed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or not (
            type(args[0]) in (list, tuple, GeneratorType, map) or (type(args[0]) is np.ndarray and args[0].ndim > 1)
        ):
            return None

        def total(items: Any, /, *rest: Any, **options: Any) -> Any:
            items = iter(self.unpack(items))
            first = next(items, MISSING)
            if first is MISSING:
                return sum((), *rest, **options)
            if self._is_at_work(first):
                return self.invoke(python.summed, Watched(first, items), *rest, **options)
            return sum(self._read_items(Watched(first, items), rest, options), *rest, **options)

        return None if type(args[0]) in (list, tuple) and ATOMS.issuperset(map(type, args[0])) else total

    def _reduced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) not in (2, 3) or kwargs or type(args[1]) not in (list, tuple) or not args[1]:
            return None
        combine, items, *start = args
        return Ready([self.invoke(python.reduced, combine, items[not start :], (start or items)[0])])

    def _attribute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) not in (2, 2 + (function is getattr)) or type(args[1]) is not str or kwargs:
            return None
        if function is hasattr and type(args[0]) in NUMPY_TYPES:
            return function
        try:
            result = self.get_attribute(*args[:2])
        except AttributeError:
            if function is getattr and len(args) == 2:
                raise
            return Ready([function is getattr and args[2]])
        return function if result is RUN else Ready([function is hasattr or result])

    def _item(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 2 + (function is operator.setitem):
            return None
        result = self.get_item(*args) if function is operator.getitem else self.set_item(*args, is_private=False)  # type: ignore[misc]
        return function if result is RUN else Ready([result])


def _is_named_tuple(kind: type) -> bool:
    return (
        issubclass(kind, tuple)
        and "_fields" in vars(next(base for base in kind.__mro__ if "__new__" in vars(base)))
        and python.lookup(kind, "__init__") is object.__init__
    )


_BUILTINS: dict[Any, Any] = {
    len: Builtins._measured,
    list: Builtins._collected,
    tuple: Builtins._collected,
    dict: Builtins._mapping,
    **dict.fromkeys(python.MAKING_ITERATORS, Builtins._lazily),
    next: Builtins._advanced,
    sum: Builtins._summed,
    functools.reduce: Builtins._reduced,
    getattr: Builtins._attribute,
    hasattr: Builtins._attribute,
    operator.getitem: Builtins._item,
    operator.setitem: Builtins._item,
}
