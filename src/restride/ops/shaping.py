"""Operations that change extents or the order of axes."""

from collections.abc import Sequence
from typing import Any

from restride._support.errors import ShapeError
from restride.graph import Dim, Extent, Node, dims, movement, require
from restride.ops.arguments import choice, integers, one_axis, several_axes


def reshape(x: Node, shape: Any, order: str = "C") -> Node:
    """The same elements under a new shape, in which one extent may be -1."""
    target = integers(shape, "reshape", "shape")
    if choice(order, ("C", "F"), "reshape", "order") == "F":
        return transpose(reshape(transpose(x), target[::-1]))
    size = dims.product(x.shape)
    misfit = ("reshape: cannot reshape an array of shape {} into {}", x.shape, tuple(target))
    inferred = [dims.equal(extent, -1) for extent in target]
    x = require(x, dims.less(sum(inferred), 2), "reshape: only one extent of {} may be -1", tuple(target))
    x = require(x, dims.both(*[dims.at_least(extent, -1) for extent in target]), *misfit)
    factors = [dims.where(free, 1, extent) for free, extent in zip(inferred, target)]
    given = dims.product(factors)
    any_inferred = dims.either(*inferred)
    x = require(x, dims.where(any_inferred, dims.less(0, given), 1), *misfit)
    rest = _quotient(size, factors)
    x = require(x, dims.equal(given * dims.where(any_inferred, rest, 1), size), *misfit)
    return movement.reshape(x, [dims.where(free, rest, extent) for free, extent in zip(inferred, target)])


def _quotient(size: Extent, factors: Sequence[Extent]) -> Extent:
    """`size` over the product of positive factors, with those that it provably holds cancelled."""
    if dims.is_known(size, *factors):
        return size // dims.maximum(dims.product(factors), 1)
    divisor: Extent = 1
    for factor in factors:
        cancelled = dims.exact_quotient(size, factor)
        size, divisor = (size, divisor * factor) if cancelled is None else (cancelled, divisor)
    return size // dims.maximum(divisor, 1)


def transpose(x: Node, axes: Any = None) -> Node:
    """The axes in a new order; by default reversed."""
    order = range(x.ndim)[::-1] if axes is None else several_axes(axes, x.ndim, "transpose")
    if len(order) != x.ndim:
        raise ShapeError(f"transpose: axes {tuple(order)} must name each axis of shape {x.shape} once")
    return movement.transpose(x, order)


def moveaxis(x: Node, source: Any, destination: Any) -> Node:
    """Axes moved to new positions, with the others left in order."""
    sources, destinations = several_axes(source, x.ndim, "moveaxis"), several_axes(destination, x.ndim, "moveaxis")
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis: source {sources} and destination {destinations} must be equally long")
    moved = dict(zip(destinations, sources))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return movement.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def swapaxes(x: Node, axis1: Any, axis2: Any) -> Node:
    """Two axes exchanged."""
    a, b = one_axis(axis1, x.ndim, "swapaxes"), one_axis(axis2, x.ndim, "swapaxes")
    return movement.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def squeeze(x: Node, axis: Any = None) -> Node:
    """Without the named axes of extent 1; by default without all of them."""
    if axis is None:
        if any(isinstance(dims.equal(extent, 1), Dim) for extent in x.shape):
            raise ShapeError(f"squeeze: name the axes, since an unknown extent of shape {x.shape} may or may not be 1")
        axis = [position for position, extent in enumerate(x.shape) if extent == 1]
    if not x.ndim and integers(axis, "squeeze", "axis") in ([0], [-1]) and not isinstance(axis, tuple):
        return x  # as in NumPy
    axes = several_axes(axis, x.ndim, "squeeze")
    for position in axes:
        rule = "squeeze: axis {} of shape {} must have extent 1"
        x = require(x, dims.equal(x.shape[position], 1), rule, position, x.shape)
    return movement.reshape(x, [extent for position, extent in enumerate(x.shape) if position not in axes])


def expand_dims(x: Node, axis: Any) -> Node:
    """With new axes of extent 1 at the named positions of the result."""
    ndim = x.ndim + len(integers(axis, "expand_dims", "axis"))
    axes, extents = several_axes(axis, ndim, "expand_dims"), iter(x.shape)
    return movement.reshape(x, [1 if position in axes else next(extents) for position in range(ndim)])


def broadcast_to(x: Node, shape: Any) -> Node:
    """Repeated up to `shape`, by NumPy's broadcasting rule."""
    return broadcast_for(x, integers(shape, "broadcast_to", "shape"), "broadcast_to")


def broadcast_for(x: Node, shape: Sequence[Extent], op: str) -> Node:
    fits = [dims.either(dims.equal(a, 1), dims.equal(a, b)) for a, b in zip(x.shape[::-1], shape[::-1])]
    valid = dims.both(int(x.ndim <= len(shape)), *fits, *[dims.at_least(extent, 0) for extent in shape])
    return movement.broadcast(
        require(x, valid, "{}: cannot broadcast shape {} to {}", op, x.shape, tuple(shape)), shape
    )


def broadcast_together(operands: Sequence[Node], op: str) -> list[Node]:
    shape: list[Extent] = [1] * max(operand.ndim for operand in operands)
    for operand in operands:
        for position, extent in enumerate(operand.shape, len(shape) - operand.ndim):
            shape[position] = _common_extent(shape[position], extent)
    return [broadcast_for(operand, shape, op) for operand in operands]


def _common_extent(a: Extent, b: Extent) -> Extent:
    if dims.is_known(b):
        a, b = b, a
    return dims.where(dims.equal(a, 1), b, a)
