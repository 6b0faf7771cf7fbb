"""The two readings of NumPy code: on NumPy's own arrays, and on those of another library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from restride.arrays import NUMPY, is_array, library_of
from restride.frontend.general import MOST_ARRAYS, Evidence, General
from restride.frontend.numpy import images, plain
from restride.frontend.numpy.general import general_of
from restride.frontend.numpy.reading import NumpyTracer
from restride.frontend.reading import Options, Reading, Tracer
from restride.frontend.recording import OuterTensorError, Recorder
from restride.frontend.shortcuts import float_errors
from restride.frontend.structure import Arguments
from restride.frontend.tensor import Tensor


@functools.lru_cache(16)
def _error_modes(setting: object) -> tuple[object, ...]:
    """`setting` is the one that is in force."""
    return tuple(np.geterr().values())


class OtherArrayError(Exception):
    """An argument is an array of another library, which has another reading."""


class _NumpyCode(Reading):
    def may_generalise(self, arguments: Arguments) -> bool:
        return len(arguments.arrays) <= MOST_ARRAYS

    def general(self, evidence: Evidence) -> General | None:
        return general_of(evidence)


class _OwnArrays(_NumpyCode):
    def key_of(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, np.ndarray):
            return kind, value.shape, value.strides, value.dtype
        if isinstance(value, Tensor):
            raise OuterTensorError
        if is_array(value):
            raise OtherArrayError(value)
        return (kind, value.mode, value.size) if images.is_image(value) else None

    def sizeless_key_of(self, value: Any) -> object:
        if isinstance(value, np.ndarray):
            return type(value), value.ndim, value.dtype
        return (type(value), value.mode) if images.is_image(value) else None

    def context(self) -> Hashable:
        return _error_modes(float_errors())

    def inputs(self, arrays: list[Any]) -> list[Any]:
        return [*map(np.asarray, arrays)]

    def tracer(self, recorder: Recorder, options: Options) -> Tracer:
        return NumpyTracer(recorder, options, can_run_plain=True)

    def on_containers(self, function: Callable[..., Any], options: Options) -> Callable[..., Any]:
        return function if options.views else functools.partial(plain.renewing_stores, function)

    def finisher(self, options: Options) -> Callable[[list[Any]], Any]:
        return plain.with_views if options.views else plain.as_new


class OtherArrays(_NumpyCode):
    """The function is NumPy code, which need not run on these arrays as it stands."""

    can_run_plain = False

    def key_of(self, value: Any) -> object:
        if isinstance(value, Tensor):
            raise OuterTensorError
        library = library_of(value)
        if library is None or library is NUMPY:
            return OWN.key_of(value)
        return library.name, library.describe(value), library.promotion(value)

    def sizeless_key_of(self, value: Any) -> object:
        library = library_of(value)
        if library is None or library is NUMPY:
            return OWN.sizeless_key_of(value)
        shape, dtype = library.describe(value)
        return library.name, len(shape), dtype, library.promotion(value)

    def inputs(self, arrays: list[Any]) -> list[Any]:
        return [np.asarray(array) if images.is_image(array) else array for array in arrays]

    def tracer(self, recorder: Recorder, options: Options) -> Tracer:
        return NumpyTracer(recorder, options, can_run_plain=False)


OWN, FOREIGN = _OwnArrays(), OtherArrays()
