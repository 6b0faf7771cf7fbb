"""The state of PyTorch around a call, and the kinds of tensor whose work can be put off."""

import contextlib
import re
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_C = torch._C
_USUAL_KEYS = {"ADInplaceOrView", *[role + kind for role in ("", "Autograd", "Autocast") for kind in ("CPU", "CUDA")]}
_is_usual: dict[int, bool] = {}


def modes() -> tuple[Hashable, ...] | None:
    """The settings that decide which operators a call runs. None where something else intercepts or transforms them."""
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active():
        return None
    if forward_ad._current_level >= 0 or _C._get_tracing_state():
        return None
    device = None
    if _C._is_torch_function_mode_enabled():
        stack = _get_current_function_mode_stack()
        if any(type(mode) is not DeviceContext for mode in stack):
            return None
        device = stack[-1].device
    casts = _C._is_any_autocast_enabled() and tuple(
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    )
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), casts, device


def autograd_is_watched() -> bool:
    """As under `checkpoint`, whose hooks must see what each operator saves, or in a search for NaN among gradients."""
    if torch.is_anomaly_enabled():
        return True
    if not _C._autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _C._autograd._saved_tensors_hooks_disable("")  # which refuses while hooks are set
    except RuntimeError:
        return True
    finally:
        _C._autograd._saved_tensors_hooks_enable()
    return False


@contextlib.contextmanager
def warnings_held_back() -> Iterator[Any]:
    """Gives a list of them. One that PyTorch gives only once is still to come afterwards."""
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            yield heard
    finally:
        torch.set_warn_always(warned_always)


def usual_keys(tensor: Any) -> int:
    """Its dispatch keys as a number, or 0 unless it is a strided CPU or CUDA buffer whose bytes are its values."""
    keys = _C._dispatch_keys(tensor)
    number = keys.raw_repr()
    if number not in _is_usual:
        _is_usual[number] = _USUAL_KEYS.issuperset(re.findall(r"\w+", str(keys))[1:])
    return number if _is_usual[number] else 0
