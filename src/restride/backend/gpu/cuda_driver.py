"""NVIDIA's driver: checked calls, a device's primary context, and memory for arrays that come from the host."""

import functools
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.errors import BackendError, import_extra
from restride._support.layout import dense_strides
from restride.arrays import Device, DeviceView

driver = import_extra("cuda.bindings.driver", "cuda")


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call that succeeded."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the CUDA device is out of memory")
    if result[0]:
        raise BackendError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


@functools.cache
def primary_context(ordinal: int) -> Any:
    """The context that CuPy and PyTorch use too."""
    try:
        checked(driver.cuInit(0))
        return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(ordinal))))
    except (RuntimeError, OSError) as error:
        raise BackendError(
            f"CUDA device {ordinal} could not be opened; is NVIDIA's driver installed? {error}"
        ) from error


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(primary_context(ordinal)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def release_with(owner: object, ordinal: int, release: Any, handle: Any) -> None:
    """Free a handle when its owner goes, once the work that may still use it is done."""

    def free() -> None:
        with on_device(ordinal):
            driver.cuCtxSynchronize()
            release(handle)

    weakref.finalize(owner, free).atexit = False


class _Allocation:
    def __init__(self, ordinal: int, size: int) -> None:
        with on_device(ordinal):
            self.address = int(checked(driver.cuMemAlloc(max(size, 1))))
        release_with(self, ordinal, driver.cuMemFree, self.address)


class DriverDevice(Device):
    backend = "cuda"
    stream = 0

    def __init__(self, ordinal: int) -> None:
        primary_context(ordinal)
        self.ordinal = ordinal
        self.key = "cuda", ordinal

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceView:
        memory = _Allocation(self.ordinal, math.prod(shape) * dtype.itemsize)
        return DeviceView(memory, shape, dense_strides(shape, dtype.itemsize), dtype, self, memory.address)

    def upload(self, array: Array) -> DeviceView:
        view, dense = self.empty(array.shape, array.dtype), np.ascontiguousarray(array)
        with on_device(self.ordinal):
            checked(driver.cuMemcpyHtoD(view.offset, dense.ctypes.data, dense.nbytes))
        return view

    def download(self, view: DeviceView) -> Array:
        result = np.empty(view.shape, view.dtype)
        with on_device(self.ordinal):
            checked(driver.cuMemcpyDtoH(result.ctypes.data, view.offset, result.nbytes))
        return result
