"""`map_tiles` on Dask arrays: each chunk of a result runs the tiles that land on it."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.arrays import describe
from restride.arrays.dask import Chunks
from restride.targets.dask import write
from restride.targets.dask.chunks import regular
from restride.targets.dask.layer import Needs, lazy_array
from restride.tiling.job import Job, Product, nested_like, outs_for, returned_array
from restride.tiling.labelled import is_labelled, labelled
from restride.tiling.layout import OP, Cuts, Places, replaced
from restride.tiling.stitching import Stitcher
from restride.tiling.writing import check_out, finished_axes


def stitch_chunks(job: Job, xs: Sequence[Any], out: Any) -> Any:
    sources = [x.data if is_labelled(x) else x for x in xs]
    with ExitStack() as cleanup:
        stitcher = Stitcher(job._replace(workers=1), sources, None, False, cleanup)
        try:
            products = stitcher.probe()
        except Exception as error:
            error.add_note(f"{OP}: that was a tile of zeros, which shows Dask the shape of the result")
            raise
    job, model = stitcher.job, stitcher.model
    results, written = [], []
    for number, (form, product, target) in enumerate(zip(model.forms, products, outs_for(out, model.nesting))):
        result, axes = _lazy_result(job, sources, number, product)
        results.append(labelled(result, form, product, axes, job, xs) if target is None else target)
        if target is not None:
            written.append((result.astype(check_out(target, *describe(result))), target))
    if written:
        write([result for result, _ in written], [target for _, target in written])
    return nested_like(model.nesting, results)


def _lazy_result(job: Job, xs: Sequence[Any], number: int, product: Product) -> tuple[Any, Sequence[int]]:
    """The result, and its tiled axes."""
    places, dtype = product.places, product.dtype
    shape = replaced(product.shape, places, [min(axis.size, axis.extent) for axis in places])
    axes: Sequence[int] = [axis.axis for axis in places]
    if product.finish is not None:
        with np.errstate(all="ignore"):
            after, dtype = describe(returned_array(product.finish(np.zeros(shape, dtype)), "finish"))
        shape, axes = after, finished_axes(shape, after, axes)
    chunks: list[tuple[int, ...]] = [(extent,) for extent in shape]
    for position, cuts, axis in zip(axes, job.cuts(), places):
        chunks[position] = _chunks(cuts, axis, xs[0].chunks[cuts.axis])
    recipe = functools.partial(_recipe, job, number, product, axes)
    return lazy_array("map_tiles", recipe, xs, tuple(chunks), dtype), axes


def _chunks(cuts: Cuts, places: Places, given: Sequence[int]) -> tuple[int, ...]:
    """Whole strides that span a chunk of the input, and at least a window, since tiles on a border run twice."""
    if len(cuts.starts) == 1 or len(given) == 1:
        return (places.size,)
    return regular(places.size, ceil_div(max(*given, cuts.window), cuts.stride) * places.stride)


def _recipe(job: Job, number: int, product: Product, axes: Sequence[int], cells: Sequence[range]) -> tuple[Any, Needs]:
    tiles, local = product.within([cells[axis] for axis in axes])
    named = [cuts._replace(starts=cuts.starts[tiles[job.order.index(at)]]) for at, cuts in enumerate(job.named)]
    job = job._replace(named=named, runs=local.runs)
    if not all(job.counts):  # the chunk lies in a remainder that was dropped, so it is that of one tile that is skipped
        nowhere = np.zeros(1, int)
        local = local._replace(places=[p._replace(origins=nowhere, low=nowhere, high=nowhere) for p in local.places])
        named = [cuts._replace(starts=nowhere) for cuts in named]
        job = job._replace(named=named, runs=np.zeros([1] * len(named), bool))
    task = functools.partial(_compute, job, {number: local._replace(runs=job.runs)})
    if not job.tile_count:
        return task, []
    reaches = [axis.reach(int(axis.starts[0]), int(axis.starts[-1]) + axis.window) for axis in job.cuts()]
    boxes = list(itertools.product(*[reach.parts for reach in reaches]))
    return task, [
        (position, replaced([slice(None)] * given.rank, job.cuts(given.axes), box))
        for position, given in enumerate(job.inputs)
        for box in boxes
    ]


def _compute(job: Job, products: dict[int, Product], sources: list[Chunks]) -> Array:
    with ExitStack() as cleanup:
        return Stitcher(job, sources, None, False, cleanup).run(products=products)[0]
