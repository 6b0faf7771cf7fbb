"""Calls: an array library's function may become a line, and a Python function is watched as its caller is."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
)
from typing import Any

import numpy as np

from restride._support.importing import imported
from restride.frontend.capture import callees, libraries, python, twins
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.sites import RUN, Ready
from restride.frontend.containers import leaves_in
from restride.frontend.deferring.flushing import COMPILED, NUMPY_CALLABLES, NUMPY_TYPES, Flushing
from restride.frontend.deferring.instructions import QUIET_METHODS
from restride.frontend.deferring.library_calls import LibraryCalls
from restride.frontend.log import pace
from restride.frontend.numpy.functions import Method, method_named
from restride.frontend.wrappers import Fused
from restride.runtime import current_settings

_NUMPY_WRITTEN_ON_ARRAYS = (
    "numpy.polynomial",
    "numpy.testing",
    "numpy.matrixlib",
    "numpy.lib._index_tricks",
)
_LONGEST_REWRITE = 0.05  # beyond that, the time went to collecting the whole process's garbage
_OWN_HELPERS = (python.summed, python.reduced, python.starmapped, python.constructed)


class Deferring(LibraryCalls):
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool = False) -> Any:
        if self.log.finalized_later:
            self._run_due_finalizers()
        self._hooks += 1
        kind = type(function)
        if kind is FunctionType:
            return self._python_function(function, args, kwargs)
        if issubclass(kind, type):
            if python.has_finalizer(function):
                return self._maker_with_finalizer(function, args, kwargs)
            if (function is weakref.ref or function is weakref.finalize) and len(args) > 1:
                self._note_finalizer(args[0], has_callback=True)
        if kind in NUMPY_CALLABLES or function is np.ndindex:
            result = self._noted(self.numpy.call(function, args, kwargs))
        elif kind is BuiltinFunctionType and type(function.__self__) in NUMPY_TYPES:
            result = self._noted(self.numpy.call(method_named(function.__name__), (function.__self__, *args), kwargs))
        elif kind is BuiltinFunctionType and issubclass(type(function.__self__), self._tensor):
            result = self._noted(self.torch.call(function, args, kwargs))
        elif kind is BuiltinFunctionType and function.__module__ == "scipy.ndimage._nd_image":
            result = self._noted(self.ndimage.call(function, args, kwargs))
        elif issubclass(kind, Fused):
            return self._nested(function, args, kwargs)
        elif (
            found := self._transform(function, args, kwargs) or callees.through(self, function, args, kwargs)
        ) is not None:
            return found
        elif (package := python.package_of(function)) == "numpy" and not isinstance(function, np.vectorize):
            is_method = kind is MethodDescriptorType and function.__objclass__ is np.ndarray
            result = self._noted(self.numpy.call(Method(function.__name__) if is_method else function, args, kwargs))
        elif self._tensor and kind in COMPILED and _is_pytorchs(function, package):
            result = self._noted(self.torch.call(function, args, kwargs))
        elif package == "bottleneck":
            return self._accelerated(function, package, args, kwargs) or self._stopped(function, args, kwargs)
        else:
            return self._compiled(function, package, args, kwargs, is_private)
        return function if result is RUN else Ready([result])

    def _maker_with_finalizer(self, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to call for a class with a `__del__`, whose instance the function may only hold and then drop."""
        make = callees.through(self, kind, args, kwargs) or self._stopped(kind, args, kwargs)

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._note_finalizer(made := make(*args, **kwargs))
            return made

        return noted

    def _transform(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to call for a transform that is caught at its library's level, or None."""
        name = self._tensor and not kwargs and _transforms_module(type(function))
        found = name and imported(name).caught(self, function, args)
        if found and self._has_unproved_twins:
            self._has_unproved_twins = False
            twins.mark_callers_useful()
        return found

    def _nested(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another fused callable is part of this call, unless it has options that this call lacks."""
        options = function._restride_calls.options
        if (
            "out" in kwargs
            or not current_settings().fuse
            or not options.views
            or options.semantics == "numpy"
            or (options.strict and not self._is_strict)
        ):
            return self._stopped(function, args, kwargs, None)
        return self._part_of_call(function, args, kwargs)

    def _part_of_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(function._restride_target, args, kwargs)

    def _python_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = twins.twin_of(function)
        if twin.package == "scipy" and function.__module__.startswith("scipy.ndimage"):
            return self.ndimage.entered(function, args, kwargs, self._by_package)
        return self._by_package(function, args, kwargs, twin)

    def _by_package(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], twin: Any = None) -> Any:
        twin = twin or twins.twin_of(function)
        package = twin.package
        if package in ("numbagg", "opt_einsum") and (found := self._accelerated(function, package, args, kwargs)):
            return found
        if twin.is_useful and twin.code is not None:
            return twin.of(function)
        if twin.is_library:
            return self._library_function(function, args, kwargs)
        if package == "numpy" and not function.__module__.startswith(_NUMPY_WRITTEN_ON_ARRAYS):
            result = RUN if function in QUIET_METHODS else self._noted(self.numpy.call(function, args, kwargs))
            return function if result is RUN else Ready([result])
        if package == "restride" and function not in _OWN_HELPERS:
            if not hasattr(function, "tables_among"):
                return self._stopped(function, args, kwargs, None)
            if any(issubclass(type(leaf), self._tensor) for leaf in leaves_in(args[:1])):
                result = self._noted(self.torch.call_ours(function, args, kwargs))
            else:
                args, kwargs = (
                    function.with_arrays(args, kwargs, self._is_plain) if function.with_arrays else (args, kwargs)
                )
                result = self._noted(self.numpy.call_ours(function, args, kwargs, function.tables_among(args, kwargs)))
            return function if result is RUN else Ready([result])
        if package == "torch" and self._tensor and self.torch.is_unwatched(function):
            if function.__code__.co_qualname.startswith("DisableContext."):  # it only hides its function from Dynamo
                return self.call(function._torchdynamo_orig_callable, args, kwargs)
            return self._stopped(function, args, kwargs)
        if self.has_holders and libraries.is_self_contained(package) and not self._judged(function, args, kwargs):
            return function
        if package == "pandas" or (package == "dask" and self.has_holders):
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
            self.account.invest(pace.clock() - start, most=_LONGEST_REWRITE)
        if not twin.is_made:
            twins.keep_watching_callers()
            self.account.is_cut_short |= bool(self.log.flat)
        if twin.code is None:
            reason = "is a coroutine, which is not watched" if twin.is_made else None
            result = Flushing.stop(self, function, args, kwargs, reason)
            return function if result is RUN else Ready([result])
        self._has_unproved_twins |= not twin.is_occasional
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


def _transforms_module(kind: type) -> str | None:
    """The module that catches the transforms of this class's library, if there is one."""
    module = kind.__module__
    if type(module) is str and module.startswith(("torchvision.transforms.v2.", "monai.transforms.")):
        return f"restride.frontend.torch.vision.{'volumes' if module.startswith('monai') else 'capture'}"
    return None


def _is_pytorchs(function: Any, package: str) -> bool:
    """The getter of a tensor's attribute counts too."""
    if type(function) is MethodWrapperType and function.__name__ == "__get__":
        package = python.package_of(function.__self__)
    return package == "torch" and not (type(function) is type and hasattr(function, "_fields"))
