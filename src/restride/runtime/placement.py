"""Where a call runs, and what `out=` must be like."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import backend as backends
from restride._support.dtypes import DType
from restride._support.errors import BackendError, ShapeError
from restride._support.layout import address_of
from restride.arrays import Device, DeviceView, Stored, View, library_of
from restride.arrays.writing import check_writable
from restride.plan.aliasing import Alias
from restride.runtime.overlap import aliased_sources, any_two_overlap, overlaps_itself
from restride.runtime.settings import Settings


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
    library.describe(out)  # refuses what the library cannot take at all
    view = library.writable_view(out)
    if isinstance(view, Stored):
        check_writable(view.array)
    return view


def check_count(outs: Sequence[Any], results: int) -> None:
    if len(outs) != results:
        raise ValueError(f"out= has {len(outs)} arrays, and there are {results} results")


def check_apart(targets: Sequence[View]) -> None:
    if any_two_overlap(targets):
        raise ValueError("two arrays of out= share memory, so one result would overwrite another")


def writable_views(outs: Sequence[Any], results: int) -> list[View]:
    """One view for each of that many results."""
    check_count(outs, results)
    targets = [writable_view(out) for out in outs]
    check_apart(targets)
    return targets


def aliases(views: Sequence[View], targets: Sequence[View | None]) -> tuple[Alias, ...] | None:
    """Where the sources lie in the targets that they may overlap, or None if that cannot be said in bytes."""
    found = []
    for output, target in enumerate(targets, len(views)):
        if target is None or aliased_sources(views, [target]) == ():
            continue
        for source, view in enumerate(views):
            if aliased_sources([view], [target]) == ():
                continue
            if isinstance(view, DeviceView) and isinstance(target, DeviceView):
                found.append(Alias(source, output, view.offset - target.offset))
            elif isinstance(view, np.ndarray) and isinstance(target, np.ndarray) and np.may_share_memory(view, target):
                found.append(Alias(source, output, address_of(view) - address_of(target)))
            else:  # storage, or a second map of one file
                return None
    return tuple(found)


def check_targets(targets: Sequence[View | None], results: Sequence[tuple[tuple[int, ...], DType]]) -> None:
    """Views of `out=` must match the results exactly."""
    for view, (shape, dtype) in zip(targets, results):
        if view is None:
            continue
        array = view.array if isinstance(view, Stored) and isinstance(view.array, np.ndarray) else view
        if view.shape != shape:
            raise ShapeError(f"out= has shape {view.shape}, and the result has shape {shape}")
        if array.dtype != dtype:
            raise TypeError(f"out= has dtype {array.dtype}, and the result has dtype {dtype}")
        if not isinstance(array, Stored) and overlaps_itself(array):
            raise ValueError(f"out= has elements that share memory (shape {array.shape}, strides {array.strides})")


def has_gaps(dtype: DType) -> bool:
    """Whether a record has bytes outside its fields. In a view of some fields, those hold the others."""
    fields = [dtype.base[name] for name in dtype.base.names or ()]
    return dtype.base.names is not None and (
        sum(field.itemsize for field in fields) != dtype.base.itemsize or any(map(has_gaps, fields))
    )
