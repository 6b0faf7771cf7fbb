"""Compiled code that is given a holder, and would only call its Python. That is called from here, and so watched."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from restride.frontend.capture import python, twins
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.deferring.contents import CHUNKED, FRAGILE, LABELLED, MASKED, UNKNOWN, WORK
from restride.frontend.deferring.flushing import NUMPY_TYPES
from restride.frontend.deferring.holders import Holders
from restride.frontend.numpy import effects
from restride.frontend.numpy.functions import Method, method_named
from restride.runtime import aligning

_VIEW, _ASTYPE = Method("view"), Method("astype")
_IGNORING_SUBCLASSES = frozenset({np.copyto, np.where, np.asarray, np.ascontiguousarray})
_DISPATCHER = type(np.sum)
_READING_KEYS = (set, frozenset, sorted)


class Protocols(Holders):
    def stop(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str | None, *, may_raise: bool = False
    ) -> Any:
        owner = function.__self__ if type(function) is BuiltinFunctionType else None
        kinds = [value if type(value) is type else type(value) for value in (function, owner, *args)]
        if any(map(IS_HOLDER.__getitem__, kinds)):
            if isinstance(owner, ndarray):
                result = self._on_holders(method_named(function.__name__), (owner, *args), kwargs)
            else:
                result = self._on_holders(function, tuple(args), kwargs)
            if result is not MISSING:
                return result
        if self.has_holders:
            if self._is_out_of_reach(function, *args, *kwargs.values()):
                return RUN
            reads_keys = type(owner) in (set, frozenset) or any(function is other for other in _READING_KEYS)
            if reads_keys and self._is_out_of_reach(owner, kwargs) and all(map(self._gives_only_keys, args)):
                return RUN
        return super().stop(function, args, kwargs, reason, may_raise=may_raise)

    def _watched(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to call for a Python function whose array work is to be put off."""
        raise NotImplementedError

    def _on_holders(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, `RUN` or `MISSING`."""
        kind = type(function)
        if kind is BuiltinFunctionType and (function in effects.UFUNC_OF or function in effects.UFUNC_IN_PLACE):
            return self._by_methods(function, args)
        found = self._reached((*args, *kwargs.values()))
        if found & (UNKNOWN | CHUNKED) or not found & WORK:
            return MISSING
        if kind is np.ufunc:
            return MISSING if kwargs or len(args) != function.nin else self._ufunc(function, args, found)
        if kind is type and IS_HOLDER[function] and type(function.__new__) is FunctionType:
            is_usual = function.__init__ is object.__init__
            return self.invoke(function.__new__, function, *args, **kwargs) if is_usual else MISSING
        if found & LABELLED and kind in (type, BuiltinFunctionType) and not kwargs and len(args) == 1:
            return self._of_labelled(function, args[0])
        if kind in (Method, BuiltinFunctionType, _DISPATCHER) and not found & LABELLED:
            result = self._of_masked(function, args, kwargs, found)
            if result is not MISSING:
                return result
        written = getattr(function, "__wrapped__", None) if kind is _DISPATCHER else function
        if type(written) is not FunctionType or python.package_of(written) != "numpy":
            return MISSING
        is_dispatched = any(type(python.lookup(type(x), "__array_function__")) is FunctionType for x in args)
        if is_dispatched or function in effects.ACTING_OUTSIDE:
            return MISSING
        twins.twin_of(written).is_occasional = True
        return self._watched(written, args, kwargs)(*args, **kwargs)

    def _ufunc(self, ufunc: np.ufunc, args: tuple[Any, ...], found: int) -> Any:
        holders = [x for x in args if IS_HOLDER[type(x)]]
        if not all(type(x) in ATOMS or type(x) in NUMPY_TYPES or IS_HOLDER[type(x)] for x in args):
            return MISSING
        if found & LABELLED:
            methods = {python.lookup(type(x), "__array_ufunc__") for x in holders}
            if len(methods) > 1 or type(method := methods.pop()) is not FunctionType:
                return MISSING
            result = self.invoke(method, holders[0], ufunc, "__call__", *args)
            return MISSING if result is NotImplemented else result
        if ufunc.nout != 1 or ufunc.signature or not all(map(_is_masked, holders)) or not holders[0].ndim:
            return MISSING
        result = self.invoke(ufunc, *map(_bare, args))
        return self.invoke(type(holders[0]).__array_wrap__, holders[0], result, (ufunc, args, 0), False)

    def _of_labelled(self, function: Any, holder: Any) -> Any:
        if function is np.asarray and type(method := python.lookup(type(holder), "__array__")) is FunctionType:
            return self.invoke(np.asarray, self.invoke(method, holder))
        if function is dict and type(python.lookup(type(holder), "keys")) is FunctionType:
            keys = [*self.unpack(self.invoke(holder.keys))]
            self.read(keys)
            return {key: self.invoke(operator.getitem, holder, key) for key in keys}
        return MISSING

    def _of_masked(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], found: int) -> Any:
        """The hook that finishes a view of a masked array reads no element, and that of a copy copies the mask."""
        if function == _VIEW:
            is_usual = all(x is ndarray or x is np.ma.MaskedArray for x in args[1:]) and isinstance(args[0], ndarray)
            return RUN if is_usual and not kwargs and not found & FRAGILE else MISSING
        if not found & MASKED or not all(_is_masked(x) for x in args if IS_HOLDER[type(x)]):
            return MISSING
        if function in _IGNORING_SUBCLASSES or (function is np.array and not kwargs.get("subok")):
            return self.invoke(function, *map(_bare, args), **kwargs) if any(map(_is_masked, args)) else MISSING
        is_copy = function in (np.array, np.asanyarray, _ASTYPE) and _is_masked(args[0]) and len(args) < 4
        if not is_copy or not kwargs.get("subok", True) or kwargs.get("ndmin") or not args[0].ndim:
            return MISSING
        bare = _bare(args[0])
        copy = self.invoke(bare.astype, *args[1:], **kwargs) if function == _ASTYPE else None
        copy = self.invoke(function, bare, *args[1:], **kwargs) if copy is None else copy
        return args[0] if copy is bare else self._masked_like(args[0], copy)

    def _masked_like(self, original: Any, values: Any) -> Any:
        kind = type(original)
        if values.base is not None:  # for an equal dtype
            result = ndarray.view(values, kind)
        else:
            result = aligning.made(ndarray.__new__, kind, values.shape, values.dtype, None, 0, values.strides)
            self.numpy.fill_new(result, values)
        vars(result).clear()
        self.invoke(kind.__array_finalize__, result, original)
        return result


def _is_masked(value: Any) -> bool:
    return isinstance(value, ndarray) and type(value) is np.ma.MaskedArray


def _bare(value: Any) -> Any:
    return ndarray.view(value, ndarray) if _is_masked(value) else value
