"""A fold in which few windows overlap, pulled into its readers as an ordinary expression."""

import itertools
import math

import numpy as np

from restride._support.dtypes import is_inexact
from restride._support.layout import ceil_div, dense_strides
from restride._support.reductions import COMBINERS
from restride.graph import Fold
from restride.plan.bound import bound_grids, shape_of
from restride.plan.buffers import Buffers
from restride.plan.piece import Piece, Row, Target, UnfusableError, combine, shifted
from restride.plan.splitting import SCRATCH, coordinate, cut, divide, restride

_MAX_OVERLAP = 32


def pull_fold(node: Fold, piece: Piece, slot: int, buffers: Buffers) -> list[Piece]:
    """Where few windows overlap, cut the piece until the same ones cover all of a part, and combine their reads."""
    axes = [_FoldAxis(node, position) for position in range(len(node.grids))]
    axes.sort(key=lambda axis: axis.grid.axis)
    if math.prod(axis.depth for axis in axes) > _MAX_OVERLAP:
        raise UnfusableError(f"more than {_MAX_OVERLAP} windows overlap")
    parts = [piece]
    for axis in axes:
        parts = [p for part in parts for p in axis.split(part, slot)]
    strides = list(dense_strides(shape_of(node.x))[: node.ndim])
    for axis in axes:
        strides[axis.grid.axis] = 0
    parts = [p for part in parts for p in restride(part, slot, shape_of(node), strides, 0)]
    for part in parts:
        rows = []
        for offsets in itertools.product(*[axis.terms(part) for axis in axes]):
            rows.append(tuple(map(sum, zip(part.rows[slot], *offsets))))
        _define_merge(node, part, slot, rows, buffers)
    return parts


def _define_merge(node: Fold, piece: Piece, slot: int, rows: list[Row], buffers: Buffers) -> None:
    if not rows:
        piece.point(slot, buffers.constant(node.fill), piece.constant(0))
        return
    terms: list[tuple[Target, Row]] = [(node.x, row) for row in (rows[-1:] if node.reduce == "last" else rows)]
    if node.reduce == "sum" and is_inexact(node.dtype):  # 0.0 + -0.0 is 0.0, as in an accumulate stage
        terms.insert(0, (buffers.constant(np.zeros((), node.dtype)), piece.constant(0)))
    total, *others = [piece.new_leaf(*term) for term in terms]
    for other in others:
        total = piece.new_step(COMBINERS[node.reduce], node.dtype, total, other)
    piece.define(slot, "same", None, (total,))


class _FoldAxis:
    """One axis of a fold. Cell `block * stride + phase` is covered by window `block - lag`, for a few lags."""

    def __init__(self, node: Fold, position: int) -> None:
        self.grid = grid = bound_grids(node.grids)[position]
        self._shape = shape_of(node)
        dense = dense_strides(shape_of(node.x))
        self._window_stride, self._tap_stride = dense[grid.axis], dense[node.ndim + position]
        self._block, self._phase, self._cell = (SCRATCH - 3 * position - n for n in range(3))
        self._last = grid.size - grid.span
        self._shifted = (grid.windows - 1) * grid.stride > self._last
        self._regular = grid.windows - self._shifted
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
