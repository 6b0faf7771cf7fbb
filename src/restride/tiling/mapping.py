"""`map_tiles`: checks the arguments, and picks the way to run."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.errors import import_extra
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import adapter, describe
from restride.arrays.writing import store
from restride.ops.arguments import integers
from restride.runtime import placement
from restride.runtime.overlap import aliased_sources, is_same_stored_array
from restride.targets import hidden_from_dynamo
from restride.tiling import aligning, arguments, space, steps
from restride.tiling.axes import checked_out_axis
from restride.tiling.job import Job, nested_like, outs_for
from restride.tiling.labelled import as_dataset, is_chunked, is_dataset, is_labelled, labelled, numbered, variables_of
from restride.tiling.layout import OP, cut_axes
from restride.tiling.missing import Unmasked
from restride.tiling.reading import arrays_behind, described
from restride.tiling.reserving import reserve_mapped
from restride.tiling.resuming import began_with_seams
from restride.tiling.steps import Step
from restride.tiling.stitching import Stitcher
from restride.tiling.weights import checked_weights
from restride.tiling.workspace import Workspace
from restride.tiling.writing import check_out


@hidden_from_dynamo
def map_tiles(
    fn: Callable[..., Any],
    x: Any,
    window: Any,
    *,
    overlap: Any = 0,
    axis: Any = None,
    edge: str = "shift",
    batch_size: int = 1,
    reduce: Any = "mean",
    weights: Any = None,
    margin: Any = 0,
    finish: Any = None,
    out: Any = None,
    progress: bool = False,
    mode: str | Sequence[str] = "constant",
    fill: Any = 0,
    where: Any = None,
    positions: bool = False,
    flips: Any = None,
    resume: str | os.PathLike[str] | None = None,
    verify: bool = True,
    out_axis: Any = None,
    empty: Any = 0,
    workers: int = 1,
) -> Any:
    """Cut `x` into tiles, run `fn` on batches of them, and merge the results as `fold` does.

    `fn` gets batches `(k, *x.shape)` with the tiled axes at `window`, in C order. It may change the dtype and
    the other axes. If it adds, drops or moves axes, `out_axis` says where the tiled ones are in its result for one
    tile, with None where a tile gives one value. `overlap` is cells (an int) or a fraction of the window (a float). An
    axis shorter than the window is padded on both sides, and cropped afterwards.

    `margin` cells are discarded from each side of a tile, except on the border of `x`. If `fn` returns
    `window - 2 * margin` cells it has cropped them itself, and the result is `2 * margin` shorter than `x`. Any
    other extent is a scale.

    `finish` gets complete blocks and acts on each position alone. It keeps the rank, or returns only the tiled axes.
    `x` and `out` may be larger than memory. `x` may also be a nibabel image, a tifffile series, or a `DataArray`,
    whose names `axis` takes and the result keeps. Several `DataArray`s, or a `Dataset`'s, are paired by name and label.
    A Dask array gives a lazy Dask array. Masked cells are read as NaN, which `reduce="nanmean"` leaves out.

    `x` may be a tuple or dict of arrays, and so may what `fn` returns; `out`, `reduce` and `finish` may then be too.
    `mode` and `fill` pad as `pad` does, and tiles that overlap go all the way round an axis that wraps. Only tiles that
    overlap a true cell of the mask `where` run, and a cell that none covers is `empty`. `positions` calls
    `fn(batch, starts)`. Results are averaged over the mirror images on the axes `flips`. A thread-safe `fn` may run on
    several batches at once, in that many `workers`.

    With a path as `resume`, a job that was stopped goes on from its last complete slab. Its finished part is first
    checked against `x`, `fn` and `finish`, unless `verify` is false.
    """
    if not callable(fn) or not all(leaf is None or callable(leaf) for leaf in leaves_of(finish)):
        raise TypeError(f"{OP}: fn and finish must be functions, not {type(fn).__name__} and {type(finish).__name__}")
    dataset, given_out = x if is_dataset(x) else None, out
    if dataset is not None:
        x, axis = variables_of(dataset, axis, len(integers(window, OP, "window")))
    out = dict(out.data_vars) if is_dataset(out) else out
    with ExitStack() as cleanup:
        xs, nesting = arguments.sources_in(x, cleanup)
        shape = described(xs[0])[0]
        cuts = cut_axes(shape, window, overlap, numbered(axis, xs[0], "axis"), edge, margin)
        cuts = arguments.with_modes(cuts, mode, len(shape), resume is not None and began_with_seams(resume))
        outs = [array for array in leaves_of(out) if array is not None]
        placement.writable_views(outs, len(outs))
        if resume is not None and not outs:
            raise ValueError(f"{OP}: resume needs an out= that persists, such as a Zarr array or a memory map")
        xs = aligning.in_one_order(xs)
        inputs = arguments.checked_inputs(xs, nesting, cuts, axis, fill)
        xs, names = aligning.aligned_inputs(xs), aligning.tiled_names(xs, inputs)
        job = Job(
            fn=fn,
            named=cuts,
            inputs=inputs,
            nesting=nesting,
            counts_from_the_end=arguments.counts_from_the_end(axis),
            batch_size=arguments.at_least_one(batch_size, "batch_size"),
            reduce=reduce,
            weights=checked_weights(leaves_of(reduce), aligning.aligned_window(weights, names), len(cuts)),
            finish=finish,
            runs=arguments.tiles_to_run(aligning.aligned_mask(where, xs, names), cuts, cleanup),
            positions=bool(positions),
            flips=arguments.checked_flips(flips, cuts, xs[0]),
            out_axis=checked_out_axis(out_axis, len(cuts)),
            empty=empty,
            workers=arguments.at_least_one(workers, "workers"),
        )
        targets = aligning.aligned_outs(out, job.out_axis, xs, job)
        for array in outs:
            reserve_mapped(array)
        # Into `out`, Dask would hold the whole result, so labelled chunks are streamed like a file's.
        if resume is None and all(map(is_chunked, xs)) and not (outs and any(map(is_labelled, xs))):
            from restride.tiling.chunked import stitch_chunks

            results = stitch_chunks(job, xs, targets)
        else:
            advance = None
            if progress:
                bar = import_extra("tqdm.auto", "progress").tqdm(total=job.tile_count, unit="tile")
                advance = cleanup.enter_context(bar).update
            results = _run(job, xs, targets, resume, bool(verify), advance, cleanup)
        if results is targets:
            return given_out
        results = _as_given(results, targets, out)
        return results if dataset is None else as_dataset(results, dataset)


def _as_given(results: Any, targets: Any, out: Any) -> Any:
    """`results`, with the caller's arrays of `out` in the place of the views that were written."""
    given = {id(target): array for target, array in zip(leaves_of(targets), leaves_of(out))}
    return map_leaves(lambda result: given.get(id(result), result), results)


def _run(job: Job, xs: Sequence[Any], out: Any, resume: Any, verify: bool, advance: Any, cleanup: ExitStack) -> Any:
    sharing = [_sharing(x, array) for x in xs for array in leaves_of(out) if array is not None]
    in_place = "same" in sharing
    if resume is not None and any(sharing):
        raise ValueError(f"{OP}: resume needs an out= apart from x, whose cells a second run reads again")
    # Blocks are written once no tile lies on them, but one that wraps, reflects or moves axes reads other cells.
    reads_elsewhere = job.out_axis is not None or any(axis.mode not in ("constant", "edge") for axis in job.named)
    is_held = "other" in sharing or (in_place and reads_elsewhere)
    stitcher = Stitcher(job, xs, None if is_held else out, in_place, cleanup)
    if resume is not None:
        stitcher.resume(resume, verify)
    results = stitcher.run(advance)
    arrays, outs = leaves_of(results), outs_for(out, results)
    if is_held:
        copies = [(target, array) for target, array in zip(outs, arrays) if target is not None]
        dtypes = [check_out(target, *describe(array)) for target, array in copies]
        for (target, array), dtype in zip(copies, dtypes):
            whole = tuple(slice(0, extent) for extent in array.shape)
            space.check_room(target, whole, tuple(array.shape))
            values = array if describe(array)[1] == dtype else Step(steps.converted, dtype)(array)
            store(target, whole, Workspace(target).bring(values))
    parts = zip(stitcher.model.forms, stitcher.products.values(), stitcher.writers, outs)
    for number, (form, product, writer, given) in enumerate(parts):
        arrays[number] = labelled(arrays[number], form, product, writer.axes, job, xs) if given is None else given
    return nested_like(results, arrays) if any(target is None for target in outs) else out


def _sharing(x: Any, out: Any) -> str | None:
    """Whether `out` is the "same" as `x` cell for cell, or overlaps what it reads in some "other" way."""
    target, found = adapter(out).view(out), None
    if isinstance(x, Unmasked):
        x = x.array.data if isinstance(x.array, np.ndarray) else x.array
    for array in arrays_behind(x):
        view = adapter(array).view(array)
        aliased = (0,) if is_same_stored_array(view, target) else aliased_sources([view], [target])
        if aliased is None or (aliased and array is not x):
            return "other"
        found = "same" if aliased else found
    return found
