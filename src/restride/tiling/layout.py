"""Where tiles are cut from the input, and where what becomes of them lands in the result. One axis at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from restride._support.dtypes import Array
from restride._support.errors import ShapeError
from restride._support.layout import ceil_div
from restride.ops.arguments import choice, for_each_axis, integers, trailing_axes

OP = "map_tiles"

Box: TypeAlias = tuple[slice, ...]


class Cuts(NamedTuple):
    """The tiles on one axis of the input. What lies outside `size` is padded by `mode`.

    On a periodic axis, a tile that lies across the ends is listed twice, first with a start that is `size` lower.
    """

    axis: int
    size: int
    window: int
    overlap: int
    margin: int
    starts: Array
    mode: str = "constant"
    is_periodic: bool = False

    @property
    def stride(self) -> int:
        return self.window - self.overlap

    @property
    def fits_one_tile(self) -> bool:
        """Whether one tile keeps all of the axis, and sees past its ends."""
        return self.size < self.window and self.size <= self.window - 2 * self.margin

    def around(self) -> "Cuts":
        """The tiles of an axis whose ends meet. They go all the way round, so the ends are like any other place."""
        kept = self.window - 2 * self.margin
        if not self.overlap or not self.size:
            return self
        if self.fits_one_tile:
            return self._replace(is_periodic=True)
        firsts = np.arange(0, self.size, self.stride)
        starts = np.concatenate([firsts[firsts + kept > self.size] - self.size, firsts]) - self.margin
        return self._replace(starts=starts, is_periodic=True)

    def crops(self, extent: int) -> bool:
        """Whether a function that turns the window into `extent` cells has cropped the margin itself."""
        return bool(self.margin) and extent == self.window - 2 * self.margin

    def grain(self, extent: int) -> int:
        """The fewest cells that such a function turns into a whole number of cells."""
        return 1 if self.crops(extent) or not extent else self.window // math.gcd(self.window, extent)

    def on_grain(self, grain: int) -> "Cuts":
        """With tiles that were shifted, centred or copied round the ends moved outward to a multiple of `grain`."""
        if self.is_periodic and not self.fits_one_tile:
            return self._replace(starts=np.where(self.starts < -self.margin, self.starts // grain * grain, self.starts))
        return self._replace(starts=np.append(self.starts[:-1], ceil_div(int(self.starts[-1]), grain) * grain))

    def reach(self, start: int, stop: int) -> "Reach":
        """How to make the cells from `start` to `stop`, which may pass the border."""
        first, before, after = max(start, 0), max(-start, 0), max(stop - self.size, 0)
        if self.mode == "wrap" and (before or after) and (start > 0 or stop < self.size):
            turns = range(start // self.size * self.size, stop, self.size)
            return Reach(tuple([slice(max(start - at, 0), min(stop - at, self.size)) for at in turns]), (0, 0), 0)
        mirrored = max(self.size - after - 1, 0) if after and self.mode in ("reflect", "symmetric") else first
        skipped = max(first - mirrored, 0)
        return Reach((slice(first - skipped, min(stop, self.size)),), (before, after), skipped)


class Reach(NamedTuple):
    """Join these `parts` of an axis, pad them by `widths`, and leave out the first `skipped` cells."""

    parts: tuple[slice, ...]
    widths: tuple[int, int]
    skipped: int


class Places(NamedTuple):
    """The tiles on one axis of the result.

    Tile `i` has `extent` cells from `origins[i]` on, and those from `low[i]` up to `high[i]` are kept. None of the
    three arrays ever falls.
    """

    axis: int
    size: int
    extent: int
    origins: Array
    low: Array
    high: Array

    def touching(self, cells: range) -> slice:
        """The tiles that keep any of `cells`."""
        return slice(np.searchsorted(self.high, cells.start, "right"), np.searchsorted(self.low, cells.stop))

    def within(self, cells: range) -> "Places":
        """The same tiles, for a result that holds `cells` alone."""
        origins, low, high = (
            edges[self.touching(cells)] - cells.start for edges in (self.origins, self.low, self.high)
        )
        return Places(self.axis, len(cells), self.extent, origins, low.clip(min=0), high.clip(max=len(cells)))

    def depth(self, cells: range) -> Array:
        """How many tiles keep each of `cells`."""
        part = self.within(cells)
        opened, closed = (np.bincount(edges, minlength=len(cells) + 1) for edges in (part.low, part.high))
        return (opened - closed)[:-1].cumsum()

    @property
    def greatest_depth(self) -> int:
        """The most tiles that keep one cell."""
        closed = np.searchsorted(self.high, self.low, "right")
        return int((np.arange(1, len(closed) + 1) - closed).max(initial=1))

    @property
    def stride(self) -> int:
        return int(np.diff(self.origins).max()) if len(self.origins) > 1 else self.extent

    def without_overlap(self) -> "Places":
        """Each cell left to the last tile that keeps it."""
        return self._replace(high=np.minimum(self.high, np.append(self.low[1:], self.size)))

    @property
    def overlaps(self) -> bool:
        return bool((self.high[:-1] > self.low[1:]).any())

    @property
    def covered(self) -> bool:
        return self.high.max(initial=0) == self.size


def cut_axes(shape: Sequence[int], window: Any, overlap: Any, axis: Any, edge: str, margin: Any) -> list[Cuts]:
    """The tiled axes, in the order in which the caller named them."""
    choice(edge, ("shift", "pad", "drop"), OP, "edge")
    windows = integers(window, OP, "window")
    axes = trailing_axes(axis, len(windows), len(shape), OP)
    if not axes:
        raise ShapeError(f"{OP}: window and axis must name at least one axis")
    overlaps = list(overlap) if isinstance(overlap, tuple | list) else np.atleast_1d(overlap).tolist()
    given = {"window": windows, "overlap": overlaps, "margin": integers(margin, OP, "margin")}
    columns = [for_each_axis(values, len(axes), OP, name) for name, values in given.items()]
    return [_cut(edge, position, shape[position], *options) for position, *options in zip(axes, *columns)]


def _cut(edge: str, axis: int, size: int, window: int, overlap: Any, margin: int) -> Cuts:
    if window < 1:
        raise ShapeError(f"{OP}: the window on axis {axis} must be at least 1, not {window}")
    stride = _stride(axis, window, overlap)
    if not 0 <= 2 * margin <= window - stride:
        raise ShapeError(
            f"{OP}: the margin on axis {axis} is {margin} and the overlap {window - stride} cells; "
            "the margin must not be negative, and the overlap must be at least twice the margin"
        )
    if size < window:
        return Cuts(axis, size, window, window - stride, margin, np.array([-((window - size) // 2)]))
    steps = (size - window) // stride if edge == "drop" else ceil_div(size - window, stride)
    starts = np.arange(steps + 1) * stride
    starts = starts.clip(max=size - window) if edge == "shift" else starts
    return Cuts(axis, size, window, window - stride, margin, starts)


def _stride(axis: int, window: int, overlap: Any) -> int:
    if isinstance(overlap, float | np.floating):
        if not 0 <= overlap < 1:
            raise ShapeError(f"{OP}: a fractional overlap must be at least 0 and below 1; axis {axis} has {overlap}")
        return max(1, int(window * (1 - overlap)))
    if not isinstance(overlap, int | np.integer):
        raise TypeError(f"{OP}: overlap must be an int (cells) or a float (a fraction), not {overlap!r}")
    if not 0 <= overlap < window:
        raise ShapeError(f"{OP}: the overlap on axis {axis} must be from 0 to below the window {window}, not {overlap}")
    return window - int(overlap)


def place(cuts: Cuts, extent: int) -> Places:
    """Where tiles land, given the `extent` that the function turns a window into."""
    axis, size, window, _, margin, starts, _, is_periodic = cuts
    if cuts.crops(extent) and is_periodic:
        origins, low, high = starts + margin, starts + margin, starts + margin + extent
    elif cuts.crops(extent):
        if size < 2 * margin:
            raise ShapeError(f"{OP}: fn crops a margin of {margin} from each side of axis {axis}, of extent {size}")
        size, origins, low, high = size - 2 * margin, starts, starts, starts + extent
    else:
        if not extent or (starts * extent % window).any() or (len(starts) > 1 and margin * extent % window):
            odd = starts[np.argmax(starts * extent % window)]
            raise ShapeError(
                f"{OP}: fn turns a window of {window} into {extent} cells on axis {axis}; under that scale the tiles' "
                f"starts (one is {odd}) and the margin ({margin}) must stay whole numbers of cells"
            )
        origins, margin = starts * extent // window, margin * extent // window
        has_border = not is_periodic or cuts.fits_one_tile
        low = origins + margin * ((starts > 0) | (not has_border))
        high = origins + extent - margin * ((starts + window < size) | (not has_border))
        size = ceil_div(size * extent, window)
    return Places(axis, size, extent, origins, low.clip(0, size), high.clip(0, size))


def place_one_cell(cuts: Cuts) -> Places:
    """Where tiles land that give one value along the axis. The extra copies on a periodic axis keep nothing."""
    copies = int(np.count_nonzero(cuts.starts < -cuts.margin)) if len(cuts.starts) > 1 else 0
    origins = np.arange(len(cuts.starts)) - copies
    return Places(cuts.axis, len(origins) - copies, 1, origins, origins.clip(min=0), (origins + 1).clip(min=0))


def spread(rank: int, axes: Iterable[Cuts | Places], values: Iterable[Any], other: Any) -> tuple[Any, ...]:
    """One entry for each of `rank` axes: `values` on the tiled ones, and `other` elsewhere."""
    return replaced((other,) * rank, axes, values)


def replaced(entries: Sequence[Any], axes: Iterable[Cuts | Places], values: Iterable[Any]) -> tuple[Any, ...]:
    """`entries` with `values` on the tiled axes."""
    result = list(entries)
    for tiled, value in zip(axes, values):
        result[tiled.axis] = value
    return tuple(result)


def extents_of(box: Iterable[slice]) -> tuple[int, ...]:
    return tuple([cells.stop - cells.start for cells in box])


def shifted(cells: slice, origin: int) -> slice:
    """`cells`, counted from `origin`."""
    return slice(cells.start - origin, cells.stop - origin)
