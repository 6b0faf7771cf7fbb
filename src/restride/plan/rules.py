"""How a read of each primitive becomes reads of its operands.

A rule takes a piece whose row at `slot` is a flat index into the node. It may change the piece in place, and
returns the parts into which it had to split it.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from restride._support.dtypes import Array, is_inexact
from restride._support.layout import ceil_div, dense_strides
from restride._support.reductions import COMBINERS
from restride.graph import Broadcast, Cast, Concat, Crops, Fold, Map, Paste, Reshape, Slice, Transpose, Unfold
from restride.plan.piece import FREE, PINNED, Piece, Row, UnfusableError, combine, shifted
from restride.plan.splitting import SCRATCH, coordinate, cut, divide, restride

MAX_READS = 64
MAX_STEPS = 192
MAX_TERMS = 32

Concrete = Any
"""A node of a bound graph, whose extents are all ints."""


class Context(Protocol):
    def constant(self, value: Array) -> int:
        """The position of a buffer that holds `value`."""

    def table(self, node: Concrete) -> int:
        """The position of the buffer that holds a node's starts."""

    def known_starts(self, node: Concrete) -> Array | None:
        """A node's starts, where the plan is made for one set of them."""


def _reshape(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    piece.targets[slot] = node.x
    return [piece]


def _view(node: Concrete, piece: Piece, slot: int, strides: list[int], offset: int = 0) -> list[Piece]:
    piece.targets[slot] = node.x
    return restride(piece, slot, node.shape, strides, offset)


def _transpose(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    strides = dense_strides(node.x.shape)
    return _view(node, piece, slot, [strides[axis] for axis in node.axes])


def _slice(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    strides = list(dense_strides(node.x.shape))
    offset = strides[node.axis] * node.start
    strides[node.axis] *= node.step
    return _view(node, piece, slot, strides, offset)


def _broadcast(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    shape = node.x.shape
    return _view(node, piece, slot, [stride * (extent > 1) for extent, stride in zip(shape, dense_strides(shape))])


def _concat(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    inner = math.prod(node.shape[node.axis + 1 :])
    length = node.shape[node.axis] * inner
    edges: Any = node.starts if inner == 1 else _Scaled(node.starts, inner)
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


class _Scaled:
    """A list times a factor, without the copy that would make many reads of a wide join quadratic."""

    def __init__(self, values: list[int], factor: int) -> None:
        self._values, self._factor = values, factor

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, position: int) -> int:
        return self._values[position] * self._factor


def _elementwise(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    row = piece.rows[slot]
    leaves = [piece.new_leaf(operand, row) for operand in node.operands]
    piece.define(slot, "cast" if isinstance(node, Cast) else node.op, node.dtype, leaves)
    _check_size(piece)
    return [piece]


def _check_size(piece: Piece) -> None:
    if len(piece.targets) > MAX_READS or len(piece.steps) > MAX_STEPS:
        raise UnfusableError(f"one expression would pass {MAX_READS} reads or {MAX_STEPS} steps")


def _unfold(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    dense = dense_strides(node.x.shape)
    strides = [*dense, *[dense[grid.axis] * grid.dilation for grid in node.grids]]
    piece.rows[SCRATCH] = piece.constant(0)
    parts = [piece]
    for grid in node.grids:
        strides[grid.axis] *= grid.stride
        shift = (grid.count - 1) * grid.stride - (grid.size - grid.span)
        if shift > 0:
            parts = [p for part in parts for p in coordinate(part, slot, node.shape, grid.axis, SCRATCH - 1)]
            parts = [p for part in parts for p in cut(part, SCRATCH - 1, [grid.count - 1])]
            for part in parts:
                if part.rows.pop(SCRATCH - 1)[0] == grid.count - 1:
                    part.rows[SCRATCH] = shifted(part.rows[SCRATCH], -shift * dense[grid.axis])
    parts = [p for part in parts for p in _view(node, part, slot, strides)]
    for part in parts:
        part.rows[slot] = shifted(part.rows[slot], part.rows.pop(SCRATCH)[0])
    return parts


def _crops(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    if PINNED in piece.tags:
        raise UnfusableError("overlapping windows cannot be summed straight from run-time positions")
    dense, starts = dense_strides(node.x.shape), context.known_starts(node)
    parts = coordinate(piece, slot, node.shape, 0, SCRATCH)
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
        if any(tag != FREE and extent > 1 and step for tag, extent, step in zip(part.tags, part.extents, window[1:])):
            raise UnfusableError("its run-time positions are themselves picked at run time")
        for column, (axis, extent) in enumerate(zip(node.axes, node.window)):
            entry = shifted(combine(part.constant(0), window, 8 * len(node.axes)), 8 * column)
            part.add_loop(node.x.shape[axis] - extent + 1, part.new_leaf(context.table(node), entry))
            part.rows[slot], window = (*part.rows[slot][:-1], dense[axis]), (*window, 0)
    return parts


def _paste(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    raise UnfusableError("its windows are placed at run time")


def _fold(node: Concrete, piece: Piece, slot: int, context: Context) -> list[Piece]:
    """Where few windows overlap, cut the piece until the same ones cover all of a part, and combine their reads."""
    axes = [_FoldAxis(node, position) for position in range(len(node.grids))]
    axes.sort(key=lambda axis: axis.grid.axis)
    if math.prod(axis.depth for axis in axes) > MAX_TERMS:
        raise UnfusableError(f"more than {MAX_TERMS} windows overlap")
    parts = [piece]
    for axis in axes:
        parts = [p for part in parts for p in axis.split(part, slot)]
    strides = list(dense_strides(node.x.shape)[: node.ndim])
    for axis in axes:
        strides[axis.grid.axis] = 0
    parts = [p for part in parts for p in restride(part, slot, node.shape, strides, 0)]
    for part in parts:
        rows = []
        for offsets in itertools.product(*[axis.terms(part) for axis in axes]):
            rows.append(tuple(map(sum, zip(part.rows[slot], *offsets))))
        _define_merge(node, part, slot, rows, context)
    return parts


def _define_merge(node: Concrete, piece: Piece, slot: int, rows: list[Row], context: Context) -> None:
    if not rows:
        piece.point(slot, context.constant(node.fill), piece.constant(0))
        return
    terms = [(node.x, row) for row in (rows[-1:] if node.reduce == "last" else rows)]
    if node.reduce == "sum" and is_inexact(node.dtype):  # 0.0 + -0.0 is 0.0, as in an accumulate stage
        terms.insert(0, (context.constant(np.zeros((), node.dtype)), piece.constant(0)))
    total, *others = [piece.new_leaf(*term) for term in terms]
    for other in others:
        total = piece.define(piece.new_slot(), COMBINERS[node.reduce], node.dtype, (total, other))
    piece.define(slot, "same", None, (total,))
    _check_size(piece)


class _FoldAxis:
    """One axis of a fold. Cell `block * stride + phase` is covered by window `block - lag`, for a few lags."""

    def __init__(self, node: Concrete, position: int) -> None:
        self.grid = grid = node.grids[position]
        self._shape = node.shape
        dense = dense_strides(node.x.shape)
        self._window_stride, self._tap_stride = dense[grid.axis], dense[node.ndim + position]
        self._block, self._phase, self._cell = (SCRATCH - 3 * position - n for n in range(3))
        self._last = grid.size - grid.span
        self._shifted = (grid.count - 1) * grid.stride > self._last
        self._regular = grid.count - self._shifted
        self._stride = grid.stride if self._regular > 1 else grid.size
        if grid.dilation > 1 and grid.window > 1 and self._shifted:
            raise UnfusableError("its last window is both shifted and dilated")
        self._dilated = grid.dilation > 1 and grid.window > 1
        self.depth = grid.window if self._dilated else ceil_div(grid.window, self._stride)

    def _lags(self) -> list[tuple[int, int, int, int]]:
        """Each lag with the phases that it covers and its tap at the first of them, earliest window first."""
        grid, stride = self.grid, self._stride
        if self._dilated:
            places = [(*divmod(tap * grid.dilation, stride), tap) for tap in reversed(range(grid.window))]
            return [(lag, phase, phase + 1, tap) for lag, phase, tap in places]
        return [(lag, 0, min(stride, grid.window - lag * stride), lag * stride) for lag in reversed(range(self.depth))]

    def split(self, piece: Piece, slot: int) -> list[Piece]:
        lags = self._lags()
        blocks = sorted({edge for lag, *_ in lags for edge in (lag, lag + self._regular)})
        phases = sorted({edge for _, first, stop, _ in lags for edge in (first, stop)})
        parts = coordinate(piece, slot, self._shape, self.grid.axis, self._cell)
        if self._shifted:
            parts = [p for part in parts for p in cut(part, self._cell, [self._last])]
        divided = [pair for part in parts for pair in divide(part, self._cell, self._stride)]
        for part, block in divided:
            part.rows[self._block], part.rows[self._phase] = block, combine(part.rows[self._cell], block, -self._stride)
        parts = [p for part, _ in divided for p in cut(part, self._block, blocks)]
        return [p for part in parts for p in cut(part, self._phase, phases)]

    def terms(self, piece: Piece) -> list[Row]:
        """What each covering window adds to the flat index into the windows."""
        block, phase, cell = (piece.rows.pop(slot) for slot in (self._block, self._phase, self._cell))
        base = combine(combine(piece.constant(0), block, self._window_stride), phase, self._tap_stride)
        terms = [
            shifted(base, (tap - first) * self._tap_stride - lag * self._window_stride)
            for lag, first, stop, tap in self._lags()
            if first <= phase[0] < stop and 0 <= block[0] - lag < self._regular
        ]
        if self._shifted and cell[0] >= self._last:
            start = self._regular * self._window_stride - self._last * self._tap_stride
            terms.append(combine(piece.constant(start), cell, self._tap_stride))
        return terms


RULES: dict[type, Callable[[Concrete, Piece, int, Context], list[Piece]]] = {
    Reshape: _reshape,
    Transpose: _transpose,
    Slice: _slice,
    Broadcast: _broadcast,
    Concat: _concat,
    Cast: _elementwise,
    Map: _elementwise,
    Unfold: _unfold,
    Crops: _crops,
    Fold: _fold,
    Paste: _paste,
}
