"""Running totals for the blocks that tiles are still landing on."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from restride._support.dtypes import INT64
from restride._support.reductions import identity_of
from restride.ops import headroom
from restride.ops.blending import Blend
from restride.tiling import shelf, steps
from restride.tiling.blocks import Blocks, Piece, block_periods
from restride.tiling.coverage import Coverage
from restride.tiling.job import Product
from restride.tiling.layout import OP, extents_of, replaced, spread
from restride.tiling.steps import Resolution, Step
from restride.tiling.workspace import Workspace
from restride.tiling.writing import Writer

_ALL = slice(None)


class Canvas:
    """Merges the tiles of one result, which come in C order, and gives each complete block to `writer`.

    A block has totals only from its first tile to its last. A first tile that covers it needs no cleared totals, and
    a last one is merged in the pass that writes the block. Rows before `start` on the first tiled axis are left alone.
    """

    def __init__(
        self, workspace: Workspace, product: Product, writer: Writer, start: int, in_place: bool, cleanup: ExitStack
    ) -> None:
        self._workspace, self._writer, self._tile = workspace, writer, product.shape
        self._places = places = product.places
        weights, runs = product.weights, product.runs
        blend = Blend(product.dtype, product.reduce, weights is not None)
        blend.check(OP)
        if not blend.weighted and not any(axis.overlaps for axis in places):
            blend = Blend(product.dtype, "last", weighted=False)  # every reduction of one value is that value
        if weights is not None:
            weights = weights.astype(blend.weight_dtype, order="C")
        if blend.may_overflow:
            depth = math.prod(axis.greatest_depth for axis in places)
            if weights is None:
                blend = replace(blend, share=headroom.share_of(depth))
            else:
                weights = headroom.scaled_array(weights, depth)
        self._blend, totals = blend, blend.totals
        has_gaps = runs is not None or not all(axis.covered for axis in places)
        self._weights = None if weights is None else workspace.bare(workspace.bring(weights))
        self._coverage = None
        if blend.reduce == "mean" or (blend.reduce in ("max", "min") and has_gaps):
            dtype = blend.weight_dtype if blend.reduce == "mean" else INT64
            self._coverage = Coverage(workspace, places, len(self._tile), self._weights, dtype, runs)
        self._dtypes = [total.dtype for total in totals]
        self._identities = [workspace.bring(identity_of(total.reduce, total.dtype)) for total in totals]
        self._merges = [Step(steps.merged, blend, position) for position in range(len(totals))]

        cell_bytes = math.prod(replaced(self._tile, places, [1] * len(places))) * sum(t.dtype.itemsize for t in totals)
        periods = block_periods(places, cell_bytes, writer.chunks)
        starts = [start] + [0] * (len(places) - 1)
        self.blocks = [Blocks(*options, in_place) for options in zip(places, periods, starts)]
        around_a_tile = math.prod(min(axis.extent + period, axis.size) for axis, period in zip(places, periods))
        budget = max(shelf.MEMORY_BYTES, around_a_tile * cell_bytes) if writer.has_out else math.inf
        self._shelf = shelf.Shelf(workspace, budget, cleanup)

    def add(self, index: Sequence[int], tile: Any) -> None:
        """Merge the tile that is number `index[a]` on each tiled axis. It is None if it did not run."""
        written = set()
        if tile is not None:
            tile = self._workspace.bare(tile)
            for pieces in itertools.product(*[axis.pieces(at) for axis, at in zip(self.blocks, index)]):
                block = tuple([piece.block for piece in pieces])
                if self._merge(block, pieces, tile):
                    written.add(block)
        for block in itertools.product(*[axis.completed_by(at) for axis, at in zip(self.blocks, index)]):
            if block not in written:
                self._write(block, self._shelf.take(block), [])

    def result(self) -> Any:
        """After the last tile."""
        self._shelf.pool.clear()
        return self._writer.result()

    def _merge(self, block: tuple[int, ...], pieces: Sequence[Piece], tile: Any) -> bool:
        """Whether the block was written too."""
        rank = len(self._tile)
        key = spread(rank, self._places, [piece.cells for piece in pieces], _ALL)
        taps = spread(rank, self._places, [piece.taps for piece in pieces], _ALL)
        terms = [tile[taps]] if self._weights is None else [tile[taps], self._weights[taps]]
        is_whole = all(piece.is_whole for piece in pieces)
        totals = self._shelf.take(block)
        if is_whole and all(piece.is_last for piece in pieces):
            self._write(block, totals, terms)
            return True
        if totals is None and is_whole:
            totals, running = self._allocated(block), self._identities
        else:
            totals = totals or self._cleared(block)
            running = [None] * len(totals)
        for step, total, before in zip(self._merges, totals, running):
            self._workspace.update(total, key, step, before, *terms)
        self._shelf.put(block, totals)
        return False

    def _write(self, block: tuple[int, ...], totals: Sequence[Any] | None, terms: Sequence[Any]) -> None:
        box = tuple([axis.cells(at) for axis, at in zip(self.blocks, block)])
        operands = [
            *(totals or self._identities),
            *terms,
            *(self._coverage.factors(box) if self._coverage else ()),
        ]
        resolution = Resolution(self._blend, replaced(self._tile, self._places, extents_of(box)), bool(terms))
        self._writer.write(box, resolution, operands, is_blank=totals is None and not terms)
        self._shelf.pool.recycle(totals or ())

    def _allocated(self, block: tuple[int, ...]) -> list[Any]:
        extents = extents_of([axis.cells(at) for axis, at in zip(self.blocks, block)])
        shape = replaced(self._tile, self._places, extents)
        return [self._shelf.pool.empty(shape, dtype) for dtype in self._dtypes]

    def _cleared(self, block: tuple[int, ...]) -> list[Any]:
        totals = self._allocated(block)
        for total, identity in zip(totals, self._identities):
            self._workspace.update(total, ..., Step(steps.filled, tuple(total.shape)), identity)
        return totals
