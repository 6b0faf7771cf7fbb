"""PyTorch tensors, on the CPU or on CUDA."""

import ctypes
import enum
import re
import sys
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from restride._support.dtypes import Array, DType, as_dtype
from restride._support.errors import BackendError
from restride.arrays.library import Device, DeviceView, Library, Stored, View

transforms_are_active = torch._C._are_functorch_transforms_active
_dispatch_keys = torch._C._dispatch_keys
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_MODES = torch._C._TorchDispatchModeKey

_SHARED_TYPE_CODES = frozenset("?bhilqBHILefdFD")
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


class Kind(enum.IntEnum):
    """How a tensor holds its values. Kernels can read those up to `BUFFER`."""

    HOST = 0
    """A strided buffer on the CPU, whose bytes are the values."""
    BUFFER = 1
    """Any other buffer: on a device, sparse, or with a lazy conjugation."""
    TRANSFORMED = 2
    """A wrapper made by `torch.func.grad` or `vmap`."""
    VIRTUAL = 3
    """Known only through the operators that are called on it: fake, meta, functional, or a tensor subclass."""


HOST, BUFFER, TRANSFORMED, VIRTUAL = Kind
_KINDS: dict[int, Kind] = {}


def kind_of(tensor: Any) -> Kind:
    """One look at the dispatch keys answers what would take a dozen attributes."""
    keys = _dispatch_keys(tensor)
    kind = _KINDS.get(keys.raw_repr())
    if kind is None:
        names = set(re.findall(r"\w+", str(keys))[1:])
        if names & {"Python", "Meta", "Functionalize", "Batched"}:
            kind = VIRTUAL
        elif names & {"FuncTorchBatched", "FuncTorchGradWrapper"}:
            kind = TRANSFORMED
        else:
            kind = HOST if names <= {"CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU"} else BUFFER
        _KINDS[keys.raw_repr()] = kind
    return kind


def is_tracing() -> bool:
    """Whether PyTorch is building a graph of the operators that run, or only pretends to run them."""
    if not _dispatch_modes() and not _has_function_mode():
        return False
    return torch._ops._get_dispatch_mode_pre_dispatch(_MODES.PROXY) is not None or any(
        torch._C._get_dispatch_mode(mode) is not None for mode in (_MODES.PROXY, _MODES.FAKE, _MODES.FUNCTIONAL)
    )


def has_tangent(tensor: Any) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class _Memory(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """The bytes from some address on, which stay valid while their `owner` is neither freed nor resized."""

    __slots__ = ("owner",)


def host_view(tensor: Any) -> Array:
    """The buffer of a `HOST` tensor. `Tensor.numpy` would forbid resizing the tensor for ever after."""
    dtype, address = _DTYPES.get(tensor.dtype) or numpy_dtype(tensor.dtype), tensor.data_ptr()
    if not address:
        if tensor.numel():
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
        return np.empty(tensor.shape, dtype)
    memory = _Memory.from_address(address)
    memory.owner = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, memory)
    return np.ndarray(tensor.shape, dtype, memory, 0, [stride * dtype.itemsize for stride in tensor.stride()])


def from_numpy(array: Array) -> Any:
    """A tensor over the same memory."""
    if array.dtype.char in _SHARED_TYPE_CODES:
        return torch.from_numpy(array)
    dtype = torch_dtype(array.dtype)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def has_no_data(tensor: Any) -> bool:
    """Whether the tensor only stands in for one, while PyTorch traces a graph."""
    return type(tensor) is not torch.Tensor and is_fake(tensor)


def is_in_graph(tensor: Any) -> bool:
    """Whether a graph that is being traced takes the tensor as an input, or computes it from one."""
    if not is_tracing():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    slot = None if mode is None else get_proxy_slot(tensor, mode.tracer, None)
    return slot is not None and slot.constant is None


def _is_followed(tensor: Any) -> bool:
    """Whether PyTorch must hear of what is computed from the tensor."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or kind_of(tensor) > BUFFER or has_tangent(tensor)


def check_writable(out: Any) -> None:
    """Refuse what PyTorch's own `out=` refuses, with the same types of error."""
    if has_tangent(out):
        raise NotImplementedError("out= is a dual tensor, and forward AD does not support out=")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed, and out= is one")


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
        return self.view(from_numpy(np.array(array, order="C")).to(self._device))

    def download(self, view: DeviceView) -> Array:
        return host_view(view.array.cpu())


class TorchLibrary(Library):
    name = "torch"

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if torch._C._get_tracing_state():
            raise TypeError("torch.jit.trace would record the result as a constant: use torch.compile")
        return tuple(array.shape), numpy_dtype(array.dtype)

    def view(self, array: Any) -> View:
        kind = kind_of(array)
        if kind is HOST:
            return host_view(array)
        if kind is not BUFFER:
            raise TypeError(f"this {type(array).__name__} has no buffer of its own: PyTorch traces or transforms it")
        if array.layout != torch.strided:
            raise TypeError(f"a tensor with layout {array.layout} has no strided buffer: call .to_dense() first")
        if array.is_conj() or array.is_neg() or array._is_zerotensor():  # these are not in the buffer
            with torch._C._DisableFuncTorch():
                array = array.detach().clone()
        if array.is_cpu:
            return host_view(array)
        if array.is_cuda:
            return TorchDevice(array.device).view(array)
        raise BackendError(f"no backend runs on the PyTorch device {array.device}")

    def place(self, array: Any) -> Device | Stored | None:
        if kind_of(array) is TRANSFORMED:
            return TorchDevice(array.device) if array.is_cuda else None
        return super().place(array)

    def takes_part(self, array: Any) -> bool:
        return _is_followed(array) or transforms_are_active() or is_tracing()

    def is_transient(self, array: Any) -> bool:
        stands_in = has_no_data(array) or kind_of(array) is TRANSFORMED or is_in_graph(array)
        return stands_in or array.grad_fn is not None or has_tangent(array)

    def writable_view(self, array: Any) -> View:
        check_writable(array)
        if array.is_conj() or array.is_neg():
            raise ValueError("out= is a lazily conjugated or negated view, which cannot be written in place")
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError("out= requires grad, and autograd cannot follow a write to it")
        return self.view(array)

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def adopt(self, result: Array, like: Any) -> Any:
        return from_numpy(result)

    def snapshot(self, array: Any) -> Any:
        # A parameter stays itself, so that gradients reach it and it follows the optimiser.
        if array.requires_grad or isinstance(array, torch.nn.Parameter) or _is_followed(array) or is_in_graph(array):
            return array
        with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
            return array.clone()


LIBRARY = TorchLibrary()
