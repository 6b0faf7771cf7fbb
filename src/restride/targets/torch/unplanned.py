"""PyTorch's side of the operations that run with no plan: which tensors qualify, and the gradient of `collate`."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from restride._support.dtypes import Array
from restride.arrays.torch import HOST, from_numpy, host_view, kind_of, numpy_dtype
from restride.runtime.collating import Parts, Slots
from restride.targets.torch.autograd import is_plain_eager

_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
_shape, _dtype, _is_cpu, _requires_grad = map(attrgetter, ("shape", "dtype", "is_cpu", "requires_grad"))
_unsafe_view = torch.ops.aten._unsafe_view.default

adopt = from_numpy


def are_plain(kinds: set[type]) -> bool:
    """Whether objects of these types are tensors on which operators simply run."""
    return kinds <= _PLAIN_TYPES and is_plain_eager() and not torch._C._get_tracing_state()


def need_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, tensors))


def view(tensor: Tensor) -> Array | None:
    """The buffer of a plain tensor on the host, unless autograd must follow it."""
    return host_view(tensor) if kind_of(tensor) is HOST and not need_gradient([tensor]) else None


def described(tensors: Sequence[Tensor]) -> Parts | None:
    """Plain tensors that have strided storage and one dtype. Each pass over them runs in C."""
    dtype, *others = set(map(_dtype, tensors))
    try:
        shapes, addresses = list(map(_shape, tensors)), list(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # nested, sparse or opaque
        return None
    has_storage = all(addresses) or all(address or 0 in shape for address, shape in zip(addresses, shapes))
    return (
        Parts(shapes, numpy_dtype(dtype), (), addresses) if has_storage and tensors[0].is_cpu and not others else None
    )


def located(tensors: Sequence[Tensor], parts: Parts) -> Parts | None:
    """What was `described`, with buffers that hold the values, if all are on the host."""
    if (
        all(parts.addresses)
        and all(map(_is_cpu, tensors))
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (parts.dtype.kind == "c" and any(map(Tensor.is_conj, tensors)))
    ):
        return parts
    if all(kind_of(tensor) is HOST for tensor in tensors):
        return Parts(parts.shapes, parts.dtype, list(map(host_view, tensors)))
    return None


def joined_as(pieces: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor | None:
    """Tensors of one dtype, end to end, under a new shape. It is no view, which autograd would guard from writes."""
    if torch.is_autocast_enabled("cpu"):
        return None
    try:
        return _unsafe_view(torch.cat(pieces).contiguous(), shape)
    except RuntimeError:  # they are on several devices, or PyTorch cannot copy their dtype
        return None


def joined(stacks: bool, tensors: Sequence[Tensor], axis: int) -> Tensor | None:
    """PyTorch's own join, where its rules are ours: one dtype, and no empty vector, which `cat` would pass over."""
    dtype, *others = set(map(_dtype, tensors))
    if others or not tensors[0].is_cpu or len(set(map(Tensor.dim, tensors))) > 1:
        return None
    numpy_dtype(dtype)  # refuses quantised tensors
    if torch.is_autocast_enabled("cpu") or set(map(attrgetter("layout"), tensors)) != {torch.strided}:
        return None
    if not all(map(Tensor.data_ptr, tensors)) and any(x.numel() and not x.data_ptr() for x in tensors):
        return None  # freed storage
    result = (torch.stack if stacks else torch.cat)(tensors, axis)
    return result.contiguous() if kind_of(result) is HOST and result.numel() else None


class Collated(torch.autograd.Function):  # type: ignore[misc]
    """Records a batch that has been written. Each part's gradient is a view of the batch's."""

    @staticmethod
    def forward(context: Any, batch: Callable[[], Tensor], slots: Slots, *tensors: Tensor) -> Tensor:
        context.slots = slots
        return batch()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(context.slots.boxes(), context.needs_input_grad[2:])
        return None, None, *[gradient[box] if needed else None for box, needed in wanted]
