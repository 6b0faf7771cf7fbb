"""`x[key]` and `x[key] = value`."""

from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import is_number
from restride._support.trees import leaves_of
from restride.arrays import is_array
from restride.frontend.numpy import masks
from restride.frontend.numpy.checks import check_arrays, check_no_booleans, kind_of
from restride.frontend.numpy.values import (
    as_operand,
    as_scalar,
    as_tensor,
    check_copy_in_place,
    check_scalar_fits,
    in_order,
    replace_contents,
    viewed,
    write,
)
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import numpy_can_run
from restride.ops.selection import key_along_axis


def getitem(x: Any, key: Any) -> Tensor:
    x, entries = as_tensor(x), _entries(key)
    if masked := masks.split_at_mask(x, entries):
        return masks.selected(*masked)
    picks = [entry for entry in entries if isinstance(entry, Tensor | list | tuple) or is_array(entry)]
    result = call(ops.getitem, x, entries) if picks else viewed(x, ops.getitem, entries)
    if not result.ndim and not any(entry is Ellipsis for entry in entries):
        if not is_number(x.dtype) and numpy_can_run.get():
            raise TypeError(f"an element of {x.dtype} is a Python object")
        return as_scalar(result)
    if not picks:
        return Tensor(result._view, result._promotion)
    if all(isinstance(pick, Tensor) and pick._is_scalar for pick in picks):  # like an integer, it gives a view
        return Tensor(x._view.twin(result._node), result._promotion)
    # NumPy lays the picked axes out first, wherever they stand in the shape, and follows its operands' layouts.
    arrays = [x, *[as_tensor(pick) for pick in picks if getattr(pick, "ndim", 0) > 1]]
    ordered = all(array._view.layout and array._view.layout.is_descending for array in arrays)
    return result if ordered and entries[0] is picks[0] else in_order(result, None)


def setitem(x: Any, key: Any, value: Any) -> None:
    if not isinstance(x, Tensor) or x._is_scalar:
        raise TypeError("only a tensor can be given a tensor's values")
    for item in leaves_of(value) if type(value) in (list, tuple) else ():
        check_scalar_fits(item, x.dtype)
    entries, value = _entries(key), as_operand(value)
    if masks.is_pending(value) and (masked := masks.split_at_mask(x, entries)):
        view, mask = masked
        if found := masks.wholes((value,), mask, view.ndim):
            write(view, found[1][0], where=mask.spread(view.ndim))
            return
    if len(entries) == 1 and kind_of(entries[0]) == "b" and np.ndim(entries[0]) == x.ndim and np.ndim(value) > 1:
        raise TypeError("what is assigned through a mask of every axis has at most one axis")
    is_element = len(entries) == x.ndim and all(entry.__class__ is int for entry in entries)
    if is_element and getattr(value, "shape", ()) != ():
        raise ValueError("setting an element with an array depends on the version of NumPy")
    if isinstance(value, np.generic) or not any(isinstance(e, list | tuple) or getattr(e, "ndim", 0) for e in entries):
        check_scalar_fits(value, x.dtype)
    if isinstance(value, Tensor):
        if value._view.memory is x._view.memory and value._view.layout and _views_the_same(x, entries, value):
            return  # as after `x[key] += y`
        if value._view.memory is x._view.memory and _is_basic(entries):
            check_copy_in_place(viewed(x, ops.getitem, entries), value)
    elif not is_array(value):
        given, value = value, np.empty(np.shape(value), x.dtype)
        value[...] = given
    replace_contents(x, call(ops.assign, x, entries, value)._node)


def _is_basic(entries: tuple[Any, ...]) -> bool:
    return all(entry is None or entry is Ellipsis or entry.__class__ in (int, np.int64, slice) for entry in entries)


def _views_the_same(x: Tensor, entries: tuple[Any, ...], value: Tensor) -> bool:
    return (
        _is_basic(entries) and x._view.writable and viewed(x, ops.getitem, entries)._view.layout == value._view.layout
    )


def _entries(key: Any) -> tuple[Any, ...]:
    return tuple(map(as_operand, key)) if isinstance(key, tuple) else (as_operand(key),)


def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    check_no_booleans(axis)
    check_arrays(arr, indices)
    setitem(arr, call(key_along_axis, arr, indices, axis), values)
