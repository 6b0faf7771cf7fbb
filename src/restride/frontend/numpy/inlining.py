"""NumPy's functions that are written in Python on top of others. Their own code is run on tensors.

They then have NumPy's exact arguments, results and errors, in whichever version is installed. Each is a copy of the
function with other globals, in which the calls that the protocols miss are stand-ins. NumPy itself is not changed.
"""

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import DType
from restride.frontend.numpy import creation
from restride.frontend.numpy.values import tensors_in
from restride.frontend.tracing import passing_for_arrays
from restride.ops.ufuncs import WEAK

# `numpy.block` calls these past their dispatch.
_DISPATCHERS = {id(vars(function)["__wrapped__"]): function for function in (np.size, np.ndim, np.concatenate)}


def has_python_code(function: Any) -> bool:
    return type(getattr(function, "__wrapped__", None)) is types.FunctionType


def inlined(function: Any, stand_in: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    """`stand_in` gives what to call in the place of one of NumPy's functions."""
    token = passing_for_arrays.set(True)
    try:
        return _copied(getattr(function, "__wrapped__", function), stand_in)(*args, **kwargs)
    finally:
        passing_for_arrays.reset(token)


def is_inlined(frame: types.FrameType) -> bool:
    return type(frame.f_globals) is _Scope


@functools.cache
def _copied(function: types.FunctionType, stand_in: Callable[[Any], Any]) -> types.FunctionType:
    scope = _Scope(function.__globals__, stand_in)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Scope(dict[str, Any]):
    """A module's globals, as a copied function sees them."""

    def __init__(self, original: dict[str, Any], stand_in: Callable[[Any], Any]) -> None:
        super().__init__(__name__=original["__name__"], __builtins__=builtins)
        self._original, self._stand_in = original, stand_in

    def __missing__(self, name: str) -> Any:
        value = _Converter if name == "_array_converter" else self._original[name]
        value = _DISPATCHERS.get(id(value), value)
        if isinstance(value, types.ModuleType) and value.__name__.startswith("numpy"):
            value = _Module(value, self._stand_in)
        elif (replaced := self._stand_in(value)) is not value:
            value = replaced
        elif type(value) is types.FunctionType and value.__globals__ is self._original:
            value = _copied(value, self._stand_in)
        self[name] = value
        return value


class _Module:
    def __init__(self, module: types.ModuleType, stand_in: Callable[[Any], Any]) -> None:
        self.__module, self.__stand_in = module, stand_in

    def __getattr__(self, name: str) -> Any:
        return self.__stand_in(getattr(self.__module, name))


class _Converter:
    """What NumPy uses to give a result the class of its argument, which here is always the plain one."""

    def __init__(self, *values: Any) -> None:
        self._arrays = tuple(creation.asarray(value) if tensors_in(value) else np.asarray(value) for value in values)
        self._values, self.scalar_input = values, [type(value) in WEAK for value in values]
        self.has_pyscalars = any(self.scalar_input)

    def __getitem__(self, position: int) -> Any:
        return self._arrays[position]

    def as_arrays(self, *, subok: bool = True, pyscalars: str = "convert") -> tuple[Any, ...]:
        return self._arrays

    def result_type(self) -> DType:
        dtypes = [array.dtype for array in self._arrays]
        weak = [value if is_weak else dtype for value, is_weak, dtype in zip(self._values, self.scalar_input, dtypes)]
        if np.result_type(*weak) != np.result_type(*dtypes):
            raise TypeError("NumPy warns that a Python number changes the dtype")
        return np.result_type(*dtypes)

    def wrap(self, array: Any, *, to_scalar: bool = False) -> Any:
        return array[()] if to_scalar else array
