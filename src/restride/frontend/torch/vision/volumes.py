"""MONAI's pipelines. Much of their time goes to metadata, so their Python runs unwatched.

What is caught is the scaling of a range of intensities, which takes five passes over a whole volume before any crop.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from monai.data.meta_tensor import MetaTensor
from monai.transforms.compose import Compose
from monai.transforms.intensity.array import ScaleIntensityRange
from monai.transforms.intensity.dictionary import ScaleIntensityRanged

from restride._support.layout import dense_strides
from restride.frontend.log.library import LARGE, Host
from restride.frontend.torch.vision import colours, passes
from restride.frontend.torch.vision.steps import Role, Step

_REALS = (int, float)


def caught(host: Host, transform: Any, args: tuple[Any, ...]) -> Any:
    """What to call in place of a pipeline, or None if its operators are to be fused like any other code's."""
    if type(transform) is not Compose or not passes.can_run(host):
        return None
    found = _with_kernels(transform, host)
    if found is transform:
        return None
    host.expose()
    host.account.is_measured = True
    return found.__call__  # a pipeline's length, and so its truth, is found by seeding it again


def _with_kernels(transform: Any, host: Host) -> Any:
    """Only transforms that keep no state are copied."""
    kind = type(transform)
    if kind is ScaleIntensityRange:
        return functools.partial(_scaled, transform, host)
    if kind is ScaleIntensityRanged:
        return passes.copy_with(transform, scaler=_with_kernels(transform.scaler, host))
    if kind is Compose:
        parts = tuple([_with_kernels(each, host) for each in transform.transforms])
        if any(new is not old for new, old in zip(parts, transform.transforms)):
            return passes.copy_with(transform, transforms=parts)
    return transform


def _scaled(scaler: Any, host: Host, volume: Any) -> Any:
    if type(volume) not in (MetaTensor, torch.Tensor) or getattr(volume, "is_batch", False):
        return scaler(volume)
    data = volume.as_subclass(torch.Tensor)
    is_large = data.numel() >= (2 if host.is_forced else LARGE) and data.ndim > 1
    if not (is_large and data.dtype is torch.float32 and passes.is_usual(data)):
        return scaler(volume)
    if data.stride() != dense_strides(data.shape) or (step := _step(scaler, data)) is None:
        return scaler(volume)
    # MONAI gives an empty volume the type and the metadata that it would give this one.
    blank = data[:0].as_subclass(type(volume))
    blank.__dict__ = volume.__dict__
    like = scaler(blank)
    if like.dtype is not torch.float32:
        return scaler(volume)
    result = passes.run(data.view(step.shape), [step], host).view(data.shape).as_subclass(type(like))
    result.__dict__ = like.__dict__
    return result


def _step(scaler: Any, data: torch.Tensor) -> Step | None:
    low, high, floor, ceiling = scaler.a_min, scaler.a_max, scaler.b_min, scaler.b_max
    limits = [each for each in (floor, ceiling) if each is not None]
    if not all(type(each) in _REALS for each in (low, high, *limits)) or low == high or (scaler.clip and not limits):
        return None
    is_mapped, clips = len(limits) == 2, bool(scaler.clip)
    floats = low, high - low, *((ceiling - floor, floor) if is_mapped else ()), *limits * clips
    form = colours.windowed, is_mapped, clips and floor is not None, clips and ceiling is not None
    shape = data.numel() // data.shape[-1], data.shape[-1]
    return Step(Role.COLOUR, form, lambda rows: scaler(rows).as_subclass(torch.Tensor), shape, torch.float32, floats)
