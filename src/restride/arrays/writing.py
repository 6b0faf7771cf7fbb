"""Writing to stored arrays, so that what is read back is what was written."""

from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.kinds import is_from
from restride.arrays.subarrays import Subarrays

_BLANK_DASK_LAYERS = ("zeros_like-", "ones_like-", "empty_like-", "full_like-")


def check_writable(array: Any) -> None:
    """Refuse an array that is read-only, or whose assignments would not reach the file that it stands for."""
    if is_from(array, "xarray", "DataArray", "Variable"):
        _check_variable(getattr(array, "variable", array))
    elif is_from(array, "dask", "Array") and not _is_held_by_dask(array):
        raise ValueError(
            "out= is a Dask array that reads its values from elsewhere, and assigning to it would write nothing there: "
            "pass the Zarr or HDF5 array itself"
        )
    elif _is_read_only(array):
        raise ValueError(f"out= is a read-only {type(array).__name__}")


def store(array: Any, key: Any, values: Any) -> None:
    """`array[key] = values`."""
    is_netcdf = type(array) is not np.ndarray and is_from(array, "netCDF4", "Variable")
    if is_netcdf and values.dtype.kind == "f" and array.dtype.kind in "iu":
        values = _for_packing(array, values)
    array[key] = values


def _check_variable(variable: Any) -> None:
    if is_from(variable, "xarray", "IndexVariable") or is_from(variable._data, "xarray", "PandasIndexingAdapter"):
        raise ValueError("out= is the index of a dimension, which is read-only")
    if is_from(variable._data, "xarray", "ExplicitlyIndexed"):
        raise ValueError(
            "out= was opened lazily by xarray, which would write to a copy and leave the file as it is: "
            "pass the file's Zarr array or netCDF4 variable, or .load() it to write to memory"
        )
    check_writable(variable._data)


def _is_held_by_dask(array: Any) -> bool:
    """Whether the graph starts only from blank chunks, or from chunks in memory."""
    graph = array.__dask_graph__()
    return hasattr(graph, "layers") and all(
        name.startswith(_BLANK_DASK_LAYERS) or all(type(chunk) is np.ndarray for chunk in layer.values())
        for name, layer in graph.layers.items()
        if not graph.dependencies[name]
    )


def _is_read_only(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable
    if isinstance(array, Subarrays):
        return _is_read_only(array.dataset)
    if is_from(array, "h5py", "Dataset"):
        return array.file.mode == "r"
    if is_from(array, "zarr", "Array"):
        return array.read_only
    if is_from(array, "netCDF4", "Variable"):
        return _refuses_empty_write(array)
    return not hasattr(type(array), "__setitem__")


def _refuses_empty_write(variable: Any) -> bool:
    """netCDF4 does not say how a file was opened, and its own assignment skips one of no cells."""
    if not variable.ndim or not isinstance(variable.datatype, np.dtype) or not hasattr(type(variable), "_put"):
        return False
    zeros = [0] * variable.ndim
    try:
        variable._put(np.empty(zeros, variable.dtype), zeros, zeros, [1] * variable.ndim)
    except RuntimeError:
        return True
    return False


def _for_packing(variable: Any, values: Array) -> Array:
    """netCDF4 packs floats by a bare cast, which loses NaN and wraps what is out of range. It does honour a mask."""
    scale, offset = getattr(variable, "scale_factor", 1), getattr(variable, "add_offset", 0)
    is_unsigned = getattr(variable, "_Unsigned", None) in ("true", "True")
    limits = np.iinfo(f"{'u' if is_unsigned else variable.dtype.kind}{variable.dtype.itemsize}")
    with np.errstate(over="ignore"):
        codes = np.rint((values - offset) / scale)
    if (outside := (codes < limits.min) | (codes >= limits.max + 1)).any():
        least, greatest = sorted(limit * float(scale) + float(offset) for limit in (limits.min, limits.max))
        raise ValueError(
            f"out= packs the netCDF variable {variable.name!r} as {limits.dtype}, which holds {least:g} to "
            f"{greatest:g}, and not {values[outside][0]}"
        )
    missing = np.isnan(values)
    if not missing.any():
        return values
    if limits.bits == 8 and not {"_FillValue", "missing_value"} & set(variable.ncattrs()):  # bytes have no default
        raise ValueError(f"out= cannot hold NaN: the netCDF variable {variable.name!r} needs a _FillValue for that")
    if len(marks := np.ravel(getattr(variable, "missing_value", ()))) > 1:  # netCDF4 then refuses a mask
        return np.where(missing, np.float64(marks[0]) * scale + offset, values)
    return np.ma.array(np.where(missing, 0, values), mask=missing)
