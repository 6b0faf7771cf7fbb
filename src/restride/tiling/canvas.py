"""Running totals for the rows that tiles are still landing on. A row is one index of the first tiled axis."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from restride._support.dtypes import INT64, Array, DType
from restride._support.layout import ceil_div
from restride._support.reductions import identity_of
from restride.ops.blending import Blend
from restride.tiling import steps
from restride.tiling.layout import OP, Places, replaced, spread
from restride.tiling.steps import Step
from restride.tiling.workspace import Workspace

# Below this size a ring is lengthened to whole strides, so that tiles meet its end in few ways and plans repeat.
_SMALL_RING_BYTES = 64 << 20
_MOST_SPARE_BYTES = 16 << 20

_ALL = slice(None)


class Canvas:
    """A ring of rows, about one tile thick. Rows below `done` have left it, and their place is used again.

    `places` are in the order of the axes. `spare_rows` asks for room to let that many complete rows wait.
    """

    def __init__(
        self,
        workspace: Workspace,
        places: Sequence[Places],
        shape: tuple[int, ...],
        dtype: DType,
        reduce: str,
        weights: Array | None,
        spare_rows: int,
    ) -> None:
        self._workspace, self._places, self._rank = workspace, places, len(shape)
        blend = Blend(dtype, reduce, weights is not None)
        blend.check(OP)
        if not blend.weighted and not any(axis.overlaps for axis in places):
            blend = Blend(dtype, "last", weighted=False)  # every reduction of one value is that value
        totals, is_mean = blend.totals, blend.reduce == "mean"
        self._needs_weight = is_mean or (blend.reduce in ("max", "min") and not all(axis.covered for axis in places))
        self._depth_dtype = blend.weight_dtype if is_mean else INT64
        self._merges = [Step(steps.merged, blend, position) for position in range(len(totals))]
        self.resolve, self.dtype = Step(steps.resolved, blend), dtype
        self.done = 0
        first = places[0]
        self.row_bytes = max(math.prod(replaced(shape, places, [1])) * totals[0].dtype.itemsize, 1)
        length = first.extent + min(spare_rows, _MOST_SPARE_BYTES // self.row_bytes)
        if len(first.origins) > 1 and length * self.row_bytes < _SMALL_RING_BYTES:
            stride = int(first.origins[1] - first.origins[0])
            length = ceil_div(length, stride) * stride
        self.length = max(min(length, first.size), 1)
        ring = replaced(shape, places, [self.length])
        self._identities = [workspace.bring(identity_of(total.reduce, total.dtype)) for total in totals]
        self._totals = [workspace.empty(ring, total.dtype) for total in totals]
        self._weights = None if weights is None else workspace.bring(weights.astype(blend.weight_dtype, order="C"))
        self._total_weight = None
        if weights is not None and self._needs_weight:
            thin = spread(self._rank, places, [ring[axis.axis] for axis in places], 1)
            self._total_weight = workspace.empty(thin, blend.weight_dtype)
        elif self._needs_weight:
            self._depths = [self._depth(axis, range(axis.size)) for axis in places[1:]]
        self._clear(range(self.length))

    def add(self, index: Sequence[int], tile: Any) -> None:
        """Merge the tile that is number `index[a]` on each tiled axis."""
        (origin, low, high), *others = [
            (axis.origins.item(at), axis.low.item(at), axis.high.item(at)) for axis, at in zip(self._places, index)
        ]
        cells = [slice(low, high) for _, low, high in others]
        taps = [slice(low - origin, high - origin) for origin, low, high in others]
        for rows in self.runs(low, high, self.length):
            target = self._key(rows, cells)
            part = spread(self._rank, self._places, [slice(rows.start - origin, rows.stop - origin), *taps], _ALL)
            weights = [] if self._weights is None else [self._weights[part]]
            for step, total in zip(self._merges, self._totals):
                self._workspace.store(total, target, step, total[target], tile[part], *weights)
            if self._total_weight is not None:
                self._workspace.store(
                    self._total_weight, target, Step(steps.added), self._total_weight[target], *weights
                )

    def runs(self, start: int, stop: int, most: int) -> Iterator[range]:
        """The rows from `start` to `stop`, in runs of at most `most` that do not pass the end of the ring."""
        while start < stop:
            end = min(stop, start + most, (start // self.length + 1) * self.length)
            yield range(start, end)
            start = end

    def operands(self, rows: range) -> list[Any]:
        """What `resolve` needs to give one run of complete rows."""
        key = self._key(rows)
        totals = [total[key] for total in self._totals]
        if self._total_weight is not None:
            return [*totals, self._total_weight[key]]
        return [*totals, self._depth(self._places[0], rows), *self._depths] if self._needs_weight else totals

    def release(self, rows: range) -> None:
        self.done = rows.stop
        if rows.start + self.length < self._places[0].size:
            self._clear(rows)

    def _clear(self, rows: range) -> None:
        key = self._key(rows)
        for total, identity in zip(self._totals, self._identities):
            self._workspace.store(total, key, Step(steps.filled, tuple(total[key].shape)), identity)
        if self._total_weight is not None:
            self._total_weight[key] = 0

    def _key(self, rows: range, others: Sequence[slice] = ()) -> tuple[slice, ...]:
        start = rows.start % self.length
        return spread(self._rank, self._places, [slice(start, start + len(rows)), *others], _ALL)

    def _depth(self, axis: Places, cells: range) -> Any:
        depth = axis.depth(cells).astype(self._depth_dtype)
        return self._workspace.bring(depth.reshape(spread(self._rank, [axis], [len(cells)], 1)))
