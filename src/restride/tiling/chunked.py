"""`map_tiles` on a Dask array: each chunk of the result runs the tiles that land on it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.arrays import describe
from restride.arrays.dask import Chunks
from restride.ops.blending import Blend
from restride.targets.dask import write
from restride.targets.dask.chunks import regular
from restride.targets.dask.layer import Needs, lazy_array
from restride.tiling.layout import OP, Cuts, Places, replaced
from restride.tiling.stitching import Product, Tiling, stitch
from restride.tiling.writing import check_out, finished_axes, returned_array


def stitch_chunks(tiling: Tiling, x: Any, out: Any) -> Any:
    shape, dtype = describe(x)
    cuts = tiling.cuts
    zeros = np.zeros((1, *replaced(shape, cuts, [axis.window for axis in cuts])), dtype)
    with np.errstate(all="ignore"):
        product = tiling.product(
            tiling.apply(zeros, lambda: "a tile of zeros, which shows Dask the shape of the result")
        )
        Blend(product.dtype, tiling.reduce, product.weights is not None).check(OP)
        shape, dtype = (
            replaced(product.shape, cuts, [min(axis.size, axis.extent) for axis in product.places]),
            product.dtype,
        )
        axes: Sequence[int] = [axis.axis for axis in cuts]
        if tiling.finish is not None:
            after, dtype = describe(returned_array(tiling.finish(np.zeros(shape, dtype)), "finish"))
            shape, axes = after, finished_axes(shape, after, axes)
    chunks: list[tuple[int, ...]] = [(extent,) for extent in shape]
    for position, axis, places in zip(axes, cuts, product.places):
        chunks[position] = _chunks(axis, places, x.chunks[axis.axis])
    recipe = functools.partial(_recipe, tiling, product, axes, x.shape)
    result = lazy_array("map_tiles", recipe, [x], tuple(chunks), dtype)
    if out is None:
        return result
    check_out(out, *describe(result))
    return write([result], [out])[0]


def _chunks(cuts: Cuts, places: Places, given: Sequence[int]) -> tuple[int, ...]:
    """Whole strides that span a chunk of the input, and at least a window, since tiles on a border run twice."""
    if len(cuts.starts) == 1 or len(given) == 1:
        return (places.size,)
    strides = ceil_div(max(*given, cuts.window), int(cuts.starts[1] - cuts.starts[0]))
    return regular(places.size, strides * int(places.origins[1] - places.origins[0]))


def _recipe(
    tiling: Tiling, product: Product, axes: Sequence[int], shape: Any, cells: Sequence[range]
) -> tuple[Any, Needs]:
    spans = [cells[axis] for axis in axes]
    cuts = [
        axis._replace(starts=axis.starts[places.touching(span)])
        for axis, places, span in zip(tiling.cuts, product.places, spans)
    ]
    local = product._replace(places=[places.within(span) for places, span in zip(product.places, spans)])
    task = functools.partial(_compute, tiling._replace(named=cuts), local)
    if not all(len(axis.starts) for axis in cuts):
        return task, []
    read = [slice(max(axis.starts[0], 0), axis.starts[-1] + axis.window) for axis in cuts]
    return task, [(0, replaced([slice(None)] * len(shape), cuts, read))]


def _compute(tiling: Tiling, product: Product, sources: list[Chunks]) -> Array:
    return stitch(tiling, sources[0], product=product)
