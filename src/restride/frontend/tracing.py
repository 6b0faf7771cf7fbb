"""The state of a trace by `fuse`, and the sources that stand for arrays in it."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from restride import targets
from restride.arrays import adapter, describe
from restride.graph import Source


class Tracing:
    """The state of one trace by `fuse`."""

    def __init__(self, extents: targets.ForeignExtents | None) -> None:
        self.extents = extents
        self.snapshots: set[Source] = set()
        self._latest: dict[int, Source] = {}

    def source_of(self, array: Any) -> Source:
        """A closed-over array as it is at this line of the function, which may go on to change it."""
        latest = self._latest.get(id(array))
        if latest is None or not _unchanged(latest.data, array):
            latest = self._latest[id(array)] = source_of(adapter(array).snapshot(array))
            self.snapshots.add(latest)
        return latest


tracing: ContextVar[Tracing | None] = ContextVar("restride.tracing", default=None)


standing_in: ContextVar[Any] = ContextVar("restride.standing_in", default=None)
"""The capture of the user's function that is running on stand-ins, if one is."""

numpy_can_run = ContextVar("restride.numpy_can_run", default=False)
"""Whether a rule speaks for a call on real arrays. It should then refuse whatever NumPy might do in another way."""

passing_for_arrays = ContextVar("restride.passing_for_arrays", default=False)
"""Whether the code that is running was written for NumPy, so that a tensor must look like an array to it."""


def source_of(array: Any, *, held: bool = True) -> Source:
    shape, dtype = describe(array)
    return Source((), shape, dtype, data=array if held else None)


def _unchanged(snapshot: Any, array: Any) -> bool:
    if type(snapshot) is not np.ndarray or type(array) is not np.ndarray or array.dtype.hasobject:
        return snapshot is array
    return (snapshot.shape, snapshot.dtype, snapshot.tobytes()) == (array.shape, array.dtype, array.tobytes())
