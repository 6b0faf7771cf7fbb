"""Calls into the code of xarray and `numpy.ma`, and those that it makes."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections import defaultdict
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from restride._support.importing import imported
from restride.frontend.capture import libraries, python, twins
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.sites import ATOMS, RUN, Ready
from restride.frontend.deferring.builtins import Builtins
from restride.frontend.deferring.contents import CHUNKED, WORK
from restride.frontend.numpy.accelerators import accelerated

_COMPUTING = frozenset(
    f"{kind}.{name}" for kind in ("DataArray", "Dataset") for name in ("compute", "persist", "to_zarr", "to_netcdf")
)
_COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>"})
_OF_MAPPINGS = frozenset({"keys", "values", "items", "update"})
_TAKING_ITEMS = frozenset(map(id, (any, all, tuple, list)))


class LibraryCalls(Builtins):
    def _library_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__name__ in _COMPREHENSIONS and twins.twin_of(function).code is not None:
            return self._watched(function, args, kwargs)  # it has met work before, and to judge it costs as much
        found = WORK if function.__name__ in libraries.MAKERS else self._judged(function, args, kwargs)
        if not found:
            return function
        is_watched = libraries.is_self_contained(function.__globals__.get("__name__"), function.__name__)
        if is_watched and not found & CHUNKED and (found & WORK or self.log.memories):
            return self._watched(function, args, kwargs)
        self.expose()
        if found & CHUNKED and function.__qualname__ in _COMPUTING and args and libraries.may_be_chunked():
            return functools.partial(imported("restride.frontend.chunked").on_fused_copy, function, self.is_forced)
        return function

    def call_from_library(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner = function.__func__ if type(function) is MethodType else function
        if type(inner) is FunctionType and inner in libraries.FILTERING:
            self.note_filters()
            return function
        if type(inner) is not FunctionType or not libraries.has_holders(inner.__module__) or self.log.finalized_later:
            found = self._understood(function, args, kwargs)
            return self.call(function, args, kwargs, True) if found is None else found
        self._hooks += 1
        if inner is function:
            return self._library_function(function, args, kwargs)
        found = self._library_function(inner, (function.__self__, *args), kwargs)
        return function if found is inner else found if type(found) is Ready else MethodType(found, function.__self__)

    def _understood(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to call for something that would need a flush in other code, or None."""
        if isinstance(function, type) and libraries.has_holders(function.__module__):
            make: Any = function
            is_usual = make.__new__ is object.__new__ and type(make.__init__) is FunctionType
            return function if is_usual and not self._judged(make.__init__, (None, *args), kwargs) else None
        if function is np.errstate or function is warnings.catch_warnings:
            return function if ATOMS.issuperset(map(type, (*args, *kwargs.values()))) else None
        if kwargs or (not args and type(function) is not BuiltinFunctionType):
            return None
        owner = function.__self__ if type(function) is BuiltinFunctionType else None
        if type(owner) in (dict, defaultdict) and function.__name__ in _OF_MAPPINGS:
            return function if all(map(self._gives_only_keys, args)) else None
        if len(args) == 1 and type(args[0]) is GeneratorType:
            if type(owner) is set or owner is dict:
                return lambda items: function(self._read_items(items, owner))
            is_plain = id(function) in _TAKING_ITEMS and not twins.is_rewritten(args[0].gi_code)
            return function if is_plain and self._may_advance(args[0]) else None
        if function is getattr and len(args) > 1 and IS_HOLDER[type(args[0])] and type(args[1]) is str:
            return function if self._is_described(args[0], args[1]) else None
        if function is itertools.starmap:
            return self.call(python.starmapped, args, kwargs)
        if function is object.__setattr__ and len(args) == 3 and IS_HOLDER[type(args[0])]:
            return function if self._store(*args) is RUN else Ready([None])
        if function is copy.deepcopy and type(args[0]) is np.ndarray and all(memo is None for memo in args[1:]):
            return Ready([self.invoke(args[0].__deepcopy__, {})])
        return None

    def _accelerated(self, function: Any, package: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to call for a function that xarray prefers to NumPy's, or None. Numbagg's are objects."""
        is_object = package == "numbagg" and function.__name__ == "__call__"
        callee, values = (args[0], args[1:]) if is_object else (function, args)
        known = accelerated(callee, package, values, kwargs)
        result = RUN if known is None else self._noted(self.numpy.call_ruled(known, values, kwargs))
        return None if known is None else function if result is RUN else Ready([result])
