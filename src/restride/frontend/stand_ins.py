"""The capture of NumPy code on arrays with none of their own, such as JAX's or Dask's. Tensors stand in for them.

A tensor answers NumPy's protocols by itself. This adds what those do not show: `np.zeros`, `np.asarray`, `type(x)` and
`table[x]`. At a break, tensors are computed into arrays of their own library.
"""

from __future__ import annotations

import functools
import operator
import sys
import time
from collections.abc import Sequence
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

import numpy as np

from restride._support.errors import FusionError
from restride._support.trees import map_leaves
from restride.arrays import is_foreign
from restride.frontend import computing
from restride.frontend.breaks import Break, break_at_caller
from restride.frontend.capture import callees, python, twins
from restride.frontend.capture.sites import RUN, Capture, Loop, Ready
from restride.frontend.numpy import calls, known
from restride.frontend.numpy.effects import UFUNC_IN_PLACE
from restride.frontend.numpy.functions import Method, method_named, name_of
from restride.frontend.numpy.inlining import inlined
from restride.frontend.numpy.values import tensors_in
from restride.frontend.options import Options
from restride.frontend.tally import DetailedTally
from restride.frontend.tensor import Tensor, lazy
from restride.frontend.wrappers import Fused
from restride.runtime import Explanation

_OTHER_LIBRARIES = frozenset({"jax", "jaxlib", "torch", "dask", "cupy", "cupyx", "pyopencl", "xarray", "zarr", "h5py"})
_WRITING = frozenset({"setitem", "put", "place", "putmask", "copyto", "fill_diagonal", "at", "fill", "put_along_axis"})
_CONCATENATORS = type(np.r_), type(np.c_)


class StandingIn(Capture):
    """`stores` has the objects in which a tensor may have been stored. With `differentiates`, a break is an error."""

    def __init__(
        self,
        options: Options,
        *,
        differentiates: bool = False,
        is_explaining: bool = False,
        tally: DetailedTally | None = None,
    ) -> None:
        self._tally = tally
        self._is_strict, self.differentiates, self._is_explaining = options.strict, differentiates, is_explaining
        self.breaks: list[Break] = []
        self.explanations: list[Explanation] = []
        self.stores: dict[int, Any] = {}

    def note_break(self, operation: str, reason: str, tensors: Sequence[Tensor]) -> None:
        found = break_at_caller(operation, reason)
        if self.differentiates:
            raise FusionError(f"{found}, so no gradient can be carried through it")
        if (self._is_strict and not self._is_explaining) or not computing.can_compute(tensors):
            raise FusionError(str(found))
        self.breaks.append(found)
        if self._tally is not None:
            self._tally.note_break(found.at_users_line(), 0.0)

    def run_outside(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], error: Exception) -> Any:
        """A break: the call runs on real arrays, and goes on with tensors for those that it gives."""
        name = name_of(function)
        tensors = [*{id(each): each for each in tensors_in((args, kwargs))}.values()]
        reason = getattr(error, "reason", None) or f"is not fused with these arguments: {error}"
        is_method = isinstance(function, Method) and function.name in ("sort", "partition")
        if (
            is_method
            or function in (*UFUNC_IN_PLACE, operator.imatmul)
            or name.rpartition(".")[2] in _WRITING
            or tensors_in(kwargs.get("out"))
        ):
            raise FusionError(str(break_at_caller(name, reason)))
        if not self.differentiates or (
            any(each.dtype.kind in "fc" for each in tensors) and function not in _GIVE_NO_GRADIENT
        ):
            self.note_break(name, reason, tensors)
        elif not computing.can_compute(tensors):
            raise FusionError(str(break_at_caller(name, reason)))
        arrays = dict(
            zip(map(id, tensors), computing.arrays_of(tensors, self.explanations if self._is_explaining else None))
        )
        args, kwargs = known.map_operands(lambda leaf: arrays.get(id(leaf), leaf), (tuple(args), kwargs))
        start, result = time.perf_counter(), function(*args, **kwargs)
        if self._tally is not None:
            self._tally.note_break(self.breaks[-1].at_users_line(), time.perf_counter() - start, count=0)
        return map_leaves(_as_tensor, result)

    def operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        if np.ndarray in map(type, operands) and not tensors_in(operands) and not is_tested:
            return known.run_now(function, operands, {}) if all(map(_is_host_data, operands)) else RUN
        return RUN

    def get_item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, _CONCATENATORS) and tensors_in(key):
            return inlined(type(owner).__getitem__, calls.stand_in, owner, known.with_known_values(key))
        if type(owner) in (np.ndarray, np.memmap) and tensors_in(key):
            return calls.apply(operator.getitem, (owner, key))
        return RUN

    def set_item(self, owner: Any, key: Any, value: Any, is_private: bool) -> Any:
        self.publish(value, owner)
        return RUN

    def get_attribute(self, owner: Any, name: str) -> Any:
        if issubclass(type(owner), Tensor):
            is_its_own = hasattr(np.ndarray, name) or name.startswith("_") or not computing.is_of_other_library(owner)
            return RUN if is_its_own or name in ("explain", "infer") else self._of_own_library(owner, name)
        getter = python.attribute_getter(owner, name)
        if type(getter) is property and python.lookup(type(owner), "__getattr__") is python.MISSING:
            return self.invoke(getter.fget, owner)
        return RUN

    def _of_own_library(self, tensor: Tensor, name: str) -> Any:
        """Such as Dask's `compute`, or JAX's `at`."""
        error = calls.NotFusedError(Method(name))
        return self.run_outside(lambda array: getattr(array, name), (tensor,), {}, error)

    def set_attribute(self, owner: Any, name: str, value: Any) -> Any:
        self.publish(value, owner)
        return RUN

    def publish(self, value: Any, owner: Any) -> None:
        if not issubclass(type(owner), Tensor | np.ndarray) and tensors_in(value):
            self.stores[id(owner)] = owner

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool = False) -> Any:
        kind = type(function)
        if issubclass(kind, Fused):
            inner = function._restride_target
            return self._nested(inner, function._restride_calls.options, args, kwargs)
        if kind is not FunctionType and (found := callees.through(self, function, args, kwargs)) is not None:
            return found
        package, owner = python.package_of(function), getattr(function, "__self__", None)
        if (
            package == "numpy"
            and not function.__class__.__module__.startswith("numpy.random")
            and not self._is_watched(function)
        ):
            if kind is BuiltinFunctionType and type(owner) is np.ndarray:
                method: Any = method_named(function.__name__)
                return functools.partial(calls.intercepted, method, owner)
            return (
                function
                if kind is type and not issubclass(function, np.generic | np.ndarray | np.broadcast)
                else functools.partial(calls.intercepted, function)
            )
        if package in _OTHER_LIBRARIES:
            if tensors_in((args, kwargs)):
                return Ready([self.run_outside(function, args, kwargs, calls.NotFusedError(function))])
            return function
        if kind is FunctionType:
            return self._twin(function, package)
        if args and issubclass(type(args[0]), Tensor):
            passes_for = args[0].dtype.type if args[0]._is_scalar else np.ndarray
            if function is type and len(args) == 1:
                return Ready([passes_for])
            if function is hasattr and len(args) == 2:
                return Ready([args[1] in dir(passes_for)])
        if function is map and args:
            return lambda mapped, *items, **options: map(functools.partial(self.invoke, mapped), *items, **options)
        if type(owner) in python.CONTAINERS:
            self.publish((args, kwargs), owner)
        return function

    def _is_watched(self, function: Any) -> bool:
        """These call `numpy.array` on their arguments, with no dispatch."""
        return type(function) is FunctionType and function.__module__.startswith("numpy.polynomial")

    def _twin(self, function: Any, package: str) -> Any:
        is_ours = package == "restride" and function is not python.constructed
        if is_ours or (package in sys.stdlib_module_names and package not in python.WATCHED_IN_STANDARD_LIBRARY):
            return function
        twin = twins.twin_of(function)
        if not twin.is_made:
            twin.make()
        return function if twin.code is None else twin.of(function)

    def _nested(self, inner: Any, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(lambda leaf: lazy(leaf) if is_foreign(type(leaf)) else leaf, (args, kwargs))
        result = self.invoke(inner, *args, **kwargs)
        return Ready(
            [result if options.views else map_leaves(lambda x: x.copy() if issubclass(type(x), Tensor) else x, result)]
        )

    def iterate(self, value: Any) -> Any:
        return RUN

    def unpack(self, value: Any) -> Any:
        return value

    def test(self, value: Any) -> None:
        pass

    read = test

    def enter(self, manager: Any) -> None:
        pass

    def expose(self) -> None:
        pass

    def turn(self, loop: Loop, iterator: Any) -> bool:
        return False

    def resumes(self, frame: FrameType) -> bool:
        return True


_GIVE_NO_GRADIENT = frozenset({bool, int, operator.index, np.argsort, np.nonzero, np.searchsorted})


def _is_host_data(value: Any) -> bool:
    return type(value) in (np.ndarray, int, float, bool, complex) or isinstance(value, np.generic)


def _as_tensor(leaf: Any) -> Any:
    if type(leaf) is not np.ndarray and not is_foreign(type(leaf)):
        return leaf
    tensor = lazy(leaf)
    tensor._view.memory.borrowed = False
    return tensor
