"""HDF5 datasets whose elements are arrays."""

from types import EllipsisType
from typing import Any

from restride._support.dtypes import Array
from restride._support.kinds import is_from


class Subarrays:
    """Such a dataset as NumPy loads it: the axes of its elements come last."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.dtype, inner = dataset, dataset.dtype, []
        while self.dtype.subdtype is not None:
            inner += self.dtype.shape
            self.dtype = self.dtype.base
        self.shape = (*dataset.shape, *inner)
        chunks = getattr(dataset, "chunks", None)  # a view of one field has none
        self.chunks = chunks and (*chunks, *inner)

    def __getitem__(self, key: tuple[slice, ...] | EllipsisType) -> Array:
        rank, key = self.dataset.ndim, () if key is ... else key
        return self.dataset[key[:rank]][(slice(None),) * rank + key[rank:]]

    def __setitem__(self, key: tuple[slice, ...] | EllipsisType, values: Array) -> None:
        rank, key = self.dataset.ndim, () if key is ... else key
        if values.shape[rank:] != self.shape[rank:]:  # HDF5 writes only whole elements
            part, values = values, self.dataset[key[:rank]]
            values[(slice(None),) * rank + key[rank:]] = part
        self.dataset[key[:rank]] = values


def expanded(array: Any) -> Any:
    """`array`, unless its elements are arrays."""
    is_dataset = is_from(array, "h5py", "Dataset", "FieldsView", "FieldsWrapper")
    return Subarrays(array) if is_dataset and array.dtype.subdtype is not None else array
