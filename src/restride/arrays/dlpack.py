"""Host arrays of any other library, through DLPack."""

from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride.arrays.library import Library


class DLPackLibrary(Library):
    name = "dlpack"

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        view = self.view(array)
        return view.shape, view.dtype

    def view(self, array: Any) -> Array:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError) as error:
            raise TypeError(
                f"a {type(array).__name__} comes in through DLPack, which needs host memory and a NumPy dtype: {error}"
            ) from error

    def writable_view(self, array: Any) -> Array:
        view = self.view(array)
        if not view.flags.writeable:
            raise ValueError(f"out= is read-only: a {type(array).__name__} does not export writable memory")
        return view

    def adopt(self, result: Array, like: Any) -> Any:
        """Only an array API namespace says how to make an array of that library. Without one, the result is NumPy's."""
        return like.__array_namespace__().from_dlpack(result) if hasattr(like, "__array_namespace__") else result

    def snapshot(self, array: Any) -> Any:
        return self.view(array).copy("K")


LIBRARY = DLPackLibrary()
