"""The total weight that tiles put on each cell of a block, by which a mean is divided."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from restride._support.dtypes import Array, DType
from restride.tiling import steps
from restride.tiling.layout import Box, Places, extents_of, spread
from restride.tiling.steps import Step
from restride.tiling.workspace import Workspace

KEPT_BYTES = 8 << 20
_SPANS_KEPT = 256

_ALL = slice(None)
_Layer: TypeAlias = tuple[int, int, int]
"""A tile's origin, and the bounds of its kept cells, counted from the start of a block."""


class Coverage:
    """Weight depends only on how tiles lie on a block, and most blocks are alike in that, so they share one sum.

    `weights` is a working array of the tile's `rank`, or None if each tile counts as 1. `runs` is the job's.
    """

    def __init__(
        self, workspace: Workspace, places: Sequence[Places], rank: int, weights: Any, dtype: DType, runs: Array | None
    ) -> None:
        # On the host NumPy adds the weights, in less time than it takes to plan each shape.
        workspace = Workspace(np.empty(0)) if workspace.is_on_host else workspace
        self._workspace, self._places, self._rank, self._dtype = workspace, places, rank, dtype
        self._weights, self._runs = None if weights is None else workspace.bring(weights), runs
        self._one = workspace.bring(np.ones((), dtype))
        self._layers = [functools.lru_cache(_SPANS_KEPT)(functools.partial(_layers_on, axis)) for axis in places]
        self._sums: OrderedDict[object, Any] = OrderedDict()
        self._kept_bytes = 0

    def factors(self, box: Box) -> list[Any]:
        """Working arrays whose product is the weight of the cells in `box`. They must not be changed."""
        if self._weights is None and self._runs is None:
            return [self._depth(axis, cells) for axis, cells in zip(self._places, box)]
        tiles, layers = zip(*[along(cells.start, cells.stop) for along, cells in zip(self._layers, box)])
        runs = None if self._runs is None else self._runs[tiles]
        pattern = extents_of(box), layers, None if runs is None else runs.tobytes()
        if pattern in self._sums:
            self._sums.move_to_end(pattern)
        else:
            while self._kept_bytes > KEPT_BYTES:
                self._kept_bytes -= self._sums.popitem(last=False)[1].nbytes
            self._sums[pattern] = self._summed(extents_of(box), layers, runs)
            self._kept_bytes += self._sums[pattern].nbytes
        return [self._sums[pattern]]

    def _depth(self, axis: Places, cells: slice) -> Any:
        depth = axis.depth(range(cells.start, cells.stop)).astype(self._dtype)
        return self._workspace.bring(depth.reshape(spread(self._rank, [axis], [len(depth)], 1)))

    def _summed(self, extents: Sequence[int], layers: Sequence[Sequence[_Layer]], runs: Array | None) -> Any:
        """Tiles are added in C order, as their values are."""
        shape = spread(self._rank, self._places, extents, 1)
        total = self._workspace.bring(np.zeros(shape, self._dtype))
        tiles = itertools.product(*layers)
        for parts in tiles if runs is None else itertools.compress(tiles, runs.flat):
            key = spread(self._rank, self._places, [slice(low, high) for _, low, high in parts], _ALL)
            taps = spread(self._rank, self._places, [slice(low - at, high - at) for at, low, high in parts], _ALL)
            self._add(total, key, self._one if self._weights is None else self._weights[taps])
        return total

    def _add(self, total: Any, key: Box, weight: Any) -> None:
        part = total[key]
        if self._workspace.is_on_host:
            np.add(part, weight, out=part)
        else:
            self._workspace.update(total, key, Step(steps.added, tuple(part.shape)), None, weight)


def _layers_on(axis: Places, start: int, stop: int) -> tuple[slice, tuple[_Layer, ...]]:
    """The tiles that keep any of those cells, and how each lies on them."""
    cells = range(start, stop)
    local = axis.within(cells)
    return axis.touching(cells), tuple(zip(local.origins.tolist(), local.low.tolist(), local.high.tolist()))
