"""The attributes, methods, operators and protocols by which a tensor passes for a NumPy array."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from restride._support.dtypes import Array, DType
from restride.frontend import array_api
from restride.frontend.memory import View
from restride.frontend.named_methods import NamedMethods, numpy_calls
from restride.frontend.tracing import passing_for_arrays
from restride.graph import Extent, Shape, dims


def _unary(function: object) -> Callable[[Any], Any]:
    return lambda self, /: numpy_calls().apply(function, (self,))


def _binary(function: object) -> Callable[[Any, Any], Any]:
    return lambda self, other, /: numpy_calls().apply(function, (self, other))


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator as it stands, reflected, and in place."""
    function, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    return _binary(function), lambda self, other, /: numpy_calls().apply(function, (other, self)), _binary(in_place)


def _asked_by_user(frame: FrameType) -> bool:
    return passing_for_arrays.get() and not frame.f_globals.get("__name__", "").startswith("restride.")


class ArrayMethods(NamedMethods):
    __slots__ = ()
    _is_scalar = False
    _view: View

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> DType: ...

    else:

        @property
        def __class__(self) -> type:
            """What `isinstance` asks next, when the type is not the one that it looks for."""
            if _asked_by_user(sys._getframe(1)):
                return self.dtype.type if self._is_scalar else np.ndarray
            return type(self)

    @property
    def ndim(self) -> int:
        return self._view.shaped.ndim

    @property
    def size(self) -> Extent:
        return dims.product(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Extent:
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return numpy_calls().layout_of(self).strides

    @property
    def flags(self) -> Any:
        return numpy_calls().Flags(self)

    @property
    def device(self) -> str:
        return "cpu"

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    real = property(_unary(np.real), lambda self, value: numpy_calls().set_part(self, 0, value))
    imag = property(_unary(np.imag), lambda self, value: numpy_calls().set_part(self, 1, value))

    __getitem__ = _binary(operator.getitem)
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, operator.abs, operator.invert))
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __divmod__ = map(_binary, (operator.eq, operator.ne, divmod))

    # These need the values, and so are breaks.
    __bool__, __int__, __float__, __complex__ = map(_unary, (bool, int, float, complex))
    __index__, __contains__ = _unary(operator.index), _binary(operator.contains)

    def __setitem__(self, key: Any, value: Any) -> None:
        numpy_calls().apply(operator.setitem, (self, key, value))

    def __round__(self, ndigits: int | None = None) -> Any:
        return numpy_calls().apply(round, (self,) if ndigits is None else (self, ndigits))

    def __rdivmod__(self, other: Any) -> Any:
        return numpy_calls().apply(divmod, (other, self))

    def __hash__(self) -> int:
        return numpy_calls().apply(hash, (self,)) if _asked_by_user(sys._getframe(1)) else object.__hash__(self)

    def __repr__(self) -> str:
        if _asked_by_user(sys._getframe(1)):
            return numpy_calls().apply(repr, (self,))
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def __str__(self) -> str:
        return numpy_calls().apply(str, (self,)) if _asked_by_user(sys._getframe(1)) else repr(self)

    def __format__(self, spec: str) -> str:
        return (
            numpy_calls().apply(format, (self, spec)) if _asked_by_user(sys._getframe(1)) else format(str(self), spec)
        )

    def __copy__(self) -> Self:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.copy("K")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a tensor with no axes")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        """The rest of an array's attributes, while a function is traced."""
        if name.startswith("_") or not passing_for_arrays.get() or not hasattr(np.ndarray, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return numpy_calls().attribute(self, name)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The array API's functions, as far as restride has them."""
        if passing_for_arrays.get():
            return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        if api_version not in (None, *array_api.VERSIONS):
            raise ValueError(f"api_version must be one of {', '.join(array_api.VERSIONS)}, not {api_version!r}")
        return array_api

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return numpy_calls().real_array(self, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return numpy_calls().apply(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return numpy_calls().apply(function, args, kwargs)
