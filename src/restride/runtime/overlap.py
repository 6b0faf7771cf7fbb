"""Whether arrays share memory: an `out=` with the sources, with another `out=`, or with itself."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import address_of, reach
from restride.arrays import DeviceView, Stored, View
from restride.arrays.storage import location_of, mapped_file, storage_behind


def aliased_sources(views: Sequence[View], targets: Sequence[View]) -> tuple[int, ...] | None:
    """The positions of the sources that are the one target itself, or None if anything overlaps in another way."""
    aliased = tuple([at for at, view in enumerate(views) if any(_may_overlap(target, view) for target in targets)])
    if any(len(targets) > 1 or _identity(views[at]) != _identity(targets[0]) for at in aliased):
        return None
    return aliased


def _identity(view: View) -> object:
    if isinstance(view, Stored):
        return object()
    start = (view.memory, view.offset) if isinstance(view, DeviceView) else address_of(view)
    return start, view.shape, view.strides, view.dtype.itemsize


def _may_overlap(a: View, b: View) -> bool:
    if isinstance(a, DeviceView) and isinstance(b, DeviceView):
        if a.memory != b.memory or 0 in a.shape + b.shape:
            return False
        (low_a, high_a), (low_b, high_b) = (reach(view.shape, view.strides, view.offset) for view in (a, b))
        return low_a < high_b + b.dtype.itemsize and low_b < high_a + a.dtype.itemsize
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if np.may_share_memory(a, b):
            return True
        file = mapped_file(a)  # two maps of one file share memory at different addresses
        return file is not None and file == mapped_file(b)
    if isinstance(a, DeviceView) or isinstance(b, DeviceView):
        return False
    first, second = (storage_behind(view.array if isinstance(view, Stored) else view) for view in (a, b))
    return not first.locations.isdisjoint(second.locations) or any(
        itertools.starmap(np.may_share_memory, itertools.product(first.buffers, second.buffers))
    )


def is_same_stored_array(a: View, b: View) -> bool:
    """Whether two stored arrays are one, cell for cell, even if it was opened twice."""
    return isinstance(a, Stored) and isinstance(b, Stored) and _stored_identity(a) == _stored_identity(b)


def _stored_identity(view: Stored) -> object:
    location = None if isinstance(view.array, np.ndarray) else location_of(view.array)
    return id(view.array) if location is None else (type(view.array), location)


def _sole_buffer(view: Stored) -> Array | None:
    """The NumPy array that a stored array only wraps."""
    buffers = storage_behind(view.array).buffers
    return buffers[0] if len(buffers) == 1 and buffers[0].shape == view.shape else None


def overlaps_itself(view: Any) -> bool:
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


class _Footprint(NamedTuple):
    """The bytes of an array, as a loop nest from its lowest address. The last loop is over an element's bytes."""

    start: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]

    def stretch(self, period: int | None) -> tuple[int, int]:
        """The first and the last byte. With a `period`, loops that are multiples of it are left out."""
        return reach(self.extents, [0 if period and not s % period else s for s in self.strides], self.start)

    def stand_in(self) -> Array:
        """An array with this layout, for NumPy's exact test. Its memory is not there, and is never read."""
        data = self.start + 1, True  # an offset into a device's buffer may be 0, and NumPy takes no null address
        interface = {"version": 3, "typestr": "|u1", "shape": self.extents, "strides": self.strides, "data": data}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def any_two_overlap(views: Sequence[View]) -> bool:
    """Whether two arrays, on the host or on a device, have a byte in common. They may interleave."""
    if len(views) < 2:
        return False
    stored = [_stored_identity(view) for view in views if isinstance(view, Stored) and 0 not in view.shape]
    if len(set(stored)) < len(stored):
        return True
    by_memory: dict[object, list[_Footprint]] = defaultdict(list)
    for view in views:
        array = _sole_buffer(view) if isinstance(view, Stored) else view
        if isinstance(array, DeviceView) and 0 not in array.shape:
            by_memory[array.device.key, array.memory].append(_footprint(array, array.offset))
        elif isinstance(array, np.ndarray) and array.nbytes:
            by_memory[None].append(_footprint(array, address_of(array)))
    return any(
        np.shares_memory(a.stand_in(), b.stand_in())
        for footprints in by_memory.values()
        for suspects in _entangled(footprints)
        for a, b in itertools.combinations(suspects, 2)
    )


def _footprint(view: Array | DeviceView, address: int) -> _Footprint:
    strides = [abs(stride) if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides)]
    return _Footprint(reach(view.shape, view.strides, address)[0], (*view.shape, view.dtype.itemsize), (*strides, 1))


def _entangled(footprints: list[_Footprint], period: int | None = None) -> Iterator[list[_Footprint]]:
    """The groups that sorting by address cannot tell apart.

    Arrays that interleave, such as the columns of a matrix, are sorted again by their addresses within one row.
    """
    origin = min(footprint.start for footprint in footprints)
    placed = []
    for footprint in footprints:
        first, last = (address - origin for address in footprint.stretch(period))
        if period and first // period != last // period:
            yield footprints
            return
        placed.append((first % period, last % period, footprint) if period else (first, last, footprint))
    groups: list[list[_Footprint]] = []
    reached = -1
    for first, last, footprint in sorted(placed):
        if first > reached:
            groups.append([])
        groups[-1].append(footprint)
        reached = max(reached, last)
    for group in [group for group in groups if len(group) > 1]:
        row = max((s for member in group for s in member.strides if not period or s < period), default=0)
        yield from _entangled(group, row) if row > 1 else [group]
