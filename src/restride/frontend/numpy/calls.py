"""Each call of NumPy on a tensor: by a rule, by NumPy's own Python code, or else outside the graph."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import Array
from restride._support.errors import RefusalError
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import is_array
from restride.frontend.memory import AliasError
from restride.frontend.numpy import creation, known, masks, reductions
from restride.frontend.numpy.attributes import Flags, Flat
from restride.frontend.numpy.functions import Method, name_of
from restride.frontend.numpy.inlining import has_python_code, inlined, is_inlined
from restride.frontend.numpy.ruled import Ruled
from restride.frontend.numpy.rules import RULES, VIEWS
from restride.frontend.numpy.values import is_known, known_value, layout_of, tensors_in
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import numpy_can_run, standing_in
from restride.runtime import to_host

__all__ = ["Flags", "apply", "attribute", "layout_of", "method", "real_array", "stand_in"]

_NEED_VALUES = {bool, int, float, complex, operator.index, round, hash, repr, str, format, operator.contains}
_NEED_MEMORY = ("tofile", "dump", "dumps", "resize", "setflags", "setfield", "byteswap")
_UNDISPATCHED = frozenset({*creation.CONVERTERS, *creation.ALLOCATORS, np.take, np.full_like, np.broadcast})


class NotFusedError(TypeError):
    def __init__(self, function: Any) -> None:
        self.reason = "is not an operation that restride can fuse"
        if function in _NEED_VALUES or function in (Method("item"), Method("tolist")):
            self.reason = "needs the values, which are not known yet; keep them in arrays, and choose with numpy.where"
        super().__init__(f"{name_of(function)} {self.reason}")


def apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    """`function(*args, **kwargs)`, where there is a tensor among the arguments."""
    args, kwargs = map_leaves(lambda leaf: leaf.flattened() if type(leaf) is Flat else leaf, (args, kwargs or {}))
    tensors = tensors_in((args, kwargs))
    if not any(map(masks.is_pending, tensors)) and all(map(is_known, tensors)) and not _has_foreign_arrays(args):
        return _on_known_values(function, args, kwargs)
    try:
        return _fused(function, args, kwargs)
    except (RefusalError, AliasError):
        raise
    except TypeError as error:
        if (running := standing_in.get()) is None:
            raise
        return running.run_outside(function, args, kwargs, error)


def _fused(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule = function.rule if isinstance(function, Ruled) else RULES.get(function)
    if rule is not None:
        try:
            return rule(*args, **kwargs)
        except (TypeError, ValueError):
            if (
                function is not np.pad
            ):  # NumPy has more modes than `restride.pad`, and casts a constant which that refuses
                raise
            if standing_in.get() is None and not numpy_can_run.get() and not _has_other_mode(*args, **kwargs):
                raise
    has_callback = any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves_of((args, kwargs)))
    if not has_python_code(function) or has_callback:
        raise NotFusedError(function)
    token = standing_in.set(None)  # a function that would break somewhere inside is better run whole
    try:
        return inlined(function, stand_in, *args, **kwargs)
    except TypeError as error:
        raise NotFusedError(function) from error
    finally:
        standing_in.reset(token)


def _has_other_mode(array: Any, pad_width: Any, mode: Any = "constant", reflect_type: str = "even", **_: Any) -> bool:
    return reflect_type == "odd" or mode in ("maximum", "minimum", "mean", "median", "linear_ramp", "empty")


def _has_foreign_arrays(args: tuple[Any, ...]) -> bool:
    return any(is_array(leaf) and not isinstance(leaf, np.ndarray) for leaf in leaves_of(args))


def _on_known_values(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in VIEWS and args and isinstance(args[0], Tensor):
        with suppress(IndexError, TypeError, ValueError):  # NumPy then gives the copy, or the error
            views = RULES[function](args[0], *known.with_known_values(args[1:]), **kwargs)
            if all(map(is_known, leaves_of(views))):
                return views
    return known.run_now(function, args, kwargs)


def method(name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return apply(Method(name), (x, *args), kwargs)


def attribute(x: Tensor, name: str) -> Any:
    """An attribute of arrays that the class of tensors does not have."""
    if name == "flat":
        return Flat(x)
    if callable(getattr(np.ndarray, name)) and (name not in _NEED_MEMORY or is_known(x)):
        return functools.partial(method, name, x)
    if is_known(x):
        return getattr(real_array(x, None, None), name)
    raise AttributeError(f"'Tensor' object has no attribute {name!r}")


def set_part(z: Tensor, part: int, value: Any) -> None:
    """`z.real = value` for part 0, and `z.imag = value` for part 1."""
    if z.dtype.kind != "c" or z._is_scalar:
        raise AttributeError("only the parts of a complex Tensor can be set")
    parts = [call(ops.real, z), call(ops.imag, z)]
    parts[part][...] = value
    z[...] = np.stack(parts, -1).view(z.dtype)[..., 0]


def real_array(x: Tensor, dtype: Any, copy: bool | None) -> Array:
    """`__array__`, which compiled code asks for."""
    if is_known(x):
        x._view.memory.escaped |= not copy
        return np.array(known_value(x), dtype, copy=copy)
    if is_inlined(sys._getframe(2)) or numpy_can_run.get():
        raise TypeError("NumPy's code needs the values of a tensor")
    if copy is False:
        raise ValueError("a Tensor has no buffer to share: its values are computed into a new array")
    if (running := standing_in.get()) is not None:
        running.note_break("compiled code", "needs a real array", [x])
    return np.asarray(to_host(x.compute()), dtype)


def stand_in(function: Any) -> Any:
    """What NumPy's own code calls in the place of a function that its protocols do not show. Anything else as it is."""
    if function is np.median:  # only `numpy.pad` gets this far with it
        return reductions.median_of_lanes
    is_hidden = callable(function) and any(function is other for other in _UNDISPATCHED)
    return functools.partial(intercepted, function) if is_hidden else function


def intercepted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call of NumPy, whose new arrays may have tensors put in them."""
    if function in creation.ALLOCATORS and not tensors_in((args, kwargs)):
        return creation.allocated(function, *args, **kwargs)
    return apply(function, args, kwargs)
