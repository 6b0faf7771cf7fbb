"""The banded matrix that resizes one axis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array

BYTE_MAX = 255


class Band(NamedTuple):
    """Result `i` is the sum of `weights[i, t] * x[cells[i, t]]`, from 0 and in the order of `t`.

    Taps of zero weight come last in their row, and are left out of the sum. With `bits`, weights are integers with so
    many fractional bits, and each sum is rounded and saturated to the range of a byte.
    """

    cells: Array
    weights: Array
    bits: int = 0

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


class Pass(NamedTuple):
    axis: int
    band: Band
