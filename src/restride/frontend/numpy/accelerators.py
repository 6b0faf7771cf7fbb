"""The functions of Bottleneck, Numbagg and opt_einsum that xarray calls in the place of NumPy's, if it has them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from restride.frontend.numpy.contractions import is_weighted_sum, weighted_sum
from restride.frontend.numpy.ruled import Ruled, ruled
from restride.frontend.numpy.values import as_tensor, in_order
from restride.frontend.tensor import Tensor

_LONGEST_WINDOW = 48  # beyond which their running totals are the quicker way


def _floats(a: Any) -> Tensor:
    x = as_tensor(a)
    if x.dtype not in (np.float32, np.float64) or not x.ndim:
        raise TypeError(f"{x.dtype} is not fused")
    return x


def _is_bottlenecks(function: Any) -> bool:
    return str(function.__module__).startswith("bottleneck")


def _reduced(function: Any, a: Any, /, axis: Any = None, **options: Any) -> Tensor:
    x, name = _floats(a), function.__name__
    if _is_bottlenecks(function) and (axis is None or x.ndim < 2 or type(axis) is tuple):
        raise TypeError("a reduction of all axes gives a Python float")
    if options.keys() - ({"ddof"} if name in ("nanvar", "nanstd") else set()) or axis == ():
        raise TypeError(f"the options {list(options)} are not fused")
    if name in ("nanvar", "nanstd"):
        options = {"ddof": int(not _is_bottlenecks(function))} | options
        if options["ddof"].__class__ is not int or options["ddof"] < 0:
            raise TypeError("ddof= is fused as a natural number")
    return in_order(getattr(np, name)(x, axis, **options), None)


def _moving(function: Any, a: Any, /, *, window: Any, min_count: Any = None, axis: Any = -1) -> Tensor:
    """Over the `window` cells that end at each one, without NaN, and NaN where fewer than `min_count` are left."""
    x, name = _floats(a), function.__name__
    axis, least = normalize_axis_index(axis, x.ndim), window if min_count is None else min_count
    are_integers = window.__class__ is int and least.__class__ is int
    if not are_integers or not 1 <= least <= window <= _LONGEST_WINDOW or window > x.shape[axis]:
        raise TypeError(f"a window is fused with 1 to {_LONGEST_WINDOW} cells, of which one must be there")
    widths = [(window - 1 if each == axis else 0, 0) for each in range(x.ndim)]
    present = ~np.isnan(x)

    def windows(values: Any, outside: Any) -> Any:
        return sliding_window_view(np.pad(values, widths, constant_values=outside), window, axis)

    count = windows(present.astype(x.dtype), 0).sum(-1)
    neutral, combine = _MOVING[name]
    total = combine(windows(np.where(present, x, neutral), neutral), -1)
    return in_order(as_tensor(np.where(count >= least, total / count if name == "move_mean" else total, np.nan)), None)


_MOVING: dict[str, tuple[float, Any]] = {
    "move_sum": (0.0, np.sum),
    "move_mean": (0.0, np.sum),
    "move_min": (np.inf, np.min),
    "move_max": (-np.inf, np.max),
}
_RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("nanmean", "nanvar", "nanstd", "nanmin", "nanmax"), _reduced),
    **dict.fromkeys(_MOVING, _moving),
}


def accelerated(function: Any, package: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Ruled | None:
    name = getattr(function, "__name__", "")
    if getattr(sys.modules[package], name, None) is not function:
        return None
    if package == "opt_einsum":
        return ruled(function, weighted_sum) if name == "contract" and not kwargs and is_weighted_sum(args) else None
    return ruled(function, _RULES[name]) if name in _RULES else None
