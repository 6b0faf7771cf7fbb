"""The loop: read a batch, run the function, merge each tile, and write the rows that no later tile reaches."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.errors import ShapeError
from restride.arrays import describe
from restride.arrays.stored import release_pages
from restride.tiling.canvas import Canvas
from restride.tiling.layout import OP, Cuts, Places, place, replaced
from restride.tiling.reading import Reader
from restride.tiling.weights import tile_weights
from restride.tiling.writing import Writer, returned_array

_RELEASE_EVERY_BYTES = 8 << 20
_STARTS_SHOWN = 16


class Product(NamedTuple):
    """What the function makes of a tile, and so where tiles land and how they are weighted."""

    shape: tuple[int, ...]
    dtype: DType
    places: Sequence[Places]
    weights: Array | None


class Tiling(NamedTuple):
    """The checked arguments of one call. `named` has the tiled axes in the caller's order, which weights follow."""

    fn: Callable[[Any], Any]
    named: Sequence[Cuts]
    batch_size: int
    reduce: str
    weights: str | Array | None
    finish: Callable[[Any], Any] | None

    @property
    def cuts(self) -> list[Cuts]:
        return sorted(self.named, key=lambda cuts: cuts.axis)

    @property
    def tile_count(self) -> int:
        return math.prod(len(axis.starts) for axis in self.named)

    def apply(self, batch: Any, describe_tiles: Callable[[], str]) -> Any:
        given = tuple(batch.shape)
        try:
            result = self.fn(batch)
        except Exception as error:
            error.add_note(f"{OP}: fn raised this on {describe_tiles()}")
            raise
        result = returned_array(result, "fn")
        if len(result.shape) != len(given) or result.shape[0] != given[0]:
            raise ShapeError(
                f"{OP}: fn turned a batch of shape {given} into {tuple(result.shape)}; it must keep the rank and "
                "the number of tiles"
            )
        return result

    def product(self, results: Any) -> Product:
        (_, *shape), dtype = describe(results)
        places = [place(axis, shape[axis.axis]) for axis in self.cuts]
        if self.reduce == "last":
            places = [axis.without_overlap() for axis in places]
        extents = [shape[axis.axis] for axis in self.named]
        weights = None if self.weights is None else tile_weights(self.weights, self.named, extents, len(shape))
        return Product(tuple(shape), dtype, places, weights)


class Stitcher:
    """Takes the function's tiles in C order."""

    def __init__(self, tiling: Tiling, product: Product, reader: Reader, out: Any) -> None:
        self._first = product.places[0]
        self._mapped = [*reader.arrays, out]
        self._released = 0
        shape = replaced(product.shape, product.places, [axis.size for axis in product.places])
        self._writer = Writer(reader.workspace, product.places, shape, product.dtype, tiling.finish, out)
        self._canvas = Canvas(
            reader.workspace,
            product.places,
            shape,
            product.dtype,
            tiling.reduce,
            product.weights,
            self._writer.chunk_rows,
        )

    def add(self, index: Sequence[int], tile: Any) -> None:
        canvas = self._canvas
        needed = self._first.high.item(index[0]) - canvas.length
        if needed > canvas.done:
            # Rows under this tile's margin are complete too, but where out= is x, later tiles have yet to read them.
            stop = self._first.origins.item(index[0])
            whole_chunks = stop - stop % (self._writer.chunk_rows or 1)
            self._writer.write(canvas, whole_chunks if whole_chunks >= needed else stop)
            if (canvas.done - self._released) * canvas.row_bytes >= _RELEASE_EVERY_BYTES:
                self._released = canvas.done
                for array in self._mapped:
                    release_pages(array)
        canvas.add(index, tile)

    def result(self) -> Any:
        return self._writer.result(self._canvas)


def stitch(
    tiling: Tiling, x: Any, out: Any = None, product: Product | None = None, advance: Callable[[int], Any] | None = None
) -> Any:
    """Tile `x`. Without `product`, the first batch tells what the function makes. `advance` counts tiles."""
    cuts = tiling.cuts
    reader = Reader(x, cuts)
    stitcher = None if product is None else Stitcher(tiling, product, reader, out)
    for indices in _batches(cuts, tiling.batch_size):
        starts = np.stack([axis.starts[column] for axis, column in zip(cuts, indices.T)], 1)
        tiles = _Tiles(cuts, starts)
        results = reader.workspace.bring(tiling.apply(reader.workspace.present(reader.read(starts)), tiles.__str__))
        if product is None or stitcher is None:
            product = tiling.product(results)
            stitcher = Stitcher(tiling, product, reader, out)
        _check_like_the_first(results, product, tiles)
        for position, index in enumerate(indices.tolist()):
            stitcher.add(index, results[position])
        del results  # or it would be held while the function makes the next ones
        if advance is not None:
            advance(len(indices))
    assert stitcher is not None
    return stitcher.result()


def _batches(cuts: Sequence[Cuts], size: int) -> Iterator[Array]:
    """For each batch, one row for each tile, with its number on every tiled axis."""
    counts = [len(axis.starts) for axis in cuts]
    total = math.prod(counts)
    for first in range(0, total, size):
        yield np.stack(np.unravel_index(np.arange(first, min(first + size, total)), counts), 1)


class _Tiles(NamedTuple):
    """A batch's position, for messages."""

    cuts: Sequence[Cuts]
    starts: Array

    def __str__(self) -> str:
        shown = ", ".join(str(tuple(start)) for start in self.starts[:_STARTS_SHOWN].tolist())
        if len(self.starts) > _STARTS_SHOWN:
            shown += f", ... {tuple(self.starts[-1].tolist())}"
        tiles = "the tile that starts" if len(self.starts) == 1 else f"the {len(self.starts)} tiles that start"
        return f"{tiles} at position {shown} on axes {tuple(axis.axis for axis in self.cuts)}"


def _check_like_the_first(results: Any, product: Product, tiles: _Tiles) -> None:
    shape, dtype = describe(results)
    if (shape[1:], dtype) != (product.shape, product.dtype):
        raise (ShapeError if shape[1:] != product.shape else TypeError)(
            f"{OP}: fn first gave {product.dtype} tiles of shape {product.shape}, and then {dtype} tiles of shape "
            f"{shape[1:]}, for {tiles}"
        )
