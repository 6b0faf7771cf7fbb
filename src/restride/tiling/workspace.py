"""The library and device in which tiles are cut and merged."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.importing import imported
from restride.arrays import NUMPY, Device, adapter, aligned_empty, describe
from restride.runtime import to_host
from restride.tiling.steps import Step


class Workspace:
    """Makes working arrays beside the array `like`, and moves others there.

    Working arrays are updated in place. They are the library's own for PyTorch and on a device, and otherwise
    NumPy's, which `present` turns into what the caller expects.
    """

    def __init__(self, like: Any) -> None:
        self._like = like
        self._library = adapter(like)
        place = self._library.place(like)
        self._device = place if isinstance(place, Device) else None
        self._is_torch = self._library.name == "torch"
        self._run = imported("restride.targets.torch.threads").on_its_threads if self._is_torch else operator.call
        self._is_native = self._is_torch or self._device is not None

    @property
    def is_numpy(self) -> bool:
        return not self._is_native

    @property
    def is_on_host(self) -> bool:
        return self._device is None

    def is_plain(self, array: Any) -> bool:
        """Whether a working array is only its bytes in the host's memory, with no part in autograd."""
        if self._device is not None or describe(array)[1].hasobject:
            return False
        return not (self._is_torch and self._library.takes_part(array))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self._device.empty(shape, dtype).array if self._device else self.adopted(aligned_empty(shape, dtype))

    def holds(self, array: Any) -> bool:
        """Whether `array` can serve as a working array."""
        if adapter(array) is not (self._library if self._is_native else NUMPY):
            return False
        place = adapter(array).place(array)
        if isinstance(place, Device):
            return self._device is not None and place.key == self._device.key
        return self._device is None and place is None

    def bring(self, array: Any) -> Any:
        """A working array with the values of `array`, which may be that array itself."""
        if self._is_torch and adapter(array) is self._library:
            return array.to(self._like.device)
        if not self._is_native:
            return to_host(array)
        if self.holds(array):
            return array
        host = np.array(to_host(array), order="C")
        return self._device.upload(host).array if self._device else self.adopted(host)

    def present(self, array: Any) -> Any:
        """A new working array, for the caller's eyes."""
        return array if self._is_native else self._library.adopt(array, self._like)

    def store(self, target: Any, key: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Write what a fused function gives into a part of `target`, which may be one of its operands."""
        tensors = [array for array in (target, *operands) if self._is_torch and type(array) is not np.ndarray]
        if any(map(self._library.takes_part, tensors)):
            # Autograd follows assignment but not out=, and may keep operands that are overwritten later.
            target[key] = function(*[self.bring(operand).clone() for operand in operands])
        else:
            function(*operands, out=target[key])

    def update(self, own: Any, key: Any, step: Step, *operands: Any) -> None:
        """`store`, into an array that no operand overlaps. A first operand of None stands for `own[key]`."""
        whole, *arrays = [self.bare(array) for array in (own, *operands) if array is not None]
        if all(type(array) is np.ndarray for array in (whole, *arrays)):
            part = whole[key]
            self._run(step.run_on_host, [part, *arrays] if operands[0] is None else arrays, part)
        else:
            self.store(own, key, step, *[own[key] if array is None else array for array in operands])

    def bare(self, array: Any) -> Any:
        """An operand that is quick to slice: NumPy's view of a plain tensor, and any other array as it is."""
        return to_host(array) if self._is_torch and type(array) is not np.ndarray and self.is_plain(array) else array

    def adopted(self, array: Array) -> Any:
        """A working array on the host, in the memory of `array`."""
        return self._library.adopt(array, self._like) if self._is_native else array
