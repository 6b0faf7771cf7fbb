"""Where an array's cells are really kept, so that two objects over the same cells can be recognised."""

import gc
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array


class Storage(NamedTuple):
    """The NumPy arrays that an array reads or writes, and a key for each file or data set."""

    buffers: list[Array]
    locations: set[Hashable]


def storage_behind(array: Any) -> Storage:
    """All that `array` may reach. A wrapper, such as an xarray `DataArray`, may reach whatever arrays it holds."""
    found, pending = Storage([], set()), [array]
    seen: dict[int, object] = {}
    while pending:
        array = pending.pop()
        if id(array) in seen:
            continue
        seen[id(array)] = array
        location = location_of(array)
        if location is not None:
            found.locations.add(location)
        if isinstance(array, np.ndarray):
            found.buffers.append(array)
        elif location is None:
            found.locations.add(id(array))
            pending += _held_arrays(array)
    return found


def location_of(array: Any) -> Hashable | None:
    """A key that is equal for one file or data set, however it was opened. None if the array is not known to be one."""
    if isinstance(array, np.ndarray):
        return mapped_file(array)
    for kind in type(array).__mro__:
        locate = _LOCATORS.get((kind.__module__.partition(".")[0], kind.__name__))
        if locate is not None:
            return locate(array)
    return None


def mapped_file(array: Any) -> Hashable | None:
    """The location of the file that a NumPy array maps, if it maps one."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return _file(array.filename) if isinstance(array, np.memmap) and array.filename is not None else None


def _file(path: Any) -> Hashable:
    try:
        status = os.stat(path)
    except OSError:  # it has been deleted, or is not a local path
        return str(path)
    return status.st_dev, status.st_ino


def _zarr(array: Any) -> Hashable:
    store = array.store
    while hasattr(store, "_store"):  # one that logs or caches wraps another
        store = store._store
    if hasattr(store, "_store_dict"):
        return id(store._store_dict), array.path
    root = getattr(store, "root", None) or getattr(store, "path", None)
    if root is None:
        return str(store), array.path
    is_remote = hasattr(store, "fs") and "file" not in store.fs.protocol
    if is_remote:
        return f"{store.fs.unstrip_protocol(root).rstrip('/')}/{array.path}".rstrip("/")
    return _file(os.path.join(root, array.path))


def _nibabel(proxy: Any) -> Hashable:
    source = proxy.file_like
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return id(source) if path is None else _file(path)


_LOCATORS: dict[tuple[str, str], Callable[[Any], Hashable]] = {
    ("zarr", "Array"): _zarr,
    ("h5py", "Dataset"): lambda dataset: dataset.id,
    ("netCDF4", "Variable"): lambda variable: (
        _file(variable.group().filepath()),
        variable.group().path,
        variable.name,
    ),
    ("nibabel", "ArrayProxy"): _nibabel,
}


def _held_arrays(wrapper: Any) -> Iterator[Any]:
    if hasattr(type(wrapper), "get_array"):  # xarray opens a file's variable only when it is needed
        held = [wrapper.get_array()]
    elif hasattr(type(wrapper), "__dask_graph__") and hasattr(type(wrapper), "numblocks"):
        layers = getattr(wrapper.__dask_graph__(), "layers", {})
        held = [source for name, layer in layers.items() if name.startswith("original-") for source in layer.values()]
    else:
        held = [*getattr(wrapper, "__dict__", {}).values(), *gc.get_referents(wrapper)]  # attributes, and slots
    return (item for item in held if not isinstance(item, type) and hasattr(item, "shape") and hasattr(item, "dtype"))
