"""Keys that are quick to make, by which a call like an earlier one skips the dispatcher."""

import opcode
from typing import Any

import numpy as np
from numpy._core.umath import _extobj_contextvar

from restride._support.trees import leaves_of
from restride.frontend.variation import KINDS
from restride.runtime import current_settings

float_errors = _extobj_contextvar.get
"""What `np.errstate` sets, without the microsecond that `np.geterr` takes."""

_BY_VALUE = (int, str)
CONTAINERS = frozenset({tuple, list, dict})
_ndarray = np.ndarray


def key_of(args: tuple[Any, ...]) -> object:
    """Equal for calls on distinct NumPy arrays of the same layouts, and on the same other values."""
    if len(args) == 1 and type(x := args[0]) is _ndarray:
        return current_settings(), float_errors(), x.shape, x.strides, x.dtype
    keys = [
        (a.shape, a.strides, a.dtype) if type(a) is _ndarray else a if type(a) in _BY_VALUE else (id(a),) for a in args
    ]
    return current_settings(), float_errors(), len(set(map(id, args))), *keys


def family_of(args: tuple[Any, ...]) -> tuple[object, list[Any], list[Any]]:
    """`key_of` apart from sizes and scalars. Also the numbers that it leaves out, and the NumPy arrays."""
    key, scalars, sizes, arrays = [current_settings(), float_errors()], [], [], []
    for value in args:
        kind = type(value)
        if kind is _ndarray:
            key += value.ndim, value.dtype
            sizes += value.shape + value.strides
            arrays.append(value)
        elif kind in KINDS:
            key.append(kind)
            scalars.append(value)
        else:
            key.append(value if kind is str else (id(value),))
    return (*key, len(set(map(id, arrays)))), scalars + sizes, arrays


def kinds_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Equal for calls that the plain function can take alike: it may not run on another library's arrays."""
    if kwargs:
        return *kwargs, kinds_of((*args, *kwargs.values()), {})
    if len(args) == 1 and (kind := type(args[0])) not in CONTAINERS:
        return current_settings(), kind
    kinds = [*map(type, args)]
    if not CONTAINERS.isdisjoint(kinds):
        kinds += [_kinds_within(value) for value in args if type(value) in CONTAINERS]
    return current_settings(), kinds


def dtypes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """`kinds_of`, with the dtype and the rank of each array."""
    if len(args) == 1 and not kwargs and type(x := args[0]) not in CONTAINERS:
        return current_settings(), type(x), getattr(x, "dtype", None), getattr(x, "ndim", None)
    leaves = leaves_of((args, kwargs)) if kwargs or not CONTAINERS.isdisjoint(map(type, args)) else args
    return current_settings(), [(type(x), getattr(x, "dtype", None), getattr(x, "ndim", None)) for x in leaves]


def may_be_refusal(error: Exception) -> bool:
    """Whether an error may be a library's refusal of NumPy's spelling, and is not one that the function raises."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, AttributeError | TypeError | ValueError | RuntimeError):
        return False
    frame = last.tb_frame
    is_raise = frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    return not is_raise or frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "numpy", "restride")


def _kinds_within(container: Any) -> Any:
    items = container.values() if type(container) is dict else container
    kinds: set[Any] = set(map(type, items))
    if not CONTAINERS.isdisjoint(kinds):
        kinds.update(*[_kinds_within(item) for item in items if type(item) in CONTAINERS])
    return kinds
