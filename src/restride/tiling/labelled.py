"""xarray's names for axes, and its coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.errors import ShapeError
from restride._support.kinds import is_from
from restride.tiling.job import Job, Product
from restride.tiling.layout import OP


def is_labelled(array: object) -> bool:
    return is_from(array, "xarray", "DataArray", "Variable")


def numbered(axes: Any, array: Any, argument: str) -> Any:
    """`axes`, with a number in the place of each name of a dimension of `array`."""
    if isinstance(axes, tuple | list):
        return [numbered(axis, array, argument) for axis in axes]
    if not isinstance(axes, str) or not is_labelled(array):
        return axes
    if axes not in array.dims:
        raise ShapeError(f"{OP}: {argument} names the dimension {axes!r}, and the array has {array.dims}")
    return array.dims.index(axes)


def labelled(result: Any, product: Product, finished_axes: Sequence[int], job: Job, xs: Sequence[Any]) -> Any:
    """`result` with the names and coordinates of the labelled input that is most like it, if there is one."""
    candidates = [(x, given.axes) for x, given in zip(xs, job.inputs) if is_labelled(x)]
    if not candidates or not isinstance(result, np.ndarray):
        return result
    x, axes = next((pair for pair in candidates if pair[0].ndim == len(product.shape)), candidates[0])
    dims = list(x.dims) if x.ndim == result.ndim else [f"dim_{axis}" for axis in range(result.ndim)]
    kept = {name: slice(None) for name, extent in zip(dims, result.shape) if x.sizes.get(name) == extent}
    for cuts, places, axis in zip(job.cuts(axes), product.places, finished_axes):
        dims[axis] = name = x.dims[cuts.axis]
        kept.pop(name, None)
        if places.extent in (cuts.window, cuts.window - 2 * cuts.margin):
            cropped = (cuts.window - places.extent) // 2
            kept[name] = slice(cropped, cuts.size - cropped)
    if not hasattr(x, "coords"):
        return type(x.to_base_variable())(dims, result)
    stale = [name for name, coordinate in x.coords.items() if not kept.keys() >= set(coordinate.dims)]
    return type(x)(result, x.drop_vars(stale).isel(kept).coords, dims, x.name)
