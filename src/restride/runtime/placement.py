"""Where a call runs, and whether `out=` can be written directly."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import backends
from restride._support.dtypes import DType
from restride._support.errors import BackendError, ShapeError
from restride._support.layout import reach
from restride.arrays import Device, DeviceView, Stored, View, library_of
from restride.runtime.settings import Settings

_MOST_OUTS_COMPARED = 64  # the comparisons grow with the square


def device_for(views: Sequence[View], settings: Settings) -> Device | None:
    """The device that holds the arrays, or the one that the settings send host arrays to, or None for the host."""
    devices = {view.device.key: view.device for view in reversed(views) if type(view) is DeviceView}
    if len(devices) > 1:
        raise BackendError(f"the arrays are on different devices: {' and '.join(map(str, devices))}")
    if not devices:
        return backends.load(settings.backend).open_device(settings.device) if settings.backend else None
    (device,) = devices.values()
    if settings.backend not in (None, device.backend):
        raise BackendError(f"the {settings.backend} backend cannot run on arrays that are on the device {device.key}")
    return device


def writable_view(out: Any) -> View:
    library = library_of(out)
    if library is None:
        raise TypeError(f"out= must be an array, not a {type(out).__name__}")
    library.describe(out)
    return library.writable_view(out)


def check_targets(targets: Sequence[View], results: Sequence[tuple[tuple[int, ...], DType]]) -> None:
    """Views of `out=` must match the results exactly."""
    for view, (shape, dtype) in zip(targets, results):
        array = view.array if isinstance(view, Stored) and isinstance(view.array, np.ndarray) else view
        if view.shape != shape:
            raise ShapeError(f"out= has shape {view.shape}, and the result has shape {shape}")
        if array.dtype != dtype:
            raise TypeError(f"out= has dtype {array.dtype}, and the result has dtype {dtype}")
        if not isinstance(array, Stored) and _overlaps_itself(array):
            raise ValueError(f"out= has elements that share memory (shape {array.shape}, strides {array.strides})")


def has_gaps(dtype: DType) -> bool:
    """Whether a record has bytes outside its fields. In a view of some fields, those hold the others."""
    fields = [dtype.base[name] for name in dtype.base.names or ()]
    return dtype.base.names is not None and (
        sum(field.itemsize for field in fields) != dtype.base.itemsize or any(map(has_gaps, fields))
    )


def check_apart(targets: Sequence[View]) -> None:
    hosted = [view for view in targets if isinstance(view, np.ndarray)]
    if len(hosted) <= _MOST_OUTS_COMPARED and any(
        itertools.starmap(np.shares_memory, itertools.combinations(hosted, 2))
    ):
        raise ValueError("two arrays of out= share memory, so one result would overwrite another")


def aliased_sources(views: Sequence[View], targets: Sequence[View]) -> tuple[int, ...] | None:
    """The positions of the sources that are the one target itself, or None if anything overlaps in another way."""
    aliased = tuple([at for at, view in enumerate(views) if any(_may_overlap(target, view) for target in targets)])
    if any(len(targets) > 1 or _identity(views[at]) != _identity(targets[0]) for at in aliased):
        return None
    return aliased


def _identity(view: View) -> object:
    if isinstance(view, Stored):
        return object()
    start = (view.memory, view.offset) if isinstance(view, DeviceView) else view.ctypes.data
    return start, view.shape, view.strides, view.dtype.itemsize


def _may_overlap(a: View, b: View) -> bool:
    if isinstance(a, DeviceView) and isinstance(b, DeviceView):
        if a.memory != b.memory or 0 in a.shape + b.shape:
            return False
        (low_a, high_a), (low_b, high_b) = (reach(view.shape, view.strides, view.offset) for view in (a, b))
        return low_a < high_b + b.dtype.itemsize and low_b < high_a + a.dtype.itemsize
    first, second = (view.array if isinstance(view, Stored) else view for view in (a, b))
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):
        return False
    # Two maps of one file share memory at different addresses.
    return np.may_share_memory(first, second) or _same_file(_mapped_file(first), _mapped_file(second))


def _same_file(a: str | None, b: str | None) -> bool:
    if a is None or b is None:
        return False
    try:
        return os.path.samefile(a, b)
    except OSError:  # a mapped file may have been deleted
        return a == b


def _mapped_file(array: Any) -> str | None:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    name = getattr(array, "filename", None)
    return None if name is None else str(name)


def _overlaps_itself(view: Any) -> bool:
    """False where each stride clears all that the smaller ones reach, as in any slice or transpose."""
    if 0 in view.shape:
        return False
    covered = view.dtype.itemsize
    for stride, extent in sorted(
        (abs(stride), extent) for stride, extent in zip(view.strides, view.shape) if extent > 1
    ):
        if stride < covered:
            return True
        covered += stride * (extent - 1)
    return False
