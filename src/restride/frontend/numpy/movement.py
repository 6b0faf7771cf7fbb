"""NumPy's functions that view, copy, join and pad, with the aliasing and the layouts that NumPy gives them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import INT64
from restride.frontend.numpy import masks
from restride.frontend.numpy.arithmetic import delivered
from restride.frontend.numpy.values import (
    as_operand,
    as_scalar,
    as_tensor,
    axis_order,
    in_order,
    is_in_c_order,
    laid_out_as,
    layout_of,
    tracer,
    viewed,
    write,
)
from restride.frontend.tensor import Tensor, call
from restride.graph import Iota, Node, apply, dims, full, movement
from restride.ops.arguments import choice

Rule = Callable[..., Any]


def _data_first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The first argument, which may have been given by name, and the other positional ones."""
    if args:
        return args[0], args[1:]
    return kwargs.pop(next((name for name in ("a", "A", "m", "x", "ary", "array") if name in kwargs), "")), ()


def _viewing(function: Any) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Any:
        x, rest = _data_first(args, kwargs)
        return viewed(as_tensor(x), getattr(ops, function.__name__), *rest, **kwargs)

    return rule


def _unstack(x: Any, *, axis: Any = 0) -> tuple[Tensor, ...]:
    return tuple(map(as_scalar, viewed(as_tensor(x), ops.unstack, axis=axis)))


def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    result = viewed(as_tensor(array), ops.broadcast_to, shape, writable=False)
    return Tensor(result._view, result._promotion)


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    operands = [as_operand(array) for array in arrays]
    shape = call(ops.shaping.broadcast_together, [as_tensor(operand) for operand in operands], "broadcast")[0].shape

    def spread(operand: Any) -> Any:
        if type(operand) is np.ndarray and dims.is_known(*shape):  # it stays a view, which shows later writes
            return operand if operand.shape == shape else np.broadcast_to(operand, shape)
        fits = isinstance(operand, Tensor) and not operand._is_scalar and operand.shape == shape
        return operand if fits else _broadcast_to(operand, shape)

    return tuple(map(spread, operands))


def reshape(a: Any, shape: Any = None, order: Any = "C", *, copy: Any = None, newshape: Any = None) -> Tensor:
    x, order = as_tensor(a), order or "C"
    if order == "A":
        order = "F" if layout_of(x).is_f_contiguous and not layout_of(x).is_c_contiguous else "C"
    result = viewed(copied(x, order) if copy else x, ops.reshape, newshape if shape is None else shape, order)
    if copy is False and result._view.memory is not x._view.memory:
        raise ValueError("this reshape needs a copy")
    return result


def ravel(a: Any, order: Any = "C") -> Tensor:
    """A view only where the array is contiguous in that order."""
    x = as_tensor(a)
    axes = axis_order(x, order or "C")
    own = x._view.layout
    is_unclear = order == "K" and 0 in own.strides and x.size > 1 if own else not is_in_c_order(x._view)
    if axes is None or (is_unclear and order in ("K", "A") and x.ndim > 1):
        raise TypeError("the order of this array's elements in memory cannot be told")
    ordered = viewed(x, ops.transpose, tuple(axes))
    layout = ordered._view.layout
    if layout is None:
        return Tensor(ordered._view.twin(call(ops.reshape, ordered, -1)._node), x._promotion)
    return viewed(ordered, ops.reshape, -1) if layout.is_c_contiguous else call(ops.reshape, ordered, -1)


def copied(a: Any, order: Any = "K", subok: bool = False) -> Tensor:
    x = as_tensor(a)
    return in_order(x, axis_order(x, order))


def astype(x: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True) -> Any:
    if masks.is_pending(x) and copy:
        return masks.Selection(call(ops.astype, x.whole, dtype, casting=casting), x.mask)
    result = call(ops.astype, x, dtype, casting=casting)
    if not copy and result.dtype == x.dtype and (order in "KA" or layout_of(copied(x, order)) == layout_of(x)):
        return x
    return as_scalar(result) if x._is_scalar else in_order(result, axis_order(x, order))


def view(x: Tensor, dtype: Any = None, type: Any = None) -> Tensor:
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    if type not in (None, np.ndarray):
        raise TypeError("a view as another class is made by NumPy")
    running = tracer()
    if running is not None and running.has_swapped_bytes:
        raise running.watcher.give_up("view", "depends on the byte order of an argument; convert that first")
    if dtype is None or np.dtype(dtype) == x.dtype:
        return viewed(x, ops.copy)
    layout, result = x._view.layout, call(ops.view, x, dtype)
    if layout and result.itemsize != x.itemsize and layout.strides[-1] != x.itemsize and layout.shape[-1] > 1:
        raise ValueError("to view another item size, the last axis must be contiguous")
    return _aliasing(x, result)


def _aliasing(x: Tensor, result: Tensor) -> Tensor:
    """A view with another dtype. Nothing is carried between the two, so only one of them may be written."""
    if x._is_scalar:
        return as_scalar(result)
    other, layout = x._view.twin(result._node), x._view.layout
    if layout is not None and layout.is_c_contiguous and result.nbytes == x.nbytes:
        other.layout = other.memory.layout = result._view.layout
    return Tensor(other, result._promotion)


def _real(val: Any) -> Tensor:
    x = as_tensor(val)
    return _aliasing(x, call(ops.real, x)) if x.dtype.kind == "c" else x


def _imag(val: Any) -> Tensor:
    x = as_tensor(val)
    return _aliasing(x, call(ops.imag, x))


def _joining(function: Any) -> Rule:
    def rule(arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Tensor:
        parts = arrays if isinstance(arrays, Tensor) else [as_operand(part) for part in arrays]
        result = call(getattr(ops, function.__name__), parts, axis, **options)
        if out is not None and out.shape != result.shape:
            raise ValueError(f"out= has shape {out.shape}, and the result has shape {result.shape}")
        return delivered(laid_out_as(function, (parts, axis), {}, result), out, options.get("casting", "same_kind"))

    return rule


def _copying(function: Any) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Tensor:
        x, rest = _data_first(args, kwargs)
        result = call(getattr(ops, function.__name__), as_tensor(x), *rest, **kwargs)
        follows = function is np.roll or (function is np.tile and result.size == as_tensor(x).size)
        return laid_out_as(function, (as_tensor(x), *rest), kwargs, result) if follows else result

    return rule


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Tensor:
    result = call(ops.take, as_tensor(a), as_operand(indices), axis, mode=mode)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out= has shape {out.shape}, and the result has shape {result.shape}")
    return delivered(result, out, "safe")


def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    operands = as_tensor(arr), as_tensor(indices)
    return laid_out_as(np.take_along_axis, (*operands, axis), {}, call(ops.take_along_axis, *operands, axis))


def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tensor:
    x = as_tensor(array)
    expected = {"constant": "constant_values", "reflect": "reflect_type", "symmetric": "reflect_type"}
    if isinstance(mode, str) and options.keys() - {expected.get(mode)}:
        raise ValueError(f"pad: the mode {mode!r} takes no {list(options)}")
    choice(options.pop("reflect_type", "even"), ("even",), "pad", "reflect_type")
    return in_order(call(ops.pad, x, pad_width, mode, **options), axis_order(x, "A"))


def _triangle(lower: bool, m: Any, k: Any = 0) -> Tensor:
    def kept(x: Node) -> Node:
        x = movement.broadcast(x, (x.shape[0], x.shape[0])) if x.ndim == 1 else x
        height, width = x.shape[-2:]
        edge = movement.reshape(apply("add", Iota((), height), full((height,), INT64, k)), (height, 1))
        edge, columns = movement.broadcast(edge, x.shape), movement.broadcast(Iota((), width), x.shape)
        outside = apply("less", edge, columns) if lower else apply("less", columns, edge)
        return apply("where", outside, full(x.shape, x.dtype), x)

    x = as_tensor(m)
    return laid_out_as(np.tril, (x,), {}, call(kept, x))


def _sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    return viewed(as_tensor(x), ops.sliding_window_view, window_shape, axis, writable=writeable)


def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    x = as_tensor(a)
    result = viewed(x, ops.diagonal, offset, axis1, axis2, writable=False)
    if result._view.memory is not x._view.memory:  # it is a view even where the two axes cannot be joined
        result = Tensor(x._view.twin(result._node), result._promotion)
        result._view.writable = False
    return result


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if isinstance(dst, Tensor) and dst._is_scalar:
        raise TypeError("copyto() argument 1 must be an array, not a scalar")
    if dst is not src or where is not True:  # NumPy then writes nothing, and so allows a read-only array
        write(dst, src, casting=casting, where=where)


def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim != 2 or wrap or np.ndim(val):
        raise TypeError("only one value on the diagonal of a matrix is fused")
    rows, columns = (call(lambda n=n: Iota((), n)) for n in a.shape)
    write(a, as_tensor(val), where=rows[:, None] == columns)


def _putmask(a: Any, mask: Any, values: Any) -> None:
    if np.shape(mask) != a.shape or np.shape(values) not in ((), a.shape):
        raise TypeError("values that repeat are not fused")
    write(a, values, casting="safe" if isinstance(values, Tensor) else "unsafe", where=as_tensor(mask).astype(bool))


RULES: dict[Any, Rule] = {
    **{f: _viewing(f) for f in (np.transpose, np.moveaxis, np.swapaxes, np.squeeze, np.expand_dims, np.flip)},
    **{f: _viewing(f) for f in (np.split, np.array_split)},
    np.unstack: _unstack,
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    np.lib.stride_tricks.sliding_window_view: _sliding_window_view,
    np.diagonal: _diagonal,
    np.reshape: reshape,
    np.ravel: ravel,
    np.real: _real,
    np.imag: _imag,
    np.copy: lambda a, order="K", subok=False: Tensor(copied(a, order)._view, as_tensor(a)._promotion),
    np.astype: lambda x, dtype, *, copy=True, device=None: astype(x, dtype, copy=copy),
    **{f: _joining(f) for f in (np.concatenate, np.stack)},
    **{f: _copying(f) for f in (np.roll, np.tile, np.repeat)},
    np.pad: _pad,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.tril: functools.partial(_triangle, True),
    np.triu: functools.partial(_triangle, False),
    np.copyto: _copyto,
    np.fill_diagonal: _fill_diagonal,
    np.putmask: _putmask,
}
