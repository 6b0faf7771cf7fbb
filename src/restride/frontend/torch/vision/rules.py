"""For each functional of torchvision, the steps that its arguments ask for.

A rule has the functional's own parameters. It gives None for whatever is unusual or wrong, which torchvision then runs
or refuses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as kernels
from torchvision.transforms.v2.functional import _geometry as helpers

from restride.arrays.torch import numpy_dtype
from restride.frontend.torch.vision import colours, geometry
from restride.frontend.torch.vision.steps import Role, Step
from restride.ops.interpolating import nearest_is_certain

Steps = Sequence[Step] | None

_UINT8, _FLOAT32 = torch.uint8, torch.float32
_VALUES = (_UINT8, _FLOAT32)
DTYPES = frozenset({*_VALUES, torch.int16, torch.int32, torch.int64})
_REALS, _LISTS = frozenset({int, float}), (list, tuple)
_LARGEST_FACTOR, _LONGEST_BLUR = 1e6, 63
_METHODS = {"nearest": "nearest", "nearest-exact": "nearest-exact", "bilinear": "linear", "bicubic": "cubic"}
_METHODS |= {InterpolationMode(name): method for name, method in _METHODS.items()}
_HAS_AVX = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")  # which decides how PyTorch rounds


class Described(Protocol):
    extents: tuple[int, ...]
    element: torch.dtype
    is_mask: bool


FOR_IMAGES: dict[str, Callable[..., Steps]] = {}
FOR_MASKS: dict[str, Callable[..., Steps]] = {}


def _rule(*, masks: bool = False) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        for table in (FOR_IMAGES, FOR_MASKS)[: 1 + masks]:
            table[rule.__name__] = rule
        return rule

    return register


def _as_image(kernel: Callable[..., torch.Tensor], x: Described, **options: Any) -> Callable[..., torch.Tensor]:
    """A mask may have no axis for channels."""
    if len(x.extents) > 2:
        return partial(kernel, **options)
    return lambda mask: kernel(mask.unsqueeze(0), **options).squeeze(0)


def _are_reals(values: Any, *lengths: int) -> bool:
    return type(values) in _LISTS and len(values) in lengths and _REALS.issuperset(map(type, values))


def _are_positive_ints(values: Any, *lengths: int) -> bool:
    return type(values) in _LISTS and len(values) in lengths and {*map(type, values)} == {int} and min(values) > 0


# Values


def _has_colours(x: Described, channels: tuple[int, ...] = (1, 3)) -> bool:
    return x.element in _VALUES and x.extents[-3] in channels


def _is_factor(value: Any) -> bool:
    return type(value) is float and 0 <= value < _LARGEST_FACTOR


def _same(role: Role, x: Described, formula: Any, plain: Any, *floats: float) -> Steps:
    return [Step(role, (formula,), plain, x.extents, x.element, floats)]


@_rule(masks=True)
def to_dtype(x: Described, dtype: Any = _FLOAT32, scale: Any = False) -> Steps:
    scales = bool(scale) and not x.is_mask
    if dtype == x.element:
        return None
    if dtype not in DTYPES or x.element is _FLOAT32 or (scales and (x.element, dtype) != _VALUES):
        return None
    plain = partial(kernels.to_dtype_image, dtype=dtype, scale=scales)
    return [Step(Role.LIGHT, (colours.converted, numpy_dtype(dtype), scales), plain, x.extents, dtype)]


@_rule()
def normalize(x: Described, mean: Any, std: Any, inplace: Any = False) -> Steps:
    """With `inplace`, it is given only private images."""
    lengths = 1, x.extents[-3]
    if x.element is not _FLOAT32 or not (_are_reals(mean, *lengths) and _are_reals(std, *lengths) and all(std)):
        return None
    plain = partial(kernels.normalize_image, mean=[*mean], std=[*std])
    return [Step(Role.LIGHT, (colours.normalised, len(mean), len(std)), plain, x.extents, _FLOAT32, (*mean, *std))]


@_rule()
def invert(x: Described) -> Steps:
    return _same(Role.LIGHT, x, colours.inverted, kernels.invert_image) if x.element in _VALUES else None


@_rule()
def solarize(x: Described, threshold: Any) -> Steps:
    if x.element not in _VALUES or type(threshold) not in _REALS:
        return None
    if not 0 <= threshold <= (255 if x.element is _UINT8 else 1):
        return None
    return _same(Role.LIGHT, x, colours.solarised, partial(kernels.solarize_image, threshold=threshold), threshold)


@_rule()
def posterize(x: Described, bits: Any) -> Steps:
    if x.element is not _UINT8 or type(bits) is not int or not 0 <= bits < 8:
        return None
    return _same(Role.COLOUR, x, colours.posterised, partial(kernels.posterize_image, bits=bits), 256 - (256 >> bits))


@_rule()
def rgb_to_grayscale(x: Described, num_output_channels: Any = 1) -> Steps:
    if not _has_colours(x, (3,)) or num_output_channels not in (1, 3):
        return None
    shape = (*x.extents[:-3], 1, *x.extents[-2:])
    grey = Step(Role.LIGHT, (colours.grey,), kernels.rgb_to_grayscale_image, shape, x.element)
    expand = partial(torch.Tensor.expand, size=x.extents)
    return [grey, Step(Role.VIEW, (geometry.coloured,), expand, x.extents, x.element)][: 1 + (num_output_channels > 1)]


@_rule()
def adjust_brightness(x: Described, brightness_factor: Any) -> Steps:
    if not (_has_colours(x) and _is_factor(brightness_factor)):
        return None
    plain = partial(kernels.adjust_brightness_image, brightness_factor=brightness_factor)
    return _same(Role.COLOUR, x, colours.brightness, plain, brightness_factor)


@_rule()
def adjust_saturation(x: Described, saturation_factor: Any) -> Steps:
    if not (_has_colours(x, (3,)) and _is_factor(saturation_factor)):
        return None
    plain = partial(kernels.adjust_saturation_image, saturation_factor=saturation_factor)
    return _same(Role.COLOUR, x, colours.saturation, plain, saturation_factor, 1 - saturation_factor)


@_rule()
def adjust_contrast(x: Described, contrast_factor: Any) -> Steps:
    if not (_has_colours(x) and _is_factor(contrast_factor)):
        return None
    plain, pixels = partial(kernels.adjust_contrast_image, contrast_factor=contrast_factor), math.prod(x.extents[-2:])
    return _same(Role.COLOUR, x, colours.contrast, plain, pixels, contrast_factor, 1 - contrast_factor)


@_rule()
def adjust_hue(x: Described, hue_factor: Any) -> Steps:
    if not (_has_colours(x, (3,)) and type(hue_factor) in _REALS and -0.5 <= hue_factor <= 0.5):
        return None
    return _same(Role.FILTER, x, colours.hue, partial(kernels.adjust_hue_image, hue_factor=hue_factor), hue_factor)


@_rule()
def autocontrast(x: Described) -> Steps:
    return _same(Role.COLOUR, x, colours.stretched, kernels.autocontrast_image) if _has_colours(x) else None


@_rule()
def adjust_sharpness(x: Described, sharpness_factor: Any) -> Steps:
    if not (_has_colours(x) and _is_factor(sharpness_factor) and min(x.extents[-2:]) > 2):
        return None
    plain = partial(kernels.adjust_sharpness_image, sharpness_factor=sharpness_factor)
    return _same(Role.FILTER, x, colours.sharpened, plain, 1 - sharpness_factor)


@_rule()
def gaussian_blur(x: Described, kernel_size: Any, sigma: Any = None) -> Steps:
    if x.element not in _VALUES or not (_are_positive_ints(kernel_size, 2) and _are_reals(sigma, 2)):
        return None
    weights = []
    for taps, deviation, extent in zip(kernel_size[::-1], sigma[::-1], x.extents[-2:]):
        if taps % 2 == 0 or taps > min(extent, _LONGEST_BLUR) or not deviation > 1 / _LARGEST_FACTOR:
            return None
        bell = [math.exp(-0.5 * (offset / deviation) ** 2) for offset in range(-(taps // 2), taps // 2 + 1)]
        total = sum(bell)
        weights += [_without_denormal(height / total) for height in bell]
    plain = partial(kernels.gaussian_blur_image, kernel_size=[*kernel_size], sigma=[*sigma])
    return [Step(Role.FILTER, (colours.blurred, *kernel_size[::-1]), plain, x.extents, x.element, weights)]


def _without_denormal(weight: float) -> float:
    """Products with a narrow bell's tails would be denormal, which is slow, and adds nothing."""
    return weight if weight > 1e-15 else 0.0


@_rule()
def erase(x: Described, i: Any, j: Any, h: Any, w: Any, v: Any, inplace: Any = False) -> Steps:
    if {*map(type, (i, j, h, w))} != {int} or type(v) is not torch.Tensor or v.requires_grad:
        return None
    channels, height, width = x.extents[-3:]
    is_inside = 0 <= i <= height - h and 0 <= j <= width - w and min(h, w) > 0
    if not is_inside or v.shape not in ((1, 1, 1), (channels, 1, 1), (channels, h, w)):
        return None
    plain = partial(kernels.erase_image, i=i, j=j, h=h, w=w, v=v, inplace=inplace)
    return [Step(Role.PATCH, (), plain, x.extents, x.element)]


# Batches, whose transforms have no functional


def mix_up(x: Described, lam: float, **others: Any) -> Steps:
    if x.element is not _FLOAT32 or x.extents[0] < 2:
        return None
    return _same(Role.LIGHT, x, colours.mixed, partial(_mixed, lam), 1.0 - lam, lam)


def _mixed(share: float, batch: torch.Tensor) -> torch.Tensor:
    return batch.roll(1, 0).mul_(1.0 - share).add_(batch.mul(share))


def cut_mix(x: Described, box: Sequence[int], **others: Any) -> Steps:
    left, top, right, bottom = box
    return [Step(Role.PATCH, (), partial(_cut, (..., slice(top, bottom), slice(left, right))), x.extents, x.element)]


def _cut(key: Any, batch: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    result = batch if inplace else batch.clone()
    result[key] = batch[key].roll(1, 0)
    return result


# Places


@_rule(masks=True)
def horizontal_flip(x: Described) -> Steps:
    return [Step(Role.LIGHT, (geometry.flipped, -1), kernels.horizontal_flip_image, x.extents, x.element)]


@_rule(masks=True)
def vertical_flip(x: Described) -> Steps:
    return [Step(Role.LIGHT, (geometry.flipped, -2), kernels.vertical_flip_image, x.extents, x.element)]


@_rule(masks=True)
def crop(x: Described, top: Any, left: Any, height: Any, width: Any) -> Steps:
    sizes = top, left, height, width
    if {*map(type, sizes)} != {int} or min(height, width) < 2:
        return None
    if not (0 <= top <= x.extents[-2] - height and 0 <= left <= x.extents[-1] - width):
        return None
    plain = partial(_window, (..., slice(top, top + height), slice(left, left + width)))
    return [Step(Role.VIEW, (geometry.cropped,), plain, (*x.extents[:-2], height, width), x.element, (), sizes)]


def _window(key: Any, image: torch.Tensor) -> torch.Tensor:
    return image[key]


@_rule(masks=True)
def center_crop(x: Described, output_size: Any) -> Steps:
    if not _are_positive_ints(output_size, 2) or any(map(int.__gt__, output_size, x.extents[-2:])):
        return None
    top, left = (round((extent - kept) / 2) for extent, kept in zip(x.extents[-2:], output_size))
    return crop(x, top, left, *output_size)


@_rule(masks=True)
def resize(
    x: Described, size: Any, interpolation: Any = "bilinear", max_size: Any = None, antialias: Any = True
) -> Steps:
    if x.is_mask and _METHODS.get(interpolation) in (None, "nearest-exact"):  # versions differ on that one
        return None
    return _resize(x, x.extents, size, interpolation, max_size, antialias)


@_rule(masks=True)
def resized_crop(
    x: Described,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = "bilinear",
    antialias: Any = True,
) -> Steps:
    first = crop(x, top, left, height, width)
    second = first and _resize(x, first[0].shape, size, interpolation, None, antialias)
    return second and [*first, *second]


def _resize(x: Described, shape: Sequence[int], size: Any, mode: Any, max_size: Any, antialias: Any) -> Steps:
    method = "nearest" if x.is_mask else _METHODS.get(mode)
    if method is None or type(antialias) is not bool or not (size is None or type(size) in (int, *_LISTS)):
        return None
    if not _are_positive_ints(size, 2) or max_size is not None:
        size = helpers._compute_resized_output_size(shape[-2:], size=size, max_size=max_size)
    if not _are_positive_ints(size, 2) or min(size) < 2 or (*size,) == shape[-2:]:
        return None
    picks = method.startswith("nearest")
    if not picks and x.element not in _VALUES:
        return None
    if (x.element is _UINT8 and method == "linear" and not _HAS_AVX) or (
        method == "nearest-exact" and not all(map(_is_certain, shape[-2:], size))
    ):
        return None
    mode = InterpolationMode.NEAREST if x.is_mask else InterpolationMode(mode)
    plain = _as_image(kernels.resize_image, x, size=[*size], interpolation=mode, antialias=antialias)
    form = geometry.resized, method, antialias and not picks
    return [Step(Role.SAMPLING, form, plain, (*shape[:-2], *size), x.element, (), (*size,))]


@functools.lru_cache(4096)
def _is_certain(size: int, count: int) -> bool:
    return nearest_is_certain("nearest-exact", size, count, None, np.dtype("float32"))


@_rule(masks=True)
def affine(
    x: Described,
    angle: Any,
    translate: Any,
    scale: Any,
    shear: Any,
    interpolation: Any = InterpolationMode.NEAREST,
    fill: Any = None,
    center: Any = None,
) -> Steps:
    if not (_are_reals([angle, scale], 2) and scale > 0 and _are_reals(translate, 2) and _are_reals(shear, 2)):
        return None
    if center is not None and not _are_reals(center, 2):
        return None
    matrix = helpers._get_inverse_affine_matrix(_centre(x, center), angle, [*map(float, translate)], scale, [*shear])
    options = {"angle": angle, "translate": translate, "scale": scale, "shear": shear, "center": center}
    return _warp(x, matrix, interpolation, fill, partial(kernels.affine_image, **options))


@_rule(masks=True)
def rotate(
    x: Described,
    angle: Any,
    interpolation: Any = InterpolationMode.NEAREST,
    expand: Any = False,
    center: Any = None,
    fill: Any = None,
) -> Steps:
    if type(angle) not in _REALS or not angle % 90 > 0 or expand or (center is not None and not _are_reals(center, 2)):
        return None
    matrix = helpers._get_inverse_affine_matrix(_centre(x, center), -(angle % 360), [0.0, 0.0], 1.0, [0.0, 0.0])
    return _warp(x, matrix, interpolation, fill, partial(kernels.rotate_image, angle=angle, center=center))


def _centre(x: Described, center: Any) -> list[float]:
    return [0.0, 0.0] if center is None else [at - extent * 0.5 for at, extent in zip(center, x.extents[:-3:-1])]


def _warp(x: Described, matrix: Sequence[float], mode: Any, fill: Any, kernel: Any) -> Steps:
    method, is_contracted = "nearest" if x.is_mask else _METHODS.get(mode), _products_are_contracted()
    if method != "nearest" and (method != "linear" or x.element not in _VALUES):
        return None
    fills = [] if fill is None else [fill] if type(fill) in _REALS else fill
    if fill is not None and not _are_reals(fills, 1, (1, *x.extents)[-3]):
        return None
    if x.element is not _FLOAT32 and not all(value % 1 == 0 and 0 <= value <= 255 for value in fills):
        return None
    if is_contracted is None or not all(abs(value) < _LARGEST_FACTOR for value in matrix):
        return None
    height, width = x.extents[-2:]
    across, down = np.divide([matrix[:3], matrix[3:]], [[width / 2], [height / 2]], dtype=np.float32).tolist()
    fills = [*fills] if len(x.extents) > 2 else fills[:1]
    floats = (width - 1) / 2, (height - 1) / 2, *down, height / 2, *across, width / 2, *fills
    mode = InterpolationMode.NEAREST if method == "nearest" else InterpolationMode.BILINEAR
    form = geometry.warped, method == "nearest", len(fills), is_contracted
    plain = _as_image(kernel, x, interpolation=mode, fill=fill)
    return [Step(Role.SAMPLING, form, plain, x.extents, x.element, floats, (height, width))]


@functools.cache
def _products_are_contracted() -> bool | None:
    """Whether this machine's `bmm` uses a fused multiply-add on a grid. None if it rounds in some third way."""
    points = np.random.default_rng(0).uniform(-300, 300, (1 << 15 | 7, 3)).astype(np.float32)
    points[:, 2], matrix = 1, np.array([[0.013, -0.0071, 0.31], [0.0057, 0.011, -0.17]], np.float32).T
    found = torch.from_numpy(points)[None].bmm(torch.from_numpy(matrix)[None])[0].numpy()
    first = points[:, :1] * matrix[0]
    for is_contracted, precision in ((False, np.float32), (True, np.float64)):
        total = (points[:, 1:2].astype(precision) * matrix[1] + first).astype(np.float32)
        if _HAS_AVX and np.array_equal(total + matrix[2], found):
            return is_contracted
    return None
