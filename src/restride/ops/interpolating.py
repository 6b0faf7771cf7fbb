"""PyTorch's conventions for resizing, which its dialect and its front end share."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from restride._support.bands import Band
from restride._support.dtypes import FLOAT32, FLOAT64, Array, DType, is_float
from restride.graph import Extent, Node, Resized, dims, filters
from restride.graph.elementwise import Term
from restride.graph.filters import KERNELS, Kernel
from restride.ops.resizing import resampled, resampled_bytes

_SHARP_CUBIC = Kernel(partial(filters.cubic, a=-0.75), 2)
_MOST_BITS, _WEIGHT_LIMIT = 22, 1 << 15
_SMALL_IMAGE = 128  # height plus width; up to this, nearest has a kernel of its own


class Interpolation(NamedTuple):
    """`method` is nearest, nearest-exact, area, linear, cubic or lanczos. `scale` is the factor that was asked for.

    Positions are rounded to `precision`, as PyTorch rounds them. With `on_bytes`, the weights fit 16 bits. A
    kernel with `shortcuts` disregards the scale of an axis that keeps its extent or, for nearest, doubles it.
    """

    method: str
    align_corners: bool
    antialias: bool
    scale: float | None
    precision: DType
    on_bytes: bool
    shortcuts: Extent

    @property
    def picks(self) -> bool:
        return self.method.startswith("nearest")

    def band(self, size: int, count: int) -> Band:
        index, real = np.arange(count), np.float32 if self.picks and self.shortcuts else self.precision.type
        if self.method == "area":
            low, high = index * size // count, -(-(index + 1) * size // count)
            return filters.within(*filters.overlaps(low, high, 1), size)
        if self.align_corners:
            step = real(size - 1) / real(count - 1) if count > 1 else real(0)
        else:
            disregarded = {"nearest": (size, 2 * size), "nearest-exact": ()}.get(self.method, (size,))
            plain = self.shortcuts and count in disregarded
            step = real(1 / self.scale) if self.scale and not plain else real(size) / real(count)
        if self.picks:
            positions = float(step) * (index + 0.5 * (self.method == "nearest-exact"))
            if self.method == "nearest-exact" and not self.shortcuts:
                positions = self._rounded(positions - 0.5) + 0.5
            return filters.picking(positions.astype(FLOAT32), size)
        cells, weights = (self._stretched if self.antialias else self._plain)(size, count, float(step))
        if not self.on_bytes:
            return self._of_floats(cells, weights, size, step)
        if not self.antialias:
            cells, weights = filters.with_edges_repeated(cells, weights, size)
        bits = next((n for n in range(_MOST_BITS) if int(0.5 + weights.max() * (2 << n)) >= _WEIGHT_LIMIT), _MOST_BITS)
        return filters.banded(cells, filters.in_fixed_point(weights, bits), size, bits)

    def _of_floats(self, cells: Array, weights: Array, size: int, step: Any) -> Band:
        """PyTorch multiplies by weights of 0 too, which shows where a cell is not finite."""
        count, kept = len(cells), np.ones(cells.shape, bool)
        if self.antialias:
            if count == size:  # it makes no pass
                return filters.banded(cells, weights, size)
            centres = (float(step) * (np.arange(count)[:, None] + 0.5)).astype(self.precision)
            reach = self.precision.type(KERNELS[self.method].radius * max(float(step), 1))
            low, high = (np.floor(end.astype(FLOAT64) + 0.5) for end in (centres - reach, centres + reach))
            kept = (weights != 0) | ((cells >= np.maximum(low, 0)) & (cells < np.minimum(high, size)))
        elif self.method == "linear" and count == size:
            cells = cells[:, [0, 0]]
        return filters.with_zeros(cells, weights, kept, size)

    def _rounded(self, values: Array) -> Array:
        return values.astype(self.precision).astype(FLOAT64)

    def _plain(self, size: int, count: int, step: float) -> tuple[Array, Array]:
        index = np.arange(count)
        positions = self._rounded(step * index if self.align_corners else step * (index + 0.5) - 0.5)
        kernel = _SHARP_CUBIC if self.method == "cubic" else KERNELS[self.method]
        return kernel.around(np.maximum(positions, 0) if self.method == "linear" else positions)

    def _stretched(self, size: int, count: int, step: float) -> tuple[Array, Array]:
        centres = self._rounded(step * (np.arange(count) + 0.5))
        cells, weights = KERNELS[self.method].around(centres - 0.5, max(step, 1))
        return cells, filters.normalised(np.where((cells >= 0) & (cells < size), weights, 0))


def nearest_is_certain(method: str, size: int, count: int, scale: float | None, dtype: DType) -> bool:
    """Whether both of PyTorch's kernels pick the same cells. It chooses between them by sizes and strides."""
    precision = FLOAT64 if dtype == FLOAT64 else FLOAT32
    bands = [Interpolation(method, False, False, scale, precision, False, each).band(size, count) for each in (0, 1)]
    return np.array_equal(bands[0].cells, bands[1].cells)


def interpolate(
    x: Node,
    size: Sequence[Extent],
    method: str,
    *,
    align_corners: bool = False,
    antialias: bool = False,
    scales: Sequence[float | None] = (),
) -> Node:
    """The last axes of `x`, resized as PyTorch's CPU kernels resize them."""
    on_bytes = x.dtype == np.uint8 and len(size) == 2 and method in KERNELS
    precision = FLOAT64 if on_bytes or x.dtype == FLOAT64 else FLOAT32
    if method.startswith("nearest"):
        shortcuts = dims.at_least(_SMALL_IMAGE, sum(size)) if len(size) == 2 else 0
    else:
        shortcuts = int(method == "linear" or antialias or on_bytes)
    axes = [
        Resized(axis, extent, Interpolation(method, align_corners, antialias, scale, precision, on_bytes, shortcuts))
        for axis, extent, scale in zip(range(x.ndim - len(size), x.ndim), size, scales or [None] * len(size))
    ]
    op = "torch.interpolate"
    if method == "linear" and not antialias and is_float(x.dtype):
        # On an axis that keeps its extent each cell is `x * 1 + x * 0`, which needs no pass.
        changing = [each for each in axes if dims.equal(each.extent, x.shape[each.axis]) != 1 or each.extent == 0]
        if len(changing) < len(axes):
            resized = Term(resampled(x, changing, op))
            return (resized + resized * 0).node
    return resampled_bytes(x, axes, op, order=-1) if on_bytes else resampled(x, axes, op)
