"""Stopping short of a full disk, after which an HDF5 or netCDF file may never open again."""

import errno
import math
import os
import shutil
import sys
from typing import Any

import numpy as np

from restride._support.kinds import is_from
from restride.arrays.subarrays import Subarrays
from restride.tiling import files
from restride.tiling.layout import Box

# What the HDF5 library may hold back in its caches, and what it needs for its indexes beside a block's cells.
_CACHED_BYTES, _INDEX_BYTES = 256 << 20, 64 << 10


def check_room(out: Any, key: Box, shape: tuple[int, ...]) -> None:
    """Before a block of a result of `shape` is written."""
    path = _hdf5_path(out)
    if path is None or not os.path.isfile(path):
        return
    chunks, itemsize = files.chunk_shape(out, writing=True), np.dtype(out.dtype).itemsize
    spans = [(-(-cells.stop // n) - cells.start // n) * n for cells, n in zip(key, chunks or [1] * len(key))]
    needed, whole = math.prod(spans) * itemsize, math.prod(shape) * itemsize
    if chunks is None and os.path.getsize(path) < whole:  # the first write allocates all of it
        needed = whole
    needed += needed // 64 + _INDEX_BYTES
    if _room_for(path) < needed + _CACHED_BYTES:
        files.flush(out)
        if _room_for(path) < needed:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {needed:,} more bytes", path)


def _hdf5_path(out: Any) -> str | None:
    if isinstance(out, Subarrays):
        return _hdf5_path(out.dataset)
    if is_from(out, "h5py", "Dataset"):
        return out.file.filename
    return out.group().filepath() if is_from(out, "netCDF4", "Variable") else None


def _room_for(path: str) -> int:
    """The bytes by which a file may grow."""
    room = shutil.disk_usage(path).free
    if sys.platform != "win32":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY:
            room = min(room, limit - os.path.getsize(path))
    return room
