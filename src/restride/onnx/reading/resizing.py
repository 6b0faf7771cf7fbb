"""The Resize operator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from restride._support.bands import Band
from restride._support.dtypes import Array
from restride._support.errors import ShapeError
from restride.frontend.functions import lift
from restride.graph import Node, Resized, apply, broadcast, constant, filters, full
from restride.graph.filters import KERNELS, Kernel
from restride.ops.resizing import resampled
from restride.plan.bound import shape_of

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": tuple(_ROUNDINGS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
        *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ),
}


@dataclass(frozen=True)
class _Sampling:
    """The operator's attributes, with the scale and the region of interest of one axis."""

    mode: str
    coordinates: str
    rounding: str
    sharpness: float
    antialias: bool
    exclude_outside: bool
    scale: float
    roi: tuple[float, float]

    @property
    def picks(self) -> bool:
        return self.mode == "nearest"

    def positions(self, size: int, count: int) -> Array:
        index, scale, (start, end) = np.arange(count, dtype=np.float64), self.scale, self.roi
        match self.coordinates:
            case "align_corners":
                return index * (size - 1) / max(count - 1, 1)
            case "asymmetric":
                return index / scale
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "tf_crop_and_resize" if count == 1:
                return index + (start + end) / 2 * (size - 1)
            case "tf_crop_and_resize":
                return index * (end - start) * (size - 1) / (count - 1) + start * (size - 1)
            case "pytorch_half_pixel" if count == 1:
                return index
            case "half_pixel_symmetric":
                return size / 2 * (1 - count / (scale * size)) + (index + 0.5) / scale - 0.5
        return (index + 0.5) / scale - 0.5

    def band(self, size: int, count: int) -> Band:
        positions = self.positions(size, count).clip(-1, size)
        if self.picks:
            return filters.picking(_ROUNDINGS[self.rounding](positions), size)
        kernel = KERNELS["linear"] if self.mode == "linear" else Kernel(partial(filters.cubic, a=self.sharpness), 2)
        cells, weights = kernel.around(positions, max(1 / self.scale, 1) if self.antialias else 1)
        if self.exclude_outside:
            return filters.within(cells, weights, size)
        return filters.banded(*filters.with_edges_repeated(cells, filters.normalised(weights), size), size)


@lift
def resize(
    x: Node,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    coordinates = coordinate_transformation_mode
    if scales is None and sizes is None:  # opset 10 takes the scales second, and has one convention
        roi, scales, coordinates, nearest_mode = None, roi, "asymmetric", "floor"
    axes = normalize_axis_tuple(tuple(range(x.ndim) if axes is None else axes), x.ndim)
    extents = [shape_of(x)[axis] for axis in axes]
    scales, sizes = _scales_and_sizes(extents, scales, sizes, keep_aspect_ratio_policy)
    if 0 in sizes:
        return full([dict(zip(axes, sizes)).get(axis, extent) for axis, extent in enumerate(x.shape)], x.dtype)
    crops = coordinates == "tf_crop_and_resize"
    roi = roi if crops and roi else [0] * len(axes) + [1] * len(axes)
    if np.shape(roi) != (2 * len(axes),) or not np.isfinite(roi).all():
        raise ShapeError(f"roi {roi} must have {2 * len(axes)} finite entries")
    shared = mode, coordinates, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)
    changed = [
        (axis, extent, size, _Sampling(*shared, scale, region))
        for axis, extent, size, scale, region in zip(axes, extents, sizes, scales, zip(roi, roi[len(axes) :]))
        if (size, scale, region) != (extent, 1, (0, 1))
    ]
    x = resampled(x, [Resized(axis, size, sampling) for axis, _, size, sampling in changed], "Resize")
    for axis, extent, size, sampling in changed if crops else ():
        positions = sampling.positions(extent, size).reshape(-1, *[1] * (x.ndim - axis - 1))
        if (outside := (positions < 0) | (positions > extent - 1)).any():
            fill = full(x.shape, x.dtype, np.array(extrapolation_value).astype(x.dtype))
            x = apply("where", broadcast(constant(outside), x.shape), fill, x)
    return x


def _scales_and_sizes(
    extents: Sequence[int], scales: Sequence[float] | None, sizes: Sequence[int] | None, policy: str
) -> tuple[Sequence[float], Sequence[int]]:
    given = scales or sizes or ()
    if bool(scales) == bool(sizes) or np.shape(given) != (len(extents),):
        raise ShapeError(f"either scales {scales} or sizes {sizes} must be given, with {len(extents)} entries")
    if not all(0 <= value < math.inf for value in given) or (scales and 0 in scales):
        raise ShapeError(f"scales must be positive and sizes must not be negative, and they are {list(given)}")
    if not sizes:
        return given, [int(scale * extent) for scale, extent in zip(given, extents)]
    scales = [size / max(extent, 1) for size, extent in zip(sizes, extents)]
    if policy == "stretch":
        return scales, sizes
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [scale] * len(extents), [int(scale * extent + 0.5) for extent in extents]
