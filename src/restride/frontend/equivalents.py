"""NumPy's spelling of each operation that has one.

Each raises, or gives None, where NumPy's rules are not ours, and where the result is large enough to pay for a plan.
"""

import math
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride.frontend.unplanned import PLAN_BYTES
from restride.ops.joining import MAX_PARTS
from restride.ops.padding import MODES


def _flat(value: Any, least: float = -math.inf) -> bool:
    """Whether this is an integer or a flat sequence of them, with none below `least`."""
    return all(type(each) is int and each >= least for each in _listed(value))


def _listed(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else [value]


def array_split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array] | None:
    return np.array_split(x, indices_or_sections, axis) if _is_few_cuts(indices_or_sections) else None


def split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array] | None:
    return np.split(x, indices_or_sections, axis) if _is_few_cuts(indices_or_sections) else None


def _is_few_cuts(cuts: Any) -> bool:
    return _flat(cuts) and (type(cuts) is not int or cuts <= MAX_PARTS)


def unstack(x: Array, *, axis: int = 0) -> tuple[Array, ...] | None:
    return tuple(np.moveaxis(x, axis, 0)) if type(axis) is int and x.shape[axis] <= MAX_PARTS else None


def astype(x: Array, dtype: Any) -> Array | None:
    target = np.dtype(dtype)
    keeps_values = dtype is not None and target.kind in "biufc" and target.isnative and np.can_cast(x.dtype, target)
    return x.astype(target, "C") if keeps_values else None


def broadcast_to(x: Array, shape: Any) -> Array | None:
    return _if_small(np.broadcast_to(x, shape)) if _flat(shape, 0) else None


def copy(x: Array) -> Array:
    return x


def expand_dims(x: Array, axis: Any) -> Array | None:
    return np.expand_dims(x, axis) if _flat(axis) else None


def flip(x: Array, axis: Any = None) -> Array:
    return np.flip(x, axis)


def moveaxis(x: Array, source: Any, destination: Any) -> Array:
    return np.moveaxis(x, source, destination)


def pad(x: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Array | None:
    widths = np.array(pad_width)
    if widths.dtype.kind != "i" or widths.ndim > 2 or mode not in MODES or constant_values != 0:
        return None
    border = 2 * int(widths.max())
    if math.prod([extent + border for extent in x.shape]) * x.itemsize > 4 * PLAN_BYTES:
        return None
    # NumPy's result for a border that is wider than the axis has changed between its releases.
    return np.pad(x, widths, mode) if mode in ("constant", "edge") or widths.max() < min(x.shape) else None


def repeat(x: Array, repeats: Any, axis: int | None = None) -> Array | None:
    is_small = _flat(repeats, 0) and x.nbytes * max(_listed(repeats)) <= PLAN_BYTES
    return np.repeat(x, repeats, axis) if is_small else None


def reshape(x: Array, shape: Any) -> Array | None:
    return x.reshape(shape) if _flat(shape, -1) else None


def roll(x: Array, shift: Any, axis: Any = None) -> Array | None:
    return np.roll(x, shift, axis) if _flat(shift) and (axis is not None or type(shift) is int) else None


def slice_axes(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array | None:
    key = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
    for axis, *bounds in zip(axes, starts, ends, [1] * len(starts) if steps is None else steps, strict=True):
        key[axis] = slice(*bounds)
    return x[tuple(key)]


def sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Array | None:
    if not _flat(window_shape, 1):
        return None
    return _if_small(np.lib.stride_tricks.sliding_window_view(x, window_shape, axis))


def squeeze(x: Array, axis: Any = None) -> Array:
    return x.squeeze(axis)


def swapaxes(x: Array, axis1: int, axis2: int) -> Array:
    return x.swapaxes(axis1, axis2)


def take(x: Array, indices: Any, axis: int | None = None) -> Array | None:
    positions = np.array(indices)
    each = x.itemsize if axis is None else x.nbytes // x.shape[axis]
    return x.take(positions, axis) if positions.dtype.kind == "i" and positions.size * each <= PLAN_BYTES else None


def tile(x: Array, reps: Any) -> Array | None:
    return np.tile(x, reps) if _flat(reps, 0) and x.nbytes * math.prod(_listed(reps)) <= PLAN_BYTES else None


def transpose(x: Array, axes: Any = None) -> Array:
    return x.transpose(axes)


def _if_small(view: Array) -> Array | None:
    return view if view.nbytes <= PLAN_BYTES else None
