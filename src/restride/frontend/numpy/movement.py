"""NumPy's functions that view, copy, join and pad, with the aliasing and the layouts that NumPy gives them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import INT64
from restride._support.trees import leaves_of
from restride.arrays import is_array
from restride.frontend.numpy import masks
from restride.frontend.numpy.arithmetic import delivered
from restride.frontend.numpy.checks import (
    check_arrays,
    check_axes,
    check_flags,
    check_no_booleans,
    check_out,
    is_numpy_from,
    kind_of,
    order_of,
)
from restride.frontend.numpy.values import (
    as_operand,
    as_scalar,
    as_tensor,
    axis_order,
    check_scalar_fits,
    in_order,
    is_in_c_order,
    laid_out_as,
    layout_of,
    tensors_in,
    viewed,
    write,
)
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import numpy_can_run
from restride.graph import Iota, Node, apply, dims, full, movement, require
from restride.ops.arguments import choice
from restride.ops.padding import MODES, widths_for

Rule = Callable[..., Any]

_MOST_COUNTS = 64  # whose values are not known yet; each becomes a symbol

_FAR = 2**62  # beyond any axis, with room left to add a position


def _data_first(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The first argument, which may have been given by name, and the other positional ones."""
    if args:
        return args[0], args[1:]
    return kwargs.pop(next(iter(inspect.signature(function).parameters))), ()


def _viewing(function: Any) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Any:
        x, rest = _data_first(function, args, kwargs)
        check_no_booleans(rest, kwargs)
        if function in (np.squeeze, np.expand_dims):
            for axis in (*rest, *kwargs.values()):
                check_axes(tuple(axis) if type(axis) is list and function is np.expand_dims else axis)
        result = viewed(as_tensor(x), getattr(ops, function.__name__), *rest, **kwargs)
        return as_scalar(result) if function is np.flip else result

    return rule


def _unstack(x: Any, /, *, axis: Any = 0) -> tuple[Tensor, ...]:
    check_no_booleans(axis)
    return tuple(map(as_scalar, viewed(as_tensor(x), ops.unstack, axis=axis)))


def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    check_flags(subok)
    check_no_booleans(shape)
    result = viewed(as_tensor(array), ops.broadcast_to, shape, writable=False)
    return Tensor(result._view, result._promotion)


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    check_flags(subok)
    operands = [as_operand(array) for array in arrays]
    shape = call(ops.shaping.broadcast_together, [as_tensor(operand) for operand in operands], "broadcast")[0].shape

    def spread(operand: Any) -> Any:
        if type(operand) is np.ndarray and dims.is_known(*shape):  # it stays a view, which shows later writes
            return operand if operand.shape == shape else np.broadcast_to(operand, shape)
        fits = isinstance(operand, Tensor) and not operand._is_scalar and operand.shape == shape
        return operand if fits else _broadcast_to(operand, shape)

    return tuple(map(spread, operands))


def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Tensor:
    x, order = as_tensor(a), order_of(order, "C")
    check_flags(copy is None or copy)
    check_no_booleans(shape)
    if order == "A":
        order = "F" if layout_of(x).is_f_contiguous and not layout_of(x).is_c_contiguous else "C"
    result = viewed(copied(x, order) if copy else x, ops.reshape, shape, order)
    if copy is not None and not copy and result._view.memory is not x._view.memory:
        raise ValueError("this reshape needs a copy")
    return result


def ravel(a: Any, order: Any = "C") -> Tensor:
    """A view only where the array is contiguous in that order."""
    x, order = as_tensor(a), order_of(order, "C")
    axes = axis_order(x, order)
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
    check_flags(subok)
    x = as_tensor(a)
    return in_order(x, axis_order(x, order))


def astype(x: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True) -> Any:
    check_flags(subok, copy)
    order = order_of(order, "K")
    if masks.is_pending(x) and copy:
        return masks.Selection(call(ops.astype, x.whole, dtype, casting=casting), x.mask)
    result = call(ops.astype, x, dtype, casting=casting)
    if not copy and result.dtype == x.dtype and (order in "KA" or layout_of(copied(x, order)) == layout_of(x)):
        return x
    return as_scalar(result) if x._is_scalar else in_order(result, axis_order(x, order))


def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    if device not in (None, "cpu"):
        raise ValueError(f"the device must be 'cpu', not {device!r}")
    return astype(x, dtype, copy=copy)


def view(x: Tensor, /, dtype: Any = np._NoValue, type: Any = np.ndarray) -> Tensor:
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = np._NoValue, dtype
    if type is not np.ndarray:
        raise TypeError("a view as another class is made by NumPy")
    if dtype is np._NoValue or np.dtype(dtype) == x.dtype:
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
        check_no_booleans(axis)
        if not hasattr(arrays, "__getitem__") or isinstance(arrays, dict):
            raise TypeError("the arrays to join must be a sequence")
        if out is not None:
            if options.get("dtype") is not None:
                raise TypeError("give only one of out= and dtype=")
            options["dtype"] = out.dtype  # each part is cast by itself
        parts = arrays if isinstance(arrays, Tensor) else [as_operand(part) for part in arrays]
        result = call(getattr(ops, function.__name__), parts, axis, **options)
        check_out(out, result)
        if out is not None and any(part._view.memory is out._view.memory for part in tensors_in(parts)):
            raise TypeError("NumPy may overwrite a part before it reads it")
        return delivered(laid_out_as(function, (parts, axis), {}, result), out)

    return rule


def _copying(function: Any) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Tensor:
        x, rest = _data_first(function, args, kwargs)
        if numpy_can_run.get() and any(each.size > _MOST_COUNTS for each in tensors_in((rest, kwargs))):
            raise TypeError("its counts are a long array")
        if function is np.repeat:
            _check_repeats(*rest, **kwargs)
        else:
            check_no_booleans(rest, kwargs)
        if function is np.roll and any(kind_of(leaf) == "u" for leaf in leaves_of((rest, kwargs))):
            raise TypeError("some versions of NumPy wrap an unsigned shift when they negate it")
        result = call(getattr(ops, function.__name__), as_tensor(x), *rest, **kwargs)
        follows = function is np.roll or (function is np.tile and result.size == as_tensor(x).size)
        return laid_out_as(function, (as_tensor(x), *rest), kwargs, result) if follows else result

    return rule


def _check_repeats(repeats: Any, axis: Any = None) -> None:
    check_no_booleans(axis)
    if kind_of(repeats) and not np.can_cast(np.result_type(getattr(repeats, "dtype", bool)), np.intp):
        raise TypeError(f"repeats of {repeats.dtype} cannot be cast to an index")


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Tensor:
    check_no_booleans(axis)
    indices = as_operand(indices)
    if isinstance(indices, Tensor) or kind_of(indices):
        if kind_of(indices) == "u" and indices.dtype.itemsize == 8:
            indices = as_tensor(indices).astype(np.intp, casting="same_kind" if indices.ndim else "safe")
    elif any(leaf.__class__ in (int, np.uint64) and leaf >= 2**63 for leaf in leaves_of(indices)):
        raise OverflowError("an index is too large for an integer of 64 bits")
    result = call(ops.take, as_tensor(a), indices, axis, mode=mode)
    check_out(out, result, same_dtype=True)
    return delivered(result, out)


def _take_along_axis(arr: Any, indices: Any, axis: Any = np._NoValue) -> Tensor:
    axis = -1 if axis is np._NoValue and is_numpy_from(2, 3) else axis
    check_no_booleans(axis)
    check_arrays(arr, indices)
    operands = as_tensor(arr), as_tensor(indices)
    return laid_out_as(np.take_along_axis, (*operands, axis), {}, call(ops.take_along_axis, *operands, axis))


def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tensor:
    x = as_tensor(array)
    expected = {"constant": "constant_values", "reflect": "reflect_type", "symmetric": "reflect_type"}
    if options.keys() - {expected.get(choice(mode, MODES, "pad", "mode"))}:
        raise ValueError(f"pad: the mode {mode!r} takes no {list(options)}")
    choice(options.pop("reflect_type", "even"), ("even",), "pad", "reflect_type")
    if not x.ndim or any(kind_of(leaf) not in ("", "i") for leaf in leaves_of(pad_width)):
        raise TypeError("pad: needs an array with axes, and widths that are signed integers")
    if isinstance(pad_width, dict) and not (is_numpy_from(2, 4) and all(map(_is_width_or_pair, pad_width.values()))):
        raise TypeError("pad: NumPy takes a dict from 2.4 on, of integers and pairs of them")
    return in_order(call(_grown, x, pad_width, mode, **options), axis_order(x, "A"))


def _is_width_or_pair(width: Any) -> bool:
    return all(each.__class__ is int for each in (width if type(width) is tuple and len(width) == 2 else [width]))


def _grown(x: Node, pad_width: Any, mode: str, **options: Any) -> Node:
    """Unlike `restride.pad`, NumPy never crops."""
    widths = widths_for(pad_width, x.ndim)
    natural = dims.both(*[dims.at_least(width, 0) for pair in widths for width in pair])
    return ops.pad(require(x, natural, "pad: a width must not be negative", error=ValueError), widths, mode, **options)


def _triangle(lower: bool, /, m: Any, k: Any = 0) -> Tensor:
    if k.__class__ not in (int, np.int64, np.int32) or not -_FAR <= k < 2**63:
        raise TypeError("the diagonal is fused as an integer that NumPy can count from")
    k = k if k < _FAR else _FAR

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
    check_flags(subok, writeable)
    check_no_booleans(window_shape, axis)
    return viewed(as_tensor(x), ops.sliding_window_view, window_shape, axis, writable=writeable)


def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    check_no_booleans(offset, axis1, axis2)
    if isinstance(offset, int | np.integer) and not -(2**31) < offset < 2**31:
        raise OverflowError("the offset of a diagonal must fit 32 bits")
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
    else:
        np.can_cast(dst.dtype, dst.dtype, casting)  # for its error


def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim != 2 or wrap or np.ndim(val):
        raise TypeError("only one value on the diagonal of a matrix is fused")
    rows, columns = (call(lambda n=n: Iota((), n)) for n in a.shape)
    write(a, _packed(val, a.dtype), where=rows[:, None] == columns)


def _packed(value: Any, dtype: Any) -> Any:
    """Numbers as an assignment reads them, which raises for one that does not fit."""
    for item in leaves_of(value):
        check_scalar_fits(item, dtype)
    return value if tensors_in(value) or is_array(value) else np.array(value, dtype)


def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    if np.shape(mask) != a.shape or np.shape(values) not in ((), a.shape):
        raise TypeError("values that repeat are not fused")
    write(a, _packed(values, a.dtype), casting="safe", where=as_tensor(mask).astype(bool))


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
    np.copy: lambda a, order="K", subok=False: Tensor(copied(a, order, subok)._view, as_tensor(a)._promotion),
    np.astype: _astype,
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
