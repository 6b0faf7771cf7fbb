"""MONAI's scaling of a range of intensities, which takes five passes over a whole volume before any crop."""

from __future__ import annotations

from typing import Any

import torch
from monai.data.meta_tensor import MetaTensor

from restride._support.layout import dense_strides
from restride.frontend.log.library import LARGE, Host
from restride.frontend.torch.vision import colours, passes
from restride.frontend.torch.vision.steps import Role, Step

_REALS = (int, float)


def scaled(scaler: Any, host: Host, img: Any) -> Any:
    if type(img) not in (MetaTensor, torch.Tensor) or getattr(img, "is_batch", False):
        return scaler(img)
    data = img.as_subclass(torch.Tensor)
    is_large = data.numel() >= (2 if host.is_forced else LARGE) and data.ndim > 1
    if not (is_large and data.dtype is torch.float32 and passes.is_usual(data)):
        return scaler(img)
    if data.stride() != dense_strides(data.shape) or (step := _step(scaler, data)) is None:
        return scaler(img)
    # MONAI gives an empty volume the type and the metadata that it would give this one.
    blank = data[:0].as_subclass(type(img))
    blank.__dict__ = img.__dict__
    like = scaler(blank)
    if like.dtype is not torch.float32:
        return scaler(img)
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
