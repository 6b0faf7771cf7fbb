"""Cutting a batch of tiles, and reading nothing else."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import INT64, Array
from restride.arrays import Stored, adapter, describe
from restride.frontend.functions import crops, pad
from restride.frontend.tensor import Tensor, input, to_nodes
from restride.graph import unknowns
from restride.tiling.layout import OP, Cuts, replaced, spread
from restride.tiling.workspace import Workspace


def arrays_behind(x: Any) -> list[Any]:
    """The arrays that a lazy tensor reads, or an array itself."""
    if not isinstance(x, Tensor):
        return [x]
    arrays = [source.data for source in unknowns([to_nodes(x)])[0]]
    if any(array is None for array in arrays):
        raise TypeError(f"{OP} runs fn at once, so it needs data: an array or rs.lazy(array), not an input or a trace")
    return arrays


class Reader:
    """Gives batches as new working arrays of `workspace`, so that the function may keep or change them."""

    def __init__(self, x: Any, cuts: Sequence[Cuts]) -> None:
        self.arrays = arrays_behind(x)
        self.workspace = Workspace(next((array for array in self.arrays if adapter(array).has_results), np.empty(0)))
        shape, self._dtype = (x.shape, x.dtype) if isinstance(x, Tensor) else describe(x)
        self._shape: Any = shape
        self._cuts = cuts
        self._window = [axis.window for axis in cuts]
        self._axes = [axis.axis for axis in cuts]
        self._last_inside = np.array([axis.size - axis.window for axis in cuts])
        self._in_memory = not any(isinstance(adapter(array).place(array), Stored) for array in self.arrays)
        if isinstance(x, Tensor):
            self._x: Any = x
        else:
            self._x = self.workspace.bring(x) if self._in_memory else adapter(x).view(x)

    @functools.cached_property
    def _crops(self) -> Tensor:
        return crops(self._x, input((None, len(self._cuts)), INT64, "starts"), self._window, axis=self._axes)

    def read(self, starts: Array) -> Any:
        """The tiles that begin at the rows of `starts`."""
        if self._in_memory and (starts <= self._last_inside).all() and (starts >= 0).all():
            if isinstance(self._x, Tensor):
                return self.workspace.bring(self._crops.compute(starts=starts))
            return crops(self._x, starts, self._window, axis=self._axes)
        batch = self.workspace.empty((len(starts), *replaced(self._shape, self._cuts, self._window)), self._dtype)
        for position, start in enumerate(starts.tolist()):
            self._read_one(batch, position, start)
        return batch

    def _read_one(self, batch: Any, position: int, start: Sequence[int]) -> None:
        inside = [slice(max(at, 0), min(at + axis.window, axis.size)) for at, axis in zip(start, self._cuts)]
        widths = [(part.start - at, at + window - part.stop) for at, window, part in zip(start, self._window, inside)]
        key = replaced([slice(0, extent) for extent in self._shape], self._cuts, inside)
        part = self._x.read(key) if isinstance(self._x, Stored) else self._x[key]
        part = self.workspace.bring(part.compute() if isinstance(part, Tensor) else part)
        padding = spread(len(key), self._cuts, widths, (0, 0))
        zero = np.zeros((), self._dtype)
        self.workspace.store(batch, position, lambda x, out=None: pad(x, padding, constant_values=zero, out=out), part)
