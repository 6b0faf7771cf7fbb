"""Operators that copy elements to new places."""

import math
from collections.abc import Sequence

import numpy as np

from restride import ops
from restride._support.dtypes import BOOL, INT64
from restride.frontend.torch.operators.creation import positions
from restride.frontend.torch.operators.table import (
    Call,
    Operand,
    UnsupportedError,
    axis_of,
    converted,
    extents,
    rule,
    widened,
)
from restride.graph import Iota, Node, Paste, apply, broadcast, cast, full, reshape, unknowns
from restride.graph.elementwise import Term, masked
from restride.graph.movement import concat, sliced, transpose
from restride.ops.selection import key_along_axis, select


@rule("cat")
def _cat(call: Call, tensors: Sequence[Node], dim: int = 0) -> Node:
    return concat([converted(x, call.dtype) for x in tensors if 0 not in x.shape], dim % len(call.shape))


@rule("stack")
def _stack(call: Call, tensors: Sequence[Node], dim: int = 0) -> Node:
    return ops.stack([converted(x, call.dtype) for x in tensors], dim)


@rule("flip")
def _flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return ops.flip(x, tuple(dims)) if x.ndim else x


@rule("roll")
def _roll(call: Call, x: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    return ops.roll(x, list(shifts), tuple(dims) or None)


@rule("rot90")
def _rot90(call: Call, x: Node, k: int = 1, dims: Sequence[int] = (0, 1)) -> Node:
    first, second = dims
    x = ops.flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return ops.swapaxes(x, first, second) if k % 2 else x


@rule("repeat")
def _repeat(call: Call, x: Node, repeats: Sequence[int]) -> Node:
    return ops.tile(x, list(repeats))


def _widths(x: Node, pad: Sequence[int]) -> dict[int, tuple[int, int]]:
    return {x.ndim - 1 - position: pair for position, pair in enumerate(zip(pad[::2], pad[1::2]))}


@rule("constant_pad_nd")
def _constant_pad(call: Call, x: Node, pad: Sequence[int], value: float = 0) -> Node:
    return ops.pad(x, _widths(x, pad), constant_values=converted(value, x.dtype))


def _padded_then_cropped(x: Node, pad: Sequence[int], mode: str) -> Node:
    x = ops.pad(x, _widths(x, [max(width, 0) for width in pad]), mode)
    return ops.pad(x, _widths(x, [min(width, 0) for width in pad]), "edge")


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _reflection_pad(call: Call, x: Node, pad: Sequence[int]) -> Node:
    return _padded_then_cropped(x, pad, "reflect")


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _replication_pad(call: Call, x: Node, pad: Sequence[int]) -> Node:
    return _padded_then_cropped(x, pad, "edge")


def _regrouped(x: Node, kept: int, parts: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Node:
    """The axes after the first `kept` are cut into `parts`, put in `order`, and joined into `shape`."""
    cut = reshape(x, (*x.shape[:kept], *parts))
    return reshape(transpose(cut, [*range(kept), *[kept + axis for axis in order]]), shape)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Node, factor: int) -> Node:
    parts = (call.shape[-3], factor, factor, *extents(x)[-2:])
    return _regrouped(x, x.ndim - 3, parts, (0, 3, 1, 4, 2), call.shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: Call, x: Node, factor: int) -> Node:
    parts = (extents(x)[-3], call.shape[-2], factor, call.shape[-1], factor)
    return _regrouped(x, x.ndim - 3, parts, (0, 2, 4, 1, 3), call.shape)


@rule("channel_shuffle", "native_channel_shuffle")
def _channel_shuffle(call: Call, x: Node, groups: int) -> Node:
    parts = (groups, call.shape[1] // groups, math.prod(call.shape[2:]))
    return _regrouped(x, 1, parts, (1, 0, 2), call.shape)


Pair = Sequence[int]


@rule("im2col")
def _im2col(call: Call, x: Node, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Node:
    windows = ops.unfold(x, kernel, stride, dilation=dilation, padding=padding)
    return reshape(ops.moveaxis(windows, (-2, -1), (-4, -3)), call.shape)


@rule("col2im")
def _col2im(call: Call, x: Node, size: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Node:
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(size, kernel, dilation, padding, stride)]
    windows = ops.moveaxis(reshape(x, (*call.shape[:-2], *kernel, *counts)), (-2, -1), (-4, -3))
    return ops.fold(windows, size, stride, dilation=dilation, padding=padding)


def _diagonals(call: Call) -> Term:
    return Term(positions(call.shape, -1)) - Term(positions(call.shape, -2))


@rule("tril")
def _tril(call: Call, x: Node, diagonal: int = 0) -> Node:
    return masked(x, (_diagonals(call) > diagonal).node, keep=False)


@rule("triu")
def _triu(call: Call, x: Node, diagonal: int = 0) -> Node:
    return masked(x, (_diagonals(call) < diagonal).node, keep=False)


@rule("slice_scatter")
def _slice_scatter(
    call: Call, x: Node, part: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    return ops.assign(x, (*[slice(None)] * axis_of(x, dim), slice(start, end, step)), converted(part, x.dtype))


@rule("select_scatter")
def _select_scatter(call: Call, x: Node, part: Node, dim: int, index: int) -> Node:
    return ops.assign(x, (*[slice(None)] * axis_of(x, dim), index), converted(part, x.dtype))


def _never_from_the_end(index: Node, extent: int) -> Node:
    """Where PyTorch refuses a negative index, that index goes out of bounds."""
    term = Term(cast(index, INT64))
    return term.replaced(term < 0, extent).node


@rule("index_select")
def _index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    x = x if x.ndim else reshape(x, (1,))
    return reshape(ops.take(x, _never_from_the_end(index, extents(x)[dim]), dim), call.shape)


@rule("embedding", fuses_well=False)
def _embedding(
    call: Call, table: Node, index: Node, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Node:
    if call.tracked and (padding_idx >= 0 or scale_grad_by_freq or sparse):
        raise UnsupportedError("has a gradient that is sparse, scaled or skips the padding")
    return _index_select(call, table, 0, index)


def _along(x: Node, dim: int, index: Node) -> tuple[Node, ...]:
    return key_along_axis(_trimmed(x, index, axis_of(x, dim)), _never_from_the_end(index, extents(x)[dim]), dim)


def _trimmed(x: Node, index: Node, whole: int | None = None) -> Node:
    """`x`, no longer than `index` on any axis but one."""
    for axis, extent in enumerate(index.shape):
        x = x if axis == whole else sliced(x, axis, 0, extent)
    return x


@rule("gather", fuses_well=False)
def _gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if sparse_grad or not (x.ndim and index.ndim):
        raise UnsupportedError("has a sparse gradient, or an operand with no axes")
    return ops.getitem(x, _along(x, dim, index))


@rule("scatter.value", "scatter.src", fuses_well=False)
def _scatter(call: Call, x: Node, dim: int, index: Node, source: Operand) -> Node:
    if not (x.ndim and index.ndim) or (call.tracked and isinstance(source, Node)):
        raise UnsupportedError("needs the gradient of its source, or has an operand with no axes")
    values = _trimmed(source, index) if isinstance(source, Node) else converted(source, x.dtype)
    return ops.assign(x, _along(x, dim, index), values)


def _key(indices: Sequence[Node | None]) -> tuple[Node | slice, ...]:
    if any(index is not None and index.dtype == np.uint8 for index in indices):
        raise UnsupportedError("takes a mask of bytes; use a mask of booleans")
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    return ops.getitem(x, _key(indices))


@rule("index_put")
def _index_put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    by_mask = all(index is None or index.dtype == BOOL for index in indices)
    # PyTorch gives a gradient also to a value that a later one overwrites.
    if accumulate or (call.tracked and not by_mask and not _is_constant(values)):
        raise UnsupportedError("accumulates, or needs the gradient of values that may land on one cell")
    if by_mask and math.prod(extents(values)) != 1:
        raise UnsupportedError("needs one value for each true cell; use torch.where")
    return ops.assign(x, _key(indices), converted(values, x.dtype))


def _is_constant(x: Node) -> bool:
    return all(source.data is not None for source in unknowns([x])[0])


@rule("index_fill")
def _index_fill(call: Call, x: Node, dim: int, index: Node, value: Operand) -> Node:
    return _index_put(call, x, [*[None] * axis_of(x, dim), index], converted(value, x.dtype))


@rule("index_add", fuses_well=False)
def _index_add(call: Call, x: Node, dim: int, index: Node, source: Node, alpha: float = 1) -> Node:
    if not x.ndim or alpha != 1:
        raise UnsupportedError("has an alpha, or an operand with no axes")
    axis, count = axis_of(x, dim), math.prod(extents(index))
    rows = ops.expand_dims(ops.moveaxis(widened(source), axis, 0), axis + 1)
    zero = np.zeros((), rows.dtype)
    total = Paste((rows, reshape(index, (count, 1))), "sum", zero, (axis,), (x.shape[axis],), "raise")
    return apply("add", widened(x), total)


@rule("index_copy")
def _index_copy(call: Call, x: Node, dim: int, index: Node, source: Node) -> Node:
    return _index_put(call, x, [*[None] * axis_of(x, dim), _never_from_the_end(index, extents(x)[dim])], source)


@rule("take")
def _take(call: Call, x: Node, index: Node) -> Node:
    return ops.take(x, index)


@rule("scatter_add", fuses_well=False)
def _scatter_add(call: Call, x: Node, dim: int, index: Node, source: Node) -> Node:
    cells = select(x, _along(x, dim, index)).positions()
    terms = reshape(widened(_trimmed(source, index)), (cells.shape[0], *[1] * x.ndim))
    total = Paste((terms, cells), "sum", np.zeros((), terms.dtype), tuple(range(x.ndim)), x.shape, "raise")
    return apply("add", widened(x), total)


@rule("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Node, line: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    length = extents(line)[-1]
    rows, columns = np.arange(length) + max(-offset, 0), np.arange(length) + max(offset, 0)
    placed = ops.assign(ops.moveaxis(x, (dim1, dim2), (-2, -1)), (..., rows, columns), converted(line, x.dtype))
    return ops.moveaxis(placed, (-2, -1), (dim1, dim2))


@rule("one_hot")
def _one_hot(call: Call, x: Node, classes: int) -> Node:
    checked = ops.take(Iota((), classes), _never_from_the_end(x, classes), 0)
    return apply("equal", broadcast(reshape(checked, (*x.shape, 1)), call.shape), positions(call.shape, -1))


@rule("where")
def _where(call: Call, condition: Node, a: Operand, b: Operand) -> Node:
    if condition.dtype != BOOL:
        raise UnsupportedError("takes a mask of bytes; use a mask of booleans")
    operands = (converted(condition, BOOL), converted(a, call.dtype), converted(b, call.dtype))
    return apply("where", *[broadcast(operand, call.shape) for operand in operands])


@rule("masked_fill")
def _masked_fill(call: Call, x: Node, mask: Node, value: Operand) -> Node:
    return _where(call, mask, value, x)


@rule("diag_embed")
def _diag_embed(call: Call, x: Node, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Node:
    side = extents(x)[-1] + abs(offset)
    square = call._replace(shape=(*extents(x)[:-1], side, side))
    columns = ops.expand_dims(ops.pad(x, {x.ndim - 1: (max(offset, 0), max(-offset, 0))}), -2)
    on_diagonal = _diagonals(square).equals(offset).node
    placed = apply("where", on_diagonal, broadcast(columns, square.shape), full(square.shape, x.dtype))
    return ops.moveaxis(placed, (-2, -1), (dim1, dim2))
