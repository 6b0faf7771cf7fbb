"""The banded matrix that resizes one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.symbolic import cells, length_of

BYTE_MAX = 255


def is_summed(weights: Array) -> Array:
    """Which taps of a band count."""
    return (weights != 0) | np.signbit(weights)


class Band(NamedTuple):
    """Result `i` is the sum of `weights[i, t] * x[cells[i, t]]`, from 0 and in the order of `t`.

    Taps of weight +0 come last in their row, and are left out of the sum. One of -0 is summed, and so passes on a NaN.
    With `bits`, weights are integers with so many fractional bits, and each sum is rounded and saturated to the range
    of a byte.
    """

    cells: Array
    weights: Array
    bits: int = 0

    @property
    def first_row(self) -> int:
        """Like `first_cell`, it is 0 here: only a `SymbolicBand` is a part of a larger table."""
        return 0

    @property
    def first_cell(self) -> int:
        return 0

    @property
    def length(self) -> int:
        return len(self.cells)

    @property
    def taps(self) -> int:
        return self.cells.shape[1]

    def is_identity(self, size: int) -> bool:
        same = self.cells.shape == (size, 1) and np.array_equal(self.cells[:, 0], np.arange(size))
        return same and bool((self.weights == 1 << self.bits).all())

    def part(self, rows: range) -> tuple[Band, range]:
        """Some rows, with their cells counted from the first that they read, and the cells that they read."""
        cells, weights = self.cells[rows.start : rows.stop], self.weights[rows.start : rows.stop]
        low = int(cells.min())
        return Band(cells - low, weights, self.bits), range(low, int(cells.max()) + 1)

    def reach(self, firsts: Array, length: int) -> tuple[Array, Array]:
        """The least and the greatest cell that `length` rows read, from each of `firsts` on."""
        firsts, which = np.unique(firsts, return_inverse=True)
        rows = firsts[:, None] + np.arange(length)
        return self.cells.min(1)[rows].min(1)[which], self.cells.max(1)[rows].max(1)[which]

    def envelope(self) -> Array:
        """For each row the least cell that it or a later one reads, and then the greatest of it or an earlier one."""
        least = np.minimum.accumulate(self.cells.min(1)[::-1])[::-1]
        return np.concatenate([least, np.maximum.accumulate(self.cells.max(1))])


class SymbolicBand(NamedTuple):
    """Stands for the band at position `number` among a recipe's, or for `length` of its rows from `first_row` on.

    Only its envelope can be looked at. Its cells count from `first_cell`.
    """

    number: int
    length: int
    taps: int
    bits: int
    changes_nothing: int
    least: Callable[[int], int]
    greatest: Callable[[int], int]
    first_row: int = 0
    first_cell: int = 0

    def is_identity(self, size: int) -> bool:
        return bool(self.changes_nothing)

    def part(self, rows: range) -> tuple[SymbolicBand, range]:
        low, high = self.least(rows.start), self.greatest(rows.stop - 1)
        return self._replace(length=length_of(rows), first_row=rows.start, first_cell=low), cells(low, high + 1)

    def reach(self, firsts: Array, length: int) -> tuple[Array, Array]:
        rows = firsts + self.first_row
        low, high = [self.least(row) for row in rows], [self.greatest(row + length - 1) for row in rows]
        return np.array(low, object) - self.first_cell, np.array(high, object) - self.first_cell


class Pass(NamedTuple):
    axis: int
    band: Band
