"""Which calls of `scipy.ndimage` are put off, and as which routine."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import FLOAT64
from restride.frontend.capture.sites import RUN
from restride.frontend.log.library import LARGE, Host
from restride.frontend.numpy.capture import NumpyCapture
from restride.frontend.numpy.forms import Mark, Refusal
from restride.frontend.numpy.placing import root_of
from restride.frontend.numpy.survey import FOREIGN, NO_BREAK, NOT_FUSED, PENDING, READ, SELECTION, WANTED
from restride.frontend.scipy.arguments import FEW_ITERATIONS, Reader, is_supported
from restride.frontend.scipy.routines import UnsupportedError

_DESCRIBING = frozenset({"weights", "footprint", "structure", "matrix", "offset", "sigma", "size", "shift", "zoom"})
"""The parameters whose values SciPy's Python looks at."""

_signature = functools.cache(inspect.signature)


class NdimageCapture:
    def __init__(self, host: Host, numpy: NumpyCapture) -> None:
        self._host, self._numpy = host, numpy
        self._reader = Reader(host, numpy)

    def entered(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], watched: Callable[..., Any]) -> Any:
        """What to call for one of the package's Python functions. `watched` says so for any other."""
        if self._host.is_forced:
            for name, value in (*zip(function.__code__.co_varnames, args), *kwargs.items()):
                if name in _DESCRIBING and type(value) is np.ndarray and value.size < LARGE:
                    self._numpy.places.unfollow(root_of(self._reader.finished(value)))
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
        count, mask = given["iterations"], given["mask"]
        # SciPy's later steps read a mask as int8, and its whole steps as it is.
        steps_agree = mask is None or (type(mask) is np.ndarray and mask.itemsize == 1)
        self._reader.needs_changes = not (type(count) is int and 1 <= count <= (FEW_ITERATIONS if steps_agree else 1))
        if self._reader.needs_changes or count == 1 or not self._numpy.is_at_work(given["input"]):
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
            self._reader.magnitudes.forget()
        return result

    def _line(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        read = getattr(self._reader, f"read_{function.__name__}", None)
        if read is None:
            return NOT_FUSED
        if self._numpy._is_small_work(self._numpy.survey(args) | PENDING):
            return NO_BREAK
        arrays = [each for each in args if isinstance(each, np.ndarray)]
        if not all(each.size and each.ndim for each in arrays):
            return NO_BREAK
        try:
            if not all(type(each) is np.ndarray and is_supported(each.dtype) for each in arrays):
                raise UnsupportedError("has an array whose dtype or byte order is left to SciPy")
            routine, operands = read(function, *args, **options)
        except UnsupportedError as error:
            return Refusal(str(error), may_raise=True)
        except (TypeError, ValueError, OverflowError) as error:  # another version of SciPy, or one of its own errors
            return Refusal(f"is not fused with these arguments: {error}", may_raise=True)
        if not routine.works_in_place and any(each is operands[1] for each in (operands[0], *operands[2:])):
            return Refusal("writes into one of its operands, which SciPy may then read")
        return self._numpy._lines.add(routine, (tuple, *[Mark.ARRAY] * len(operands)), operands, is_ours=True)
