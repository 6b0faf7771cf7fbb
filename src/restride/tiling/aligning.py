"""Pairing the cells of xarray's arrays by the names and labels of their dimensions."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from restride._support.errors import ShapeError
from restride._support.trees import map_leaves
from restride.arrays.subarrays import expanded
from restride.tiling.axes import OutAxis
from restride.tiling.job import Input, Job
from restride.tiling.labelled import is_labelled
from restride.tiling.layout import OP

_BACKWARDS = slice(None, None, -1)


def in_one_order(xs: Sequence[Any]) -> list[Any]:
    """Arrays that have the same dimensions, in the order of the first of them."""
    orders: dict[frozenset[Hashable], Any] = {}
    return [_transposed(x, orders.setdefault(frozenset(x.dims), x.dims)) if is_labelled(x) else x for x in xs]


def tiled_names(xs: Sequence[Any], inputs: Sequence[Input]) -> list[Hashable] | None:
    """The names of the tiled axes in the caller's order, if an input has any."""
    return next(([x.dims[axis] for axis in given.axes] for x, given in zip(xs, inputs) if is_labelled(x)), None)


def axes_named(array: Any, names: Sequence[Hashable], argument: str) -> list[int]:
    for name in names:
        if name not in array.dims:
            raise ShapeError(f"{OP}: {argument} has the dimensions {array.dims}, and lacks the tiled one {name!r}")
    return [array.dims.index(name) for name in names]


def aligned_inputs(xs: Sequence[Any]) -> list[Any]:
    """Each array with its labels in the order of the earlier ones."""
    aligned: list[Any] = []
    for x in xs:
        aligned.append(_picked(x, _orders(x, _indexes(aligned), (), "an array of x")) if is_labelled(x) else x)
    return aligned


def aligned_window(weights: Any, names: Sequence[Hashable] | None) -> Any:
    """Weights that name the tiled axes, in the order of those."""
    is_named = names is not None and is_labelled(weights) and set(weights.dims) == set(names)
    return _transposed(weights, names or ()) if is_named else weights


def aligned_mask(where: Any, xs: Sequence[Any], names: Sequence[Hashable] | None) -> Any:
    if names is None or not is_labelled(where):
        return where
    axes_named(where, names, "where")
    if where.ndim > len(names):
        raise ShapeError(f"{OP}: where has the dimensions {where.dims}, and must have only the tiled ones, {names}")
    return _transposed(_picked(where, _orders(where, _indexes(xs), names, "where")), names)


def aligned_outs(out: Any, out_axis: Any, xs: Sequence[Any], job: Job) -> Any:
    """`out`, nested as it is, with each array as `_aligned_out` gives it."""
    if isinstance(out, dict) and isinstance(out_axis, dict):
        return {key: aligned_outs(item, out_axis.get(key), xs, job) for key, item in out.items()}
    if isinstance(out, tuple | list) and isinstance(out_axis, tuple) and len(out) == len(out_axis):
        return [aligned_outs(item, entry, xs, job) for item, entry in zip(out, out_axis)]
    shared = out_axis if isinstance(out_axis, OutAxis) else None
    return map_leaves(lambda array: _aligned_out(expanded(array), shared, xs, job), out)


def _aligned_out(out: Any, out_axis: OutAxis | None, xs: Sequence[Any], job: Job) -> Any:
    """A view of `out` that is laid out as the result will be."""
    names = tiled_names(xs, job.inputs)
    if names is None or not is_labelled(out):
        return out
    axes_named(out, names, "out=")
    indexes = _indexes(xs)
    for position, (name, cuts) in enumerate(zip(names, job.named)):
        if out_axis and out_axis.entries[position] is None:  # its labels are those of tiles
            indexes.pop(name, None)
        elif name in indexes and out.sizes[name] == cuts.size - 2 * cuts.margin:
            indexes[name] = indexes[name][cuts.margin : cuts.size - cuts.margin]
    orders, dims = _orders(out, indexes, names, "out="), _dims_of_result(out, out_axis, xs, job, names)
    moved = [*orders, *[name for name, own in zip(dims, out.dims) if name != own]]
    for name in moved:
        if out.chunks is not None or isinstance(orders.get(name), np.ndarray):  # xarray would give a copy
            raise ValueError(f"{OP}: out= has the dimension {name!r} in another order than x: give it that of x")
    return _transposed(_picked(out, orders), dims)


def _dims_of_result(
    out: Any, out_axis: OutAxis | None, xs: Sequence[Any], job: Job, names: Sequence[Hashable]
) -> Sequence[Hashable]:
    axes = job.axes_of(out.ndim) if out_axis is None else out_axis.placed(out.ndim, job.inputs[0].axes)
    if out_axis is not None and job.finish is not None and out.ndim == len(names):
        # The rank before `finish` is not known yet. Any rank puts the tiled axes in the same order, or none does.
        ranks = range(out.ndim, out.ndim + 8)
        orders = {tuple(np.argsort(a)) for rank in ranks if (a := out_axis.placed(rank, job.inputs[0].axes))}
        if len(orders) != 1:
            raise ShapeError(f"{OP}: with finish and this out_axis, pass the .data of a labelled out=")
        return [names[position] for position in orders.pop()]
    if axes is None:  # no result has this rank, which is reported with its shape
        return out.dims
    if job.finish is not None and np.argsort(axes).tolist() != job.order and out.ndim == len(names):
        raise ShapeError(f"{OP}: with finish and a labelled out=, the arrays of x must have {names} in one order")
    inputs = [x for x in xs if is_labelled(x)]
    like = next((x for x in inputs if x.ndim == out.ndim), inputs[0])
    known = (name for name in like.dims if name in out.dims and name not in names)
    dims = [next(known) if name in like.dims else name for name in out.dims if name not in names]
    for axis, name in sorted(zip(axes, names)):
        dims.insert(axis, name)
    return dims


def _indexes(arrays: Sequence[Any]) -> dict[Hashable, Any]:
    """For each dimension that has labels, those of the first array that has them."""
    labelled = [array for array in reversed(arrays) if is_labelled(array) and hasattr(array, "coords")]
    return {name: array.get_index(name) for array in labelled for name in array.dims if name in array.coords}


def _orders(array: Any, indexes: dict[Hashable, Any], stretched: Sequence[Hashable], argument: str) -> dict[Any, Any]:
    """For each dimension whose labels are in another order than in `indexes`, the index that puts them right.

    The `stretched` dimensions may have another resolution. Any other of another extent is not paired cell by cell.
    """
    orders = {}
    for name, labels in _indexes([array]).items():
        wanted = indexes.get(name)
        if wanted is None or (len(labels) != len(wanted) and name not in stretched) or _agree(labels, wanted):
            continue
        if _agree(labels[_BACKWARDS], wanted):
            orders[name] = _BACKWARDS
        elif len(labels) == len(wanted) and labels.is_unique and wanted.is_unique and wanted.isin(labels).all():
            orders[name] = labels.get_indexer(wanted)
        else:
            raise ValueError(
                f"{OP}: on the dimension {name!r}, {argument} has the labels {_shown(labels)}, which do not match "
                f"{_shown(wanted)}. Reindex it, or pass its .variable to pair cells by position"
            )
    return orders


def _agree(labels: Any, wanted: Any) -> bool:
    """At two resolutions, each coarse label must lie among the fine ones over which its cell is stretched."""
    if len(labels) == len(wanted):
        return labels.equals(wanted)
    coarse, fine = sorted((np.asarray(labels), np.asarray(wanted)), key=len)
    if not len(coarse):
        return True
    edges = np.arange(len(coarse) + 1) * len(fine)
    first, last = fine[edges[:-1] // len(coarse)], fine[(edges[1:] - 1) // len(coarse)]
    try:
        return bool((((first <= coarse) & (coarse <= last)) | ((last <= coarse) & (coarse <= first))).all())
    except TypeError:  # such as dates beside numbers
        return False


def _picked(array: Any, orders: dict[Hashable, Any]) -> Any:
    return array.isel(orders) if orders else array


def _transposed(array: Any, dims: Sequence[Hashable]) -> Any:
    return array if tuple(dims) == array.dims else array.transpose(*dims)


def _shown(labels: Any) -> str:
    return f"[{', '.join(map(str, labels[:4]))}{', ...' * (len(labels) > 4)}]"
