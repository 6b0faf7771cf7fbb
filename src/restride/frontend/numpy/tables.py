"""Lookup tables. NumPy has no protocol for `array[tensor]`, so the array is given a class that has one."""

import operator
import sys
from types import FrameType
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.trees import map_leaves
from restride.frontend.numpy.breaks import Method
from restride.frontend.numpy.values import tensors_in, tracer
from restride.frontend.watching.bytecode import analysis_of


def _forwarding(function: Any) -> Any:
    """A method that gives what the real array's gives, unless it is handed a tensor."""

    def method(self: "Indexable", *args: Any, **kwargs: Any) -> Any:
        array, tensors = unwrapped(self), tensors_in((args, kwargs))
        if tensors:
            return tensors[0].__array_function__(function, (), (array, *args), kwargs)
        return as_table(function(array, *args, **kwargs), sys._getframe(1))

    return method


class Indexable(np.ndarray):
    """A view of a real array that lets a tensor index it."""

    def __array_finalize__(self, _: object) -> None:
        self.original: Array | None = None

    __getitem__ = _forwarding(operator.getitem)
    take, dot, astype, copy, reshape, ravel, flatten = (
        _forwarding(Method(name)) for name in ("take", "dot", "astype", "copy", "reshape", "ravel", "flatten")
    )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(ufunc, method)(*map_leaves(unwrapped, args), **map_leaves(unwrapped, kwargs))
        return as_table(result, sys._getframe(1))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return function(*map_leaves(unwrapped, args), **map_leaves(unwrapped, kwargs))


def indexable(array: Array) -> Indexable:
    view = array.view(Indexable)
    view.original = array
    return view


def unwrapped(value: Any) -> Any:
    if type(value) is not Indexable:
        return value
    return value.view(np.ndarray) if value.original is None else value.original


def is_about_to_index(frame: FrameType) -> bool:
    """Whether a traced line will index the result of the instruction that it is running."""
    running = tracer()
    return running is not None and running.watcher.has_watched(frame) and frame.f_lasti in analysis_of(frame).tables


def as_table(result: Any, caller: FrameType) -> Any:
    return indexable(result) if type(result) is np.ndarray and is_about_to_index(caller) else result
