"""xarray's names for axes, and its coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.errors import ShapeError
from restride._support.kinds import is_from
from restride.arrays import adapter, is_array
from restride.ops.arguments import one_axis
from restride.tiling.job import Form, Job, Product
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


def is_chunked(x: Any) -> bool:
    """Whether `x` is a Dask array, with labels or without."""
    array = x.data if is_labelled(x) and x.chunks is not None else x
    return is_array(array) and adapter(array).name == "dask"


def is_dataset(value: object) -> bool:
    return is_from(value, "xarray", "Dataset")


def variables_of(dataset: Any, axis: Any, count: int) -> tuple[dict[Any, Any], list[Any]]:
    """The variables that have the tiled dimensions, and those dimensions.

    Numbers in `axis`, or without it the last `count` axes, are those of the first variable of the highest rank.
    """
    variables = dict(dataset.data_vars)
    if not variables:
        raise ValueError(f"{OP}: x must hold at least one array")
    dims = max(variables.values(), key=lambda variable: variable.ndim).dims
    entries = range(-count, 0) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    names = [entry if isinstance(entry, str) else dims[one_axis(entry, len(dims), OP)] for entry in entries]
    found = {key: variable for key, variable in variables.items() if set(names) <= set(variable.dims)}
    if not found:
        raise ShapeError(f"{OP}: no variable of x has all of the dimensions {names}; they are {tuple(dataset.dims)}")
    return found, names


def as_dataset(results: Any, like: Any) -> Any:
    """A dict of `DataArray`s as a `Dataset`, unless they disagree on the extent of a dimension."""
    if not isinstance(results, dict) or not all(is_from(item, "xarray", "DataArray") for item in results.values()):
        return results
    sizes = {pair for item in results.values() for pair in item.sizes.items()}
    return type(like)(results) if len(dict(sizes)) == len(sizes) else results


def labelled(result: Any, form: Form, product: Product, axes: Sequence[int], job: Job, xs: Sequence[Any]) -> Any:
    """`result` with the names and coordinates of the input most like it. Its tiled `axes` are in the sweep's order."""
    candidates = [number for number in (form.like, *range(len(xs))) if is_labelled(xs[number])]
    if not candidates or not (isinstance(result, np.ndarray) or is_from(result, "dask", "Array")):
        return result
    like = next((n for n in candidates if xs[n].ndim == len(product.shape) or form.out_axis), candidates[0])
    x, all_cuts = xs[like], job.cuts(job.inputs[like].axes)
    tiled = {axis: x.dims[cuts.axis] for axis, cuts in zip(axes, all_cuts)}
    others = {axis: extent for axis, extent in enumerate(result.shape) if axis not in tiled}
    names = _other_names(others, {n: x.sizes[n] for n in x.dims if n not in tiled.values()}, form.out_axis is None)
    dims = [(names | tiled).get(axis, f"dim_{axis}") for axis in range(result.ndim)]
    kept = {name: slice(None) for axis, name in names.items() if x.sizes[name] == result.shape[axis]}
    for position, cuts, places in zip(job.order, all_cuts, product.places):
        if not form.has_one_cell(position) and (places.extent == cuts.window or cuts.crops(places.extent)):
            cropped = (cuts.size - places.size) // 2
            kept[x.dims[cuts.axis]] = slice(cropped, cuts.size - cropped)
    if not hasattr(x, "coords"):
        return type(x.to_base_variable())(dims, result)
    stale = [name for name, coordinate in x.coords.items() if not kept.keys() >= set(coordinate.dims)]
    return type(x)(result, x.drop_vars(stale).isel(kept).coords, dims, x.name)


def _other_names(extents: dict[int, int], sizes: dict[Any, int], are_in_place: bool) -> dict[int, Any]:
    """Names for a result's axes that are not tiled, from the input's: in order, or else by an extent that one has."""
    found, given = list(extents.values()), list(sizes.values())
    if found == given or (are_in_place and len(found) == len(given)):
        return dict(zip(extents, sizes))
    by_extent = {extent: name for name, extent in sizes.items() if given.count(extent) == found.count(extent) == 1}
    return {axis: by_extent[extent] for axis, extent in extents.items() if extent in by_extent and not are_in_place}
