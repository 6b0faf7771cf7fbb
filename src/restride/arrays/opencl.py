"""PyOpenCL arrays, on the caller's queue."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from restride._support.dtypes import Array, DType
from restride._support.errors import BackendError
from restride.arrays.library import Device, DeviceView, Library, View


@contextmanager
def errors_named(what: str) -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise MemoryError(f"the OpenCL device is out of memory: {error}") from error
    except cl.Error as error:
        raise BackendError(f"{what}: {error}") from error


class OpenCLDevice(Device):
    backend = "opencl"

    def __init__(self, queue: Any, allocator: Any = None) -> None:
        self.queue, self._allocator = queue, allocator
        self.key = queue.device, queue.context

    def view(self, array: Any) -> DeviceView:
        """A sub-buffer is seen as part of its whole, so that an overlap shows."""
        memory, offset = array.base_data, array.offset
        if isinstance(memory, cl.Buffer) and (whole := memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)) is not None:
            memory, offset = whole, offset + memory.get_info(cl.mem_info.OFFSET)
        return DeviceView(array, array.shape, tuple(array.strides), array.dtype, self, offset, memory)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceView:
        size, limit = math.prod(shape) * dtype.itemsize, self.queue.device.max_mem_alloc_size
        if size > limit:
            raise MemoryError(
                f"cannot allocate {size:,} bytes for shape {shape}: the OpenCL device's limit is {limit:,}"
            )
        with errors_named("an OpenCL array could not be allocated"):
            return self.view(pyopencl.array.Array(self.queue, shape, dtype, allocator=self._allocator))

    def upload(self, array: Array) -> DeviceView:
        view = self.empty(array.shape, array.dtype)
        with errors_named("an array could not be copied to the OpenCL device"):
            cl.enqueue_copy(self.queue, view.memory, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return view

    def download(self, view: DeviceView) -> Array:
        result = np.empty(view.shape, view.dtype)
        if result.nbytes:
            with errors_named("an array could not be copied from the OpenCL device"):
                raw = result.reshape(-1).view(np.uint8)
                cl.enqueue_copy(self.queue, raw, view.memory, src_offset=view.offset, wait_for=view.array.events)
        return result


class OpenCLLibrary(Library):
    name = "opencl"

    def view(self, array: Any) -> View:
        if array.queue is None:
            raise BackendError("a PyOpenCL array needs a queue to run on: use .with_queue(queue)")
        if not array.dtype.isnative:
            raise TypeError(f"a device array must be in native byte order, not {array.dtype}")
        return OpenCLDevice(array.queue, array.allocator).view(array)

    def snapshot(self, array: Any) -> Any:
        return array.copy() if array.flags.forc else array


LIBRARY = OpenCLLibrary()
