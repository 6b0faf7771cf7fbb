"""MNN Express's lazy variables. A shape that breaks a rule raises nothing: `info` is None, and `reason` says why."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import as_dtype, is_integer, native
from restride._support.errors import ShapeError
from restride.dialects._variables import Info, Input, Var, is_written
from restride.frontend.tensor import Tensor
from restride.graph import Node, constant, movement
from restride.ops.arguments import choice, index_operand, integers, one_axis
from restride.ops.joining import part_count

__all__ = ["Info", "Var", "const", "pad", "placeholder", "reshape", "shape", "split", "unstack"]

_FORMATS = ("NCHW", "NHWC")


def placeholder(shape: Sequence[int], data_format: str = "NCHW", dtype: Any = "float32") -> Var:
    """An input. While an extent is -1, it has `info` itself, and what is built from it has none."""
    return Input(shape, native(as_dtype(dtype)), choice(data_format, _FORMATS, "mnn", "data_format"))


def const(array: Any, data_format: str = "NCHW") -> Var:
    """An input that already holds a copy of `array`."""
    values = np.asarray(array)
    variable = placeholder(values.shape, data_format, values.dtype)
    variable.write(values)
    return variable


def shape(x: Var) -> Var:
    """The extents of `x` as an int32 vector, which can be read before `x` is written."""
    return Var(_extents, [_variable(x)], "NHWC")


def reshape(x: Var, shape: Any) -> Var:
    """The same elements under `shape`, a list or a `Var`.

    0 copies the input's extent at that position, unless `shape` is a `Var` tagged NHWC. -1 is what the other
    extents leave, and 0 if their product is 0.
    """
    x, target = _variable(x), _integer_variable(shape, "mnn.reshape", "shape")
    return Var(functools.partial(_reshaped, copies=target.data_format != "NHWC"), [x, target], x.data_format)


def split(x: Var, size_splits: Any, axis: int) -> list[Var]:
    """Pieces along an axis. One number is a count of equal pieces; more are sizes, of which one may be -1."""
    x, sizes, axis = _variable(x), integers(size_splits, "mnn.split", "size_splits"), operator.index(axis)
    count = part_count(sizes[0] if len(sizes) == 1 else len(sizes), "mnn.split")
    if count < 1:
        raise ShapeError(f"mnn.split: size_splits {sizes} must ask for at least one piece")
    edges = functools.lru_cache(1)(functools.partial(_edges, sizes))

    def piece(index: int, node: Node) -> Node:
        position = one_axis(axis, node.ndim, "mnn.split")
        start, stop = edges(node.shape[position])[index : index + 2]
        return movement.sliced(node, position, start, stop - start)

    return [Var(functools.partial(piece, index), [x], x.data_format) for index in range(count)]


def unstack(x: Var, axis: int = 0, count: int | None = None) -> list[Var]:
    """One variable for each of the first `count` indices of an axis; by default for all that it has now.

    Where that number cannot be told, the list holds one variable, whose `reason` says so.
    """
    x, axis = _variable(x), operator.index(axis)
    if count is None:
        extent = Var(lambda node: _extents(node, one_axis(axis, node.ndim, "mnn.unstack")), [x], x.data_format)
        found = extent.read()
        if found is None:
            return [Var(functools.partial(_uncounted, extent.reason), [], x.data_format)]
        count = int(found)
    wanted = part_count(operator.index(count), "mnn.unstack")
    if wanted < 0:
        raise ShapeError(f"mnn.unstack: count must not be negative, and is {wanted}")

    def piece(index: int, node: Node) -> Node:
        position = one_axis(axis, node.ndim, "mnn.unstack")
        if wanted > node.shape[position]:
            raise ShapeError(f"mnn.unstack: {wanted} outputs do not fit axis {position} of shape {node.shape}")
        return ops.squeeze(movement.sliced(node, position, index, 1), position)

    return [Var(functools.partial(piece, index), [x], x.data_format) for index in range(wanted)]


def pad(x: Var, paddings: Any, mode: str = "CONSTANT") -> Var:
    """A border of zeros (CONSTANT), or a mirrored one (REFLECT, SYMMETRIC) no wider than the axis allows.

    `paddings`, an array or a `Var` of any shape, is read flat, as a before and an after for each axis.
    """
    choice(mode, ("CONSTANT", "REFLECT", "SYMMETRIC"), "mnn.pad", "mode")
    x, widths = _variable(x), _integer_variable(paddings, "mnn.pad", "paddings")
    return Var(functools.partial(_padded, mode=mode), [x, widths], x.data_format)


def _variable(x: Any) -> Var:
    return x if isinstance(x, Var) else const(x)


def _integer_variable(value: Any, op: str, name: str) -> Var:
    return value if isinstance(value, Var) else const(Tensor(index_operand(value, op, name)).compute())


def _values(node: Node, op: str, name: str) -> list[int]:
    if node.shape != (0,) and not (is_integer(node.dtype) and is_written(node)):
        raise ShapeError(f"{op}: {name} must be integers that have been written, and is a {node.dtype} variable")
    return [] if node.shape == (0,) else Tensor(node).compute().reshape(-1).tolist()


def _extents(x: Node, axis: int | slice = slice(None)) -> Node:
    if max(x.shape, default=0) > np.iinfo(np.int32).max:
        raise ShapeError(f"mnn: the extents {x.shape} do not fit int32")
    return constant(x.shape[axis], np.dtype(np.int32))


def _uncounted(reason: str | None) -> Node:
    raise ShapeError(f"mnn.unstack: the number of outputs could not be told without count= ({reason})")


def _reshaped(x: Node, shape: Node, copies: bool) -> Node:
    given, extents = _values(shape, "mnn.reshape", "shape"), list(map(operator.index, x.shape))
    if copies and 0 in given[x.ndim :]:
        raise ShapeError(f"mnn.reshape: a 0 in {given} copies an extent that shape {x.shape} does not have")
    target = [extents[axis] if copies and extent == 0 else extent for axis, extent in enumerate(given)]
    if target.count(-1) == 1 and math.prod(target) == 0:
        target[target.index(-1)] = 0
    return ops.reshape(x, target)


def _edges(sizes: list[int], extent: int) -> list[int]:
    """Where each piece begins, and then the whole extent."""
    if len(sizes) == 1:
        lengths = [extent // sizes[0]] * sizes[0]
    elif sizes.count(-1) > 1:
        raise ShapeError(f"mnn.split: only one of the sizes {sizes} may be -1")
    else:
        lengths = [extent - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(lengths) != extent or min(lengths) < 0:
        raise ShapeError(f"mnn.split: size_splits {sizes} does not divide an axis of extent {extent} exactly")
    return [0, *itertools.accumulate(lengths)]


def _padded(x: Node, paddings: Node, mode: str) -> Node:
    flat = _values(paddings, "mnn.pad", "paddings")
    if len(flat) < 2 * x.ndim:
        raise ShapeError(f"mnn.pad: paddings {flat} must have two numbers for each axis of shape {x.shape}")
    widths = dict(zip(range(x.ndim), zip(flat[::2], flat[1::2])))
    for axis, pair in widths.items():
        widest = max(x.shape[axis] - (mode == "REFLECT"), 0)
        if mode != "CONSTANT" and max(pair) > widest:
            raise ShapeError(f"mnn.pad: {mode} can add at most {widest} cells on each side of axis {axis}, not {pair}")
    return ops.pad(x, widths, mode.lower())
