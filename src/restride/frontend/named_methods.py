"""The named methods of a tensor. Each is NumPy's, and only its signature stands here."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from restride._support.importing import imported

Declared = TypeVar("Declared", bound=Callable[..., Any])


def numpy_calls() -> Any:
    """Imported on first use, since it needs `Tensor` itself."""
    return imported("restride.frontend.numpy.calls")


def _as_numpys(declared: Declared) -> Declared:
    @functools.wraps(declared)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return numpy_calls().method(declared.__name__, self, *args, **kwargs)

    return cast(Declared, method)


class NamedMethods:
    __slots__ = ()

    @_as_numpys
    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        """The same elements in another shape."""

    @_as_numpys
    def transpose(self, *axes: Any) -> Any:
        """The axes in this order, or reversed."""

    @_as_numpys
    def swapaxes(self, axis1: int, axis2: int, /) -> Any:
        """Two axes exchanged."""

    @_as_numpys
    def squeeze(self, axis: Any = None) -> Any:
        """Without these axes of extent 1, or without all such."""

    @_as_numpys
    def ravel(self, order: str = "C") -> Any:
        """The elements along one axis."""

    @_as_numpys
    def flatten(self, order: str = "C") -> Any:
        """A copy of the elements along one axis."""

    @_as_numpys
    def repeat(self, repeats: Any, axis: int | None = None) -> Any:
        """Each element repeated."""

    @_as_numpys
    def take(self, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
        """The elements at these indices."""

    @_as_numpys
    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        """A diagonal of two axes."""

    @_as_numpys
    def view(self, dtype: Any = None) -> Any:
        """The same bytes as another dtype."""

    @_as_numpys
    def astype(
        self, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        """Cast to a dtype."""

    @_as_numpys
    def copy(self, order: str = "C") -> Any:
        """A tensor that later writes to this one do not change."""

    @_as_numpys
    def fill(self, value: Any, /) -> Any:
        """Set every element."""

    @_as_numpys
    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """Kept between two bounds."""

    @_as_numpys
    def round(self, decimals: int = 0, out: Any = None) -> Any:
        """Rounded, with halves to even."""

    @_as_numpys
    def sum(
        self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        """The sum over axes."""

    @_as_numpys
    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        """The mean over axes."""

    @_as_numpys
    def var(self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
        """The variance over axes."""

    @_as_numpys
    def std(self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
        """The standard deviation over axes."""

    @_as_numpys
    def min(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        """The least element over axes."""

    @_as_numpys
    def max(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        """The greatest element over axes."""

    @_as_numpys
    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        """The index of the first least element."""

    @_as_numpys
    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        """The index of the first greatest element."""

    @_as_numpys
    def any(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        """Whether any element is true."""

    @_as_numpys
    def all(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        """Whether all elements are true."""

    @_as_numpys
    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        """The running sum."""

    @_as_numpys
    def cumprod(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        """The running product."""

    @_as_numpys
    def conj(self) -> Any:
        """The complex conjugate."""

    @_as_numpys
    def conjugate(self) -> Any:
        """The complex conjugate."""
