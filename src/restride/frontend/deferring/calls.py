"""Calls: an array library's function may become a line, and a Python function is watched as its caller is."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import (
    BuiltinFunctionType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
)
from typing import Any

import numpy as np

from restride._support.importing import imported
from restride.frontend.capture import callees, libraries, python, twins
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.sites import RUN, Ready
from restride.frontend.containers import leaves_in
from restride.frontend.deferring.builtins import Builtins
from restride.frontend.deferring.contents import CHUNKED, WORK
from restride.frontend.deferring.flushing import COMPILED, NUMPY_CALLABLES, NUMPY_TYPES, Flushing
from restride.frontend.deferring.instructions import QUIET_METHODS
from restride.frontend.log import pace
from restride.frontend.numpy.accelerators import accelerated
from restride.frontend.numpy.contractions import is_weighted_sum, weighted_sum
from restride.frontend.numpy.functions import Method, method_named
from restride.frontend.numpy.ruled import ruled
from restride.frontend.wrappers import Fused

_NUMPY_WRITTEN_ON_ARRAYS = (
    "numpy.polynomial",
    "numpy.testing",
    "numpy.matrixlib",
    "numpy.lib._index_tricks",
)
_OWN_HELPERS = (python.summed, python.reduced, python.starmapped, python.constructed)
_OF_MAPPINGS = frozenset({"keys", "values", "items", "update"})
_COMPUTING = frozenset(
    f"{kind}.{name}" for kind in ("DataArray", "Dataset") for name in ("compute", "persist", "to_zarr", "to_netcdf")
)
_TAKING_ITEMS = (any, all, tuple, list)


class Deferring(Builtins):
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool = False) -> Any:
        if self.log.mortals:
            self._bury_mortals()
        self._hooks += 1
        kind = type(function)
        if kind is FunctionType:
            return self._python_function(function, args, kwargs)
        if kind in NUMPY_CALLABLES or function is np.ndindex:
            result = self._noted(self.numpy.call(function, args, kwargs))
        elif kind is BuiltinFunctionType and type(function.__self__) in NUMPY_TYPES:
            result = self._noted(self.numpy.call(method_named(function.__name__), (function.__self__, *args), kwargs))
        elif kind is BuiltinFunctionType and issubclass(type(function.__self__), self._tensor):
            result = self._noted(self.torch.call(function, args, kwargs))
        elif issubclass(kind, Fused):
            return self._nested(function, args, kwargs)
        elif (found := callees.through(self, function, args, kwargs)) is not None:
            return found
        elif (package := python.package_of(function)) == "numpy" and not isinstance(function, np.vectorize):
            is_method = kind is MethodDescriptorType and function.__objclass__ is np.ndarray
            result = self._noted(self.numpy.call(Method(function.__name__) if is_method else function, args, kwargs))
        elif self._tensor and kind in COMPILED and _is_pytorchs(function, package):
            result = self._noted(self.torch.call(function, args, kwargs))
        elif package == "bottleneck":
            return self._accelerated(function, package, args, kwargs)
        else:
            return self._compiled(function, package, args, kwargs, is_private)
        return function if result is RUN else Ready([result])

    def call_from_library(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(function)
        inner = function.__func__ if kind is MethodType else function
        if type(inner) is FunctionType and libraries.has_holders(inner.__module__) and not self.log.mortals:
            self._hooks += 1
            if inner is function:
                return self._library_function(function, args, kwargs)
            found = self._library_function(inner, (function.__self__, *args), kwargs)
            return (
                function if found is inner else found if type(found) is Ready else MethodType(found, function.__self__)
            )
        if kind is BuiltinFunctionType and type(function.__self__) in (dict, defaultdict):
            if function.__name__ in _OF_MAPPINGS and all(map(self._gives_only_keys, args)) and not kwargs:
                return function
        elif kind is BuiltinFunctionType and type(function.__self__) is set and [*map(type, args)] == [GeneratorType]:
            return lambda items: function(self._read_items(items, function.__self__))
        elif kind is BuiltinFunctionType and function == dict.fromkeys and [*map(type, args)] == [GeneratorType]:
            return lambda items: function(self._read_items(items))
        elif function is itertools.starmap:
            return self.call(python.starmapped, args, kwargs)
        if len(args) == 1 and type(args[0]) is GeneratorType and any(function is other for other in _TAKING_ITEMS):
            if not twins.is_rewritten(args[0].gi_code) and self._may_advance(args[0]):
                return function
        if function is object.__setattr__ and len(args) == 3 and IS_HOLDER[type(args[0])]:
            return function if self._store(*args) is RUN else Ready([None])
        if issubclass(kind, type) and libraries.has_holders(function.__module__):
            is_usual = function.__new__ is object.__new__ and type(function.__init__) is FunctionType
            if is_usual and not self._judged(function.__init__, (None, *args), kwargs):
                return function
        elif function is copy.deepcopy and args[1:] in ((), (None,)) and type(args[0]) is np.ndarray and not kwargs:
            return Ready([self.invoke(args[0].__deepcopy__, {})])
        return self.call(function, args, kwargs, True)

    def _accelerated(self, function: Any, package: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = accelerated(function, package)
        if known is None or self._is_idle() and not self._has_large(args):
            return self._stopped(function, args, kwargs)
        result = self._noted(self.numpy.call_ruled(known, args, kwargs))
        return function if result is RUN else Ready([result])

    def _library_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = WORK if function.__name__ in libraries.MAKERS else self._judged(function, args, kwargs)
        if not found:
            return function
        is_watched = libraries.is_self_contained(function.__globals__["__name__"], function.__name__)
        if is_watched and not found & CHUNKED and (found & WORK or self.log.memories):
            return self._watched(function, args, kwargs)
        self.expose()
        if found & CHUNKED and function.__qualname__ in _COMPUTING and args:
            return functools.partial(imported("restride.frontend.chunked").on_fused_copy, function, self.is_forced)
        return function

    def _nested(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another fused callable is part of this call, unless it has options that this call lacks."""
        inner, options = function._restride_target, function._restride_calls.options
        if (
            "out" in kwargs
            or not options.views
            or options.semantics == "numpy"
            or (options.strict and not self._is_strict)
        ):
            return self._stopped(function, args, kwargs, None)
        return self.call(inner, args, kwargs)

    def _python_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = twins.twin_of(function)
        if twin.is_useful and twin.code is not None:
            return twin.of(function)
        package = twin.package
        if twin.is_library:
            return self._library_function(function, args, kwargs)
        if package == "numbagg" and function.__name__ == "__call__":
            inner = self._accelerated(args[0], package, args[1:], kwargs)
            return inner if type(inner) is Ready else function
        if package == "opt_einsum" and function.__name__ == "contract" and not kwargs and is_weighted_sum(args):
            result = self._noted(self.numpy.call_ruled(ruled(function, weighted_sum), args, kwargs))
            return function if result is RUN else Ready([result])
        if package == "numpy" and not function.__module__.startswith(_NUMPY_WRITTEN_ON_ARRAYS):
            result = RUN if function in QUIET_METHODS else self._noted(self.numpy.call(function, args, kwargs))
            return function if result is RUN else Ready([result])
        if package == "restride" and function not in _OWN_HELPERS:
            if not hasattr(function, "tables_among"):
                return self._stopped(function, args, kwargs, None)
            if any(issubclass(type(leaf), self._tensor) for leaf in leaves_in(args[:1])):
                result = self._noted(self.torch.call_ours(function, args, kwargs))
            else:
                result = self._noted(self.numpy.call_ours(function, args, kwargs, function.tables_among(args, kwargs)))
            return function if result is RUN else Ready([result])
        if package == "torch" and self._tensor and self.torch.is_unwatched(function):
            if function.__code__.co_qualname.startswith("DisableContext."):  # it only hides its function from Dynamo
                return self.call(function._torchdynamo_orig_callable, args, kwargs)
            return self._stopped(function, args, kwargs)
        if self.has_holders and libraries.is_self_contained(package) and not self._judged(function, args, kwargs):
            return function
        if self.has_holders and package in ("pandas", "dask"):
            return self._stopped(function, args, kwargs)
        is_standard, is_busy = package in sys.stdlib_module_names, self.is_forced or bool(self.log.memories)
        if is_standard and package not in python.WATCHED_IN_STANDARD_LIBRARY:
            is_harmless = package == "random" and (not is_busy or self._is_plain((args[1:], kwargs)))
            return function if is_harmless else self._stopped(function, args, kwargs)
        if (
            not is_busy
            and (is_standard or not twin.is_worth_a_look())
            and not self._has_large((*args, *kwargs.values()))
        ):
            return function
        return self._watched(function, args, kwargs)

    def _watched(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = twins.twin_of(function)
        if not twin.is_made and (
            self.is_forced or self.account.has_funds or (self.log.flat and self.account.has_credit)
        ):
            start = pace.clock()
            twin.make()
            self.account.invest(pace.clock() - start)
        if not twin.is_made:
            twins.keep_watching_callers()
            self.account.is_cut_short |= bool(self.log.flat)
        if twin.code is None:
            result = Flushing.stop(self, function, args, kwargs, "is a coroutine, which is not watched")
            return function if result is RUN else Ready([result])
        self._has_unproved_twins = True
        return twin.of(function)

    def _has_large(self, values: Iterable[Any]) -> bool:
        """Lists and dicts are judged by their first items."""
        for value in values:
            for _ in range(2):
                if type(value) in (list, tuple, dict) and value:
                    value = next(iter(value.values() if type(value) is dict else value))
            if self.numpy.has_large((value,)) or (
                (issubclass(type(value), self._tensor) or IS_HOLDER[type(value)]) and self._is_at_work(value)
            ):
                return True
        return False


def _is_pytorchs(function: Any, package: str) -> bool:
    """The getter of a tensor's attribute counts too."""
    if type(function) is MethodWrapperType and function.__name__ == "__get__":
        package = python.package_of(function.__self__)
    return package == "torch" and not (type(function) is type and hasattr(function, "_fields"))
