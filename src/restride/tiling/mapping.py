"""`map_tiles`: checks the arguments, and picks the way to run."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from restride._support.errors import ShapeError, import_extra
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import adapter, describe
from restride.arrays.writing import store
from restride.frontend.tensor import Tensor
from restride.ops.arguments import integer
from restride.runtime import placement
from restride.runtime.overlap import aliased_sources, is_same_stored_array
from restride.targets import hidden_from_dynamo
from restride.tiling import aligning, arguments
from restride.tiling.job import Job, nested_like, outs_for
from restride.tiling.labelled import labelled, numbered
from restride.tiling.layout import OP, cut_axes
from restride.tiling.reading import arrays_behind, described
from restride.tiling.stitching import Stitcher
from restride.tiling.subarrays import expanded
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
) -> Any:
    """Cut `x` into tiles, run `fn` on batches of them, and merge the results as `fold` does.

    `fn` gets batches `(k, *x.shape)` with the tiled axes at `window`, in C order. It keeps the rank, and may change
    the dtype and the other axes. `overlap` is cells (an int) or a fraction of the window (a float). An axis shorter
    than the window is padded on both sides, and cropped afterwards.

    `margin` cells are discarded from each side of a tile, except on the border of `x`. If `fn` returns
    `window - 2 * margin` cells it has cropped them itself, and the result is `2 * margin` shorter than `x`. Any
    other extent is a scale.

    `finish` gets complete blocks and acts on each position alone. It keeps the rank, or returns only the tiled axes.
    `x` and `out` may be larger than memory. `x` may also be a nibabel image, a tifffile series, or a `DataArray`,
    whose names `axis` takes and the result keeps. Several `DataArray`s are paired by name and label. A Dask array
    gives a lazy Dask array.

    `x` may be a tuple or dict of arrays, and so may what `fn` returns; `out`, `reduce` and `finish` may then be too.
    `mode` and `fill` pad as `pad` does. Only tiles that overlap a true cell of the mask `where` run. `positions`
    calls `fn(batch, starts)`. Results are averaged over the mirror images on the axes `flips`. With a path as
    `resume`, a job that was stopped goes on from its last complete slab.
    """
    if not callable(fn) or not all(leaf is None or callable(leaf) for leaf in leaves_of(finish)):
        raise TypeError(f"{OP}: fn and finish must be functions, not {type(fn).__name__} and {type(finish).__name__}")
    with ExitStack() as cleanup:
        xs, nesting = arguments.sources_in(x, cleanup)
        shape = described(xs[0])[0]
        cuts = cut_axes(shape, window, overlap, numbered(axis, xs[0], "axis"), edge, margin)
        cuts = arguments.with_modes(cuts, mode, len(shape))
        size: Any = integer(batch_size, OP, "batch_size")
        if size < 1:
            raise ShapeError(f"{OP}: batch_size must be at least 1, not {size}")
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
            batch_size=size,
            reduce=reduce,
            weights=checked_weights(leaves_of(reduce), aligning.aligned_window(weights, names), len(cuts)),
            finish=finish,
            runs=arguments.tiles_to_run(aligning.aligned_mask(where, xs, names), cuts, cleanup),
            positions=bool(positions),
            flips=arguments.checked_flips(flips, cuts, xs[0]),
        )
        targets = map_leaves(lambda array: aligning.aligned_out(expanded(array), xs, job), out)
        if resume is None and all(not isinstance(array, Tensor) and adapter(array).name == "dask" for array in xs):
            from restride.tiling.chunked import stitch_chunks

            return _as_given(stitch_chunks(job, xs, targets), targets, out)
        advance = None
        if progress:
            bar = import_extra("tqdm.auto", "progress").tqdm(total=job.tile_count, unit="tile")
            advance = cleanup.enter_context(bar).update
        return _as_given(_run(job, xs, targets, resume, advance, cleanup), targets, out)


def _as_given(results: Any, targets: Any, out: Any) -> Any:
    """`results`, with the caller's arrays of `out` in the place of the views that were written."""
    given = {id(target): array for target, array in zip(leaves_of(targets), leaves_of(out))}
    return out if results is targets else map_leaves(lambda result: given.get(id(result), result), results)


def _run(job: Job, xs: Sequence[Any], out: Any, resume: Any, advance: Any, cleanup: ExitStack) -> Any:
    sharing = [_sharing(x, array) for x in xs for array in leaves_of(out) if array is not None]
    in_place = "same" in sharing
    if resume is not None and any(sharing):
        raise ValueError(f"{OP}: resume needs an out= apart from x, whose cells a second run reads again")
    # Blocks are written once no tile lies on them, but a tile that wraps or reflects reads cells outside itself.
    is_held = "other" in sharing or (in_place and any(axis.mode not in ("constant", "edge") for axis in job.named))
    stitcher = Stitcher(job, xs, None if is_held else out, in_place, cleanup)
    if resume is not None:
        stitcher.resume(resume)
    results = stitcher.run(advance)
    arrays, outs = leaves_of(results), outs_for(out, results)
    if is_held:
        copies = [(target, array) for target, array in zip(outs, arrays) if target is not None]
        for target, array in copies:
            check_out(target, *describe(array))
        for target, array in copies:
            store(target, tuple(slice(0, extent) for extent in array.shape), Workspace(target).bring(array))
    for number, (product, writer) in enumerate(zip(stitcher.products.values(), stitcher.writers)):
        given = outs[number]
        arrays[number] = labelled(arrays[number], product, writer.axes, job, xs) if given is None else given
    return nested_like(results, arrays) if any(target is None for target in outs) else out


def _sharing(x: Any, out: Any) -> str | None:
    """Whether `out` is the "same" as `x` cell for cell, or overlaps what it reads in some "other" way."""
    target, found = adapter(out).view(out), None
    for array in arrays_behind(x):
        view = adapter(array).view(array)
        aliased = (0,) if is_same_stored_array(view, target) else aliased_sources([view], [target])
        if aliased is None or (aliased and array is not x):
            return "other"
        found = "same" if aliased else found
    return found
