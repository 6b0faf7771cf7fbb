"""CuPy arrays, on the caller's current stream."""

from typing import Any

import cupy

from restride._support.dtypes import Array, DType
from restride.arrays.library import Device, DeviceView, Library, View


class CupyDevice(Device):
    backend = "cuda"

    def __init__(self, device: Any) -> None:
        self._device = device
        self.ordinal = device.id
        self.key = "cuda", device.id

    @property
    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self.ordinal).ptr

    def view(self, array: Any) -> DeviceView:
        return DeviceView(array, array.shape, array.strides, array.dtype, self, array.data.ptr)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceView:
        with self._device:
            return self.view(cupy.empty(shape, dtype))

    def upload(self, array: Array) -> DeviceView:
        with self._device:
            return self.view(cupy.array(array, order="C", blocking=True))

    def download(self, view: DeviceView) -> Array:
        return view.array.get()


class CupyLibrary(Library):
    name = "cupy"

    def view(self, array: Any) -> View:
        return CupyDevice(array.device).view(array)

    def snapshot(self, array: Any) -> Any:
        return array.copy()


LIBRARY = CupyLibrary()
