"""How a read of each primitive becomes reads of its operands.

A rule takes a piece whose row at `slot` is a flat index into the node. It may change the piece in place, and
returns the parts into which it had to split it.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from restride._support.dtypes import BOOL, INT64, Array, is_inexact, native
from restride._support.layout import ceil_div, dense_strides, every_offset
from restride._support.reductions import REDUCTION_BY, identity_of, total_dtype
from restride.graph import (
    Broadcast,
    Cast,
    Concat,
    Crops,
    Fold,
    Iota,
    Map,
    Node,
    Paste,
    Reduce,
    Resample,
    Reshape,
    Slice,
    Transpose,
    Unfold,
)
from restride.plan.bound import all_known, bound_grids, known, reduced_extents, shape_of
from restride.plan.boxes import balanced_tree
from restride.plan.buffers import Buffers
from restride.plan.folding import pull_fold
from restride.plan.model import Buffer
from restride.plan.piece import FREE, PINNED, Piece, Row, UnfusableError, combine, shifted
from restride.plan.splitting import SCRATCH, coordinate, cut, divide, restride

_BASE = 2048


class Context(Protocol):
    """What a rule may ask of the planner."""

    buffers: Buffers

    def table(self, node: Crops) -> int | None:
        """The position of the buffer that holds a node's starts, or None where the kernel computes them."""

    def known_starts(self, node: Crops) -> Array | None:
        """A node's starts, where the plan is made for one set of them."""

    def may_be_negative(self, node: Crops, column: int) -> bool:
        """False where one column of a node's starts is proved to hold no negative value."""


@functools.singledispatch
def pull(node: Node, piece: Piece, slot: int, context: Context) -> list[Piece]:
    raise NotImplementedError(f"the planner has no rule for {node.label}")


@pull.register
def _reshape(node: Reshape | Resample, piece: Piece, slot: int, context: Context) -> list[Piece]:
    """A resize is pulled only if it changes nothing."""
    piece.targets[slot] = node.x
    return [piece]


def _view(node: Node, piece: Piece, slot: int, strides: Sequence[int], offset: int = 0) -> list[Piece]:
    piece.targets[slot] = node.x
    return restride(piece, slot, shape_of(node), strides, offset)


@pull.register
def _transpose(node: Transpose, piece: Piece, slot: int, context: Context) -> list[Piece]:
    strides = dense_strides(shape_of(node.x))
    return _view(node, piece, slot, [strides[axis] for axis in node.axes])


@pull.register
def _slice(node: Slice, piece: Piece, slot: int, context: Context) -> list[Piece]:
    strides = list(dense_strides(shape_of(node.x)))
    offset = strides[node.axis] * known(node.start)
    strides[node.axis] *= known(node.step)
    return _view(node, piece, slot, strides, offset)


@pull.register
def _broadcast(node: Broadcast, piece: Piece, slot: int, context: Context) -> list[Piece]:
    shape = shape_of(node.x)
    return _view(node, piece, slot, [stride * (extent > 1) for extent, stride in zip(shape, dense_strides(shape))])


@pull.register
def _concat(node: Concat, piece: Piece, slot: int, context: Context) -> list[Piece]:
    inner = math.prod(shape_of(node)[node.axis + 1 :])
    length = shape_of(node)[node.axis] * inner
    edges = all_known(node.starts) if inner == 1 else _Scaled(all_known(node.starts), inner)
    parts = []
    for part, outer in divide(piece, slot, length):
        part.rows[slot], part.rows[SCRATCH] = combine(part.rows[slot], outer, -length), outer
        parts += cut(part, slot, edges)
    for part in parts:
        position = bisect_right(edges, part.rows[slot][0]) - 1
        start, stop = edges[position], edges[position + 1]
        row = combine(shifted(part.rows[slot], -start), part.rows.pop(SCRATCH), stop - start)
        part.point(slot, node.operands[position], row)
    return parts


class _Scaled(Sequence[int]):
    """A list times a factor, without the copy that would make many reads of a wide join quadratic."""

    def __init__(self, values: Sequence[int], factor: int) -> None:
        self._values, self._factor = values, factor

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, position: int) -> int:  # type: ignore[override]
        return self._values[position] * self._factor


@pull.register
def _elementwise(node: Cast | Map, piece: Piece, slot: int, context: Context) -> list[Piece]:
    row = piece.rows[slot]
    leaves = [piece.new_leaf(operand, row) for operand in node.operands]
    piece.define(slot, "cast" if isinstance(node, Cast) else node.op, node.dtype, leaves)
    return [piece]


@pull.register
def _reduce(node: Reduce, piece: Piece, slot: int, context: Context) -> list[Piece]:
    """A reduction of few terms is spelled out in the expression, where it fuses with its neighbours."""
    reduce, extents, dense = REDUCTION_BY[node.op], reduced_extents(node), dense_strides(shape_of(node.x))
    if 0 in extents:
        start = identity_of(reduce, native(node.dtype))
        value = piece.new_leaf(context.buffers.constant(start), piece.constant(0))
        piece.define(slot, "same", None, (piece.converted(value, start.dtype, node.dtype),))
        return [piece]
    dtype = total_dtype(reduce, node.dtype, wide=False)
    long = [axis for axis, extent in enumerate(extents) if extent > 1]
    offsets = every_offset([extents[axis] for axis in long], [dense[axis] for axis in long]).reshape(-1).tolist()
    parts = _view(node, piece, slot, dense)
    for part in parts:
        rows = [shifted(part.rows[slot], offset) for offset in offsets]
        terms = [part.converted(part.new_leaf(node.x, row), node.dtype, dtype) for row in rows]
        total = balanced_tree(terms, functools.partial(part.new_step, node.op, dtype))
        if reduce == "sum" and is_inexact(dtype):  # a sum starts from 0.0, so it is never -0.0
            zero = part.new_leaf(context.buffers.constant(np.zeros((), dtype)), part.constant(0))
            total = part.new_step("add", dtype, zero, total)
        part.define(slot, "same", None, (part.converted(total, dtype, node.dtype),))
    return parts


@pull.register
def _unfold(node: Unfold, piece: Piece, slot: int, context: Context) -> list[Piece]:
    dense, grids = dense_strides(shape_of(node.x)), bound_grids(node.grids)
    strides = [*dense, *[dense[grid.axis] * grid.dilation for grid in grids]]
    piece.rows[SCRATCH] = piece.constant(0)
    parts = [piece]
    for grid in grids:
        strides[grid.axis] *= grid.stride
        shift = (grid.windows - 1) * grid.stride - (grid.size - grid.span)
        if shift > 0:
            parts = [p for part in parts for p in coordinate(part, slot, shape_of(node), grid.axis, SCRATCH - 1)]
            parts = [p for part in parts for p in cut(part, SCRATCH - 1, [grid.windows - 1])]
            for part in parts:
                if part.rows.pop(SCRATCH - 1)[0] == grid.windows - 1:
                    part.rows[SCRATCH] = shifted(part.rows[SCRATCH], -shift * dense[grid.axis])
    parts = [p for part in parts for p in _view(node, part, slot, strides)]
    for part in parts:
        part.rows[slot] = shifted(part.rows[slot], part.rows.pop(SCRATCH)[0])
    return parts


@pull.register
def _crops(node: Crops, piece: Piece, slot: int, context: Context) -> list[Piece]:
    if PINNED in piece.tags and piece.draft.merging is not None:
        raise UnfusableError("overlapping windows cannot be summed straight from run-time positions")
    shape, starts = shape_of(node.x), context.known_starts(node)
    dense = dense_strides(shape)
    parts = coordinate(piece, slot, shape_of(node), 0, SCRATCH)
    if starts is not None:
        piece.draft.allowance += len(starts)
        parts = [p for part in parts for p in cut(part, SCRATCH, range(len(starts)))]
    parts = [p for part in parts for p in _view(node, part, slot, [0, *dense])]
    for part in parts:
        window = part.rows.pop(SCRATCH)
        if starts is not None:
            offset = sum(int(start) * dense[axis] for start, axis in zip(starts[window[0]], node.axes))
            part.rows[slot] = shifted(part.rows[slot], offset)
            continue
        table = context.table(node)
        picked = any(
            tag > FREE and extent > 1 and step for tag, extent, step in zip(part.tags, part.extents, window[1:])
        )
        if picked and table is not None:
            raise UnfusableError("its run-time positions are themselves picked at run time")
        for column, (axis, extent) in enumerate(zip(node.axes, all_known(node.window))):
            entry = shifted(combine(part.constant(0), window, len(node.axes)), column)
            if table is None:
                position = _position(node, column, part, entry, context)
                part.draft.shares_lanes = True
            else:
                position = part.new_leaf(table, combine(part.constant(0), entry, INT64.itemsize))
            part.add_loop(shape[axis] - extent + 1, position)
            part.rows[slot], window = (*part.rows[slot][:-1], dense[axis]), (*window, 0)
    return parts


def _position(node: Crops, column: int, piece: Piece, row: Row, context: Context) -> int:
    """The slot of an index that the kernel computes, as an unsigned integer. It is clamped from above later."""
    index, extent = node.operands[1], shape_of(node.x)[node.axes[column]]
    value, dtype = piece.new_leaf(index, row), index.dtype
    if node.bounds == "wrap" or context.may_be_negative(node, column):
        narrow = np.dtype(f"{dtype.kind}4")
        wide = narrow if dtype.itemsize <= 4 and extent < 2**31 else np.dtype(f"{dtype.kind}8")
        value, dtype = piece.converted(value, dtype, wide), wide

        def integer(number: int) -> int:
            return piece.new_leaf(context.buffers.integer(number, wide), piece.constant(0))

        if node.bounds == "wrap":
            value = piece.new_step("remainder", wide, value, integer(extent))
        elif node.bounds == "index":
            negative = piece.new_step("less", BOOL, value, integer(0))
            value = piece.new_step("where", wide, negative, piece.new_step("add", wide, value, integer(extent)), value)
        else:
            value = piece.new_step("maximum", wide, value, integer(0))
    return piece.converted(value, dtype, np.dtype(f"u{dtype.itemsize}"))


@pull.register
def _paste(node: Paste, piece: Piece, slot: int, context: Context) -> list[Piece]:
    raise UnfusableError("its windows are placed at run time")


@pull.register
def _fold(node: Fold, piece: Piece, slot: int, context: Context) -> list[Piece]:
    return pull_fold(node, piece, slot, context.buffers)


def count_in_two_digits(node: Iota, piece: Piece, slot: int, buffers: Buffers) -> list[Piece]:
    """A long count as `high * base + low`, which reads two short buffers instead of one as long as the data."""

    def digit(part: Piece, row: Row, count: int) -> int:
        buffer = buffers.once(("iota", count), Buffer("iota", (count,), (INT64.itemsize,), INT64))
        return part.new_leaf(buffer, combine(part.constant(0), row, INT64.itemsize))

    parts = divide(piece, slot, _BASE)
    for part, high in parts:
        base = part.new_leaf(buffers.integer(_BASE, INT64), part.constant(0))
        scaled = part.new_step("multiply", INT64, digit(part, high, ceil_div(known(node.count), _BASE)), base)
        part.define(slot, "add", INT64, (scaled, digit(part, combine(part.rows[slot], high, -_BASE), _BASE)))
    return [part for part, _ in parts]
