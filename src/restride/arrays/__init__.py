"""One adapter for each array library: an array's buffer, a region of it, and a new result."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array, DType
from restride.arrays.library import Device, DeviceView, Library, Promotion, Stored, View
from restride.arrays.numpy import NUMPY, aligned_empty

__all__ = [
    "NUMPY",
    "Device",
    "DeviceView",
    "Library",
    "Promotion",
    "Stored",
    "View",
    "adapter",
    "adopted",
    "aligned_empty",
    "describe",
    "is_array",
    "is_foreign",
    "library_of",
]

# An adapter is imported only when one of its arrays is seen, so no framework is ever imported first.
_ADAPTERS = {
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("pyopencl", "Array"): "opencl",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("dask", "Array"): "dask",
}

_WITHOUT_RULES = (("zarr", "Array"), ("h5py", "Dataset"))

_by_type: BoundedCache[Any] = BoundedCache(256)


def library_of(value: Any) -> Library | None:
    """The adapter of an array, or None for anything else."""
    found = _by_type.get(type(value))
    if found is None:
        found = _by_type.add(type(value), _find(value) or False)
    return found or None


def is_array(value: Any) -> bool:
    return library_of(value) is not None


def is_foreign(kind: type) -> bool:
    """Whether NumPy code is read as such on these arrays. Those of any other type have rules of their own."""
    names = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    return any(name in _ADAPTERS for name in names) or names[0] in _WITHOUT_RULES


def adapter(array: Any) -> Library:
    """The adapter of what must be an array."""
    library = library_of(array)
    if library is None:
        raise TypeError(f"expected an array, not a {type(array).__name__}")
    return library


def describe(array: Any) -> tuple[tuple[int, ...], DType]:
    return adapter(array).describe(array)


def adopted(results: Sequence[Array], sources: Sequence[Any]) -> list[Any]:
    """New host arrays, as arrays of the library that the sources belong to."""
    for source in sources:
        if type(source) is not np.ndarray and (library := adapter(source)).has_results:
            return [library.adopt(result, source) for result in results]
    return list(results)


def _find(value: Any) -> Library | None:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return NUMPY
    if issubclass(kind, np.generic | type) or kind.__module__ == "restride":  # a Tensor looks like an array
        return None
    known = (_ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)) for base in kind.__mro__)
    name = next(filter(None, known), None)
    if name is None and hasattr(kind, "__dlpack__"):
        name = "dlpack"
    if name is None and hasattr(kind, "__getitem__") and hasattr(value, "shape") and hasattr(value, "dtype"):
        name = "stored"
    return None if name is None else importlib.import_module(f"restride.arrays.{name}").LIBRARY
