"""Reading the arguments that operations share: integers, axes, choices and constants."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import INT64, Array, DType, is_inexact, is_integer, is_number
from restride._support.errors import ShapeError
from restride._support.symbolic import as_index, fixed
from restride.graph import Dim, Extent, Node, Source, cast, constant, dims, reshape


def known(value: Any) -> Any:
    """The NumPy data behind a node that has some, and anything else as it is."""
    return value.data if isinstance(value, Source) and isinstance(value.data, np.ndarray) else value


def nested(value: Any, op: str, name: str) -> Any:
    """An integer argument of any depth as lists of extents. An integer node's entries are read at run time."""
    value = known(value)
    if isinstance(value, Node):
        if not is_integer(value.dtype):
            raise TypeError(f"{op}: {name} must hold integers, not {value.dtype}")
        if not dims.is_known(*value.shape):
            raise ShapeError(f"{op}: the shape of {name} must be known, not {value.shape}")
        entries = np.empty(value.shape, object)
        entries.flat[:] = [dims.element(value, position) for position in range(entries.size)]
        return entries.tolist()
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple | list | range):
        return [nested(item, op, name) for item in value]
    if value is None or isinstance(value, Dim):
        return value
    try:
        return as_index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must hold integers, not {value!r}") from None


def integer(value: Any, op: str, name: str) -> Extent:
    result = nested(value, op, name)
    if not isinstance(result, int | Dim):
        raise TypeError(f"{op}: {name} must be one integer, not {result!r}")
    return result


def integers(value: Any, op: str, name: str, *, optional: bool = False) -> list[Any]:
    """One integer or a flat sequence of them, as a list. With `optional`, entries may be None."""
    result = nested(value, op, name)
    result = result if isinstance(result, list) else [result]
    if any(isinstance(item, list) or (item is None and not optional) for item in result):
        raise TypeError(f"{op}: {name} must be an integer or a flat sequence of integers, not {result!r}")
    return result


def for_each_axis(values: list[Any], count: int, op: str, name: str) -> list[Any]:
    if len(values) not in (1, count):
        raise ShapeError(f"{op}: {name} {values} must have one entry, or one for each of the {count} axes")
    return values if len(values) == count else values * count


def one_axis(value: Any, ndim: int, op: str) -> int:
    position = operator.index(integer(value, op, "axis"))
    if not -ndim <= position < ndim:
        raise np.exceptions.AxisError(position, ndim, op)
    return position % ndim


def several_axes(value: Any, ndim: int, op: str, *, repeats: bool = False) -> tuple[int, ...]:
    given = integers(value, op, "axis")
    axes = tuple([one_axis(item, ndim, op) for item in given])
    if not repeats and len(set(axes)) != len(axes):
        raise ShapeError(f"{op}: axes {given} name an axis twice")
    return axes


def trailing_axes(axis: Any, count: int, ndim: int, op: str) -> tuple[int, ...]:
    """The named axes, or by default the last `count`."""
    if axis is None and count > ndim:
        raise ShapeError(f"{op}: windows of {count} axes do not fit an array of {ndim} axes")
    return several_axes(range(ndim - count, ndim) if axis is None else axis, ndim, op)


def choice(value: Any, options: Sequence[str], op: str, name: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{op}: {name} must be one of {', '.join(options)}, not {value!r}")
    return value


def operand(value: Any) -> Node:
    """A node, from a node or from plain Python data."""
    if isinstance(value, Dim):
        raise TypeError(f"the extent {value} is not known until run time, so it cannot be an operand")
    if isinstance(value, Node):
        return value
    array = np.array(value)
    if array.dtype == object and any(isinstance(item, Node | Dim) for item in array.flat):
        raise TypeError("a list that holds tensors is not an operand: stack them first")
    return constant(array)


def index_operand(value: Any, op: str, name: str) -> Node:
    node = operand(value)
    if not isinstance(value, Node) and 0 in node.shape:
        return cast(node, INT64)  # an empty list has no integers for NumPy to see
    if not is_integer(node.dtype):
        raise TypeError(f"{op}: {name} must hold integers, not {node.dtype}")
    return node


def held(value: Any, dtype: DType, op: str) -> Array:
    """`value` as a 0-d array of `dtype`. Floats may round; any other loss is an error."""
    value = fixed(known(value))
    if isinstance(value, Node):
        raise TypeError(f"{op}: fill must be known when the operation is built, not traced")
    if isinstance(value, np.ndarray):
        if value.size != 1:
            raise ShapeError(f"{op}: a constant must be one value, not an array of shape {value.shape}")
        value = value.reshape(())[()]
    result = np.zeros((), dtype)
    if dtype.kind == "V" and not is_number(dtype) and isinstance(value, int) and value == 0:
        return result
    try:
        with np.errstate(all="ignore"):
            would_warn = isinstance(value, np.complexfloating) and is_number(dtype) and dtype.kind not in "bc"
            result[()] = value.real if would_warn else value
            fits = _keeps(result, value)
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"{op}: {dtype} cannot hold the constant {value!r}")
    return result


def _keeps(result: Array, value: Any) -> bool:
    dtype = result.dtype
    exact = is_number(dtype) or "int" in dtype.name  # ml_dtypes has integers of a few bits
    if exact and (value is None or isinstance(value, str | bytes)):
        return False
    if is_inexact(dtype):
        same_class = all(test(result) == (not isinstance(value, int) and test(value)) for test in (np.isinf, np.isnan))
        return same_class and (dtype.kind == "c" or np.imag(value) == 0)
    if exact:
        return bool(result.item() == (value.item() if isinstance(value, np.generic) else value))
    if dtype.kind in "SU":
        return bool(result == np.array(value, dtype.kind))
    if dtype.kind in "mM" and np.asarray(value).dtype.kind not in "biu":  # a bare number counts in the dtype's unit
        time = dtype.type(value)
        return bool(np.isnat(time) or result == time)
    return True


def fill_operand(value: Any, dtype: DType, op: str) -> Node:
    """A constant as a 0-d node. A traced one must cast safely, since its value cannot be checked."""
    if not isinstance(known(value), Node):
        return constant(held(value, dtype, op), dtype)
    if dims.product(value.shape) != 1:
        raise ShapeError(f"{op}: a traced constant must be one value, not an array of shape {value.shape}")
    if not np.can_cast(value.dtype, dtype, "same_kind" if is_inexact(dtype) else "safe"):
        raise TypeError(f"{op}: {dtype} cannot hold every traced constant of dtype {value.dtype}")
    return cast(reshape(value, ()), dtype)
