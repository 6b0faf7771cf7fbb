"""The functions that make an array, or that pass one through. NumPy's protocols show none of these calls."""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import ops
from restride._support.symbolic import is_symbolic
from restride.frontend.memory import AliasError, View
from restride.frontend.numpy.checks import check_flags, check_no_booleans, order_of
from restride.frontend.numpy.values import (
    BACKED_UP_TO_BYTES,
    as_operand,
    as_tensor,
    axis_order,
    backed,
    check_scalar_fits,
    in_order,
    layout_of,
    tensors_in,
    viewed,
    write,
)
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import passing_for_arrays
from restride.graph import Node, dims, full, movement
from restride.ops.arguments import integers

_COPY_MODES: dict[Any, Any] = {np._CopyMode.ALWAYS: True, np._CopyMode.IF_NEEDED: None, np._CopyMode.NEVER: False}


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    **rest: Any,
) -> Tensor:
    _check_defaults(rest)
    copy = _COPY_MODES.get(copy, copy) if isinstance(copy, enum.Enum) else copy
    if dtype is not None and type(object) in (list, tuple):  # each item is cast by itself
        for item in object:
            check_scalar_fits(item, dtype)
        object = [array(item, dtype) if tensors_in(item) else np.asarray(item, dtype) for item in object]
    x = as_tensor(object)
    order = order_of(order, "K")
    if (
        copy
        or x is not object
        or x._is_scalar
        or np.dtype(x.dtype if dtype is None else dtype) != x.dtype
        or not _has_order(x, order)
    ):
        if copy is not None and not copy:
            raise ValueError("the array cannot be made without a copy")
        cast = call(ops.astype, x, x.dtype if dtype is None else dtype)
        x = in_order(cast, axis_order(x, order))
    return x if x.ndim >= ndmin else x.reshape(*[1] * (ndmin - x.ndim), *x.shape)


def require(a: Any, dtype: Any = None, requirements: Any = None, **rest: Any) -> Tensor:
    wanted = {name.upper() for name in requirements or ()}
    letters = {"C" if name == "CONTIGUOUS" else name[0] for name in wanted}
    np.require(np.empty(0), dtype, requirements)  # for NumPy's own errors
    x = array(a, dtype, copy=None, order=next((order for order in "CF" if order in letters), "A"), **rest)
    if ("W" in letters and not x.flags.writeable) or ("O" in letters and x is a and not x.flags.owndata):
        return x.copy(next((order for order in "CF" if order in letters), "A"))
    return x


def _has_order(x: Tensor, order: str) -> bool:
    if order in "KA":
        return True
    if not dims.is_known(*x._view.shaped.shape):
        return False
    return layout_of(x).is_c_contiguous if order == "C" else layout_of(x).is_f_contiguous


def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, **rest: Any) -> Tensor:
    return array(a, dtype, copy=copy, order=order, **rest)


def _in_order(order: str) -> Callable[..., Tensor]:
    return lambda a, dtype=None, **rest: array(a, dtype, copy=None, order=order, ndmin=1, **rest)


def filled(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **rest: Any) -> Tensor:
    _check_defaults(rest)
    value = as_operand(fill_value)
    dtype = np.dtype((value if isinstance(value, Tensor) else np.asarray(value)).dtype if dtype is None else dtype)
    return write(zeros(shape, dtype, order), value)


def zeros(shape: Any, dtype: Any = None, order: Any = "C", **rest: Any) -> Tensor:
    _check_defaults(rest)
    sample = np.empty(0, dtype)
    if sample.ndim > 1 or sample.dtype.hasobject:
        raise TypeError(f"an array of {dtype} is made by NumPy")
    if (order := order_of(order, "C")) not in "CF":
        raise ValueError("the order of a new array is C or F")
    check_no_booleans(shape)
    result = call(lambda extents: ops.broadcast_to(full((), sample.dtype), integers(extents, "zeros", "shape")), shape)
    return in_order(result, axis_order(result, order))


def ones(shape: Any, dtype: Any = None, order: Any = "C", **rest: Any) -> Tensor:
    return filled(shape, 1, np.dtype(dtype), order, **rest)


def allocated(function: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """What one of the `ALLOCATORS` gives for arguments that hold no tensor."""
    sample = np.empty(0) if function is np.full else function(0, *args, **kwargs)
    if sample.dtype.hasobject:
        return function(shape, *args, **kwargs)
    if is_small(shape, sample.dtype):
        return backed((np.zeros if function is np.empty else function)(shape, *args, **kwargs))
    return ALLOCATORS[function](shape, *args, **kwargs)


def filled_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, **rest: Any
) -> Tensor:
    check_flags(subok)
    return write(_new_like(a, dtype, order, shape, rest), fill_value)


def zeros_like(a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, **rest: Any) -> Any:
    check_flags(subok)
    return _backed_if_small(_new_like(a, dtype, order, shape, rest), 0)


def ones_like(a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, **rest: Any) -> Any:
    return _backed_if_small(filled_like(a, 1, dtype, order, subok, shape, **rest), 1)


def _empty_like(prototype: Any, *args: Any, **kwargs: Any) -> Any:
    return zeros_like(prototype, *args, **kwargs)


def _new_like(a: Any, dtype: Any, order: Any, shape: Any, rest: dict[str, Any]) -> Tensor:
    like = as_tensor(a)
    result = zeros(like.shape if shape is None else shape, like.dtype if dtype is None else dtype, **rest)
    result._promotion = like._promotion and like._promotion.strong
    return in_order(result, axis_order(like if like.ndim == result.ndim else result, order))


def _backed_if_small(tensor: Tensor, value: int) -> Any:
    layout = tensor._view.layout
    if not passing_for_arrays.get() or layout is None or tensor._promotion or not is_small(layout.shape, tensor.dtype):
        return tensor
    axes = layout.axis_order()
    real = (np.ones if value else np.zeros)([layout.shape[axis] for axis in axes], tensor.dtype)
    return backed(real.transpose(np.argsort(axes)))


def is_small(shape: Any, dtype: Any) -> bool:
    """Whether a new array is made for real, which needs extents that are plain integers."""
    extents = shape if isinstance(shape, tuple | list | np.ndarray) else [shape]
    known = not any(map(is_symbolic, extents)) and all(isinstance(extent, int | np.integer) for extent in extents)
    return known and math.prod(map(int, extents)) * np.dtype(dtype).itemsize <= BACKED_UP_TO_BYTES


def _check_defaults(options: dict[str, Any]) -> None:
    if any(name not in ("like", "device") or value not in (None, "cpu") for name, value in options.items()):
        raise TypeError(f"the options {list(options)} are not fused")


def as_strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Tensor:
    check_no_booleans(shape, strides)
    x = asarray(x)
    own, memory = layout_of(x), x._view.memory
    shape, strides = tuple(own.shape if shape is None else shape), tuple(own.strides if strides is None else strides)
    # Strides address the memory, which may reach beyond `x`.
    whole = Tensor(View(memory, memory.node, memory.layout), x._promotion)
    stored = layout_of(whole)
    axes = stored.axis_order()
    steps = [step // own.itemsize for step in (own.offset, *strides)]
    dense = layout_of(whole.transpose(axes)).is_c_contiguous
    if not dense or len(shape) != len(strides) or any(step % own.itemsize for step in strides):
        raise AliasError("as_strided needs whole elements of a contiguous array: copy it first")

    if min(extents := [*map(operator.index, shape)], default=0) < 0:
        raise ValueError("an extent must not be negative")

    def strided(node: Node) -> Node:
        return ops.strided(movement.transpose(node, axes), extents, [*map(operator.index, steps[1:])], steps[0])

    return viewed(whole, strided, writable=writeable and x._view.writable)


def _with_options_of(function: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy itself judges the options, on an empty array."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        if len(args) > 1 or kwargs:
            empty = np.empty(0, result.dtype)
            data = dict.fromkeys(kwargs.keys() & {"a", "object"}, empty)
            function(*[empty, *args[1:]][: len(args)], **kwargs | data)
        return result

    return checked


_CONVERTING: dict[Any, Callable[..., Any]] = {
    np.array: array,
    np.asarray: asarray,
    np.asanyarray: asarray,
    np.require: require,
    np.ascontiguousarray: _in_order("C"),
    np.asfortranarray: _in_order("F"),
}
CONVERTERS: dict[Any, Callable[..., Any]] = {
    **{function: _with_options_of(function, rule) for function, rule in _CONVERTING.items()},
    np.lib.stride_tricks.as_strided: as_strided,
}
ALLOCATORS: dict[Any, Callable[..., Any]] = {np.zeros: zeros, np.empty: zeros, np.ones: ones, np.full: filled}
LIKE: dict[Any, Callable[..., Any]] = {
    np.zeros_like: zeros_like,
    np.empty_like: _empty_like,
    np.ones_like: ones_like,
    np.full_like: filled_like,
}
