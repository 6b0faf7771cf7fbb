"""The state of PyTorch around a call: its modes, and whatever else intercepts its operators or its autograd."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext


def modes() -> Hashable:
    """The settings that decide which operators a call runs."""
    casts = torch._C._is_any_autocast_enabled() and tuple(
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    )
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), casts


def surroundings() -> Hashable:
    """A default device, if one is set. False where something else intercepts or transforms PyTorch's operators."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    if forward_ad._current_level >= 0 or torch._C._get_tracing_state():
        return False
    if not torch._C._is_torch_function_mode_enabled():
        return None
    stack = _get_current_function_mode_stack()
    return all(type(mode) is DeviceContext for mode in stack) and stack[-1].device


def saved_tensors_are_hooked() -> bool:
    """As under `checkpoint`, which runs a call twice and needs both runs to save the same tensors."""
    if not torch.is_grad_enabled() or not torch._C._autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        torch._C._autograd._saved_tensors_hooks_disable("")  # which refuses while hooks are set
    except RuntimeError:
        return True
    finally:
        torch._C._autograd._saved_tensors_hooks_enable()
    return False


def saved_tensors_hidden() -> AbstractContextManager[object]:
    """For a run whose autograd graph is thrown away, and which the caller's hooks must not see."""
    if not saved_tensors_are_hooked():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
