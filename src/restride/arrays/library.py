"""What an adapter offers, and the three kinds of view that it may give of an array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from restride._support.dtypes import Array, DType, as_dtype, native

MASK_REFUSAL = "a masked array would lose its mask: pass its .filled() or its .data"


class Stored(NamedTuple):
    """An array with no buffer that kernels could address. It is read and written by slicing."""

    array: Any
    shape: tuple[int, ...]
    dtype: DType

    def read(self, region: tuple[slice, ...]) -> Array:
        """A dense array of the region, in native byte order."""
        key = (*region, ...) if isinstance(self.array, np.ndarray) else region
        return np.asarray(values_of(self.array[key], self.dtype), order="C")


def refuse_masked_cells(array: object) -> None:
    """Masked arrays, NumPy's and Astropy's, lose their mask on the way to a plain array."""
    mask = getattr(array, "_mask", None)
    if isinstance(mask, np.ndarray | np.generic) and b"\1" in mask.tobytes():  # a record's mask is a record
        raise TypeError(MASK_REFUSAL)


def values_of(part: Any, dtype: DType) -> Array:
    """A slice of a stored array, or a chunk, as a plain array of the `dtype` that was declared for it."""
    if type(part) is not np.ndarray:
        refuse_masked_cells(part)
        part = np.asarray(part, None if hasattr(part, "dtype") else dtype)
    if part.dtype == dtype:
        return part
    with np.errstate(invalid="ignore"):
        values = part.astype(dtype)
    if dtype.kind in "biu" and not np.can_cast(part.dtype, dtype) and (values != part).any():
        raise TypeError(
            f"an array says that its dtype is {dtype}, but its slices hold {part.dtype} values which that cannot hold: "
            "pass np.asarray of it, or a wrapper with the right dtype"
        )
    return values


class Device(ABC):
    """Memory on an accelerator, managed by the caller's library, and the queue or stream that orders work on it."""

    backend: str
    key: Hashable
    """Equal for arrays that one kernel may use together."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceView: ...

    @abstractmethod
    def upload(self, array: Array) -> DeviceView: ...

    @abstractmethod
    def download(self, view: DeviceView) -> Array:
        """A host copy of a dense view, once the work queued so far is done."""


class DeviceView(NamedTuple):
    """An array on a device. Its first element is `offset` bytes into `memory`, or at that address if that is None."""

    array: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: Device
    offset: int
    memory: Any = None


View: TypeAlias = Array | Stored | DeviceView


class Promotion(Protocol):
    """The dtype rules of an array whose library does not follow NumPy's. Hashable."""

    @property
    def strong(self) -> Promotion:
        """The rules for an array whose dtype was asked for."""

    def held(self, dtype: DType) -> DType:
        """The dtype in which the library keeps values of `dtype`."""

    def result(self, function: str, operands: Sequence[Any]) -> tuple[DType, Promotion]:
        """What NumPy's function of that name gives here. An operand is a Python number, or a dtype and its rules."""


class Library(ABC):
    name: str
    has_results = True
    """Whether results are this library's arrays. Where not, they are NumPy's."""

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        """The shape, and the dtype in native byte order. Touches no data."""
        return tuple(array.shape), native(as_dtype(array.dtype))

    @abstractmethod
    def view(self, array: Any) -> View:
        """The array's values, with no copy where the library allows that."""

    def place(self, array: Any) -> Device | Stored | None:
        """The array's device, or its view if it is read by slicing, or None if it is in the host's memory."""
        view = self.view(array)
        return view.device if isinstance(view, DeviceView) else view if isinstance(view, Stored) else None

    def takes_part(self, array: Any) -> bool:
        """Whether a graph that reads this array must go through its framework, instead of running on its buffer."""
        return False

    def promotion(self, array: Any) -> Promotion | None:
        """The array's dtype rules, where they are not NumPy's."""
        return None

    def is_transient(self, array: Any) -> bool:
        """Whether the array belongs to one run of its framework, so that a trace that holds it must not be kept."""
        return False

    def writable_view(self, array: Any) -> View:
        """A view through which `out=` is written."""
        return self.view(array)

    def mark_written(self, array: Any) -> None:  # noqa: B027
        """Tell the library that `out=` changed behind its back."""

    def adopt(self, result: Array, like: Any) -> Any:
        """A new host result, as an array of the same library as `like`."""
        return result

    def snapshot(self, array: Any) -> Any:
        """The array as it is now, for a fused function that closes over it."""
        return array
