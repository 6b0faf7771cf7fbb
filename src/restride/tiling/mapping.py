"""`map_tiles`: checks the arguments, and picks the way to run."""

from collections.abc import Callable
from typing import Any

from restride._support.errors import ShapeError, import_extra
from restride.arrays import adapter, describe
from restride.frontend.tensor import Tensor, as_array, to_nodes
from restride.graph import Source
from restride.ops.arguments import integer
from restride.runtime import placement
from restride.runtime.overlap import aliased_sources, is_same_stored_array
from restride.targets import hidden_from_dynamo
from restride.tiling.layout import OP, cut_axes
from restride.tiling.reading import arrays_behind
from restride.tiling.stitching import Tiling, stitch
from restride.tiling.weights import checked_weights
from restride.tiling.workspace import Workspace
from restride.tiling.writing import check_out


@hidden_from_dynamo
def map_tiles(
    fn: Callable[[Any], Any],
    x: Any,
    window: Any,
    *,
    overlap: Any = 0,
    axis: Any = None,
    edge: str = "shift",
    batch_size: int = 1,
    reduce: str = "mean",
    weights: Any = None,
    margin: Any = 0,
    finish: Callable[[Any], Any] | None = None,
    out: Any = None,
    progress: bool = False,
) -> Any:
    """Cut `x` into tiles, run `fn` on batches of them, and merge the results as `fold` does.

    `fn` gets batches `(k, *x.shape)` with the tiled axes at `window`, in C order. It keeps the rank, and may change
    the dtype and the other axes. `overlap` is cells (an int) or a fraction of the window (a float). An axis shorter
    than the window is padded with zeros on both sides, and cropped afterwards.

    `margin` cells are discarded from each side of a tile, except on the border of `x`. If `fn` returns
    `window - 2 * margin` cells it has cropped them itself, and the result is `2 * margin` shorter than `x`. Any
    other extent is a scale.

    `finish` gets complete slabs and acts on each position alone. It keeps the rank, or returns only the tiled axes.
    Only the current batch and one slab are held, so `x` and `out` may be larger than memory. A Dask array gives a
    lazy Dask array.
    """
    if not callable(fn) or not (finish is None or callable(finish)):
        raise TypeError(f"{OP}: fn and finish must be functions, not {type(fn).__name__} and {type(finish).__name__}")
    x = _source(x)
    shape: Any = x.shape if isinstance(x, Tensor) else describe(x)[0]
    cuts = cut_axes(shape, window, overlap, axis, edge, margin)
    size: Any = integer(batch_size, OP, "batch_size")
    if size < 1:
        raise ShapeError(f"{OP}: batch_size must be at least 1, not {size}")
    tiling = Tiling(fn, cuts, size, reduce, checked_weights(reduce, weights, len(cuts)), finish)
    if out is not None:
        placement.writable_view(out)
    if not isinstance(x, Tensor) and adapter(x).name == "dask":
        from restride.tiling.chunked import stitch_chunks

        return stitch_chunks(tiling, x, out)
    if not progress:
        return _run(tiling, x, out, None)
    with import_extra("tqdm.auto", "progress").tqdm(total=tiling.tile_count, unit="tile") as bar:
        return _run(tiling, x, out, bar.update)


def _source(x: Any) -> Any:
    """An array, or a lazy tensor of known shape that is more than one array."""
    if not isinstance(x, Tensor):
        return as_array(x)
    arrays, node = arrays_behind(x), to_nodes(x)
    if isinstance(node, Source):
        return node.data
    return x.compute() if any(adapter(array).name == "dask" for array in arrays) else x.reshape(x.infer())


def _run(tiling: Tiling, x: Any, out: Any, advance: Callable[[int], Any] | None) -> Any:
    if out is None or not _overwrites_unread_cells(x, out):
        return stitch(tiling, x, out, advance=advance)
    result = stitch(tiling, x, advance=advance)
    check_out(out, *describe(result))
    out[...] = Workspace(out).bring(result)
    return out


def _overwrites_unread_cells(x: Any, out: Any) -> bool:
    """Rows are written only once no tile needs them, so `out` may be `x` cell for cell, but no other view of it."""
    target = adapter(out).view(out)
    for array in arrays_behind(x):
        view = adapter(array).view(array)
        aliased = (0,) if is_same_stored_array(view, target) else aliased_sources([view], [target])
        if aliased is None or (aliased and array is not x):
            return True
    return False
