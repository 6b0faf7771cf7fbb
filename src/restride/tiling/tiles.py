"""A job's tiles by number: which of them make a batch, and reading a batch from every input."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride.arrays.stored import release_pages
from restride.tiling.job import Job
from restride.tiling.layout import OP
from restride.tiling.reading import Reader

_RELEASE_EVERY_BYTES = 16 << 20


class Batch(NamedTuple):
    """`starts` has a row for each tile, in the order of the sweep, and `inputs` an array for each input."""

    numbers: Array
    starts: Array
    inputs: list[Any]


class Tiles:
    """Tiles are numbered in C order, whether they run or not."""

    def __init__(self, job: Job, xs: Sequence[Any], cleanup: ExitStack) -> None:
        self.job, self.counts, self.total = job, job.counts, math.prod(job.counts)
        self.readers = [
            Reader(x, job.cuts(given.axes), given.fill, job.runs is None, cleanup) for x, given in zip(xs, job.inputs)
        ]
        self.arrays = [array for reader in self.readers for array in reader.arrays]
        self.tile_bytes = sum(reader.tile_bytes for reader in self.readers)
        self._running = None if job.runs is None else np.flatnonzero(job.runs)
        self._unreleased = 0

    def running_before(self, number: int) -> int:
        return number if self._running is None else int(np.searchsorted(self._running, number))

    def batch_of(self, number: int) -> Array:
        """The batch of the first tile from `number` on that runs. Bits may depend on it, so a resume keeps it."""
        size = self.job.batch_size
        return self._numbers(self.running_before(number) // size * size)

    def batches(self, start: int, stop: int) -> Iterator[Array]:
        """The batches that have a tile from number `start` up to `stop`."""
        first, last, size = self.running_before(start), self.running_before(stop), self.job.batch_size
        return map(self._numbers, range(first // size * size if first < last else last, last, size))

    def _numbers(self, first: int) -> Array:
        count = self.total if self._running is None else len(self._running)
        positions = np.arange(first, min(first + self.job.batch_size, count))
        return positions if self._running is None else self._running[positions]

    def index(self, number: int) -> list[int]:
        """A tile's position along each tiled axis."""
        index = []
        for count in reversed(self.counts):
            number, at = divmod(number, count)
            index.append(at)
        return index[::-1]

    def starts(self, numbers: Array) -> Array:
        indices = np.unravel_index(numbers, self.counts)
        return np.array([axis.starts[column] for axis, column in zip(self.job.cuts(), indices)]).T.copy()

    def read(self, numbers: Array) -> Batch:
        starts = self.starts(numbers)
        self._unreleased += len(numbers) * self.tile_bytes
        if self._unreleased >= _RELEASE_EVERY_BYTES:
            self._unreleased = 0
            for array in self.arrays:
                release_pages(array)
        try:
            return Batch(numbers, starts, [reader.read(starts) for reader in self.readers])
        except Exception as error:
            error.add_note(f"{OP}: this was raised while the batch from position {tuple(starts[0].tolist())} was read")
            raise

    def zeros(self) -> Batch:
        """One tile that is read from nowhere."""
        first = np.zeros(1, int)
        return Batch(first, self.starts(first), [reader.zeros() for reader in self.readers])
