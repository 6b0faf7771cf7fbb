"""Resizing one axis is a product with a banded matrix. A filter is a convention for filling that matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from restride._support.bands import Band
from restride._support.dtypes import Array


def banded(cells: Array, weights: Array, size: int, bits: int = 0) -> Band:
    """A band from any taps. Those outside the axis must have no weight."""
    used = weights != 0
    order = np.argsort(~used, axis=1, kind="stable")[:, : max(int(used.sum(1).max()), 1)]
    rows = np.arange(len(cells))[:, None]
    cells, weights = np.clip(cells[rows, order], 0, size - 1), weights[rows, order]
    return Band(np.where(weights != 0, cells, cells[:, :1]), np.where(weights != 0, weights, 0), bits)


def with_zeros(cells: Array, weights: Array, kept: Array, size: int) -> Band:
    """A band of the taps that are `kept`, in which one of no weight still turns an infinity into NaN."""
    order = np.argsort(~kept, axis=1, kind="stable")[:, : max(int(kept.sum(1).max()), 1)]
    cells, weights, kept = (np.take_along_axis(part, order, 1) for part in (np.clip(cells, 0, size - 1), weights, kept))
    return Band(np.where(kept, cells, cells[:, :1]), np.where(kept, np.where(weights == 0, -0.0, weights), 0))


def picking(cells: Array, size: int) -> Band:
    return Band(np.clip(cells.astype(np.int64), 0, size - 1)[:, None], np.ones((len(cells), 1)))


def normalised(weights: Array) -> Array:
    """Each row over its sum, which is taken in order, as the C loops of image libraries take it."""
    total = weights.cumsum(1)[:, -1:]
    return weights / np.where(total == 0, 1, total)


def with_edges_repeated(cells: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Consecutive taps, with the weight of those outside the axis moved onto its first and last cell."""
    inside = np.clip(cells, 0, size - 1)
    folded = np.zeros_like(weights)
    np.add.at(folded, (np.arange(len(cells))[:, None], inside - inside[:, :1]), weights)
    return inside[:, :1] + np.arange(cells.shape[1]), folded


def in_fixed_point(weights: Array, bits: int) -> Array:
    return np.trunc(weights * (1 << bits) + np.copysign(0.5, weights))


def triangle(x: Array) -> Array:
    return np.maximum(1 - abs(x), 0)


def cubic(x: Array, a: float = -0.5) -> Array:
    """Keys' kernel."""
    x = abs(x)
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0))


def lanczos(x: Array, lobes: int = 3) -> Array:
    on_a_root = (x == np.rint(x)) & (x != 0)  # where the sine of a rounded pi is not quite 0
    return np.where((abs(x) < lobes) & ~on_a_root, np.sinc(x) * np.sinc(x / lobes), 0)


class Kernel(NamedTuple):
    """A function of the distance from a sample, which is 0 from `radius` on."""

    weight: Callable[[Array], Array]
    radius: float

    def around(self, positions: Array, stretch: float = 1) -> tuple[Array, Array]:
        """Consecutive cells near each position, and their weights. Cell `i` is at position `i`."""
        reach = math.ceil(self.radius * stretch)
        cells = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
        return cells, self.weight((cells - positions[:, None]) / stretch)


KERNELS = {"linear": Kernel(triangle, 1), "cubic": Kernel(cubic, 2), "lanczos": Kernel(lanczos, 3)}


def overlaps(low: Array, high: Array, unit: float) -> tuple[Array, Array]:
    """The cells, each `unit` long, that each stretch from `low` to `high` meets, and the lengths in common."""
    first = (low // unit).astype(np.int64)
    cells = first[:, None] + np.arange(int((high // unit - first).max()) + 1)
    common = np.minimum(high[:, None], (cells + 1) * unit) - np.maximum(low[:, None], cells * unit)
    return cells, np.maximum(common, 0).astype(np.float64)


def within(cells: Array, weights: Array, size: int) -> Band:
    """Taps outside the axis are dropped, and the rest renormalised."""
    return banded(cells, normalised(np.where((cells >= 0) & (cells < size), weights, 0)), size)


class Filter(Protocol):
    """An immutable value, so that equal filters share their bands. One that is a tuple may hold unknown extents."""

    def __hash__(self) -> int: ...

    def band(self, size: int, count: int) -> Band:
        """The matrix that takes `size` cells to `count`. Both are positive."""

    @property
    def picks(self) -> bool:
        """Whether each result is a copy of one cell, for any sizes."""


@functools.lru_cache(128, typed=True)
def band_of(filter: Filter, size: int, count: int) -> Band:
    return filter.band(size, count)


@dataclass(frozen=True)
class Standard:
    """The conventions of `rs.resize`. Positions are exact fractions, so a tap's weight is 0 where it should be."""

    method: str
    antialias: bool
    coordinates: str

    @property
    def picks(self) -> bool:
        return self.method == "nearest"

    def band(self, size: int, count: int) -> Band:
        index = np.arange(count)
        # Sample `i` is at `numerators[i] / unit`, where cell `j` is at `j`.
        if self.coordinates == "half_pixel":
            numerators, unit = (2 * index + 1) * size - count, 2 * count
        elif self.coordinates == "align_corners":
            numerators, unit = 2 * index * (size - 1), 2 * max(count - 1, 1)
        else:
            numerators, unit = 2 * index * size, 2 * count
        # Asymmetric coordinates count from a cell's corner, and the others from its centre.
        from_corner = numerators if self.coordinates == "asymmetric" else numerators + unit // 2
        if self.method == "nearest":
            return picking(from_corner // unit, size)
        if self.method == "area":
            return within(*overlaps(index * size, (index + 1) * size, count), size)
        kernel, stretched = KERNELS[self.method], self.antialias and size > count
        reach = math.ceil(kernel.radius * (size / count if stretched else 1))
        cells = (numerators // unit)[:, None] + np.arange(1 - reach, reach + 1)
        distances = (cells * unit - numerators[:, None]) / (unit * size / count if stretched else unit)
        return within(cells, kernel.weight(distances), size)


class Transposed(NamedTuple):
    """The adjoint of a filter."""

    forward: Filter

    @property
    def picks(self) -> bool:
        return False

    def band(self, size: int, count: int) -> Band:
        cells, weights, _ = band_of(self.forward, count, size)
        rows, taps = np.nonzero(weights)
        order = np.argsort(cells[rows, taps], kind="stable")
        rows, taps = rows[order], taps[order]
        columns = cells[rows, taps]
        starts = np.searchsorted(columns, np.arange(count))
        places = np.arange(len(rows)) - starts[columns]
        # A row with no taps points at its neighbour's, which keeps the cells of any stretch of rows close together.
        near = np.append(rows, rows[-1] if len(rows) else 0)[starts]
        longest = places.max(initial=0) + 1
        band = Band(near[:, None].repeat(longest, 1), np.zeros((count, longest)))
        band.cells[columns, places], band.weights[columns, places] = rows, weights[rows, taps]
        return band
