"""Whether a result of the function is ours alone, and so cannot be a buffer that its next call writes again."""

import functools
import sys
import weakref
from typing import Any

import numpy as np


def is_unshared(arrays: list[Any], position: int) -> bool:
    """Whether nothing but the list reaches the memory of that array. When in doubt, something does."""
    kind, torch = type(arrays[position]), sys.modules.get("torch")
    if kind is np.ndarray:
        return _holders_of_array(arrays, position) in _fresh_arrays()
    if torch is None or kind is not torch.Tensor or not hasattr(torch._C, "_storage_Use_Count"):
        return False
    return _holders_of_tensor(arrays, position) == _fresh_tensor()


# How many references a fresh object has depends on the versions of Python and PyTorch, so one is made to compare with.
@functools.cache
def _fresh_arrays() -> list[object]:
    return [_holders_of_array([np.empty(2)], 0), _holders_of_array([np.empty(2)[1:]], 0)]


@functools.cache
def _fresh_tensor() -> object:
    return _holders_of_tensor([sys.modules["torch"].empty(2, device="cpu")], 0)


def _holders_of_array(arrays: list[Any], position: int) -> object:
    array, counts = arrays[position], []
    while type(array) is np.ndarray:
        counts.append((sys.getrefcount(array), weakref.getweakrefcount(array), array.flags.owndata))
        array = array.base
    return counts, array is None


def _holders_of_tensor(arrays: list[Any], position: int) -> object:
    tensor = arrays[position]
    storage = tensor.untyped_storage()
    uses = tensor._use_count(), sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    references = [(sys.getrefcount(item), weakref.getweakrefcount(item)) for item in (tensor, storage)]
    # Only memory that PyTorch allocated is resizable. Any other is lent by someone who may write it.
    return uses, references, storage.resizable(), storage.is_shared(), tensor._base is None
