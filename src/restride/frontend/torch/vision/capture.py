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
from restride.frontend.torch.vision import passes, rules
from restride.frontend.torch.vision.images import LATE_KINDS, LateImage, late, run_finished
from restride.runtime import photos


def _classes(names: str) -> frozenset[type]:
    return frozenset([getattr(v2, name) for name in names.split() if hasattr(v2, name)])


_CONTAINERS = _classes("Compose RandomApply RandomChoice RandomOrder")
_LIGHT = _classes("ToDtype Normalize RandomHorizontalFlip RandomVerticalFlip CenterCrop RandomCrop")
_KNOWN = _LIGHT | _classes(
    """Resize RandomResize RandomResizedCrop RandomShortestSize ScaleJitter RandomAffine RandomRotation ColorJitter
    Grayscale RandomGrayscale GaussianBlur RandomSolarize RandomPosterize RandomInvert RandomAutocontrast
    RandomAdjustSharpness RandomErasing RandAugment TrivialAugmentWide AutoAugment MixUp CutMix"""
)
_MIXING: dict[type, Any] = {v2.MixUp: rules.mix_up, v2.CutMix: rules.cut_mix}
_FIND_LABELS = v2.MixUp()._labels_getter
_LATE_TYPES = frozenset(LATE_KINDS.values())
_METHODS = frozenset({"forward", "transform", "make_params", "check_inputs", "_call_kernel", "_compiled_call_impl"})
_BY_TYPE = ("_fill", "dtype")  # attributes that may have a value for each type of input
_IMAGES = (tv_tensors.Image, tv_tensors.Video, Pillow.Image)
_LEAVES = (int, float, str, bytes, type(None), torch.Tensor, np.ndarray, np.generic, Pillow.Image)
_SEQUENCES = (tuple, list)
_LARGE_BATCH = 1 << 21  # elements, from which the cost of watching operators is small

_USUAL_NAMES = {"tree_flatten", "len", "check_inputs", "_needs_transform_list", "make_params", "zip", "tree_unflatten"}
_FORWARDS = {frozenset(_USUAL_NAMES): False, frozenset({*_USUAL_NAMES, "torch", "rand", "p"}): True}
_IS_RANDOM = {
    kind: _FORWARDS[names]
    for kind in _KNOWN
    if (names := frozenset(kind.forward.__code__.co_names) - {"transform"}) in _FORWARDS  # type: ignore[attr-defined]
}
"""For each transform whose `forward` uses just the usual names: whether it first tosses a coin."""


def prepare() -> None:
    """Load what nearly every pipeline needs."""
    if not photos.is_tried:
        photos.load()


def caught(host: Host, transform: Any, args: tuple[Any, ...]) -> Any:
    """What to call in place of a transform, or None if its operators are to be fused like any other code's."""
    if not passes.can_run(host) or not _has_known(transform):
        return None
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return None
    is_light = type(transform) in _LIGHT  # so it may fuse with the code around it
    if is_light and host.log.memories:
        return None
    host.expose()
    with torch._C.DisableTorchFunctionSubclass():
        for leaf in _leaves(args):
            if isinstance(leaf, torch.Tensor) and (
                not passes.is_usual(leaf) or (is_light and leaf.numel() >= _LARGE_BATCH)
            ):
                return None
    return functools.partial(_call, host, transform)


def _has_known(transform: Any) -> bool:
    kind = type(transform)
    if kind in _CONTAINERS:
        return _is_unchanged(transform) and any(map(_has_known, transform.transforms))
    return kind in _KNOWN and _is_unchanged(transform)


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


def _on_one_image(transform: Any, image: Any) -> Any:
    """The public methods that `forward` calls, without its search of the sample."""
    images = [image]
    transform.check_inputs(images)
    if _IS_RANDOM[type(transform)] and torch.rand(1) >= transform.p:
        return image
    return transform.transform(image, transform.make_params(images))


def _mix(transform: Any, value: Any, params: dict[str, Any]) -> Any:
    """In place of the `transform` method of MixUp and CutMix."""
    if not isinstance(value, LateImage):
        return transform.transform(value, params)
    is_batch = len(value.extents) == 4 + (value.kind is tv_tensors.Video) and value.extents[0] == params["batch_size"]
    steps = _MIXING[type(transform)](value, **params) if is_batch and value is not params["labels"] else None
    return value.after(steps) if steps else transform.transform(value.finished(), params)


def _for_late_images(transform: Any) -> Any:
    """It may have to be a copy, since the user's own object stays as it is."""
    if type(transform) in _MIXING:
        return passes.copy_with(transform, transform=functools.partial(_mix, transform))
    for name in _BY_TYPE:
        if isinstance(table := transform.__dict__.get(name), dict) and not LATE_KINDS.keys().isdisjoint(table):
            also = {LATE_KINDS[key]: value for key, value in table.items() if key in LATE_KINDS}
            return passes.copy_with(transform, **{name: {**table, **also}})
    return transform


class _Call:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._originals: dict[int, tuple[Any, Any]] = {}
        """For each container that was rebuilt with late images: itself, and the one that it stands for."""

    def apply(self, transform: Any, *inputs: Any) -> Any:
        kind = type(transform)
        if kind in _CONTAINERS and _is_unchanged(transform):
            parts = [functools.partial(self.apply, each) for each in transform.transforms]
            return passes.copy_with(transform, transforms=parts).forward(*inputs)
        if kind not in _KNOWN or not _is_unchanged(transform):
            return run_finished(self._host, transform, *self.finished(inputs))
        given = inputs if len(inputs) == 1 and type(inputs[0]) in _LATE_TYPES else self._with_late_images(inputs)
        state = transform.__dict__
        writes = state.get("inplace") and not all(x.is_private for x in _leaves(given) if isinstance(x, LateImage))
        if writes or state.get("_labels_getter", _FIND_LABELS) is not _FIND_LABELS:  # that one is the user's code
            return transform(*self.finished(inputs))
        transform = _for_late_images(transform)
        if kind in _IS_RANDOM and len(given) == 1 and type(given[0]) in _LATE_TYPES:
            return _on_one_image(transform, given[0])
        return transform.forward(*given)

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
