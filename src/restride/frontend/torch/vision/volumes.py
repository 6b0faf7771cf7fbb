"""MONAI's pipelines. Much of their time goes to metadata, so their Python runs unwatched. Heavy steps are caught."""

from __future__ import annotations

import functools
from typing import Any

from monai import transforms

from restride.frontend.log.library import Host
from restride.frontend.torch.vision import intensities, passes, resampling

_THROUGH_AFFINE_GRID = frozenset(
    getattr(transforms, name + end)
    for name in ("Rotate", "RandRotate", "Spacing", "SpatialResample", "ResampleToMatch")
    for end in ("", "d")
)
_PARTS: dict[type, str] = {
    transforms.ScaleIntensityRanged: "scaler",
    transforms.Affined: "affine",
    transforms.RandAffined: "rand_affine",
    transforms.Rand2DElasticd: "rand_2d_elastic",
    transforms.Rand3DElasticd: "rand_3d_elastic",
    **dict.fromkeys(
        (transforms.Affine, transforms.RandAffine, transforms.Rand2DElastic, transforms.Rand3DElastic), "resampler"
    ),
}
"""The attribute that holds the transform which does the heavy work."""
_CONTAINERS = (transforms.Compose, transforms.OneOf, transforms.SomeOf, transforms.RandomOrder)


def caught(host: Host, transform: Any, args: tuple[Any, ...]) -> Any:
    """What to call in place of a transform, or None if its operators are to be fused like any other code's."""
    if not passes.can_run(host) or (found := _with_kernels(transform, host)) is transform:
        return None
    host.expose()
    host.account.is_measured = True
    return found.__call__  # a pipeline's length, and so its truth, is found by seeding it again


def _with_kernels(transform: Any, host: Host) -> Any:
    kind = type(transform)
    if kind is transforms.ScaleIntensityRange:
        return _variant(transform, __call__=functools.partial(intensities.scaled, transform, host))
    if kind is transforms.Resample:
        return _variant(transform, __call__=functools.partial(resampling.resampled, transform, host))
    if kind in _THROUGH_AFFINE_GRID:
        return _variant(transform, __call__=functools.partial(resampling.with_fused_sampling, transform, host))
    if kind in _PARTS:
        old = getattr(transform, _PARTS[kind])
        return transform if (new := _with_kernels(old, host)) is old else _variant(transform, **{_PARTS[kind]: new})
    if kind in _CONTAINERS:
        parts = tuple([_with_kernels(each, host) for each in transform.transforms])
        if any(new is not old for new, old in zip(parts, transform.transforms)):
            return _variant(transform, transforms=parts)
    return transform


def _variant(transform: Any, **changes: Any) -> Any:
    """For one call. It shares the transform's state, and leaves the transform's own identity in a sample's history."""
    if hasattr(transform, "get_transform_info"):
        changes["get_transform_info"] = transform.get_transform_info
    made: Any = object.__new__(_variant_class(transform.__class__, *changes))
    made.__dict__, made._restride_changes = transform.__dict__, changes
    return made


@functools.cache
def _variant_class(kind: Any, *names: str) -> type:
    changed = {name: property(lambda self, name=name: self._restride_changes[name]) for name in names}  # type: ignore[misc]
    namespace = {"__slots__": ("_restride_changes",), "__module__": kind.__module__, **changed}
    return type(kind)(kind.__name__, (kind,), namespace)
