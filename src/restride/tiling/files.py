"""The arrays in scientific files, and the units in which they are stored. Each format's own library reads it."""

import copy
import importlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.kinds import is_from
from restride.arrays.subarrays import Subarrays, expanded
from restride.tiling import streams
from restride.tiling.layout import OP
from restride.tiling.missing import unmasked
from restride.tiling.tiff import tiff_array

_GROUPS = [("h5py", "Group"), ("zarr", "Group"), ("netCDF4", "Dataset"), ("xarray", "Dataset")]


def array_in(value: Any, cleanup: ExitStack) -> Any:
    """What can be sliced for the values of an image or a series. Anything else is returned as it is."""
    if isinstance(value, str | os.PathLike):
        raise TypeError(f"{OP} takes arrays, not the path {str(value)!r}: open the file with its own library")
    if any(is_from(value, *group) for group in _GROUPS):
        raise TypeError(f"{OP} takes arrays, and a {type(value).__name__} holds several: pick one by its name")
    if is_from(value, "nibabel", "DataobjImage"):
        value = value.dataobj
    if is_compressed_stream(value):
        # A proxy opens its file for each read, and so would decompress it from the start each time.
        value = copy.copy(value)
        opener = importlib.import_module("nibabel.openers").ImageOpener(value.file_like)
        value.file_like = cleanup.enter_context(opener)
        value._mmap = False  # it cannot tell that an open file is compressed, and would map its raw bytes
    if is_from(value, "tifffile", "TiffFile"):
        value = value.series[0]
    if is_from(value, "tifffile", "TiffPageSeries", "TiffPage", "TiffFrame"):
        return tiff_array(value, cleanup)
    return unmasked(expanded(value))


def is_compressed_stream(array: Any) -> bool:
    """Whether this is a nibabel proxy whose file can only be decoded from its start."""
    if not is_from(array, "nibabel", "ArrayProxy"):
        return False
    source = array.file_like
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return streams.is_sequential(source) or str(name).lower().endswith((".gz", ".bz2", ".zst", ".mgz"))


def chunk_shape(array: Any, *, writing: bool) -> Sequence[int] | None:
    """The unit in which an array is decoded or written, if it has one."""
    if is_from(array, "netCDF4", "Variable"):
        chunks = array.chunking()
    elif is_from(array, "xarray") and array.chunks is None:
        preferred = {} if getattr(array, "variable", array)._in_memory else array.encoding.get("preferred_chunks", {})
        chunks = [preferred.get(name, 1) for name in array.dims] if preferred else None
    else:
        shards = getattr(array, "shards", None) if writing and not is_from(array, "xarray") else None
        chunks = shards or getattr(array, "chunks", None)
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return None
    # Dask and xarray list the extent of every chunk on each axis.
    return [max(int(np.max(extent)), 1) for extent in chunks]


def fixed_extents(array: Any) -> list[int | None]:
    """The shape, with None for an unlimited netCDF dimension, which grows as it is written."""
    if is_from(array, "netCDF4", "Variable"):
        return [None if dimension.isunlimited() else len(dimension) for dimension in array.get_dims()]
    return list(array.shape)


def packing_step(array: Any) -> float:
    """The distance between the floats that a packed netCDF variable can hold, and otherwise 0."""
    if not is_from(array, "netCDF4", "Variable") or np.dtype(array.dtype).kind not in "iu":
        return 0.0
    return abs(float(getattr(array, "scale_factor", hasattr(array, "add_offset"))))


def uses_hdf5(array: Any) -> bool:
    """Whether the array may call the HDF5 or netCDF library, which two threads must not do at once."""
    return isinstance(array, Subarrays) or any(is_from(array, package) for package in ("h5py", "netCDF4", "xarray"))


def flush(array: Any) -> None:
    """Hand all that was written to the operating system."""
    if isinstance(array, Subarrays):
        flush(array.dataset)
    elif is_from(array, "h5py", "Dataset"):
        array.file.flush()
    elif is_from(array, "netCDF4", "Variable"):
        array.group().sync()
    elif isinstance(array, np.memmap):
        array.flush()
