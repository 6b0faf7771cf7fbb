"""Whether values that were computed again are those of the same function, but for rounding."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType, epsilon_of, is_inexact, is_number

# A cell may move by these parts of its channel's spread in its region, and of its own size. The second is held to the
# range of all the regions, so that a large offset, like that of kelvin, hides nothing.
_OF_THE_SPREAD, _OF_THE_SIZE = 0.01, 0.002
_LAST_BITS, _LAST_BITS_OF_HALF_FLOATS = 16, 2
_FLIPPED_CELLS = 0.01  # of those outside the background: rounding takes a few across a threshold or a tie
_LEAST_BACKGROUND = 0.05
_SMALLEST_FILL = 99
_RENUMBERED_CELLS = 0.9
_FEWEST_CELLS = 16  # from which a channel's own range is taken


def variation(values: Array) -> float:
    """The summed distance of cells from their mean. Of what is not a number, how many differ from the first."""
    if not values.size or not is_number(values.dtype):
        return float(np.count_nonzero(values != values.flat[0])) if values.size else 0.0
    numbers = _numbers(values)
    finite = numbers[np.isfinite(numbers)]
    with np.errstate(all="ignore"):
        return float(np.abs(finite - finite.mean()).sum()) if finite.size else 0.0


def range_of(values: Array) -> float:
    """A quicker measure than `variation`."""
    if not values.size or values.dtype.kind not in "biuf":
        return variation(values)
    found = float(np.fmax.reduce(values, None)) - float(np.fmin.reduce(values, None))
    return 0.0 if math.isnan(found) else found


def first_change(pairs: Sequence[tuple[Array, Array]], dtype: DType, step: float) -> tuple[int, Any, Any] | None:
    """The number of a region that has changed, and the old and the new value of one of its cells.

    A region is its old and its new values, as channels by cells. They are stored as `dtype`, in multiples of `step`.
    """
    if not is_number(dtype):
        changes = [(old != new) & ((old == old) | (new == new)) for old, new in pairs]  # NaT differs from itself
    else:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # a channel may be all NaN
            numbers = [(_numbers(old), _numbers(new)) for old, new in pairs]
            every = _finite(np.concatenate([old for old, _ in numbers], 1))
            overall = _range(every, 1 if every.shape[1] >= _FEWEST_CELLS else None)
            changes = [_changed(old, new, overall, dtype, step) for old, new in numbers]
    for number, (changed, (old, new)) in enumerate(zip(changes, pairs)):
        if changed.any():
            return number, old[changed][0], new[changed][0]
    return None


def _changed(old: Array, new: Array, overall: Array, dtype: DType, step: float) -> Array:
    """The cells that moved too far, unless they are few enough to have been flipped by rounding."""
    values, counts = np.unique(old, return_counts=True)
    background = values[counts.argmax()] if counts.max() > max(_LEAST_BACKGROUND * old.size, 1) else np.nan
    foreground = _without_fills(np.where(old == background, np.nan, _finite(old)))
    low, high = np.nanpercentile(foreground, [5, 95], 1, keepdims=True)
    size = np.abs(np.nan_to_num(_finite(old)))
    tolerance = _OF_THE_SPREAD * np.nan_to_num(high - low) + step
    tolerance = tolerance + _OF_THE_SIZE * np.minimum(overall, _range(foreground, 1) + size)
    if is_inexact(dtype):
        bits = _LAST_BITS if dtype.itemsize > 2 else _LAST_BITS_OF_HALF_FLOATS
        tolerance += bits * epsilon_of(dtype) * size
    moved = (old != new) & ~(np.isnan(old) & np.isnan(new))
    if dtype.kind in "iu" and not step and _is_renumbered(foreground, new):
        return moved
    changed = moved & ~(np.abs(old - new) <= tolerance)
    allowed = _FLIPPED_CELLS * int(np.count_nonzero(~np.isnan(foreground)))
    are_labels = np.array_equal(values, np.rint(values), equal_nan=True)
    if not are_labels:  # rounding that flips some cells also moves others a little
        allowed = min(allowed, int(np.count_nonzero(moved & ~changed)))
    return changed & (np.count_nonzero(changed) > allowed)


def _without_fills(values: Array) -> Array:
    """With NaN for a large whole number far from all others of its channel, such as -9999, which would hide changes."""
    for extreme in (np.nanmin, np.nanmax):
        end = extreme(values, 1, keepdims=True)
        rest = np.where(values == end, np.nan, values)
        is_apart = np.nanmin(np.abs(rest - end), 1, keepdims=True) > _range(rest, 1)
        values = np.where(is_apart & (np.abs(end) >= _SMALLEST_FILL) & (end == np.rint(end)), rest, values)
    return values


def _is_renumbered(old: Array, new: Array) -> bool:
    """Whether nearly all of several different integers moved by one amount, which rounding does not do."""
    known = ~np.isnan(old)
    amounts, counts = np.unique((new - old)[known], return_counts=True)
    return len(np.unique(old[known])) > 2 and counts[amounts != 0].max(initial=0) >= _RENUMBERED_CELLS * counts.sum()


def _numbers(values: Array) -> Array:
    """As float64. A complex number is one that both of its parts go into."""
    return (values.real + math.sqrt(2) * values.imag if values.dtype.kind == "c" else values).astype(np.float64)


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.nan)


def _range(values: Array, axis: int | None) -> Array:
    return np.nan_to_num(np.nanmax(values, axis, keepdims=True) - np.nanmin(values, axis, keepdims=True))
