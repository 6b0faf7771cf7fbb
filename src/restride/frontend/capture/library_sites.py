"""The sites in the code of xarray and `numpy.ma`. What is known of that code lets them ask the capture less."""

from __future__ import annotations

import typing
from types import ModuleType
from typing import Any

from restride.frontend.capture import libraries, python, sites
from restride.frontend.capture.sites import RUN, active

_capture = active.get
_FREE_CALLS = frozenset(map(id, [*python.LOOKING_AT_NO_ITEM, typing.cast]))
_BUILT_IN = frozenset({*python.CONTAINERS, *sites.ATOMS, slice})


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


class Call(sites.Call):
    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        function, names = operands[0], self._names
        if id(function) in _FREE_CALLS:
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
