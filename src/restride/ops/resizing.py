"""Resizing, and what its dialects share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import is_number, native
from restride._support.errors import ShapeError
from restride.graph import Extent, Node, Resample, Resized, cast, dims, require
from restride.graph.filters import KERNELS, Standard
from restride.graph.resampling import rounded_to, weighted
from restride.ops.arguments import choice, for_each_axis, integers, several_axes

METHODS = ("nearest", *KERNELS, "area")
COORDINATES = ("half_pixel", "align_corners", "asymmetric")


def resize(
    x: Node,
    size: Any,
    *,
    axis: Any = None,
    method: str = "linear",
    antialias: bool = False,
    coordinates: str = "half_pixel",
) -> Node:
    """`x` with the extents `size` on some axes, by default the last `len(size)`.

    `method` is `nearest`, `linear`, `cubic`, `lanczos` or `area`. With `antialias`, a filter widens on an axis that
    shrinks. `coordinates` is `half_pixel`, `align_corners` or `asymmetric`. Taps outside the array are dropped, and the
    rest renormalised. The dtype is kept: integers round to nearest and saturate.
    """
    choice(method, METHODS, "resize", "method")
    choice(coordinates, COORDINATES, "resize", "coordinates")
    if not isinstance(antialias, bool | np.bool_ | int):
        raise TypeError(f"resize: antialias must be True or False, not {antialias!r}")
    extents = integers(size, "resize", "size")
    if axis is None and len(extents) > x.ndim:
        raise ShapeError(f"resize: size {extents} has more entries than an array of shape {x.shape} has axes")
    axes = several_axes(range(x.ndim - len(extents), x.ndim) if axis is None else axis, x.ndim, "resize")
    extents = for_each_axis(extents, len(axes), "resize", "size")
    filter = Standard(method, bool(antialias), coordinates)
    return resampled(x, [Resized(*each, filter) for each in zip(axes, extents)], "resize")


def resampled(x: Node, axes: Sequence[Resized], op: str, order: Extent = 0) -> Node:
    """`x` resized in its own dtype."""
    x = _checked(x, axes, op)
    if all(each.filter.picks for each in axes):
        return Resample((x,), tuple(axes)) if axes else x
    if not is_number(x.dtype) or x.dtype.kind == "b":
        raise TypeError(f"{op}: {x.dtype} elements cannot be interpolated; only nearest moves them")
    is_standard = all(isinstance(each.filter, Standard) for each in axes)
    return cast(rounded_to(weighted(x, axes, order), native(x.dtype), is_near_range=is_standard), x.dtype)


def resampled_bytes(x: Node, axes: Sequence[Resized], op: str, order: Extent) -> Node:
    """uint8 resized by filters in fixed point, which round after each pass."""
    return cast(Resample((cast(_checked(x, axes, op), np.dtype("int32")),), tuple(axes), order), x.dtype)


def _checked(x: Node, axes: Sequence[Resized], op: str) -> Node:
    for axis, extent, _ in axes:
        x = require(x, dims.less(0, x.shape[axis]), "{}: axis {} of shape {} is empty", op, axis, x.shape)
        x = require(x, dims.less(0, extent), "{}: the size of axis {} must be positive, not {}", op, axis, extent)
    return x
