"""`ndarray.flags` and `ndarray.flat`."""

import operator
from collections.abc import Iterator
from typing import Any

from restride.frontend.numpy.values import is_in_c_order, layout_of
from restride.frontend.tensor import Tensor
from restride.graph import dims

_SHORT_NAMES = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "A": "aligned"}
_SYNONYMS = {"contiguous": "c_contiguous", "fortran": "f_contiguous"}


class Flags:
    __slots__ = ("_x",)

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, key: str) -> bool:
        return getattr(self, _SHORT_NAMES.get(key, key.lower()))

    def __getattr__(self, name: str) -> bool:
        view = self._x._view
        if name in ("aligned", "writeable"):
            return view.writable or name == "aligned"
        if dims.is_known(*view.memory.node.shape):
            c, f = layout_of(self._x).is_c_contiguous, layout_of(self._x).is_f_contiguous
        else:  # an input is read as if it were in C order
            c = is_in_c_order(view)
            f = c and self._x.ndim < 2
        found = {"c_contiguous": c, "f_contiguous": f, "forc": c or f, "fnc": f and not c}.get(
            _SYNONYMS.get(name, name)
        )
        if found is None:
            raise AttributeError(f"a Tensor has no flag {name!r}")
        return found


def _comparison(name: str) -> Any:
    return lambda flat, other: getattr(operator, name)(flat.flattened(), other)


class Flat:
    """Indexed as the flattened array is. Unlike NumPy's, it is not an iterator that keeps its place."""

    __slots__ = ("_x",)

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def flattened(self) -> Any:
        return self._x.flatten()

    def __len__(self) -> int:
        return len(self.flattened())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.flattened())

    def __getitem__(self, key: Any) -> Any:
        return self.flattened()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        cells = self.flattened()
        cells[key] = value
        self._x[...] = cells.reshape(self._x.shape)

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.flattened().__array__(dtype)
