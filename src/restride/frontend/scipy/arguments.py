"""The arguments of SciPy's compiled functions, read as a routine and its arrays."""

import math
import operator
from typing import Any, TypeAlias

import numpy as np

from restride._support.dtypes import FLOAT64, Array
from restride.frontend.log.library import Host
from restride.frontend.numpy.capture import NumpyCapture
from restride.frontend.numpy.survey import PENDING
from restride.frontend.scipy import filters, interpolation
from restride.frontend.scipy.magnitudes import Magnitudes
from restride.frontend.scipy.routines import CONSTANT, GRID_CONSTANT, Routine, UnsupportedError, holds

Found: TypeAlias = tuple[Routine, tuple[Any, ...]]
"""A routine and its arrays."""

_MOST_TAPS, _MOST_WARPED_AXES = 1024, 4
_EXACT_SUMS = 2**52
FEW_ITERATIONS = 4  # with more, SciPy gains by visiting only the cells that have just changed


class Reader:
    """Each `read_` method takes the function of that name and its arguments, and may raise UnsupportedError."""

    def __init__(self, host: Host, numpy: NumpyCapture) -> None:
        self._host, self._numpy = host, numpy
        self.magnitudes = Magnitudes(host.log, numpy.places)
        self.needs_changes = True
        """Whether the binary erosion under way asks if a step has changed anything."""

    def finished(self, value: Any) -> Any:
        if self._numpy.survey((value,)) & PENDING:
            self._host.expose()
        return value

    def _fill(self, mode: int, value: Any) -> Array:
        """Only the modes that have one see the value, but any refuses what is no number."""
        value = 0.0 + self.finished(value)
        return np.array(value if mode in (CONSTANT, GRID_CONSTANT) else 0.0, FLOAT64).reshape(())

    def _integers(self, *values: Any) -> tuple[int, ...]:
        return tuple(map(operator.index, self.finished(values)))

    def _largest_integer(self, x: Array) -> int:
        """A bound on the magnitude of the cells. Only those of 64 bits are looked at."""
        return 1 << 8 * x.itemsize if x.itemsize < 8 else max(-int(self.finished(x).min()), int(x.max()))

    def read_correlate1d(
        self, function: Any, x: Array, weights: Array, axis: int, out: Array, mode: int, cval: Any, origin: int
    ) -> Found:
        _check(out, len(weights), is_sum=True)
        (mode, axis, origin), symmetry = (
            self._integers(mode, axis, origin),
            filters.symmetry_of(self.finished(weights)),
        )
        routine = filters.CorrelateAxis(function, mode, axis, len(weights), origin, symmetry)
        return routine, (x, out, self._fill(mode, cval), weights)

    def read_uniform_filter1d(
        self, function: Any, x: Array, size: int, axis: int, out: Array, mode: int, cval: Any, origin: int
    ) -> Found:
        _check(out, 1, is_sum=True)
        mode, axis, size, origin = self._integers(mode, axis, size, origin)
        fill = self._fill(mode, cval)
        if out.dtype.kind != "f" and (x.dtype.kind == "f" or not float(fill).is_integer()):
            raise UnsupportedError("truncates a running sum of floats, whose rounding errors then show")
        if out.dtype.kind != "f" and size * max(abs(float(fill)), self._largest_integer(x)) > _EXACT_SUMS:
            raise UnsupportedError("truncates a running sum that is too large for float64 to hold exactly")
        is_finite = math.isfinite(fill) and self.magnitudes.is_finite(x)
        return filters.MeanOnAxis(function, mode, axis, size, origin, is_finite), (x, out, fill)

    def read_min_or_max_filter1d(
        self, function: Any, x: Array, size: int, axis: int, out: Array, mode: int, cval: Any, origin: int, least: int
    ) -> Found:
        mode, axis, size, origin = self._integers(mode, axis, size, origin)
        fill = self._fill(mode, cval)
        _check_extreme(x, out, fill, 1)
        if math.isnan(fill) or not (self.magnitudes.is_finite(x) or not np.isnan(x.min())):
            raise UnsupportedError("meets NaN, after which SciPy's result depends on the order of its comparisons")
        return filters.ExtremeOnAxis(function, mode, axis, size, origin, bool(least)), (x, out, fill)

    def _window(self, x: Array, cells: Array, origins: Any) -> tuple[tuple[int, ...], tuple[int, ...], bytes]:
        if not any(x.strides):
            raise UnsupportedError("reads one broadcast value, which SciPy mixes up with the border")
        origins = self._integers(*origins)
        if len(origins) != cells.ndim or not all(0 <= n // 2 + at < n for n, at in zip(cells.shape, origins)):
            raise UnsupportedError("has its origin outside its window")
        return cells.shape, origins, (self.finished(cells) != 0).tobytes()

    def read_correlate(
        self, function: Any, x: Array, weights: Array, out: Array, mode: int, cval: Any, origins: Any
    ) -> Found:
        used = abs(self.finished(weights)) > np.finfo(float).eps
        _check(out, used.sum(), is_sum=True)
        routine = filters.Correlate(function, mode, *self._window(x, used, origins))
        return routine, (x, out, self._fill(mode, cval), weights)

    def read_min_or_max_filter(
        self,
        function: Any,
        x: Array,
        cells: Array,
        heights: Any,
        out: Array,
        mode: int,
        cval: Any,
        origins: Any,
        least: int,
    ) -> Found:
        routine, fill = (
            filters.Extreme(function, mode, *self._window(x, cells, origins), bool(least)),
            self._fill(mode, cval),
        )
        _check_extreme(x, out, fill, routine.reads(is_flat=heights is None))
        if heights is None:
            return routine, (x, out, fill)
        if x.dtype.kind == "b" or x.dtype == np.uint64 or heights.shape != cells.shape:
            raise UnsupportedError(f"raises {x.dtype} cells by a structure, which is left to SciPy")
        return routine, (x, out, fill, heights)

    def read_binary_erosion(
        self, function: Any, x: Array, cells: Array, mask: Any, out: Array, border: int, origins: Any, *flags: int
    ) -> Found:
        inverts, has_centre, lists_changes = map(bool, flags)
        if self.needs_changes or lists_changes:
            raise UnsupportedError(
                f"repeats more than {FEW_ITERATIONS} times, until nothing changes, or under a mask that is not bytes"
            )
        routine = filters.Erode(function, CONSTANT, *self._window(x, cells, origins), inverts, has_centre)
        _check(x if out.dtype == np.uint64 else out, routine.reads(is_flat=True), is_sum=False)
        fill = np.array(self._integers(border)[0], FLOAT64)
        return routine, (x, out, fill) if mask is None else (x, out, fill, mask)

    def _warp_options(
        self, x: Array, out: Array, order: int, mode: int, cval: Any, axes: int
    ) -> tuple[int, int, Array]:
        """The mode, the order, and the fill, which in a warp also stands for a position that is not a number."""
        mode, order = self._integers(mode, order)
        fill = self._fill(CONSTANT, cval)
        if order > 1:
            raise UnsupportedError("interpolates by splines, which only SciPy does; orders 0 and 1 fuse")
        if order and axes > _MOST_WARPED_AXES:
            raise UnsupportedError(f"interpolates on more than {_MOST_WARPED_AXES} axes")
        _check(out, 1, is_sum=bool(order) or x.dtype != out.dtype or not holds(out.dtype, float(fill)))
        return mode, order, fill

    def read_geometric_transform(
        self,
        function: Any,
        x: Array,
        mapping: Any,
        coordinates: Any,
        matrix: Any,
        offset: Any,
        out: Array,
        *rest: Any,
        axes: Any = None,
    ) -> Found:
        order, mode, cval, _, _, _ = rest
        axes = axes or tuple(range(x.ndim))
        mode, order, fill = self._warp_options(x, out, order, mode, cval, len(axes))
        if coordinates is not None:
            return interpolation.MapCoordinates(function, mode, order), (x, out, fill, coordinates)
        return interpolation.Affine(function, mode, order, axes), (x, out, fill, matrix, offset)

    def read_zoom_shift(self, function: Any, x: Array, zoom: Any, shift: Any, out: Array, *rest: Any) -> Found:
        order, mode, cval, _, on_grid = rest
        mode, order, fill = self._warp_options(x, out, order, mode, cval, x.ndim)
        if out.ndim != x.ndim:
            raise UnsupportedError("has an output of another rank than its input")
        scales = np.ones(x.ndim) if zoom is None else zoom, np.zeros(x.ndim) if shift is None else shift
        return interpolation.ZoomShift(function, mode, order, bool(self._integers(on_grid)[0])), (x, out, fill, *scales)


def is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def _check(out: Array, reads: int, *, is_sum: bool) -> None:
    if out.dtype == np.uint64 or (is_sum and out.dtype.kind == "b"):
        raise UnsupportedError(f"converts floats to {out.dtype}, which compilers do in different ways")
    if not 0 < reads <= _MOST_TAPS:
        raise UnsupportedError(f"has a window of no taps, or of more than {_MOST_TAPS}")


def _check_extreme(x: Array, out: Array, fill: Array, reads: int) -> None:
    _check(out, reads, is_sum=x.dtype != out.dtype)
    if not holds(x.dtype, float(fill)):
        raise UnsupportedError(f"has a cval that {x.dtype} cannot hold")
