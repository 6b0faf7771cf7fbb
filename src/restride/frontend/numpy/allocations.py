"""NumPy's functions that give a new array or a copy under capture, or a view if that will do."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from restride.frontend.capture.sites import RUN
from restride.frontend.log.library import LARGE
from restride.frontend.numpy.assignments import Assignments
from restride.frontend.numpy.forms import Refusal
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.survey import (
    ARRAYS,
    FOLLOWED,
    NO_BREAK,
    PENDING,
    WANTED,
)
from restride.runtime import aligning

_SPARSE_FROM_BYTES = 64 << 20  # NumPy's zeros of this size take no memory until they are written
_NO_COPY = (np.asarray, np.asanyarray)
FILLINGS: dict[Any, Any] = {
    np.zeros: 0,
    np.zeros_like: 0,
    np.ones: 1,
    np.ones_like: 1,
    np.empty: RUN,
    np.empty_like: RUN,
}
_LIKE = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)


def _array(dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0) -> Any:
    return dtype, order, copy, operator.index(ndmin)


def _asarray(dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Any:
    return dtype, order, copy, 0


def _astype(dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    return np.dtype(dtype), order, copy or None, 0


CONVERTERS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: lambda dtype=None: (dtype, "C", None, 1),
    np.asfortranarray: lambda dtype=None: (dtype, "F", None, 1),
    np.copy: lambda order="K", subok=False: (None, order, True, 0),
    Method("copy"): lambda order="C": (None, "C" if order is None else order, True, 0),
    Method("__copy__"): lambda: (None, "K", True, 0),
    Method("__deepcopy__"): lambda memo: (None, "K", True, 0),
    np.astype: lambda dtype, /, *, copy=True: _astype(dtype, copy=copy),
    Method("astype"): _astype,
}


class Allocations(Assignments):
    def _allocated(self, found: int, function: Any, shape: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_like = function in _LIKE
        has_value = function in (np.full, np.full_like)
        if has_value:
            value, args = (args[0], args[1:]) if args else (kwargs.pop("fill_value", RUN), ())
        else:
            value = FILLINGS[function]
        if (
            (has_value and value is RUN)
            or (is_like and type(shape) is not ndarray)
            or self.survey((*args, *kwargs.values(), *[shape] * (not is_like))) & PENDING
        ):
            return NO_BREAK if found & PENDING else RUN
        if function is np.full and (args[:1] or [kwargs.get("dtype")])[0] is None:
            if self.survey((value,)) & PENDING and not hasattr(value, "dtype"):
                return NO_BREAK
            args, kwargs = (np.asarray(value).dtype, *args[1:]), {k: v for k, v in kwargs.items() if k != "dtype"}
        array = aligning.made(np.empty_like if is_like else np.empty, shape, *args, **kwargs)
        if array.size < LARGE and not found & (FOLLOWED | PENDING * (has_value or self._is_forced)):
            return RUN
        if array.dtype.kind not in "biufc":
            return NO_BREAK if found & PENDING else RUN
        if array.nbytes >= _SPARSE_FROM_BYTES and function in (np.zeros, np.empty, np.empty_like):
            return self._new(function(shape, *args, **kwargs), is_zero=True)
        if has_value and not self.survey((value,)) & WANTED:  # these cast as `copyto` does, and not as an assignment
            value = np.full(np.shape(value), value, array.dtype)
        return self._new(array, value)

    def _converted(self, found: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function in _NO_COPY and type(x) is ndarray and not args and not kwargs:
            return RUN
        if not found & WANTED:
            return RUN
        if type(x) not in ARRAYS or not x.dtype.isnative:
            return self._lines.call(function, (x, *args), kwargs)
        dtype, order, copy, ndmin = CONVERTERS[function](*args, **kwargs)
        if copy is not True:
            try:
                np.array(x, dtype, copy=False, order=order)
            except ValueError:
                if copy is not None:
                    return NO_BREAK
            else:
                return RUN
        if type(x) is not ndarray or x.ndim < ndmin or np.dtype(dtype or x.dtype).kind not in "biufcV":
            return self._lines.call(function, (x, *args), kwargs)
        return self._copied(x, dtype, "K" if order is None else order)

    def _reshaped(self, found: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not found & WANTED:
            return RUN
        is_ravel = function in (np.ravel, Method("ravel"))
        order = kwargs.get(
            "order", args[0] if is_ravel and args else args[1] if function is np.reshape and len(args) > 1 else "C"
        )
        if type(x) not in ARRAYS or "copy" in kwargs or order not in ("C", "F", "K", "A"):
            return self._lines.call(function, (x, *args), kwargs)
        if order in "KA":
            return RUN if is_ravel and x.flags.forc else NO_BREAK
        if is_ravel:
            return RUN if x.flags[order] else self._lines.call(function, (x, *args), kwargs)
        try:
            return function(x, *args, **kwargs, copy=False)
        except ValueError:
            function(np.broadcast_to(np.empty((), x.dtype), x.shape), *args, **kwargs)  # for NumPy's own errors
        copy = self._copied(x, x.dtype, order) if type(x) is ndarray else NO_BREAK
        return copy if type(copy) is Refusal else function(copy, *args, **kwargs)
