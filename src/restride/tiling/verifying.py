"""Checking the finished part of a job against the input, the function and `finish` of the call that resumes it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride.arrays import describe
from restride.runtime import to_host
from restride.tiling import files
from restride.tiling.background import Lane
from restride.tiling.canvas import Canvas
from restride.tiling.comparing import first_change, range_of, variation
from restride.tiling.digests import Read, digests_of, on_the_host
from restride.tiling.job import Product
from restride.tiling.layout import Box, extents_of, shifted, spread
from restride.tiling.model import Model
from restride.tiling.tiles import Tiles
from restride.tiling.workspace import Workspace
from restride.tiling.writing import Writer, axes_at, check_out, shown

_CANDIDATES = 12  # tiles of each kind whose cells in `out` are looked at
# Beyond one region for each result, at most this many tiles run again, or this part of those that are finished.
_TILES_AGAIN, _PART_AGAIN = 16, 0.25


class Finished(NamedTuple):
    """One result, whose first `rows` on the first tiled axis are in `out`."""

    product: Product
    out: Any
    rows: int


def read_again(tiles: Tiles, stop: int) -> tuple[Read, dict[int, float]]:
    """The digests of the tiles before number `stop`, and how much each varies up to where the next one starts."""
    job, cuts = tiles.job, tiles.job.cuts()
    read, ranges = Read(0, ("",) * len(job.inputs)), {}
    strides = [[*np.diff(axis.starts).tolist(), axis.window] for axis in cuts]
    for batch in map(tiles.read, tiles.batches(0, stop)):
        for (number, arrays), digests in zip(on_the_host(batch), digests_of(tiles, batch)):
            if number < stop:
                read = read.extended(number, digests)
                own = [slice(a.margin, a.margin + s[at]) for a, s, at in zip(cuts, strides, tiles.index(number))]
                keys = [spread(given.rank, job.cuts(given.axes), own, slice(None)) for given in job.inputs]
                ranges[number] = sum(range_of(array[key]) for array, key in zip(arrays, keys))
    return read, ranges


def difference(
    tiles: Tiles, model: Model, workspace: Workspace, results: Sequence[Finished], ranges: dict[int, float]
) -> str | None:
    """Run a few finished regions again, and say how they differ from `out`, if they do. `ranges` are `read_again`'s."""
    for result in results:
        if not _fits(result):
            return f"out= has shape {tuple(result.out.shape)}, which tiles of shape {result.product.shape} do not make"
    chosen = [[_Region(tiles, result, box) for box in _boxes(tiles, result, ranges)] for result in results]
    batches: dict[int, Array] = {}
    most = max(_TILES_AGAIN, _PART_AGAIN * len(ranges))
    kept: list[list[_Region]] = [[] for _ in results]
    for turn in range(max(map(len, chosen))):
        for regions, taken in zip(chosen, kept):
            more = batches | regions[turn].batches if turn < len(regions) else None
            if more is not None and (not turn or len(more) == len(batches) or sum(map(len, more.values())) <= most):
                batches = more
                taken.append(regions[turn])
    with ExitStack() as cleanup:
        for region in itertools.chain(*kept):
            region.open(workspace, cleanup)
        for first in sorted(batches):
            for number, arrays in _run(tiles, model, batches[first]):
                for regions, array in zip(kept, arrays):
                    for region in regions:
                        region.add(number, array)
        return next(filter(None, [_compared(result, regions) for result, regions in zip(results, kept)]), None)


def _run(tiles: Tiles, model: Model, numbers: Array) -> Iterator[tuple[int, list[Any]]]:
    arrays = model(tiles.read(numbers))
    return ((number, [array[position] for array in arrays]) for position, number in enumerate(numbers.tolist()))


class _Region:
    """A box of one result, and the tiles that land on it."""

    def __init__(self, tiles: Tiles, result: Finished, box: Box) -> None:
        self.box = box
        touching, self._product = result.product.within([range(cells.start, cells.stop) for cells in box])
        indices = list(itertools.product(*[range(along.start, along.stop) for along in touching]))
        numbers = [int(np.ravel_multi_index(index, tiles.counts)) for index in indices]
        self._waiting = list(zip(numbers, np.ndindex(extents_of(touching))))[::-1]
        runs = tiles.job.runs
        batches = [tiles.batch_of(number) for number in numbers if runs is None or runs.flat[number]]
        self.batches = {batch.item(0): batch for batch in batches}

    def open(self, workspace: Workspace, cleanup: ExitStack) -> None:
        writer = Writer(workspace, self._product, None, Lane(nullcontext(), False, cleanup))
        self._canvas = Canvas(workspace, self._product, writer, 0, False, cleanup)

    def add(self, number: float, tile: Any) -> None:
        """Tiles come in order. One of the region's that is passed over does not run."""
        while self._waiting and self._waiting[-1][0] <= number:
            own, index = self._waiting.pop()
            self._canvas.add(index, tile if own == number else None)

    def values(self) -> Array:
        self.add(math.inf, None)
        return to_host(self._canvas.result())


def _boxes(tiles: Tiles, result: Finished, ranges: dict[int, float]) -> list[Box]:
    """Where `out` varies most, where the input does, a usual place, and one that was skipped."""
    first = result.product.places[0]
    stop = int(np.searchsorted(first.low, result.rows)) * math.prod(tiles.counts[1:])
    kept = np.ones(1, bool)
    for axis in result.product.places:  # such as the second copy of a tile on a periodic axis, which may keep nothing
        kept = np.multiply.outer(kept, np.minimum(axis.high, np.append(axis.low[1:], axis.size)) > axis.low).ravel()
    numbers = [number for number in ranges if number < stop and kept[number]]
    varied = sorted(numbers, key=lambda number: -ranges[number])[:_CANDIDATES]
    scores: list[tuple[float, int, Box]] = []
    for number in sorted({*varied, *numbers[:: max(len(numbers) // _CANDIDATES, 1)]}):
        spans = _spans(result, tiles.index(number))
        whole = _joined(spans)
        values = _tiled_last(_unmasked(result.out[_key(result, whole)], np.nan), result)
        for box in itertools.product(*spans):
            part: Any = (..., *[shifted(cells, around.start) for cells, around in zip(box, whole)])
            scores.append((variation(values[part]), math.prod(extents_of(box)), box))
    ranked = [box for *_, box in sorted(scores, key=lambda score: score[:2], reverse=True)]
    boxes = [ranked[0], _joined(_spans(result, tiles.index(varied[0]))), ranked[len(ranked) // 2]] if ranked else []
    if ranked and max(score for score, *_ in scores) == 0:  # a result that is flat says nothing of where to look
        del boxes[0]
    if tiles.job.runs is not None:
        skipped = np.flatnonzero(kept[:stop] & ~tiles.job.runs.ravel()[:stop])
        boxes += [_joined(_spans(result, tiles.index(number))) for number in skipped[:1].tolist()]
    return [box for position, box in enumerate(boxes) if box not in boxes[:position]]


def _spans(result: Finished, index: Sequence[int]) -> list[list[slice]]:
    """On each axis, a tile's finished cells before the next tile's, cut where the one before it ends."""
    spans = []
    for position, (axis, at) in enumerate(zip(result.product.places, index)):
        start = axis.low.item(at)
        stop = min(axis.high.item(at), *axis.low[at + 1 : at + 2].tolist(), axis.size if position else result.rows)
        edges = [start, *[end for end in axis.high[max(at - 1, 0) : at].tolist() if start < end < stop], stop]
        spans.append(list(itertools.starmap(slice, itertools.pairwise(edges))))
    return spans


def _joined(spans: Sequence[Sequence[slice]]) -> Box:
    return tuple([slice(parts[0].start, parts[-1].stop) for parts in spans])


def _axes(result: Finished) -> Sequence[int]:
    """The tiled axes of `out`."""
    product = result.product
    return axes_at(len(result.out.shape), len(product.shape), [axis.axis for axis in product.places])


def _fits(result: Finished) -> bool:
    extents, places = files.fixed_extents(result.out), result.product.places
    if len(extents) not in (len(result.product.shape), len(places)):
        return False
    return all(extents[at] in (None, axis.size) for at, axis in zip(_axes(result), places))


def _tiled_last(values: Array, result: Finished) -> Array:
    return np.moveaxis(values, _axes(result), range(-len(result.product.places), 0))


def _key(result: Finished, box: Box) -> Box:
    cells = dict(zip(_axes(result), box))
    return tuple([cells.get(axis, slice(0, extent)) for axis, extent in enumerate(result.out.shape)])


def _unmasked(values: Any, new: Any) -> Array:
    """Cells of `out`. netCDF4 masks a number that equals its fill, and also a NaN that it has packed, as in `new`."""
    if not isinstance(values, np.ma.MaskedArray):
        return to_host(values)
    return np.where(values.mask & np.isnan(new), np.nan, values.data) if values.dtype.kind == "f" else values.data


def _compared(result: Finished, regions: Sequence[_Region]) -> str | None:
    out, product, pairs = result.out, result.product, []
    for region in regions:
        new = region.values()
        axes = axes_at(new.ndim, len(product.shape), [axis.axis for axis in product.places])
        sizes = {at: axis.size for at, axis in zip(axes, product.places)}
        shape = tuple([sizes.get(at, extent) for at, extent in enumerate(new.shape)])
        try:
            dtype = check_out(out, shape, new.dtype)
        except (TypeError, ValueError) as error:
            return str(error)
        cells = math.prod(extents_of(region.box))
        stored = out[_key(result, region.box)]
        old, new = _unmasked(stored, new), new.astype(dtype)
        old, new = _tiled_last(old, result), _tiled_last(new, result)
        pairs.append((old.reshape(-1, cells), new.reshape(-1, cells)))
    change = first_change(pairs, describe(out)[1], files.packing_step(out)) if pairs and pairs[0][0].size else None
    if change is None:
        return None
    number, before, now = change
    return f"out[{shown(_key(result, regions[number].box))}] holds {before} in a cell where this call gives {now}"
