"""Cutting a batch of tiles from one array."""

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.dtypes import INT64, Array, DType
from restride.arrays import Stored, adapter, describe
from restride.arrays.storage import location_of
from restride.frontend.functions import crops
from restride.frontend.tensor import Tensor, input, to_nodes
from restride.graph import unknowns
from restride.tiling import steps
from restride.tiling.decoding import decoded
from restride.tiling.layout import OP, Box, Cuts, extents_of, replaced
from restride.tiling.steps import Step
from restride.tiling.workspace import Workspace


def arrays_behind(x: Any) -> list[Any]:
    """The arrays that a lazy tensor reads, or an array itself."""
    if not isinstance(x, Tensor):
        return [x]
    arrays = [source.data for source in unknowns([to_nodes(x)])[0]]
    if any(array is None for array in arrays):
        raise TypeError(f"{OP} runs fn at once, so it needs data: an array or rs.lazy(array), not an input or a trace")
    return arrays


def described(x: Any) -> tuple[Any, DType]:
    return (x.shape, x.dtype) if isinstance(x, Tensor) else describe(x)


def workspace_for(arrays: Sequence[Any]) -> Workspace:
    return Workspace(next((array for array in arrays if adapter(array).has_results), np.empty(0)))


class Reader:
    """Gives batches as new working arrays of `workspace`, so that the function may keep or change them."""

    def __init__(self, x: Any, cuts: Sequence[Cuts], fill: Array, reads_all: bool, cleanup: ExitStack) -> None:
        self.arrays = arrays_behind(x)
        self.workspace = workspace_for(self.arrays)
        self._shape, self._dtype = described(x)
        self._cuts, self._fill = cuts, fill
        self._window = [axis.window for axis in cuts]
        self._axes = [axis.axis for axis in cuts]
        self._tile = replaced(self._shape, cuts, self._window)
        self.tile_bytes = math.prod(self._tile) * self._dtype.itemsize
        self._last_inside = np.array([axis.size - axis.window for axis in cuts])
        stored = [array for array in self.arrays if isinstance(adapter(array).place(array), Stored)]
        self._in_memory = not stored
        if isinstance(x, Tensor):
            self._x: Any = x
            stored = [array for array in stored if location_of(array) is not None]  # else the time goes to planning
        else:
            self._x = self.workspace.bring(x) if self._in_memory else adapter(x).view(x)
        self.waits_for_storage = bool(stored)
        is_chunked = isinstance(self._x, Stored) and self.workspace.is_numpy
        self._decoded = decoded(self._x, cuts, reads_all, cleanup) if is_chunked else None

    @functools.cached_property
    def _crops(self) -> Tensor:
        return crops(self._x, input((None, len(self._cuts)), INT64, "starts"), self._window, axis=self._axes)

    def read(self, starts: Array) -> Any:
        """The tiles that begin at the rows of `starts`."""
        if self._in_memory and (starts <= self._last_inside).all() and (starts >= 0).all():
            if isinstance(self._x, Tensor):
                return self.workspace.bring(self._crops.compute(starts=starts))
            return crops(self._x, starts, self._window, axis=self._axes)
        batch = self.workspace.empty((len(starts), *self._tile), self._dtype)
        for position, start in enumerate(starts.tolist()):
            self._read_one(batch, position, start)
        return batch

    def zeros(self) -> Any:
        """A batch of one tile that is read from nowhere."""
        return self.workspace.bring(np.zeros((1, *self._tile), self._dtype))

    def _read_one(self, batch: Any, position: int, start: Sequence[int]) -> None:
        reaches = [axis.reach(at, at + axis.window) for at, axis in zip(start, self._cuts)]
        whole = [slice(0, extent) for extent in self._shape]
        boxes = [replaced(whole, self._cuts, parts) for parts in itertools.product(*[r.parts for r in reaches])]
        if self._decoded is not None:
            self._decoded.pass_to(start[0])
            if len(boxes) == 1 and not any(any(reach.widths) for reach in reaches):
                self._decoded.read(boxes[0], batch[position])
                return
        axes = [
            (axis.axis, axis.window, len(reach.parts), reach.widths, reach.skipped, axis.mode)
            for axis, reach in zip(self._cuts, reaches)
        ]
        parts = [self.workspace.bring(part) for part in (self._fill, *map(self._part, boxes))]
        self.workspace.store(batch, position, Step(steps.padded, tuple(axes)), *parts)

    def _part(self, box: Box) -> Any:
        if self._decoded is not None:
            values = np.empty(extents_of(box), self._dtype)
            self._decoded.read(box, values)
            return values
        part = self._x.read(box) if isinstance(self._x, Stored) else self._x[box]
        return part.compute() if isinstance(part, Tensor) else part
