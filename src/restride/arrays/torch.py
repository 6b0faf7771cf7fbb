"""PyTorch tensors, on the CPU or on CUDA."""

from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from restride._support.dtypes import Array, DType, as_dtype
from restride._support.errors import BackendError
from restride.arrays.library import Device, DeviceView, Library, View

_DTYPES: dict[Any, DType] = {}


def numpy_dtype(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        _DTYPES[dtype] = as_dtype(dtype)
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> Any:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for a result of {dtype}")
    return found


def _to_numpy(tensor: Any) -> Array:
    dtype = numpy_dtype(tensor.dtype)
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def _from_numpy(array: Array) -> Any:
    dtype = torch_dtype(array.dtype)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def has_no_data(tensor: Any) -> bool:
    """Whether the tensor only stands in for one, while PyTorch traces a graph."""
    return type(tensor) is not torch.Tensor and is_fake(tensor)


class TorchDevice(Device):
    backend = "cuda"

    def __init__(self, device: Any) -> None:
        self._device = device
        self.ordinal = device.index
        self.key = "cuda", device.index

    @property
    def stream(self) -> int:
        return torch.cuda.current_stream(self._device).cuda_stream

    def view(self, tensor: Any) -> DeviceView:
        dtype = numpy_dtype(tensor.dtype)
        strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
        return DeviceView(tensor, tuple(tensor.shape), strides, dtype, self, tensor.data_ptr())

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceView:
        return self.view(torch.empty(shape, dtype=torch_dtype(dtype), device=self._device))

    def upload(self, array: Array) -> DeviceView:
        return self.view(_from_numpy(np.array(array, order="C")).to(self._device))

    def download(self, view: DeviceView) -> Array:
        return _to_numpy(view.array.cpu())


class TorchLibrary(Library):
    name = "torch"

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if torch._C._get_tracing_state():
            raise TypeError("torch.jit.trace would record the result as a constant: use torch.compile")
        return tuple(array.shape), numpy_dtype(array.dtype)

    def view(self, array: Any) -> View:
        if array.layout != torch.strided:
            raise TypeError(f"a tensor with layout {array.layout} has no strided buffer: call .to_dense() first")
        if array.requires_grad:
            array = array.detach()
        if array.is_conj() or array.is_neg():  # these bits are not in the buffer
            array = array.resolve_conj().resolve_neg()
        if array.is_cpu:
            return _to_numpy(array)
        if array.is_cuda:
            return TorchDevice(array.device).view(array)
        raise BackendError(f"no backend runs on the PyTorch device {array.device}")

    def takes_part(self, array: Any) -> bool:
        return (
            (array.requires_grad and torch.is_grad_enabled())
            or array.is_meta
            or has_no_data(array)
            or torch._C._functorch.is_functorch_wrapped_tensor(array)
            or forward_ad.unpack_dual(array).tangent is not None
        )

    def is_transient(self, array: Any) -> bool:
        return array.grad_fn is not None or has_no_data(array) or torch._C._functorch.is_functorch_wrapped_tensor(array)

    def writable_view(self, array: Any) -> View:
        if array.is_conj() or array.is_neg():
            raise ValueError("out= is a lazily conjugated or negated view, which cannot be written in place")
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError("out= requires grad, and autograd cannot follow a write to it")
        return self.view(array)

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def adopt(self, result: Array, like: Any) -> Any:
        return _from_numpy(result)

    def snapshot(self, array: Any) -> Any:
        # A parameter stays itself, so that gradients reach it and it follows the optimiser.
        if array.requires_grad or isinstance(array, torch.nn.Parameter) or self.takes_part(array):
            return array
        with _disable_current_modes(), torch.inference_mode(False):
            return array.clone()


LIBRARY = TorchLibrary()
