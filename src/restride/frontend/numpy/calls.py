"""Each call of NumPy on a tensor: by a rule, by NumPy's own Python code, or else by NumPy on real arrays."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from restride import ops
from restride._support.dtypes import Array
from restride._support.trees import leaves_of
from restride.arrays import is_array
from restride.frontend.memory import AliasError
from restride.frontend.numpy import breaks, creation, masks, reductions
from restride.frontend.numpy.attributes import Flags, Flat
from restride.frontend.numpy.breaks import Method, name_of
from restride.frontend.numpy.inlining import has_python_code, inlined, is_inlined
from restride.frontend.numpy.rules import RULES, SCALAR_TYPES, VIEWS
from restride.frontend.numpy.tables import as_table
from restride.frontend.numpy.values import backed, is_known, known_value, layout_of, tensors_in, tracer
from restride.frontend.tensor import Tensor, call
from restride.frontend.watching import CannotFollow
from restride.runtime import to_host

if TYPE_CHECKING:
    from restride.frontend.numpy.reading import NumpyTracer

__all__ = ["Flags", "apply", "attribute", "layout_of", "method", "real_array", "stand_in"]

_NEED_VALUES = {bool, int, float, complex, operator.index, round, hash, repr, str, format, operator.contains}
_NEED_MEMORY = ("tofile", "dump", "dumps", "resize", "setflags", "setfield", "byteswap")
_END_IN_A_TEST = (np.allclose, np.array_equal)
_UNDISPATCHED = (
    *creation.CONVERTERS,
    *creation.ALLOCATORS,
    *creation.TABLE_MAKERS,
    np.take,
    np.full_like,
    np.broadcast,
)
_DISPATCHER = type(np.sum)
CONCATENATORS = type(np.r_), type(np.c_)


def apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    """`function(*args, **kwargs)`, where there is a tensor among the arguments."""
    running, kwargs = tracer(), kwargs or {}
    if running is None:
        return _fused(function, args, kwargs, None)
    args, kwargs = running.checked_operands((args, kwargs), function)
    tensors = tensors_in((args, kwargs))
    if not any(map(masks.is_pending, tensors)) and all(map(is_known, tensors)) and not _has_foreign_arrays(args):
        return _on_known_values(running, function, args, kwargs)
    try:
        return _fused(function, args, kwargs, running)
    except Exception as error:
        if not running.has_data or not (running.can_run_plain or isinstance(error, TypeError)):
            raise
        if isinstance(error, AliasError):
            raise running.watcher.give_up(name_of(function), f"cannot be followed: {error}") from None
        reason = error.reason if isinstance(error, _NotFusedError) else f"is not fused with these arguments: {error}"
    return breaks.run_between_segments(running, function, args, kwargs, reason)


class _NotFusedError(TypeError):
    def __init__(self, function: Any) -> None:
        self.reason = "is not an operation that restride can fuse; call it before or after the fused function"
        if function in _NEED_VALUES or function in (Method("item"), Method("tolist")):
            self.reason = "needs the values, which are not known yet; keep them in arrays, and choose with numpy.where"
        super().__init__(f"{name_of(function)} {self.reason}")


def _fused(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], running: NumpyTracer | None) -> Any:
    rule = RULES.get(function)
    if function in _END_IN_A_TEST:
        return inlined(function, stand_in, *args, **kwargs)
    if rule is not None:
        try:
            return rule(*args, **kwargs)
        except (TypeError, ValueError):
            # NumPy has more modes than `restride.pad`, and casts a constant which that refuses.
            if function is not np.pad or (running is None and not _has_other_mode(*args, **kwargs)):
                raise
    leaves = leaves_of((args, kwargs))
    has_callback = any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves)
    if not has_python_code(function) or has_callback or breaks.written(function, args, kwargs):
        raise _NotFusedError(function)
    if running is None:
        try:
            return inlined(function, stand_in, *args, **kwargs)
        except TypeError as error:
            raise _NotFusedError(function) from error
    # A function that would break somewhere inside is better run whole by NumPy.
    outer, running.allows_breaks = running.allows_breaks, False
    try:
        return inlined(function, stand_in, *args, **kwargs)
    except (CannotFollow, AliasError):
        running.watcher.failure = None
        raise _NotFusedError(function) from None
    finally:
        running.allows_breaks = outer


def _has_other_mode(array: Any, pad_width: Any, mode: Any = "constant", reflect_type: str = "even", **_: Any) -> bool:
    return reflect_type == "odd" or mode in ("maximum", "minimum", "mean", "median", "linear_ramp", "empty")


def _has_foreign_arrays(args: tuple[Any, ...]) -> bool:
    return any(is_array(leaf) and not isinstance(leaf, np.ndarray) for leaf in leaves_of(args))


def _on_known_values(running: NumpyTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in VIEWS and args and isinstance(args[0], Tensor):
        with suppress(IndexError, TypeError, ValueError):  # NumPy then gives the copy, or the error
            views = RULES[function](args[0], *breaks.with_known_values(args[1:]), **kwargs)
            if all(map(is_known, leaves_of(views))):
                return views
    return breaks.run_now(running, function, args, kwargs)


def method(name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return apply(Method(name), (x, *args), kwargs)


def attribute(x: Tensor, name: str) -> Any:
    """An attribute of arrays that the class of tensors does not have."""
    running = tracer()
    if name == "flat":
        return Flat(x)
    if callable(getattr(np.ndarray, name)) and (name not in _NEED_MEMORY or is_known(x)):
        return functools.partial(method, name, x)
    if running is None:
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")
    if is_known(x):
        return getattr(real_array(x, None, None), name)
    raise running.watcher.give_up(f"ndarray.{name}", "needs the array's own memory; use indexing and reshape instead")


def set_part(z: Tensor, part: int, value: Any) -> None:
    """`z.real = value` for part 0, and `z.imag = value` for part 1."""
    if z.dtype.kind != "c" or z._is_scalar:
        raise AttributeError("only the parts of a complex Tensor can be set")
    parts = [call(ops.real, z), call(ops.imag, z)]
    parts[part][...] = value
    z[...] = np.stack(parts, -1).view(z.dtype)[..., 0]


def real_array(x: Tensor, dtype: Any, copy: bool | None) -> Array:
    """`__array__`, which compiled code asks for."""
    running = tracer()
    if is_known(x):
        x._view.memory.escaped |= not copy
        return np.array(known_value(x), dtype, copy=copy)
    if is_inlined(sys._getframe(2)) and (running is None or not running.has_data):
        raise TypeError("NumPy's code needs the values of a tensor")
    if running is not None and running.has_data and running.owns(x):
        if x._is_scalar:  # as an item of a shape or a list, for instance
            return np.array(method("item", x), dtype or x.dtype)
        reason = "needs a real array; use functions of numpy itself, or pass in the arrays that are indexed or written"
        raise running.watcher.give_up("compiled code", reason)
    if copy is False:
        raise ValueError("a Tensor has no buffer to share: its values are computed into a new array")
    return np.asarray(to_host(x.compute()), dtype)


def stand_in(function: Any) -> Any:
    """What to call in the place of a function whose calls NumPy's protocols do not show. Anything else as it is."""
    if function is np.median:  # only `numpy.pad` gets this far with it
        return reductions.median_of_lanes
    return intercepted(function) if is_hidden_from_protocols(function) else function


def is_hidden_from_protocols(function: Any) -> bool:
    return callable(function) and any(function is other for other in _UNDISPATCHED)


def is_numpy_function(function: Any) -> bool:
    """Whether calls of a function can go through `apply`. The protocols see no tensor in a list, for one."""
    is_type = type(function) is type and function in SCALAR_TYPES
    return is_type or isinstance(function, _DISPATCHER | np.ufunc) or is_hidden_from_protocols(function)


class Concatenator:
    """`numpy.r_` or `numpy.c_`, for a key that may hold tensors."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Any) -> Any:
        if not tensors_in(key):
            return self._original[key]
        return inlined(type(self._original).__getitem__, stand_in, self._original, breaks.with_known_values(key))


@functools.cache
def intercepted(function: Any) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        running, caller = tracer(), sys._getframe(1)
        if running is not None and not (running.watcher.has_watched(caller) or is_inlined(caller)):
            running = None
        if running is not None:
            args = running.checked_operands(args, function)
        if tensors_in((args, kwargs)):
            return apply(function, args, kwargs)
        if function in creation.ALLOCATORS and (running is not None or is_inlined(caller)):
            return creation.allocated(function, running is not None, *args, **kwargs)
        if running is None:
            return function(*args, **kwargs)
        if function is np.arange and kwargs.keys() <= {"dtype"}:
            counted = creation.counting(*args, **kwargs)
            if counted is not None:
                return counted
        result = running.watcher.run(function, args, kwargs)  # it may call the methods of its arguments
        is_new = function in creation.TABLE_MAKERS and kwargs.get("copy", True) is True
        return as_table(backed(result) if is_new or function in creation.LIKE else result, caller)

    return functools.update_wrapper(replacement, function, ("__name__", "__doc__"), ())
