"""The sites in the code of xarray and `numpy.ma`. What is known of that code lets them ask the capture less."""

from __future__ import annotations

import typing
import warnings
from operator import length_hint
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from numpy import ndarray

from restride.frontend.capture import libraries, python, sites
from restride.frontend.capture.libraries import FILTERING
from restride.frontend.capture.python import LOOKING_AT_NO_ITEM
from restride.frontend.capture.sites import ATOMS, RUN, active

_capture = active.get
_BUILT_IN = frozenset({*python.CONTAINERS, *ATOMS, slice})
_FREE_METHODS = frozenset({(list, "append"), (dict, "items"), (dict, "keys"), (dict, "values"), (dict, "copy")})
_FREE_WITH_KEY = frozenset({(dict, "get"), (dict, "pop"), (dict, "setdefault")})
_TAKING_ITEMS = frozenset({zip, enumerate, tuple, list})
_TAKEN_FREELY = python.ITERATED_FREELY | ATOMS
_HASHED = frozenset({dict, set, frozenset})
_IS_KNOWN = libraries.ByType(
    lambda kind: kind in ATOMS or kind.__module__ == "numpy" or libraries.has_holders(kind.__module__)
)
_FEW_TURNS = 8


class GetAttribute(sites.GetAttribute):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._is_free = libraries.ByType(lambda kind: kind in _BUILT_IN or libraries.is_free_attribute(kind, name))

    def __getitem__(self, owner: Any) -> Any:
        if self._is_free[type(owner)] or (type(owner) is ModuleType and self._name in owner.__dict__):
            return owner
        return super().__getitem__(owner)


class SetAttribute(sites.SetAttribute):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        value, owner = operands
        is_done = _capture().set_own_attribute(owner, self._name, value) is not RUN
        return sites.ReadyAttribute() if is_done else owner, value


class SetItem(sites.SetItem):
    def __getitem__(self, operands: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        value, owner, key = operands
        return (key, owner, value) if _capture().set_item(owner, key, value, True) is RUN else (0, {}, None)


class SetCell(sites.SetCell):
    def __getitem__(self, operands: tuple[Any, Any]) -> Any:
        return operands[0]


class GetItem(sites.GetItem):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        owner, key = operands
        return (key, owner) if type(owner) in _BUILT_IN and type(key) in ATOMS else super().__getitem__(operands)


class Contains(sites.Contains):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        item, owner = operands
        return (owner, item) if type(item) in ATOMS and type(owner) in _HASHED else super().__getitem__(operands)


class Test(sites.Test):
    def __getitem__(self, value: Any) -> Any:
        return value if type(value) in _BUILT_IN else super().__getitem__(value)


class Iterate(sites.Iterate):
    def __getitem__(self, value: Any) -> Any:
        return value if type(value) in python.ITERATED_FREELY else super().__getitem__(value)


class Loop(sites.Loop):
    is_in_library = True

    def __getitem__(self, iterator: Any) -> bool:
        is_short = type(iterator) in python.ITERATED_FREELY and length_hint(iterator, _FEW_TURNS) < _FEW_TURNS
        return not is_short and _capture().turn(self, iterator)


class Enter(sites.Enter):
    def __getitem__(self, manager: Any) -> None:
        if type(manager) is warnings.catch_warnings or (type(manager) is FunctionType and manager in FILTERING):
            _capture().note_filters()
        else:
            super().__getitem__(manager)


class Call(sites.Call):
    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        function, names = operands[0], self._names
        if type(function) is FunctionType:
            if function is typing.cast:
                return function
            is_question = function.__qualname__ in libraries.QUESTIONS and libraries.has_holders(function.__module__)
            if is_question and all(map(_IS_KNOWN.__getitem__, map(type, operands[1:]))):
                return function
        elif type(function) is BuiltinFunctionType:
            method = type(function.__self__), function.__name__
            if (
                function in LOOKING_AT_NO_ITEM
                or method in _FREE_METHODS
                or (method in _FREE_WITH_KEY and len(operands) > 1 and type(operands[1]) in ATOMS)
                or (function is len and type(operands[-1]) in _BUILT_IN)
                or (function is hasattr and type(operands[1]) is ndarray)
            ):
                return function
        elif type(function) is type and (
            function in LOOKING_AT_NO_ITEM
            or (function in _TAKING_ITEMS and _TAKEN_FREELY.issuperset(map(type, operands[1:])))
        ):
            return function
        if not names:
            return _capture().call_from_library(function, operands[1:], {})
        keywords = dict(zip(names, operands[-len(names) :]))
        return _capture().call_from_library(function, operands[1 : -len(names)], keywords)


class CallUnpacked(sites.CallUnpacked):
    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, Any]:
        capture, (function, args, *kwargs) = _capture(), operands
        if kwargs and type(kwargs[0]) is not dict:
            return super().__getitem__(operands)
        args = args if type(args) is tuple else tuple(capture.unpack(args))
        return capture.call_from_library(function, args, kwargs[0] if kwargs else {}), args
