"""MONAI's warps. Only the sampling is captured, and it is finished at once."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from monai.config import USE_COMPILED
from monai.data import MetaTensor, get_track_meta
from monai.utils import convert_to_dst_type, convert_to_tensor, get_equivalent_dtype
from torch.utils._pytree import tree_map

from restride.frontend.log.library import LARGE, Host
from restride.frontend.torch.vision import passes

_FLOATS, _TENSORS = (torch.float32, torch.float64), (torch.Tensor, MetaTensor)
_MODES, _PADDINGS = ("nearest", "bilinear"), ("zeros", "border", "reflection")


def _finished(host: Host, steps: Any, /, *args: Any) -> Any:
    """`steps` takes what calls a function under capture, and then the arguments."""
    if host.is_forced:
        host.follow(args)  # type: ignore[attr-defined]
    try:
        return steps(host.invoke, *args)
    finally:
        host.expose()


def resampled(resampler: Any, host: Host, img: Any, grid: Any = None, *args: Any, **options: Any) -> Any:
    """In the place of `Resample`, which would reorder, cast and scale the whole grid for each image."""
    mode, padding = (options.get(name) for name in ("mode", "padding_mode"))
    mode, padding = resampler.mode if mode is None else mode, resampler.padding_mode if padding is None else padding
    is_usual = not (args or USE_COMPILED or options.keys() - {"mode", "padding_mode"}) and resampler.norm_coords
    if not (is_usual and mode in _MODES and padding in _PADDINGS and _can_sample(img, grid, host)):
        return resampler(img, grid, *args, **options)
    dtype = get_equivalent_dtype(resampler.dtype or img.dtype, torch.Tensor)
    if dtype not in _FLOATS or type(resampler.align_corners) is not bool:
        return resampler(img, grid, **options)
    scales = [2.0 / max(2, extent) for extent in img.shape[1:]]
    plain = img.as_subclass(torch.Tensor), grid.as_subclass(torch.Tensor)
    result = _finished(host, _sampled, *plain, scales, dtype, str(mode), str(padding), resampler.align_corners)
    return convert_to_dst_type(result, convert_to_tensor(img, track_meta=get_track_meta()), torch.float32)[0]


def _can_sample(img: Any, grid: Any, host: Host) -> bool:
    if type(img) not in _TENSORS or type(grid) not in _TENSORS or getattr(img, "pending_operations", None):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        is_large = img.numel() > 0 and grid.numel() >= (1 if host.is_forced else LARGE)
        fits = img.ndim == grid.ndim in (3, 4) and len(grid) >= img.ndim - 1 and grid.dtype in _FLOATS
        return is_large and fits and not img.is_complex() and passes.is_usual(img) and passes.is_usual(grid)


def _sampled(
    do: Any, image: Any, grid: Any, scales: list[float], dtype: Any, mode: str, padding: str, aligns: bool
) -> Any:
    """`grid` has a plane for each axis, which counts cells from the centre."""
    planes = [do(torch.mul, do(plane.to, dtype), scale) for plane, scale in zip(grid.unsqueeze(1), scales)]
    positions = do(torch.stack, planes[::-1], -1)
    values = do(F.grid_sample, do(image[None].to, dtype), positions, mode, padding, aligns)
    return do(do(values.to, torch.float32).select, 0, 0)


def with_fused_sampling(transform: Any, host: Host, /, *args: Any, **kwargs: Any) -> Any:
    with _FusedSampling(host):
        return transform(*args, **kwargs)


class _FusedSampling(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.affine_grid and _LateGrid.can_stand_for(*args, **kwargs):
            return _LateGrid.of(args, kwargs)
        if function is not F.grid_sample:
            return function(*args, **kwargs)
        image, grid = args
        if type(grid) is _LateGrid:
            if kwargs["mode"] != "nearest":  # there a position's last bit picks the cell
                return _finished(self._host, _warped, image, *grid.arguments, kwargs)
            grid = grid.finished()
        return _finished(self._host, lambda do, *args: do(function, *args, **kwargs), image, grid)


def _warped(do: Any, image: Any, args: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
    return do(F.grid_sample, image, do(F.affine_grid, *args, **kwargs), **options)


class _LateGrid(torch.Tensor):  # type: ignore[misc]
    """The result of `affine_grid`, which only code other than `grid_sample` gets computed."""

    arguments: tuple[Any, dict[str, Any]]

    @staticmethod
    def can_stand_for(theta: Any, size: Any, align_corners: Any = None) -> bool:
        if type(theta) is not torch.Tensor or theta.dtype not in _FLOATS or type(align_corners) is not bool:
            return False
        fits = len(size) in (4, 5) and theta.shape == (size[0], len(size) - 2, len(size) - 1) and min(size[2:]) > 1
        return fits and passes.is_usual(theta) and math.prod(size) > 0

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any]) -> _LateGrid:
        made = torch.empty(0).as_subclass(cls)
        made.arguments = (args[0].clone(), *args[1:]), kwargs
        return made

    def finished(self) -> torch.Tensor:
        return F.affine_grid(*self.arguments[0], **self.arguments[1])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda x: x.finished() if type(x) is cls else x, (args, kwargs or {}))
        return function(*args, **kwargs)
