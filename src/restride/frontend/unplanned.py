"""Operations on host arrays for which a plan would not pay, run by NumPy or PyTorch instead.

Each function here gives None for a call that it leaves to the planner. That includes every call that fails, so that
errors come from one place.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array
from restride._support.importing import imported
from restride._support.kinds import torch_tensor_type
from restride.ops.joining import MAX_PARTS

Unplanned = Callable[..., Any]

# Planning takes about as long as NumPy needs to move this many bytes, for each array of a call.
PLAN_BYTES = 1 << 20
# A call counts as at least this much, for the Python that a cached plan would save.
_CALL_BYTES = 1 << 14
# Looking up a cached plan costs more for each part of a join than copying a part of this size does.
_SMALL_PART_BYTES = 1 << 14
# NumPy's arithmetic on larger counts and positions can overflow.
_LARGEST_INTEGER = 1 << 20

_moved: BoundedCache[list[int]] = BoundedCache(1024)


def torch_side(kinds: set[type]) -> ModuleType | None:
    """The module for PyTorch tensors, if all these types are such and nothing traces them."""
    tensor = torch_tensor_type()
    if not kinds or not issubclass(next(iter(kinds)), tensor):
        return None
    side = imported("restride.targets.torch.unplanned")
    return side if side.are_plain(kinds) else None


def _plan_pays(call: object, nbytes: int, arrays: int = 1) -> bool:
    """Whether calls like this one have by now moved as many bytes as a plan costs."""
    moved = _moved.get(call) or _moved.add(call, [0])
    moved[0] += max(nbytes, _CALL_BYTES)
    return moved[0] > PLAN_BYTES * arrays


def joining(function: Callable[..., Array]) -> Unplanned:
    """For `np.concatenate` or `np.stack`. Many small parts cost one pass over their types, and then NumPy's time."""

    def join(arrays: Any = None, axis: Any = 0, *others: Any, out: Any = None, dtype: Any = None, **rest: Any) -> Any:
        if others or rest or out is not None or not isinstance(arrays, list | tuple) or len(arrays) > MAX_PARTS:
            return None
        if type(axis) is not int and axis is not None:
            return None
        kinds = set(map(type, arrays))
        torch = None if kinds == {np.ndarray} else torch_side(kinds)
        if not arrays or (kinds != {np.ndarray} and (torch is None or dtype is not None or axis is None)):
            return None
        try:
            if arrays[0].nbytes > _SMALL_PART_BYTES or arrays[-1].nbytes > _SMALL_PART_BYTES:
                call = (function, axis, arrays[0].dtype, *[array.shape for array in arrays])
                if _plan_pays(call, sum([array.nbytes for array in arrays]), len(arrays)):
                    return None
            if torch:
                return torch.joined(function is np.stack, arrays, axis)
            if dtype is not None and not all(np.can_cast(each, dtype) for each in {array.dtype for array in arrays}):
                return None
            result = function(arrays, axis, dtype=dtype)
        except (ArithmeticError, IndexError, MemoryError, RuntimeError, TypeError, ValueError):
            return None
        is_number = result.dtype.kind in "biufc" and result.dtype.isnative
        if not is_number and {array.dtype for array in arrays} != {result.dtype}:
            return None
        return np.ascontiguousarray(result)

    return join


def moving(function: Callable[..., Any]) -> Unplanned:
    """For a function of one array that agrees with ours wherever it returns, if its options are plain integers."""

    def move(x: Any = None, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        torch = None if type(x) is np.ndarray else torch_side({type(x)})
        if out is not None or (torch is None and type(x) is not np.ndarray):
            return None
        try:
            options = _frozen(args), *kwargs, _frozen(tuple(kwargs.values())) if kwargs else None
            if _plan_pays((function, x.shape, x.dtype, options), x.nbytes):
                return None
            array = torch.view(x) if torch else x
            if array is None or not array.size or not array.ndim:
                return None
            if array.dtype.kind not in "biufc" or not array.dtype.isnative:
                return None
            result = function(array, *args, **kwargs)
            if isinstance(result, list | tuple):
                return type(result)([_new(each, array, torch) for each in result])
            return None if result is None else _new(result, array, torch)
        except (ArithmeticError, IndexError, MemoryError, RuntimeError, TypeError, ValueError):
            return None

    return move


def _frozen(values: Sequence[Any]) -> tuple[object, ...]:
    """Options as a key. Raises for one that is more than small integers, names and None, in tuples and lists."""
    key: list[object] = []
    for value in values:
        kind = type(value)
        if (kind is int and abs(value) <= _LARGEST_INTEGER) or (kind is str and value) or value is None:
            key.append(value)
        elif (kind is tuple or kind is list) and value:
            key.append(_frozen(value))
        elif kind is type or isinstance(value, np.dtype):
            key.append(value)
        else:
            raise TypeError
    return tuple(key)


def _new(result: Array, source: Array, torch: ModuleType | None) -> Any:
    """In C order, and never a view."""
    is_new = type(result) is np.ndarray and result.base is None and result is not source
    result = np.array(result, order="C", copy=None if is_new else True)
    return torch.adopt(result) if torch else result
