"""What PyTorch's compiled functions do, as far as their names tell. The rest is learnt by recording a call."""

from __future__ import annotations

import enum
import functools
import operator
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

_C = torch._C


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DESCRIBING_ATTRIBUTES = _names(
    """shape ndim dtype device layout itemsize nbytes is_cpu is_cuda is_meta is_mps is_xpu is_xla is_sparse
    is_sparse_csr is_nested is_quantized is_mkldnn names __class__ __dict__"""
)
VIEWING_ATTRIBUTES = _names("T mT H mH data real")

_DESCRIBING = _names(
    """size stride dim ndimension numel nelement element_size is_contiguous is_floating_point is_complex is_signed
    get_device has_names result_type is_same_size is_conj is_neg is_inference storage_offset"""
)
_DRAWING_ALIKE = _names("rand_like randn_like randint_like")
_VIEWING = _names(
    """view view_as permute transpose swapaxes swapdims t movedim moveaxis expand expand_as broadcast_to narrow select
    squeeze unsqueeze unflatten chunk split split_with_sizes tensor_split unbind unfold diagonal as_strided detach
    as_subclass"""
)
DETACHING = _names("detach data")
MAY_IGNORE_VALUES = _names("to type_as view_as reshape_as expand_as new_tensor batch_norm instance_norm")
"""These may take a tensor and never look at its values. Where they do look, an operator shows it."""
CREATING = _names("zeros ones empty full new_zeros new_ones new_empty new_full")

_TAKING_ANY_FLOAT = _names(
    """add sub rsub mul div truediv true_divide multiply divide subtract iadd isub imul itruediv lerp addcmul addcdiv
    clamp clip clamp_min clamp_max fill masked_fill lt le gt ge"""
)
_FOR_EACH = _names("add sub mul div lerp addcmul addcdiv sqrt neg abs exp reciprocal sigmoid sign copy zero")
_WRITING_OPERATORS = _names("setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift")
_WRITING_UNDECLARED = ("batch_norm", "instance_norm", "quant", "with_noise", "retain_grad", "storage")
_CALLING_BACK = _names("apply_ map_ map2_")

_TELLING = ("is_", "_is_", "get_", "_get_", "has_", "_has_", "_len_", "_are_", "_log_api_usage", "_group_tensors_by")
QUIET_MANAGERS = frozenset(
    {torch.no_grad, torch.enable_grad, torch.set_grad_enabled, _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass}
)
QUIET_METHODS = frozenset({getattr(kind, name) for kind in QUIET_MANAGERS for name in ("__enter__", "__exit__")})
_HARMLESS = {
    *QUIET_MANAGERS,
    *QUIET_METHODS,
    *(_C._set_grad_enabled, torch.Size, torch.Size.numel, torch.device, torch.finfo, torch.iinfo),
}
INERT = frozenset({torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo})

_UNWATCHED = (
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch._higher_order_ops", "torch._export"),
    *("torch.export", "torch.fx._symbolic_trace", "torch.autograd", "torch.utils.checkpoint", "torch._tensor_str"),
    *("torch.serialization", "torch.jit._script"),
)
_WATCHED_ALL_THE_SAME = ("torch.autograd.grad_mode", "torch.autograd.forward_ad")


class Kind(enum.Enum):
    HARMLESS = enum.auto()
    """It reads no tensor's values, and changes nothing that a line depends on."""
    DESCRIBING = enum.auto()
    """The same, but a subclass of its argument has a say."""
    VIEWING = enum.auto()
    COMPUTING = enum.auto()
    OPAQUE = enum.auto()


class Function:
    """A function, a method or an operator of Python's. It `is_break` once that is known for any arguments."""

    def __init__(self, call: Any) -> None:
        self.call, self.name = call, (name := str(getattr(call, "__name__", "")))
        self.kind, self.is_break = _kind_of(call, name), False
        self.takes_any_float = name.removesuffix("_") in _TAKING_ANY_FLOAT
        self.may_write = (
            name in _WRITING_OPERATORS
            or (name.endswith("_") and name not in ("and_", "or_"))
            or name.startswith("_")
            or any(part in name for part in _WRITING_UNDECLARED)
        )
        each = name.removeprefix("_foreach_")
        self.for_each = (
            function_of(getattr(_C.TensorBase, each)) if each != name and each.rstrip("_") in _FOR_EACH else None
        )
        """What it does to each tensor of its lists."""


function_of = functools.lru_cache(4096)(Function)


def _kind_of(function: Any, name: str) -> Kind:
    if function in _HARMLESS:
        return Kind.HARMLESS
    if getattr(operator, name, None) is function or function is abs:
        return Kind.COMPUTING
    is_method = (
        type(function) in (MethodDescriptorType, WrapperDescriptorType) and function.__objclass__ is _C.TensorBase
    )
    homes = _C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft
    if not is_method and not any(getattr(home, name, None) == function for home in homes):
        is_registered = str(getattr(function, "__module__", "")).startswith("torch._ops")  # anyone may have named it
        return Kind.HARMLESS if name.startswith(_TELLING) and not is_registered else Kind.OPAQUE
    if name in _DESCRIBING or name in _DRAWING_ALIKE:
        return Kind.DESCRIBING
    return Kind.VIEWING if name in _VIEWING else Kind.OPAQUE if name in _CALLING_BACK else Kind.COMPUTING


def is_unwatched(module: str) -> bool:
    """Whether the Python code of this module traces, transforms or prints, and so must run as it is."""
    return module.startswith(_UNWATCHED) and module not in _WATCHED_ALL_THE_SAME


def warns_of_copying(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    """`torch.tensor` of a tensor warns in each call, which no operator shows."""
    given = (*args[function.name == "new_tensor" :], *kwargs.values())
    return function.name in ("tensor", "new_tensor") and any(isinstance(each, torch.Tensor) for each in given)


def for_each_result(function: Function, tensors: Any, results: list[Any]) -> Any:
    """What a `_foreach` function returns, given what its operator gave for each tensor."""
    return tuple(results) if not function.name.endswith("_") else tensors if _gives_its_list() else None


@functools.cache
def _gives_its_list() -> bool:
    return torch._foreach_neg_([torch.zeros(1, device="cpu")]) is not None
