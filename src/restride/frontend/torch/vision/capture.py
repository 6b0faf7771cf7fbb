"""A call of a v2 transform. Its Python runs once and unwatched, and so draws what the plain call draws.

torchvision's own transforms get late images. Any other gets a finished sample.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image as Pillow
from torch.nn.modules import module as modules
from torchvision import tv_tensors
from torchvision.transforms import v2

from restride.frontend.log.library import Host
from restride.frontend.torch import ambient
from restride.frontend.torch.vision.images import LATE_KINDS, LateImage, is_usual, late, run_finished
from restride.runtime import current_settings


def _classes(names: str) -> frozenset[type]:
    return frozenset([getattr(v2, name) for name in names.split() if hasattr(v2, name)])


_CONTAINERS = _classes("Compose RandomApply RandomChoice RandomOrder")
_LIGHT = _classes("ToDtype Normalize RandomHorizontalFlip RandomVerticalFlip CenterCrop RandomCrop")
_KNOWN = _LIGHT | _classes(
    """Resize RandomResize RandomResizedCrop RandomShortestSize ScaleJitter RandomAffine RandomRotation ColorJitter
    Grayscale RandomGrayscale GaussianBlur RandomSolarize RandomPosterize RandomInvert RandomAutocontrast
    RandomAdjustSharpness RandomErasing RandAugment TrivialAugmentWide AutoAugment"""
)
_MIXING = _classes("MixUp CutMix")
_METHODS = frozenset({"forward", "transform", "make_params", "check_inputs", "_call_kernel", "_compiled_call_impl"})
_BY_TYPE = ("_fill", "dtype")  # attributes that may have a value for each type of input
_IMAGES = (tv_tensors.Image, tv_tensors.Video, Pillow.Image)
_LEAVES = (int, float, str, bytes, type(None), torch.Tensor, np.ndarray, np.generic, Pillow.Image)
_SEQUENCES = (tuple, list)
_LARGE_BATCH = 1 << 21  # elements, from which the cost of watching operators is small


def caught(host: Host, transform: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What to call in place of a transform, or None if its operators are to be fused like any other code's."""
    if kwargs or host.log.memories or current_settings().backend not in (None, "llvm", "numpy"):
        return None
    modes, kinds = ambient.modes(), _kinds_in(transform)
    if modes is None or modes[2:] != (torch.float32, False, None) or kinds.isdisjoint(_KNOWN):
        return None
    if modules._global_forward_hooks or modules._global_forward_pre_hooks or not torch._C._is_torch_function_enabled():
        return None
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [leaf for leaf in _leaves(args) if isinstance(leaf, torch.Tensor)]
        if not all(map(is_usual, tensors)):
            return None
        is_chain = kinds <= _LIGHT and type(transform) not in _CONTAINERS
        if (is_chain or not kinds.isdisjoint(_MIXING)) and any(x.numel() >= _LARGE_BATCH for x in tensors):
            return None
    return functools.partial(_call, host, transform)


def _kinds_in(transform: Any) -> set[type]:
    """Those of the transforms that would be reached with no other code between."""
    kind = type(transform)
    if kind in _CONTAINERS and _is_unchanged(transform):
        return set().union(*map(_kinds_in, transform.transforms))
    return {kind if kind not in _KNOWN or _is_unchanged(transform) else object}


def _is_unchanged(transform: Any) -> bool:
    state = transform.__dict__
    has_hooks = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
    return not has_hooks and not state["_backward_pre_hooks"] and _METHODS.isdisjoint(state)


def _call(host: Host, transform: Any, *inputs: Any) -> Any:
    host.account.is_measured = True
    call = _Call(host)
    return call.finished(call.apply(transform, *inputs))


def _leaves(values: Any) -> list[Any]:
    found = []
    for value in values:
        kind = type(value)
        found += _leaves(value) if kind in _SEQUENCES else _leaves(value.values()) if kind is dict else [value]
    return found


def _with(transform: Any, changes: dict[str, Any]) -> Any:
    """A copy for one call, so that the user's own object stays as it is."""
    copy: Any = object.__new__(type(transform))
    object.__setattr__(copy, "__dict__", transform.__dict__ | changes)
    return copy


class _Call:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._originals: dict[int, tuple[Any, Any]] = {}
        """For each container that was rebuilt with late images: itself, and the one that it stands for."""

    def apply(self, transform: Any, *inputs: Any) -> Any:
        kind = type(transform)
        if kind in _CONTAINERS and _is_unchanged(transform):
            parts = [functools.partial(self.apply, each) for each in transform.transforms]
            return _with(transform, {"transforms": parts}).forward(*inputs)
        if kind in _KNOWN and _is_unchanged(transform):
            state, given = transform.__dict__, self._with_late_images(inputs)
            if not state.get("inplace") or all(x.is_private for x in _leaves(given) if isinstance(x, LateImage)):
                for name in _BY_TYPE:
                    if type(table := state.get(name)) is dict and not LATE_KINDS.keys().isdisjoint(table):
                        also = {LATE_KINDS[key]: value for key, value in table.items() if key in LATE_KINDS}
                        transform = _with(transform, {name: table | also})
                return transform.forward(*given)
            return transform(*self.finished(inputs))
        return run_finished(self._host, transform, *self.finished(inputs))

    def _with_late_images(self, inputs: Sequence[Any]) -> Any:
        leaves = _leaves(inputs)
        if not all(isinstance(leaf, _LEAVES) for leaf in leaves):  # torchvision may look into it
            return self.finished(inputs)
        pure = None
        if not any(isinstance(leaf, _IMAGES) for leaf in leaves):
            pure = next(
                (x for x in leaves if isinstance(x, torch.Tensor) and not isinstance(x, tv_tensors.TVTensor)), None
            )
        made = {
            id(leaf): late(leaf, self._host)
            for leaf in leaves
            if type(leaf) in LATE_KINDS and (type(leaf) is not torch.Tensor or leaf is pure)
        }
        if pure is not None and sum(leaf is pure for leaf in leaves) > 1:  # only its first place counts as the image
            made.pop(id(pure), None)
        return self._replaced(inputs, made) if made else inputs

    def _replaced(self, value: Any, made: dict[int, Any]) -> Any:
        kind = type(value)
        if kind in _SEQUENCES:
            rebuilt = kind([self._replaced(item, made) for item in value])
        elif kind is dict:
            rebuilt = {name: self._replaced(item, made) for name, item in value.items()}
        else:
            return made.get(id(value), value)
        self._originals[id(rebuilt)] = rebuilt, value
        return rebuilt

    def finished(self, value: Any) -> Any:
        """A container that has no late image is itself, as is one that no transform has rebuilt."""
        kind = type(value)
        if kind is not dict and kind not in _SEQUENCES:
            return value.finished() if issubclass(kind, LateImage) else value
        if id(value) in self._originals:
            return self.finished(self._originals[id(value)][1])
        items = [*value.values()] if kind is dict else value
        done = [*map(self.finished, items)]
        if all(new is old for new, old in zip(done, items)):
            return value
        return dict(zip(value, done)) if kind is dict else kind(done)
