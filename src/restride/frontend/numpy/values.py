"""What the rules for NumPy's functions share: tensors from any data, views, writes, and the layout of a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import Array
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import is_array
from restride.frontend import layouts
from restride.frontend.layouts import Layout
from restride.frontend.memory import AliasError, View
from restride.frontend.numpy.checks import order_of, takes_every_scalar
from restride.frontend.tensor import Scalar, Tensor, call, lazy
from restride.frontend.tracing import numpy_can_run
from restride.graph import Guard, Node, Reshape, Source, dims

BACKED_UP_TO_BYTES = 1 << 16
"""A function's own arrays of this size are real ones, until something that depends on an argument is put in them."""


def tensors_in(value: Any) -> list[Tensor]:
    leaves = [part for leaf in leaves_of(value) for part in _parts(leaf)]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _parts(leaf: Any) -> tuple[Any, ...]:
    return (leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else (leaf,)


def is_known(tensor: Tensor) -> bool:
    return tensor._view.memory.backing is not None


def known_value(tensor: Tensor) -> Array:
    backing = tensor._view.memory.backing
    assert backing is not None
    return tensor._view.real(backing)


def backed(array: Any) -> Any:
    """A tensor for a new array, so that it can be indexed and assigned by tensors. Anything else as it is."""
    if type(array) is not np.ndarray or not array.dtype.isnative or array.dtype.hasobject:
        return array
    view = View.owning(Source((), array.shape, array.dtype), Layout(array.shape, array.strides, array.itemsize))
    view.memory.backing, view.writable = array, array.flags.writeable
    return Tensor(view)


def as_operand(value: Any) -> Any:
    """A nested list that holds tensors as one tensor, and anything else as it is."""
    if type(value) in (list, tuple) and tensors_in(value):
        stacked = call(ops.stack, [as_operand(item) if tensors_in(item) else np.asarray(item) for item in value])
        if stacked.dtype.kind == "O":
            raise TypeError("a list of tensors and other objects is read by NumPy")
        return stacked
    return value


def as_tensor(value: Any) -> Tensor:
    value = as_operand(value)
    if isinstance(value, Tensor):
        return value
    tensor = lazy(value)
    if type(value) is np.ndarray:
        tensor._view.layout = tensor._view.memory.layout = Layout(value.shape, value.strides, value.itemsize)
    tensor._view.memory.borrowed = is_array(value)
    return tensor


def layout_of(tensor: Tensor) -> Layout:
    layout = tensor._view.layout
    if layout is None:
        raise TypeError("the layout in memory cannot be told for this array; copy it first, with order='C'")
    return layout


def is_in_c_order(view: View) -> bool:
    """For a view whose extents are not known: whether it is all of its memory, in the same order."""
    return all(isinstance(step, Reshape | Guard) for step in view.steps())


def viewed(tensor: Tensor, operation: Callable[..., Any], *args: Any, writable: bool = True, **kwargs: Any) -> Any:
    """What an operation that gives views makes of a tensor."""
    view = View.owning(tensor._node, tensor._view.layout) if tensor._is_scalar else tensor._view  # a scalar is copied
    # The memory's own node, and not a snapshot of its backing, is what later writes are carried through.
    results = call(operation, Tensor(view.node, tensor._promotion), *args, **kwargs)

    def as_view(result: Tensor) -> Tensor:
        derived = view.derived(result._view.node, writable=writable)
        backing = view.memory.backing
        if backing is not None and (derived.memory is not view.memory or derived.layout is None):
            raise AliasError("a view of a known array must have known strides")
        return (Scalar if tensor._is_scalar and not result.ndim else Tensor)(derived, result._promotion)

    return map_leaves(as_view, results)


def as_scalar(tensor: Tensor) -> Tensor:
    """A scalar for a tensor with no axes, as ufuncs and reductions give."""
    return tensor if tensor.ndim else Scalar(tensor._node, tensor._promotion)


def in_order(tensor: Tensor, axes: Sequence[int] | None) -> Tensor:
    """A new array with these values, whose axes lie in memory in the order `axes`. None stands for an unknown one."""
    node = tensor._node
    layout = layouts.dense(node, axes) if axes is not None or node.ndim < 2 else None
    return type(tensor)(View.owning(node, layout), tensor._promotion)


def axis_order(tensor: Tensor, order: Any) -> Sequence[int] | None:
    """The axes from the outermost in memory, for a copy with NumPy's `order`."""
    order, axes = order_of(order, "K"), range(tensor.ndim)
    if order in "CF" or not dims.is_known(*tensor._view.shaped.shape):
        return axes[::-1] if order == "F" else axes
    return None if tensor._view.layout is None else tensor._view.layout.axis_order(order)


def laid_out_as(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
    """`result`, with the layout that NumPy's function would give it, as found by a call on tiny operands."""
    operands = [as_tensor(leaf)._view.layout for leaf in leaves_of((args, kwargs)) if _has_axes(leaf)]
    if result.ndim < 2 or result._view.layout is None or all(layout and layout.is_descending for layout in operands):
        return result
    if None in operands:
        return in_order(result, None)
    small_args, small_kwargs = map_leaves(_miniature, (args, kwargs))
    try:
        with np.errstate(all="ignore"):  # no filter of warnings is set: the compiler's thread shares those
            small = function(*small_args, **small_kwargs)
    except (IndexError, TypeError, ValueError):
        return in_order(result, None)
    return in_order(result, sorted(range(result.ndim), key=lambda axis: -abs(small.strides[axis])))


def _has_axes(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 1


def _miniature(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor | np.ndarray):
        return leaf
    layout = as_tensor(leaf)._view.layout or Layout((2,) * leaf.ndim, (1,) * leaf.ndim, 1)
    shape, axes = [2 if extent > 1 else 1 for extent in layout.shape], layout.axis_order()
    stored = [shape[axis] if layout.strides[axis] else min(shape[axis], 1) for axis in axes]
    return np.broadcast_to(np.zeros(stored, leaf.dtype).transpose(np.argsort(axes)), shape)


def write(target: Any, value: Any, *, casting: Any = "unsafe", where: Any = True) -> Tensor:
    """`np.copyto`."""
    if not isinstance(target, Tensor) or target._is_scalar:
        raise AliasError("a tensor cannot be written into a real array: write `a = a + t` in place of `a += t`")
    value = as_operand(value)
    if not isinstance(value, Tensor) and not is_array(value):
        given, value = value, np.empty(np.shape(value), target.dtype)
        np.copyto(value, given, casting)
    elif not np.can_cast(value.dtype, target.dtype, casting):
        raise TypeError(f"cannot cast {value.dtype} to {target.dtype} by the rule {casting!r}")
    if where is True:
        check_copy_in_place(target, value)
    new = call(ops.assign, target, ..., value)
    if where is not True:
        mask = as_tensor(where).astype(bool, casting="safe")
        new = call(ops.where, call(ops.broadcast_to, mask, target.shape), new, target)
    replace_contents(target, new._node)
    return target


def check_scalar_fits(value: Any, dtype: Any) -> None:
    """A scalar that is assigned raises where NumPy's does. If its value is not known, NumPy must look at it."""
    if isinstance(value, np.generic):
        np.empty(1, dtype)[0] = value
    elif (
        isinstance(value, Tensor)
        and value._is_scalar
        and not takes_every_scalar(np.dtype(dtype), value.dtype)
        and numpy_can_run.get()
    ):
        raise TypeError(f"a scalar of {value.dtype} raises if it does not fit {np.dtype(dtype)}; cast it first")


def check_copy_in_place(target: Tensor, value: Any) -> None:
    """Along one axis NumPy copies between views of one array with no temporary, and may read what it has written."""
    if not isinstance(value, Tensor) or value._view.memory is not target._view.memory:
        return
    dest, source = target._view.layout, value._view.layout
    if dest is None or source is None or len(dest.shape) != 1 or source.shape[-1:] != dest.shape or dest.shape[0] < 2:
        return
    step, read_step, last = dest.strides[0], source.strides[-1], dest.shape[0] - 1
    if step * read_step <= 0 or step == read_step:
        return
    lead = source.offset + min(read_step, 0) * last - dest.offset - min(step, 0) * last
    if not (lead > abs(step) * last or (lead >= 0) == (abs(read_step) > abs(step)) or -lead > abs(read_step) * last):
        raise AliasError("NumPy's result depends on the order in which it copies; copy the right-hand side first")


def replace_contents(target: Tensor, node: Node) -> None:
    target._view.write(node)
