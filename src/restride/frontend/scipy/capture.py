"""Which calls of `scipy.ndimage` are put off, and as which routine."""

import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from restride._support.dtypes import FLOAT64, Array
from restride.frontend.capture.sites import RUN
from restride.frontend.log.library import LARGE, Host
from restride.frontend.numpy.capture import NumpyCapture
from restride.frontend.numpy.forms import Mark, Refusal
from restride.frontend.numpy.placing import root_of
from restride.frontend.numpy.survey import FOREIGN, NO_BREAK, NOT_FUSED, PENDING, READ, SELECTION, WANTED
from restride.frontend.scipy import filters, interpolation
from restride.frontend.scipy.magnitudes import Magnitudes
from restride.frontend.scipy.routines import CONSTANT, GRID_CONSTANT, Routine, UnsupportedError, holds

Found: TypeAlias = tuple[Routine, tuple[Any, ...]]
"""A routine and its arrays."""

_MOST_TAPS, _MOST_WARPED_AXES = 1024, 4
_FEW_ITERATIONS = 4  # with more, SciPy gains by visiting only the cells that have just changed
_DESCRIBING = frozenset({"weights", "footprint", "structure", "matrix", "offset", "sigma", "size", "shift", "zoom"})
"""The parameters whose values SciPy's Python looks at."""

_signature = functools.cache(inspect.signature)


class NdimageCapture:
    def __init__(self, host: Host, numpy: NumpyCapture) -> None:
        self._host, self._numpy = host, numpy
        self._magnitudes = Magnitudes(host.log, numpy.places)
        self._needs_changes = True
        """Whether the binary erosion under way asks if a step has changed anything."""

    def entered(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], watched: Callable[..., Any]) -> Any:
        """What to call for one of the package's Python functions. `watched` says so for any other."""
        if self._host.is_forced:
            for name, value in (*zip(function.__code__.co_varnames, args), *kwargs.items()):
                if name in _DESCRIBING and type(value) is np.ndarray and value.size < LARGE:
                    self._numpy.places.unfollow(root_of(self._finished(value)))
        special = {"rotate": self._rotate, "_binary_erosion": self._iterated}.get(function.__qualname__)
        callee = watched(function, args, kwargs)
        if special is None or callee is function or not inspect.isfunction(callee):
            return callee
        try:
            given = _signature(function).bind(*args, **kwargs)
        except TypeError:
            return callee
        given.apply_defaults()
        return special(callee, function, given.arguments)

    def _iterated(self, callee: Any, function: Any, given: dict[str, Any]) -> Any:
        """A few binary erosions are taken one whole step after another."""
        self._needs_changes = not (type(given["iterations"]) is int and 1 <= given["iterations"] <= _FEW_ITERATIONS)
        if self._needs_changes or given["iterations"] == 1 or not self._numpy.is_at_work(given["input"]):
            return callee
        return lambda *_, **__: callee(**given | {"brute_force": True})

    def _rotate(self, callee: Any, function: Any, given: dict[str, Any]) -> Any:
        """SciPy turns a volume plane by plane. Here all planes are one line."""
        x, axes, output = given["input"], given["axes"], given["output"]
        is_usual = (
            type(x) is np.ndarray
            and x.ndim > 2
            and x.dtype.kind in "biuf"
            and self._numpy.is_at_work(x)
            and type(axes) in (tuple, list)
            and [type(axis) is int and -x.ndim <= axis < x.ndim for axis in axes] == [True, True]
            and (axes[0] - axes[1]) % x.ndim
            and given["order"] in (0, 1)
            and type(given["mode"]) is str
            and all(isinstance(given[name], int | float | np.integer | np.floating) for name in ("angle", "cval"))
            and not self._numpy.survey([given[name] for name in ("angle", "cval", "reshape", "order")])
            and math.isfinite(given["angle"])
            and (output is None or isinstance(output, type | np.dtype))
        )
        if not is_usual:
            return callee
        return lambda *args, **kwargs: self._turned(function.__globals__, given, lambda: callee(*args, **kwargs))

    def _turned(self, module: dict[str, Any], given: dict[str, Any], otherwise: Callable[[], Any]) -> Any:
        x, special = given["input"], sys.modules["scipy.special"]
        axes = sorted([axis % x.ndim for axis in given["axes"]])
        cosine, sine = special.cosdg(given["angle"]), special.sindg(given["angle"])
        matrix, plane = np.array([[cosine, sine], [-sine, cosine]]), np.array(x.shape)[axes]
        corners = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]) * plane[:, None]
        turned = (np.ptp(matrix @ corners, axis=1) + 0.5).astype(int) if given["reshape"] else plane
        offset, shape = (plane - 1) / 2 - matrix @ ((turned - 1) / 2), np.array(x.shape)
        shape[axes] = turned
        try:
            mode = module["_ni_support"]._extend_mode_to_code(given["mode"])
            dtype = np.dtype(x.dtype.name if given["output"] is None else given["output"])
        except (RuntimeError, TypeError):
            return otherwise()
        out = self._host.invoke(np.zeros, tuple(shape.tolist()), dtype)
        function = module["_nd_image"].geometric_transform
        arguments = (
            x,
            None,
            None,
            matrix.astype(FLOAT64),
            offset,
            out,
            given["order"],
            mode,
            given["cval"],
            0,
            None,
            None,
        )
        return otherwise() if type(self._put_off(function, arguments, axes=tuple(axes))) is Refusal else out

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A compiled function. Gives its result, or `RUN`."""
        found = self._numpy.survey(args)
        if not found & (WANTED | READ | FOREIGN):
            return RUN
        result = NOT_FUSED if kwargs or found & (FOREIGN | SELECTION) else self._put_off(function, args)
        return self._numpy._unless_refused(result, function, args, kwargs)

    def _put_off(self, function: Any, args: tuple[Any, ...], **options: Any) -> Any:
        result = self._line(function, args, options)
        if type(result) is Refusal:
            self._magnitudes.forget()
        return result

    def _line(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        read = getattr(self, f"_read_{function.__name__}", None)
        if read is None:
            return NOT_FUSED
        if self._numpy._is_small_work(self._numpy.survey(args) | PENDING):
            return NO_BREAK
        arrays = [each for each in args if isinstance(each, np.ndarray)]
        if not all(each.size and each.ndim for each in arrays):
            return NO_BREAK
        try:
            if not all(type(each) is np.ndarray and _is_supported(each.dtype) for each in arrays):
                raise UnsupportedError("has an array whose dtype or byte order is left to SciPy")
            routine, operands = read(function, *args, **options)
        except UnsupportedError as error:
            return Refusal(str(error), may_raise=True)
        except (TypeError, ValueError, OverflowError) as error:  # another version of SciPy, or one of its own errors
            return Refusal(f"is not fused with these arguments: {error}", may_raise=True)
        if not routine.works_in_place and any(each is operands[1] for each in (operands[0], *operands[2:])):
            return Refusal("writes into one of its operands, which SciPy may then read")
        return self._numpy._lines.add(routine, (tuple, *[Mark.ARRAY] * len(operands)), operands, is_ours=True)

    def _finished(self, value: Any) -> Any:
        if self._numpy.survey((value,)) & PENDING:
            self._host.expose()
        return value

    def _fill(self, mode: int, value: Any) -> Array:
        """Only the modes that have one see the value, but any refuses what is no number."""
        value = 0.0 + self._finished(value)
        return np.array(value if mode in (CONSTANT, GRID_CONSTANT) else 0.0, FLOAT64).reshape(())

    def _integers(self, *values: Any) -> tuple[int, ...]:
        return tuple(map(operator.index, self._finished(values)))

    def _read_correlate1d(
        self, function: Any, x: Array, weights: Array, axis: int, out: Array, mode: int, cval: Any, origin: int
    ) -> Found:
        _check(out, len(weights), is_sum=True)
        (mode, axis, origin), symmetry = (
            self._integers(mode, axis, origin),
            filters.symmetry_of(self._finished(weights)),
        )
        routine = filters.CorrelateAxis(function, mode, axis, len(weights), origin, symmetry)
        return routine, (x, out, self._fill(mode, cval), weights)

    def _read_uniform_filter1d(
        self, function: Any, x: Array, size: int, axis: int, out: Array, mode: int, cval: Any, origin: int
    ) -> Found:
        _check(out, 1, is_sum=True)
        mode, axis, size, origin = self._integers(mode, axis, size, origin)
        fill = self._fill(mode, cval)
        if out.dtype.kind != "f" and (x.dtype.kind == "f" or not float(fill).is_integer()):
            raise UnsupportedError("truncates a running sum of floats, whose rounding errors then show")
        is_finite = math.isfinite(fill) and self._magnitudes.is_finite(x)
        return filters.MeanOnAxis(function, mode, axis, size, origin, is_finite), (x, out, fill)

    def _read_min_or_max_filter1d(
        self, function: Any, x: Array, size: int, axis: int, out: Array, mode: int, cval: Any, origin: int, least: int
    ) -> Found:
        mode, axis, size, origin = self._integers(mode, axis, size, origin)
        fill = self._fill(mode, cval)
        _check_extreme(x, out, fill, 1)
        if math.isnan(fill) or not (self._magnitudes.is_finite(x) or not np.isnan(x.min())):
            raise UnsupportedError("meets NaN, after which SciPy's result depends on the order of its comparisons")
        return filters.ExtremeOnAxis(function, mode, axis, size, origin, bool(least)), (x, out, fill)

    def _window(self, cells: Array, origins: Any) -> tuple[tuple[int, ...], tuple[int, ...], bytes]:
        origins = self._integers(*origins)
        if len(origins) != cells.ndim or not all(0 <= n // 2 + at < n for n, at in zip(cells.shape, origins)):
            raise UnsupportedError("has its origin outside its window")
        return cells.shape, origins, (self._finished(cells) != 0).tobytes()

    def _read_correlate(
        self, function: Any, x: Array, weights: Array, out: Array, mode: int, cval: Any, origins: Any
    ) -> Found:
        used = abs(self._finished(weights)) > np.finfo(float).eps
        _check(out, used.sum(), is_sum=True)
        routine = filters.Correlate(function, mode, *self._window(used, origins))
        return routine, (x, out, self._fill(mode, cval), weights)

    def _read_min_or_max_filter(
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
            filters.Extreme(function, mode, *self._window(cells, origins), bool(least)),
            self._fill(mode, cval),
        )
        _check_extreme(x, out, fill, routine.reads(is_flat=heights is None))
        if heights is None:
            return routine, (x, out, fill)
        if x.dtype.kind == "b" or x.dtype == np.uint64 or heights.shape != cells.shape:
            raise UnsupportedError(f"raises {x.dtype} cells by a structure, which is left to SciPy")
        return routine, (x, out, fill, heights)

    def _read_binary_erosion(
        self, function: Any, x: Array, cells: Array, mask: Any, out: Array, border: int, origins: Any, *flags: int
    ) -> Found:
        inverts, has_centre, lists_changes = map(bool, flags)
        if self._needs_changes or lists_changes:
            raise UnsupportedError(f"repeats more than {_FEW_ITERATIONS} times, or until nothing changes")
        routine = filters.Erode(function, CONSTANT, *self._window(cells, origins), inverts, has_centre)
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

    def _read_geometric_transform(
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

    def _read_zoom_shift(self, function: Any, x: Array, zoom: Any, shift: Any, out: Array, *rest: Any) -> Found:
        order, mode, cval, _, on_grid = rest
        mode, order, fill = self._warp_options(x, out, order, mode, cval, x.ndim)
        if out.ndim != x.ndim:
            raise UnsupportedError("has an output of another rank than its input")
        scales = np.ones(x.ndim) if zoom is None else zoom, np.zeros(x.ndim) if shift is None else shift
        return interpolation.ZoomShift(function, mode, order, bool(self._integers(on_grid)[0])), (x, out, fill, *scales)


def _is_supported(dtype: np.dtype[Any]) -> bool:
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
