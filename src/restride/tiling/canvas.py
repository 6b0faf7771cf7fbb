"""Running totals for the blocks that tiles are still landing on."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from restride._support.dtypes import INT64
from restride._support.reductions import identity_of
from restride.ops import headroom
from restride.ops.blending import Blend
from restride.tiling import shelf, steps
from restride.tiling.blocks import Blocks, Piece, block_periods, periods_inside, stride_periods
from restride.tiling.coverage import Coverage
from restride.tiling.job import Product
from restride.tiling.layout import Box, extents_of, replaced, shifted, spread
from restride.tiling.steps import Resolution, Step
from restride.tiling.workspace import Workspace
from restride.tiling.writing import Writer

_ALL = slice(None)
# An argmax with the last tiles merged into it is a long kernel, so it is made only for blocks that keep coming.
_SEARCH_MERGES_AFTER = 24


class Canvas:
    """Merges the tiles of one result, which come in C order, and gives each complete block to `writer`.

    A block has totals only from its first tile to its last. A first tile that covers it needs no cleared totals, and
    a last one is merged in the pass that writes the block. Two tiles in a row that cover it share one pass. Rows before
    `start` on the first tiled axis are left alone.

    A new result that needs no `finish` is its own totals. Each tile is one pass over it, and a complete block is
    divided in place.
    """

    def __init__(
        self, workspace: Workspace, product: Product, writer: Writer, start: int, in_place: bool, cleanup: ExitStack
    ) -> None:
        self._workspace, self._writer, self._tile = workspace, writer, product.shape
        self._places = places = product.places
        blend, weights, runs = product.blend, product.weights, product.runs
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
        self._empty = workspace.bare(workspace.bring(product.empty))
        is_zero = product.empty.tobytes() == np.zeros((), product.dtype).tobytes()
        self._coverage = None
        if blend.reduce == "mean":
            self._coverage = Coverage(workspace, places, len(self._tile), self._weights, blend.weight_dtype, runs)
        elif has_gaps and (blend.reduce in ("max", "min") or not is_zero):
            self._coverage = Coverage(workspace, places, len(self._tile), None, INT64, runs)
        self._needs_clearing = has_gaps or blend.reduce != "last"
        self._dtypes = [total.dtype for total in totals]
        self._identities = [workspace.bring(identity_of(total.reduce, total.dtype)) for total in totals]
        self._merges = [Step(steps.merged, blend, position) for position in range(len(totals))]

        cell_bytes = math.prod(replaced(self._tile, places, [1] * len(places))) * sum(t.dtype.itemsize for t in totals)
        # Autograd would copy the whole result's gradient for each tile.
        self._result = writer.new_result if self._dtypes == [product.dtype] and product.is_plain else None
        if self._result is not None and self._needs_clearing:
            workspace.update(self._result, ..., Step(steps.filled, tuple(self._result.shape)), *self._identities)
        periods = self._periods(cell_bytes, start, cleanup)
        starts = [start] + [0] * (len(places) - 1)
        self.blocks = [Blocks(*options, in_place) for options in zip(places, periods, starts)]
        around_a_tile = math.prod(min(axis.extent + period, axis.size) for axis, period in zip(places, periods))
        budget = max(shelf.MEMORY_BYTES, around_a_tile * cell_bytes) if writer.has_out else math.inf
        self._shelf = shelf.Shelf(workspace, budget, cleanup)

        last = places[-1]
        self.may_wait = self._result is None and product.is_plain and blend.reduce != "last"
        """Whether a tile that lasts may be left until the next one comes."""
        self.may_wait &= last.extent >= last.stride + periods[-1]
        self._waiting: dict[tuple[int, ...], list[Any]] = {}
        """For some blocks, the terms of the latest tile."""
        self._searches: Counter[Resolution] = Counter()

    def _periods(self, cell_bytes: int, start: int, cleanup: ExitStack) -> list[int]:
        places, chunks = self._places, self._writer.chunks
        if chunks is None:
            strides = stride_periods(places, cell_bytes) if self._result is None else None
            return strides or block_periods(places, cell_bytes, None)
        row_bytes = min(chunks[0], places[0].size) * math.prod(axis.size for axis in places[1:]) * cell_bytes
        if row_bytes > shelf.MEMORY_BYTES and not start % chunks[0]:
            inside = periods_inside(places, cell_bytes, chunks)
            if inside is not None:
                self._writer.assemble_chunks(cleanup)
                return inside
        return block_periods(places, cell_bytes, chunks)

    def complete_after(self, row: int) -> int:
        """How much of the first tiled axis has been given to `out`, after the tiles with that number on it."""
        return self._writer.complete_rows(self.blocks[0].complete_after(row))

    def add(self, index: Sequence[int], tile: Any, lasts: bool = False) -> None:
        """Merge the tile that is number `index[a]` on each tiled axis. It is None if it did not run.

        A tile that `lasts` keeps its values until the next has been added.
        """
        completed = list(itertools.product(*[axis.completed_by(at) for axis, at in zip(self.blocks, index)]))
        tile = None if tile is None else self._workspace.bare(tile)
        if self._result is not None:
            self._add_directly(self._result, index, tile, completed)
            return
        waiting, self._waiting, written = self._waiting, {}, set()
        lasts = lasts and self.may_wait and type(tile) is np.ndarray
        along = [] if tile is None else [axis.pieces(at) for axis, at in zip(self.blocks, index)]
        for pieces in itertools.product(*along) if along else ():
            block = tuple([piece.block for piece in pieces])
            terms, earlier = self._terms(tile, [piece.taps for piece in pieces]), waiting.pop(block, [])
            if not all(piece.is_whole for piece in pieces):
                if earlier:
                    self._merge(block, None, earlier)
                self._merge(block, pieces, terms)
            elif all(piece.is_last for piece in pieces):
                self._write(block, earlier + terms)
                written.add(block)
            elif lasts and not earlier and not pieces[-1].is_last:
                self._waiting[block] = terms
            else:
                self._merge(block, None, earlier + terms)
        for block, terms in waiting.items():
            self._merge(block, None, terms)
        for block in completed:
            if block not in written:
                self._write(block, [])

    def result(self) -> Any:
        """After the last tile."""
        self._shelf.pool.clear()
        return self._writer.result()

    def _key(self, cells: Sequence[slice]) -> Box:
        return spread(len(self._tile), self._places, cells, _ALL)

    def _terms(self, tile: Any, taps: Sequence[slice]) -> list[Any]:
        key = self._key(taps)
        return [tile[key]] if self._weights is None else [tile[key], self._weights[key]]

    def _add_directly(self, result: Any, index: Sequence[int], tile: Any, completed: Sequence[tuple[int, ...]]) -> None:
        cells = [slice(axis.low.item(at), axis.high.item(at)) for axis, at in zip(self._places, index)]
        if tile is not None and all(extents_of(cells)):
            taps = [shifted(span, axis.origins.item(at)) for span, axis, at in zip(cells, self._places, index)]
            self._workspace.update(result, self._key(cells), self._merges[0], None, *self._terms(tile, taps))
        for box in map(self._box, completed) if self._coverage else ():
            step = Step(steps.resolved, self._resolution(box, 0), self._blend.dtype)
            self._workspace.update(result, self._key(box), step, None, *self._weight_of(box))

    def _merge(self, block: tuple[int, ...], pieces: Sequence[Piece] | None, terms: Sequence[Any]) -> None:
        """Without `pieces`, the terms cover the block."""
        totals = self._shelf.take(block)
        if totals is None and (pieces is None or not self._needs_clearing):
            totals, running = self._allocated(block), self._identities
        else:
            totals = totals or self._cleared(block)
            running = [None] * len(totals)
        key = ... if pieces is None else self._key([piece.cells for piece in pieces])
        for step, total, before in zip(self._merges, totals, running):
            self._workspace.update(total, key, step, before, *terms)
        self._shelf.put(block, totals)

    def _write(self, block: tuple[int, ...], terms: Sequence[Any]) -> None:
        box = self._box(block)
        if terms and self._writer.is_searching:
            self._searches[resolution := self._resolution(box, len(terms))] += 1
            if self._searches[resolution] <= _SEARCH_MERGES_AFTER:
                self._merge(block, None, terms)
                terms = []
        totals = self._shelf.take(block)
        operands = [*(totals or self._identities), *terms, *self._weight_of(box)]
        is_blank = totals is None and not terms
        if not self._writer.write(box, self._resolution(box, len(terms)), operands, is_blank):
            self._shelf.pool.recycle(totals or ())

    def _box(self, block: tuple[int, ...]) -> Box:
        return tuple([axis.cells(at) for axis, at in zip(self.blocks, block)])

    def _resolution(self, box: Box, terms: int) -> Resolution:
        return Resolution(self._blend, replaced(self._tile, self._places, extents_of(box)), terms)

    def _weight_of(self, box: Box) -> list[Any]:
        """The last operands of `steps.resolved`."""
        return [self._empty, *self._coverage.factors(box)] if self._coverage else []

    def _allocated(self, block: tuple[int, ...]) -> list[Any]:
        shape = replaced(self._tile, self._places, extents_of(self._box(block)))
        return [self._shelf.pool.empty(shape, dtype) for dtype in self._dtypes]

    def _cleared(self, block: tuple[int, ...]) -> list[Any]:
        totals = self._allocated(block)
        for total, identity in zip(totals, self._identities):
            self._workspace.update(total, ..., Step(steps.filled, tuple(total.shape)), identity)
        return totals
